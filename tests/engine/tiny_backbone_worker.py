"""A torchrun worker that runs ``train`` with tiny networks in place of the default backbone's."""

import sys
import tempfile
from pathlib import Path

import pytest

from sdm_fast.cli import train
from tests.models.support import install_tiny_default_backbone

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        weights = install_tiny_default_backbone(patch, Path(directory))
        train.main([*sys.argv[1:], "--weights", str(weights)])

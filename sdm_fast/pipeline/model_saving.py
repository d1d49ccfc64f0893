"""Save a pretrained backbone and a fitted open-set head as a run directory."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from sdm_fast.config import Config
from sdm_fast.errors import InputError
from sdm_fast.models import Backbone
from sdm_fast.openset import FitResult
from sdm_fast.pipeline.open_set_model import build_model_state
from sdm_fast.pipeline.saved_inputs import write_saved_inputs
from sdm_fast.pipeline.stale_exports import remove_stale_export
from sdm_fast.runs.checkpoint import serialize_tensors
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.utils.outputs import METRICS, MODEL, Output

logger = logging.getLogger(__name__)


class SavedModelOutputs:
    """The files of a saved model. The constructor raises ``InputError`` or ``OSError`` if they cannot be written."""

    def __init__(self, path: Path, command: str, input_paths: Sequence[Path]) -> None:
        self.directory = RunDirectory(path)
        if self.directory.manifest.exists() or path.is_file():
            raise InputError(f"{path} is a file or contains a trained run; choose another directory for the model")
        self._model = Output(self.directory.model, MODEL, command, input_paths)
        self._metrics = Output(self.directory.metrics, METRICS, command, input_paths)

    def save_model(
        self, backbone: Backbone, spec: ModelSpec, fit_result: FitResult, metrics: Mapping[str, object], inputs: Config
    ) -> None:
        """Write the float32 ``backbone``, the head and ``metrics``. ``inputs`` names the test set for ``evaluate``."""
        content = serialize_tensors(*build_model_state(backbone, fit_result, spec))
        remove_stale_export(self.directory)  # first, so that an interruption cannot leave it beside the new model
        self._model.write(content)
        self._metrics.write(json.dumps(metrics, indent=1))
        write_saved_inputs(self.directory, inputs)
        logger.info("saved the model in %s", self.directory.path)

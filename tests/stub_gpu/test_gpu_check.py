"""Every part of `make gpu-check`, at tiny sizes."""

import json
import re

from tests.stub_gpu.support import IS_T4
from tests.support import run_gpu_check

# The T4 runs every part that it supports. The H100 runs the rest, and `ops`, whose table `compiled-rivals` extends.
EXPECTED_ON_T4 = {
    "tests": "passed",
    "training": "passed",
    "ops": "passed",
    "step": "passed",
    "features": "passed",
    "score": "passed",
    "launch-settings": "passed",
    "compiled-step": "skipped",
    "compiled-rivals": "skipped",
}
EXPECTED_ON_H100 = dict.fromkeys(["ops", "compiled-step", "compiled-rivals"], "passed")


def test_gpu_check_passes_or_skips_every_part(tmp_path):
    run_gpu_check(tmp_path, *([] if IS_T4 else ["--only", *EXPECTED_ON_H100]))
    rows = json.loads((tmp_path / "cuda-check.json").read_text())["rows"]
    outcomes = [(row["part"], row["outcome"].partition(":")[0]) for row in rows]
    assert outcomes == list((EXPECTED_ON_T4 if IS_T4 else EXPECTED_ON_H100).items())

    page = (tmp_path / "gpu.md").read_text()
    gpu_tables = "".join(re.findall(r"<!-- cuda-.*?<!-- end -->", page, flags=re.DOTALL))
    assert "On stub of" in gpu_tables
    assert "| Gram, eager |" in gpu_tables
    assert "| launches per step |" in gpu_tables
    for text in ("| score 24 files", "| 12 JPEGs", "| sdm_fast, not compiled |", "| baseline |", "| sync_interval |"):
        assert (text in gpu_tables) == IS_T4
    for text in ("| Gram, compiled |", "| baseline, compiled |", "| part of ours: network |"):
        assert (text in gpu_tables) != IS_T4

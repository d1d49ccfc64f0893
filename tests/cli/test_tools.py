"""The commands that describe and check an installation."""

import argparse
import json
import subprocess
import sys

import pytest
import torch

from bench import gpu_check as driver
from tests.support import format_flags, run_cli_subprocess, run_gpu_check


@pytest.mark.skipif(torch.cuda.is_available(), reason="the check would use the GPU")
@pytest.mark.slow
def test_gpu_check_runs_on_cpu(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- cpu-check --><!-- end --><!-- cpu-ops --><!-- end --><!-- cpu-step --><!-- end -->")
    run_gpu_check(tmp_path, "--only", "ops", "step", "--page", page)
    for text in ("| ops | passed |", "dsa 9 × 5 × 4", "| Gram, compiled |", "of ours: network"):
        assert text in page.read_text()


@pytest.mark.parametrize(("slow_part_compiles", "status"), [(True, 0), (False, 1)])
def test_gpu_check_timeout_does_not_affect_other_parts(monkeypatch, tmp_path, slow_part_compiles, status):
    parts = [
        driver.Part("slow", 1, ["-c", "import time; time.sleep(600)"], slow_part_compiles),
        driver.Part("quick", 299, ["-c", "import os; print(os.environ['BENCH_COMPILED'])"]),
    ]
    options = argparse.Namespace(only=["slow", "quick"], minutes=1, tiny=True, results=tmp_path, page=tmp_path)
    monkeypatch.setattr(driver, "parse_options", lambda: options)
    monkeypatch.setattr(driver, "list_parts", lambda *_: parts)
    monkeypatch.setattr(driver, "probe_machine", lambda: driver.Machine("a GPU", architecture=90, module=""))
    monkeypatch.setattr(driver.PartRunner, "render_tables", lambda *_: None)
    assert driver.main() == status
    rows = json.loads((tmp_path / "cuda-check.json").read_text())["rows"]
    assert [row["outcome"] for row in rows] == ["timed out", "passed"]
    assert (tmp_path / "quick.log").read_text() == "no\n"


@pytest.mark.slow
def test_score_prints_no_library_warnings(training_flags, tiny_timm, tmp_path):
    """No library may print a warning, or any message at interpreter exit."""
    flags = map(str, [*training_flags[:4], *format_flags(tiny_timm), "--output", tmp_path / "scores.csv"])
    result = subprocess.run([sys.executable, "-m", "sdm_fast", "score", *flags], capture_output=True, text=True)
    assert result.returncode == 0
    assert "Warning" not in result.stderr
    assert (result.stdout + result.stderr).splitlines()[-1].startswith("wrote ")


def test_info_lists_backend_of_each_op():
    lines = [line.split() for line in run_cli_subprocess("info").stdout.splitlines()]
    assert [line[-1] for line in lines if line[0] == "cpu:"] == ["cpu"] * 4

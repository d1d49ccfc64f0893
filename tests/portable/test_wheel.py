"""The commands of a wheel that was built without a compiler, with spawn and without Linux's functions."""

import io
import json
import re
import shutil
import subprocess
import time
import urllib.request
import zipfile

import pytest
from PIL import Image

from tests.support import format_flags, make_training_flags, read_csv_rows, write_class_directories

pytestmark = pytest.mark.portable

COMMANDS_SCRIPT = """
import sys
from sdm_fast.__main__ import main

for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    main()
"""
OPS_SCRIPT = """
import torch, sdm_fast

x, y = torch.randn(9, 4, requires_grad=True), torch.randn(5, 4)
(sdm_fast.dsa_scores(x, y).square().sum() + sdm_fast.pot_scores(x, y).square().sum()).backward()
sdm_fast.mcr_loss(x, x.flip(0)).backward()
assert x.grad.isfinite().all()
for options in ({"eps": 0}, {"backend": "cpu"}):
    try:
        sdm_fast.dsa_scores(x, y, **options)
    except ValueError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a working directory whose pool is large enough for worker processes, and is also zipped."""
    directory = tmp_path_factory.mktemp("work")
    make_training_flags(directory, classes=("ant", "bee", "käfer"))
    write_class_directories(directory / "pool", ["more"], 540, seed=9)
    shutil.make_archive(directory / "pool", "zip", directory / "pool")
    return directory


@pytest.fixture(scope="module")
def run_program(wheel_environment, directory):
    def run_program(*arguments):
        command = list(map(str, arguments))
        process = subprocess.run(command, cwd=directory, env=wheel_environment, capture_output=True, timeout=300)
        assert process.returncode == 0, process.stderr.decode()
        return (process.stdout + process.stderr).decode()

    return run_program


def test_wheel_has_no_native_module_and_includes_kernels(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert "sdm_fast/kernels/sinkhorn/solver.py" in zipfile.ZipFile(wheel).namelist()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import fcntl", "does not exist on Windows"),
        ("import os; os.pread", "does not exist on Windows"),
        ("import posixpath; posixpath.os.fork()", "not portable: fork"),
        ("open('/proc/cpuinfo', 'rb')", "not portable: reading"),
        ("import os; file = open('x', 'wb'); os.replace('x', 'y')", "not portable: os.rename"),
        ("open('x', 'w')", "EncodingWarning"),
    ],
)
def test_hide_linux_detects_unportable_code(run_program, statement, message):
    with pytest.raises(AssertionError, match=message):
        run_program("python", "-c", f"__name__ = 'sdm_fast.example'; {statement}")


def test_score_sort_and_predict_run_from_wheel(run_program, directory, tiny_timm):
    score = ["sdm-fast", "score", "--labeled", "labeled", *format_flags(tiny_timm)]
    run_program(*score, "--unlabeled", "pool", "--test", "test", "--save", "model")
    labels = {row["path"]: row["predicted_label"] for row in read_csv_rows(directory / "scores.csv")}
    assert len(labels) == 600
    assert {label for path, label in labels.items() if "käfer" in path} == {"käfer"}

    run_program("sdm-fast", "sort", "scores.csv", "sorted")
    assert len(list((directory / "sorted").rglob("*.png"))) == 600

    run_program("sdm-fast", "predict", "model", "pool.zip", "--output", "new.csv")
    assert {row["path"].replace(".zip", ""): row["label"] for row in read_csv_rows(directory / "new.csv")} == labels


def fetch_url(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return response.read()


def test_review_runs_from_wheel(wheel_environment, directory, tiny_timm):
    flags = ["--labeled", "labeled", "--project", "project", "--no-browser", *map(str, format_flags(tiny_timm))]
    command = ["sdm-fast", "review", "pool.zip", *flags]
    with subprocess.Popen(command, cwd=directory, env=wheel_environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert b"<html" in fetch_url(url)
            assert b"import " in fetch_url(f"{url}static/live_main.js")
            deadline = time.monotonic() + 300
            while not json.loads(fetch_url(f"{url}api/get_state", {}))["progress"]["isComplete"]:
                assert time.monotonic() < deadline
                time.sleep(0.5)
            assert Image.open(io.BytesIO(fetch_url(f"{url}thumbnails/0"))).width > 0
            for label in ("wasp", "grüner Käfer"):  # The second one replaces an existing labels.csv.
                fetch_url(f"{url}api/set_labels", {"labels": [[0, label]]})
        finally:
            server.terminate()
    assert server.returncode == 0
    assert "grüner Käfer" in (directory / "project/labels.csv").read_text("utf-8")


def test_other_commands_run_on_reference_backend_and_name_missing_compiler(run_program, directory):
    train = "train --labeled labeled --unlabeled pool --test test --arch small --image-size 16 --batch-size 4 --steps 2"
    commands = ["info", f"{train} --out run", "evaluate run", "export run", "cache"]
    output = run_program("python", "-c", COMMANDS_SCRIPT, *commands)
    assert re.findall(r"^cpu: .* (\w+)$", output, re.MULTILINE) == ["reference"] * 4
    assert len(re.findall("without a C\\+\\+ compiler", output)) == len(re.findall("install GCC or Clang", output)) == 2
    assert (directory / "run/model.onnx").is_file()


def test_ops_run_on_reference_backend_or_name_missing_compiler(run_program):
    assert run_program("python", "-c", OPS_SCRIPT).count("install GCC or Clang") == 2

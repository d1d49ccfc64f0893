"""The outputs that users share name no directory above the data, and a saved run contains nothing stale."""

import json
from pathlib import Path

import pytest

from sdm_fast.cli import evaluate, score, sort, train
from sdm_fast.utils.outputs import ONNX, Output
from tests.support import (
    call_main,
    format_flags,
    make_training_flags,
    snapshot_directory,
    write_class_directories,
)

PARENT_NAMES = ("home-of-someone", "SecretClient")
SHARED_FILE_PATTERNS = ("*.html", "*.summary.json", "metrics.json", "*confusion.csv", "*.safetensors", "log.jsonl")


@pytest.mark.parametrize(
    ("command", "working_directory", "data_argument"),
    [
        (score, ".", "{root}/home-of-someone/SecretClient"),
        (score, "home-of-someone", "SecretClient"),
        (score, "home-of-someone/SecretClient", "."),
        (train, ".", "{root}/home-of-someone/SecretClient"),
        (train, "home-of-someone", "SecretClient"),
    ],
)
def test_outputs_name_no_directory_above_data(
    tiny_timm, tmp_path, monkeypatch, capsys, command, working_directory, data_argument
):
    data = tmp_path.joinpath(*PARENT_NAMES)
    make_training_flags(data, labeled_count=8)
    (data / "pool/unreadable.jpg").touch()
    write_class_directories(data / "extra", ["ant"], 1, seed=5)
    (data / "extra.csv").write_text("path,label\nextra/ant/0.png,bee\n")
    monkeypatch.chdir(tmp_path / working_directory)
    root = Path(data_argument.format(root=tmp_path))
    results = tmp_path / "far/results"
    flags = ["--labeled", root / "labeled", root / "extra.csv", "--unlabeled", root / "pool", "--test", root / "test"]
    if command is score:
        table = results / "scores.csv"
        flags += ["--output", table, "--save", results / "run"]
    else:
        table = results / "run/predictions.csv"
        flags += ["--steps", 1, "--out", results / "run"]
    call_main(command.main, *flags, *format_flags(tiny_timm))

    shared_files = [file for pattern in SHARED_FILE_PATTERNS for file in results.rglob(pattern)]
    assert len(shared_files) >= 5
    for file in shared_files:
        assert not [name for name in (*PARENT_NAMES, tmp_path.name) if name.encode() in file.read_bytes()], file

    # The data is still found from another directory: by `sort`, by `evaluate`, and by resuming.
    monkeypatch.chdir(tmp_path / "far")
    call_main(sort.main, table, "sorted")
    assert len(snapshot_directory(Path("sorted"))) == 60
    capsys.readouterr()
    call_main(evaluate.main, results / "run")
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.5
    if command is train:
        model_mtime = (results / "run/model.safetensors").stat().st_mtime_ns
        call_main(train.main, "--config", results / "run/config.toml")
        assert (results / "run/model.safetensors").stat().st_mtime_ns == model_mtime


@pytest.mark.parametrize("is_own_export", [True, False])
def test_score_save_leaves_no_stale_files(training_flags, tiny_timm, tmp_path, monkeypatch, is_own_export):
    monkeypatch.chdir(tmp_path)
    flags = [*format_flags(tiny_timm), "--save", "run", *training_flags[:4]]
    call_main(score.main, *flags, *training_flags[4:6])
    assert Path("scores.confusion.csv").exists()
    Output(Path("run/model.onnx"), ONNX, "export" if is_own_export else "other").write(b"old classes")
    call_main(score.main, *flags)
    expected_names = {"model.safetensors", "metrics.json", ".sdm_fast-outputs"}
    expected_names |= set() if is_own_export else {"model.kept-1.onnx"}
    assert {path.name for path in Path("run").iterdir()} == expected_names
    assert not Path("scores.confusion.csv").exists()

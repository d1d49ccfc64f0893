"""Multiple label sources, outlier labels, and the tables for the next labeling round."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from sdm_fast import InputError, Predictor, fit
from sdm_fast.cli import score, train
from sdm_fast.data.labels.sources import read_labels
from sdm_fast.data.labels.table_format import escape_path
from sdm_fast.utils.outputs import TABLE, Output
from sdm_fast.utils.tables import write_table
from tests.support import call_main, capture_cli_error, format_flags, make_training_flags, read_csv_rows, run_training

USER_LABELS_CSV = "path,label\npool/odd/0.png,_outlier\npool/odd/1.png,_outlier\npool/ant/0.png,bee\npool/ant/1.png,\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_training_flags(Path())
    Path("downloads").mkdir()
    Path("downloads/answers.csv").write_text(USER_LABELS_CSV)


def read_source_labels(*sources):
    return read_labels([Path(source) for source in sources], pool=Path("pool")).labels_by_path


def read_rows_by_path(table):
    return {row["path"]: row for row in read_csv_rows(Path(table))}


def test_read_labels_later_source_overrides_duplicate():
    shutil.copy("labeled/ant/0.png", "pool/copy.png")
    Path("fix.csv").write_text("path,label\npool/copy.png,bee\nlabeled/cat/0.png,bee\nlabeled/cat/1.png,cat")
    labels = read_source_labels("labeled", "fix.csv")
    assert len(labels) == 60
    assert (labels["pool/copy.png"], labels["labeled/cat/0.png"]) == ("bee", "bee")
    assert read_labels([Path("labeled"), Path("fix.csv")]).findings == ["later sources correct 2 labels"]
    assert read_source_labels("fix.csv", "labeled") == read_source_labels("labeled")


def test_read_labels_treats_flat_directories_as_classes():
    assert read_source_labels("labeled/ant", "labeled/bee", "labeled/cat") == read_source_labels("labeled")


def test_read_labels_rejects_conflicting_spellings():
    Path("fix.csv").write_text("path,label\npool/ant/0.png,Ant")
    with pytest.raises(InputError, match="'ant' in labeled and 'Ant' in fix.csv"):
        read_source_labels("labeled", "fix.csv")


def test_read_labels_counts_rows_without_label():
    Path("next.csv").write_text("path,label\npool/ant/0.png,\npool/ant/1.png,")
    assert read_source_labels("labeled", "next.csv") == read_source_labels("labeled")
    assert read_labels([Path("labeled"), Path("next.csv")]).findings == ["left out 2 rows of next.csv, with no label"]
    with pytest.raises(InputError, match="no image has a label"):
        read_source_labels("next.csv")


def test_read_labels_resolves_path_relative_to_table_or_pool():
    table = Path("downloads/fix.csv")
    table.write_text("path,label\nant/0.png,ant")
    assert list(read_source_labels(table)) == [str(Path("pool/ant/0.png").absolute())]

    shutil.copytree("pool/ant", "downloads/ant")
    assert list(read_source_labels(table)) == ["downloads/ant/0.png"]

    shutil.copy("labeled/ant/0.png", "downloads/ant/0.png")
    with pytest.raises(InputError, match="line 2: ant/0.png may be downloads/ant/0.png or .*pool/ant/0.png"):
        read_source_labels(table)

    shutil.copy("labeled/ant/1.png", "downloads/ant/only-here.png")
    for rows_text in ("./ant/0.png,ant", "ant/0.png,ant\nant/only-here.png,ant"):
        table.write_text(f"path,label\n{rows_text}")
        assert "downloads/ant/0.png" in read_source_labels(table)


def test_read_labels_resolves_labeled_image_from_any_directory(tmp_path, monkeypatch):
    Path("downloads/fix.csv").write_text("path,label\nlabeled/cat/0.png,bee")
    monkeypatch.chdir("test")
    labels = read_labels([tmp_path / "labeled", tmp_path / "downloads/fix.csv"], tmp_path / "pool").labels_by_path
    assert labels[str(tmp_path / "labeled/cat/0.png")] == "bee"


def test_escape_path_round_trips_any_file_name():
    names = [" a.png", "a.png ", "a\nb%41.png", "\t=1.png", "=1.png", os.fsdecode(b"caf\xe9.png"), "file:a.png"]
    for name in names:
        Path(name).touch()
    write_table(Output(Path("x.csv"), TABLE, "score"), ("path", "label"), [(escape_path(n), "a") for n in names])
    assert read_source_labels("x.csv").keys() == set(names)


def assert_user_labels_apply(table):
    rows = read_rows_by_path(table)
    assert {row["label"] for row in rows.values()} <= {"ant", "bee", "cat"}
    assert (rows["pool/ant/0.png"]["label"], rows["pool/ant/0.png"]["is_outlier"]) == ("bee", "False")
    assert rows["pool/odd/0.png"]["is_outlier"] == rows["pool/odd/1.png"]["is_outlier"] == "True"
    assert all((row["is_outlier"] == "True") == row["group"].isdecimal() for row in rows.values())


def test_score_applies_user_labels_and_reports_label_error(tiny_timm):
    sources = ["--labeled", "labeled", "downloads/answers.csv", "--unlabeled", "pool"]
    call_main(score.main, *sources, *format_flags(tiny_timm), "--save", "run", "--ask", 7)
    assert_user_labels_apply("scores.csv")
    suggested = read_rows_by_path("scores.next.csv")
    assert len(suggested) == 7
    assert not suggested.keys() & {"pool/odd/0.png", "pool/odd/1.png", "pool/ant/0.png"}
    assert {row["label"] for row in suggested.values()} == {""}
    (label_error,) = read_csv_rows(Path("scores.suspects.csv"))
    assert Path(label_error["path"]).samefile("pool/ant/0.png")
    assert (label_error["label"], label_error["seems_like"]) == ("bee", "ant")

    corrected, outlier = Predictor("run").predict(["pool/ant/0.png", "pool/odd/0.png"])
    assert corrected.label == "bee"
    assert outlier.is_outlier


@pytest.mark.parametrize("method", ["tune", "sdm"])
def test_train_applies_user_labels_and_resumes_from_config(tiny_timm, method, capsys):
    sources = ["--labeled", "labeled", "downloads/answers.csv", "--unlabeled", "pool"]
    metrics = run_training(*sources, *format_flags(tiny_timm), "--steps", 2, "--method", method, Path("runs/a"))
    assert_user_labels_apply("runs/a/predictions.csv")
    assert metrics["base_folder"] == "../.."
    assert 0 < len(read_rows_by_path("runs/a/next.csv")) <= 50

    call_main(train.main, "--config", "runs/a/config.toml")
    assert "is finished" in capsys.readouterr().err
    Path("downloads/answers.csv").write_text("path,label\npool/odd/0.png,_outlier\npool/ant/0.png,bee")
    assert "other images or labels" in capture_cli_error(train.main, capsys, "--config", "runs/a/config.toml")


def test_fit_accepts_multiple_label_sources(tiny_timm):
    predictor = fit(["labeled", "downloads/answers.csv"], "pool", "run", steps=1, **tiny_timm)
    assert predictor.classes == ["ant", "bee", "cat"]
    assert_user_labels_apply("run/predictions.csv")


def test_score_never_overwrites_completed_suggestions(tiny_timm):
    flags = ["--unlabeled", "pool", *format_flags(tiny_timm), "--ask", 3, "--labeled", "labeled"]
    call_main(score.main, *flags)
    suggested_paths = list(read_rows_by_path("scores.next.csv"))
    filled = "path,label\n" + "".join(f"{path},{Path(path).parent.name}\n" for path in suggested_paths)
    Path("scores.next.csv").write_text(filled)
    call_main(score.main, *flags, "scores.next.csv")
    assert Path("scores.next.csv").read_text() == filled
    assert len(read_rows_by_path("scores.next-2.csv").keys() - set(suggested_paths)) == 3


def test_score_flags_only_labeled_outlier_with_keep_1(tiny_timm):
    shutil.copytree("pool/odd", "labeled/_outlier", ignore=lambda _, names: set(names) - {"0.png"})
    call_main(score.main, "--labeled", "labeled", "--unlabeled", "pool", *format_flags(tiny_timm), "--keep", 1)
    flags = {path: row["is_outlier"] for path, row in read_rows_by_path("scores.csv").items()}
    assert {path: flag for path, flag in flags.items() if flag != "False"} == {"pool/odd/0.png": "True"}


def test_score_and_train_reject_only_outlier_labels(tiny_timm, capsys):
    Path("marks.csv").write_text("path,label\npool/odd/0.png,_outlier")
    flags = ["--labeled", "marks.csv", "--unlabeled", "pool", *format_flags(tiny_timm)]
    assert "a class is needed" in capture_cli_error(score.main, capsys, *flags)
    assert "no class" in capture_cli_error(train.main, capsys, *flags)


def test_score_accepts_outlier_labels_for_embeddings():
    rows = np.random.default_rng(0).normal(size=(90, 16)) + 5 * np.eye(16)[np.arange(90) % 3]
    np.save("labeled.npy", rows[:45])
    np.save("pool.npy", rows[45:])
    np.save("labels.npy", ["a", "b", "_outlier"] * 15)
    call_main(score.main, "--labeled", "labeled.npy", "--labels", "labels.npy", "--unlabeled", "pool.npy")
    table = read_csv_rows(Path("scores.csv"))
    assert {row["label"] for row in table} == {"a", "b"}
    assert all(row["is_outlier"] == "True" for row in table if int(row["path"]) % 3 == 2)


def test_train_ask_sets_suggestion_count_without_retraining(tiny_timm, capsys):
    flags = ["--labeled", "labeled", "--unlabeled", "pool", *format_flags(tiny_timm), "--steps", 1]
    run_training(*flags, "--ask", 3, Path("run"))
    assert len(read_rows_by_path("run/next.csv")) == 3
    model_mtime = Path("run/model.safetensors").stat().st_mtime_ns

    run_training(*flags, "--ask", 5, Path("run"))
    assert len(read_rows_by_path("run/next.csv")) == 5
    capsys.readouterr()
    for ask_flags in (["--ask", 5], []):
        run_training(*flags, *ask_flags, Path("run"))
        assert "is finished" in capsys.readouterr().err

    run_training(*flags, "--ask", 0, Path("run"))
    assert not Path("run/next.csv").exists()
    assert Path("run/model.safetensors").stat().st_mtime_ns == model_mtime
    assert "--ask must be" in capture_cli_error(train.main, capsys, *flags, "--ask", -1)

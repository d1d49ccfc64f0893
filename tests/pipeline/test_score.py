"""`sdm-fast score` on embeddings."""

import json

import numpy as np
import pyarrow.parquet
import pytest

from sdm_fast.cli import score
from sdm_fast.openset.estimation import Estimate
from sdm_fast.pipeline import fitting
from tests.report.support import read_report_data
from tests.support import capture_cli_error, read_csv_rows


def make_blobs(count, class_count, seed):
    class_index = np.arange(count) % class_count
    centers = np.random.default_rng(0).normal(size=(6, 24))
    noise = np.random.default_rng(seed).normal(size=(count, 24))
    return (centers[class_index] + 0.5 * noise).astype(np.float32), class_index


@pytest.fixture
def flags(tmp_path):
    pool, _ = make_blobs(300, 6, seed=1)
    labeled, class_index = make_blobs(40, 4, seed=2)
    for name, array in {
        "unlabeled": pool.astype(np.float16),
        "labeled": np.asfortranarray(labeled, float),
        "labels": np.array(list("wxyz"))[class_index],
    }.items():
        np.save(tmp_path / f"{name}.npy", array)
    return [
        f"--output={tmp_path}/s.csv",
        *(f"--{name}={tmp_path}/{name}.npy" for name in ("unlabeled", "labeled", "labels")),
    ]


@pytest.mark.parametrize("with_labels", [True, False])
def test_score_sorts_embeddings_by_inlier_score(tmp_path, flags, with_labels):
    score.main(flags if with_labels else flags[:-1])
    rows = read_csv_rows(tmp_path / "s.csv")
    row_indices = [int(row["path"]) for row in rows]
    assert sorted(row_indices) == list(range(300))
    assert all(index % 6 >= 4 for index in row_indices[200:])
    for row, index in zip(rows[:200], row_indices):
        assert row.get("label") == ("wxyz"[index % 6] if with_labels else None)
    assert f'"row {rows[-1]["path"]}"' in (tmp_path / "s.report.html").read_text()


@pytest.mark.parametrize(
    ("name", "array", "expected_message"),
    [
        ("unlabeled", np.array([[1.0] * 24, [np.nan] * 24]), "row 1 of"),
        ("unlabeled", np.ones((3, 5)), "has 5"),
        ("unlabeled", np.ones((0, 24)), "must hold"),
        ("labeled", np.array([{}]), "save np.array(list(values)) instead"),
        ("labels", np.arange(3), "each of the 40"),
    ],
)
def test_score_rejects_invalid_embeddings(tmp_path, flags, capsys, name, array, expected_message):
    np.save(tmp_path / f"{name}.npy", array)
    assert expected_message in capture_cli_error(score.main, capsys, *flags)


@pytest.mark.parametrize("missing_label", [-1, -1.0, np.nan, "-1"])
def test_score_ignores_rows_without_label(tmp_path, flags, missing_label):
    _, class_index = make_blobs(40, 4, seed=2)
    np.save(tmp_path / "labels.npy", np.array([*class_index[:32], *[missing_label] * 8]))
    score.main(flags)
    assert {float(row["label"]) for row in read_csv_rows(tmp_path / "s.csv")} == {0, 1, 2, 3}
    assert json.loads((tmp_path / "s.summary.json").read_text())["labelled"] == 32


def test_score_writes_flags_and_estimates_to_all_outputs(tmp_path, flags, capsys):
    score.main(flags)
    rows = read_csv_rows(tmp_path / "s.csv")
    summary = json.loads((tmp_path / "s.summary.json").read_text())
    assert list(rows[0]) == ["path", "inlier_score", "label", "confidence", "is_outlier", "group", "predicted_label"]
    assert all(row["label"] == row["predicted_label"] for row in rows)
    assert all(row["is_outlier"] == "True" for row in rows[200:])
    assert sum(row["is_outlier"] == "False" for row in rows[:200]) >= 180
    assert summary["flagged"] == sum(row["is_outlier"] == "True" for row in rows)

    low, high = summary["estimated_outlier_share_interval"]
    assert low <= 1 / 3 <= high
    assert summary["estimated_accuracy"] > 0.9
    assert f"estimated accuracy: {summary['estimated_accuracy']:.0%} (95% interval" in capsys.readouterr().err
    low, high = summary["estimated_accuracy_interval"]
    assert f"{low:.0%} to {high:.0%}" in (tmp_path / "s.report.html").read_text()


@pytest.mark.parametrize("keep", ["0.95", "0.99"])
def test_score_writes_typed_parquet_table(tmp_path, flags, keep):
    for name in ("s.csv", "s.parquet"):
        score.main([*flags, "--keep", keep, "--output", str(tmp_path / name)])
    table = pyarrow.parquet.read_table(tmp_path / "s.parquet")
    assert [str(class_index) for class_index in table.schema.types] == [
        "int64",
        "double",
        "string",
        "double",
        "bool",
        "int64",
        "string",
    ]
    for row, text in zip(table.to_pylist(), read_csv_rows(tmp_path / "s.csv"), strict=True):
        assert (str(row["path"]), row["label"]) == (text["path"], text["label"])
        assert row["is_outlier"] == {"True": True, "False": False, "": None}[text["is_outlier"]]
        assert row["inlier_score"] == pytest.approx(float(text["inlier_score"]))


def score_with_fit_result(monkeypatch, capsys, tmp_path, flags, **overrides):
    """Run `score` with fields of the ``FitResult`` replaced. Return its messages, its summary and its report."""
    fit_head = fitting.fit_open_set_head
    monkeypatch.setattr(fitting, "fit_open_set_head", lambda *arguments: fit_head(*arguments)._replace(**overrides))
    score.main(flags)
    summary = json.loads((tmp_path / "s.summary.json").read_text())
    return capsys.readouterr().err, summary, (tmp_path / "s.report.html").read_text()


def test_score_leads_with_estimated_fraction_sorted_right(monkeypatch, capsys, tmp_path, flags):
    messages, summary, report = score_with_fit_result(
        monkeypatch, capsys, tmp_path, flags, open_set_accuracy=Estimate(0.83, 0.8, 0.86), warnings=("another camera",)
    )
    assert messages[messages.index("estimated") :].startswith("estimated fraction sorted right: 83% (95% interval: 80%")
    assert next(iter(summary.items())) == ("estimated_sorted_right", 0.83)
    overview = read_report_data(tmp_path / "s.report.html")["state"]["overview"]
    assert (overview["metrics"][0]["caption"], overview["metrics"][0]["value"]) == ("Sorted right, estimated", "83%")
    assert summary["warnings"] == ["another camera"]
    assert "another camera" in overview["notes"] and "another camera" in report


def test_score_shows_no_number_for_uninformative_estimates(monkeypatch, capsys, tmp_path, flags):
    estimates = dict.fromkeys(("open_set_accuracy", "accuracy", "outlier_fraction"), Estimate(0.52, 0.01, 0.99))
    messages, summary, report = score_with_fit_result(monkeypatch, capsys, tmp_path, flags, **estimates)
    for text in (messages, report):
        assert "too few labels to estimate the fraction sorted right or the accuracy or the outlier share" in text
        assert "52%" not in text
    for key in ("estimated_sorted_right", "estimated_accuracy", "estimated_outlier_share"):
        assert (summary[key], summary[f"{key}_interval"]) == (None, [0.01, 0.99])


@pytest.mark.parametrize("expected_recall", [0.8, 0.95])
def test_score_states_recall_that_is_below_keep(monkeypatch, capsys, tmp_path, flags, expected_recall):
    messages, summary, report = score_with_fit_result(
        monkeypatch, capsys, tmp_path, flags, expected_recall=expected_recall
    )
    assert summary["expected_recall"] == expected_recall
    for text in (messages, report):
        assert (f"is expected to keep {expected_recall:.0%}" in text) == (expected_recall < 0.95)


def test_score_leaves_is_outlier_empty_without_threshold(tmp_path, flags, capsys):
    np.save(tmp_path / "labeled.npy", np.load(tmp_path / "labeled.npy")[:1])
    score.main(flags[:-1])
    assert {row["is_outlier"] for row in read_csv_rows(tmp_path / "s.csv")} == {""}
    assert "too few labeled images to set an outlier threshold" in capsys.readouterr().err


def test_score_flags_nothing_with_keep_1(tmp_path, flags):
    score.main([*flags, "--keep", "1"])
    assert {row["is_outlier"] for row in read_csv_rows(tmp_path / "s.csv")} == {"False"}


@pytest.mark.parametrize(
    ("extra_flags", "expected_message"),
    [(["--keep", "95"], "--keep must be"), (["--test", "."], "for images"), (["--save", "run"], "for images")],
)
def test_score_rejects_invalid_options(flags, capsys, extra_flags, expected_message):
    assert expected_message in capture_cli_error(score.main, capsys, *flags, *extra_flags)

"""`score` and `predict` under torchrun: two real processes on gloo, on loopback."""

import os
import signal
import sys
import time

import pytest

from sdm_fast.cli import predict, score
from sdm_fast.data.cache.paths import get_store_directory
from tests.support import (
    call_main,
    format_flags,
    get_worker_pids,
    make_training_flags,
    read_csv_rows,
    start_torchrun,
    write_class_directories,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def assert_same_table(first, second):
    rows, expected = (sorted(read_csv_rows(path), key=lambda row: row["path"]) for path in (first, second))
    assert len(rows) == len(expected)
    for row, other in zip(rows, expected):
        assert (row["path"], row["label"]) == (other["path"], other["label"])
        assert float(row["inlier_score"]) == pytest.approx(float(other["inlier_score"]), abs=0.01)
    assert first.with_suffix(".skipped.csv").read_text() == second.with_suffix(".skipped.csv").read_text()


def test_score_and_predict_on_two_ranks_match_one_and_recover_from_killed_rank(tmp_path, tiny_timm, monkeypatch):
    flags = [*make_training_flags(tmp_path)[:4], *format_flags(tiny_timm), "--precision", "fp32"]
    write_class_directories(tmp_path / "pool", ["more"], 300, seed=9)
    for name in ("0.jpg", "1.jpg", "2.jpg"):
        (tmp_path / "pool/bee" / name).write_text(f"no image {name}")
    run = tmp_path / "run"
    predict_arguments = [run, tmp_path / "pool", tmp_path / "test", "--precision", "fp32"]

    def use_cache(name):
        monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / name))

    use_cache("alone")
    call_main(score.main, *flags, "--output", tmp_path / "one.csv", "--save", run)
    call_main(predict.main, *predict_arguments, "--output", tmp_path / "one-predicted.csv")

    use_cache("together")
    assert start_torchrun("sdm_fast.score", *flags, "--output", tmp_path / "two.csv").wait(200) == 0
    assert_same_table(tmp_path / "two.csv", tmp_path / "one.csv")
    assert (
        start_torchrun("sdm_fast.predict", *predict_arguments, "--output", tmp_path / "two-predicted.csv").wait(200)
        == 0
    )
    assert_same_table(tmp_path / "two-predicted.csv", tmp_path / "one-predicted.csv")
    paths = [[row["path"] for row in read_csv_rows(tmp_path / f"{count}-predicted.csv")] for count in ("one", "two")]
    assert paths[0] == paths[1]

    use_cache("broken")
    with start_torchrun("sdm_fast.score", *flags, "--output", tmp_path / "again.csv") as launcher:
        while not list(get_store_directory().glob("features-*.index")):
            assert launcher.poll() is None
            time.sleep(0.005)
        os.kill(get_worker_pids(launcher)[-1], signal.SIGKILL)
    assert launcher.returncode != 0
    call_main(score.main, *flags, "--output", tmp_path / "again.csv")
    assert_same_table(tmp_path / "again.csv", tmp_path / "one.csv")

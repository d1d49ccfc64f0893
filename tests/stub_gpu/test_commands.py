"""`score`, `predict` and `train` on the stub GPU give the same results as on the CPU."""

import numpy as np
import pytest
import torch

from sdm_fast import Predictor
from sdm_fast.cli import predict, score
from sdm_fast.ops import kernel_check
from tests.engine.support import forbid_training
from tests.stub_gpu.support import GPU, pop_checked_events
from tests.support import call_main, format_flags, override_fp32_precision, read_csv_rows, remove_flag, run_training

INLIER_COUNT = 45  # Sorted by path, the pool starts with this many images of the known classes.


def get_flag_value(flags, name):
    return flags[flags.index(name) + 1]


def read_labels_and_scores(csv_path):
    rows = sorted(read_csv_rows(csv_path), key=lambda row: row["path"])
    return [row["label"] for row in rows], np.array([float(row["inlier_score"]) for row in rows])


def has_gpu_events():
    return bool(pop_checked_events())


def test_score_and_predict_match_cpu(training_flags, tiny_timm, tmp_path):
    pool = get_flag_value(training_flags, "--unlabeled")
    inputs = ["--labeled", get_flag_value(training_flags, "--labeled"), "--unlabeled", pool, *format_flags(tiny_timm)]
    results = {}
    for device, precision in [("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "auto")]:
        output_directory = tmp_path / f"{device}-{precision}"
        output_directory.mkdir()
        device_flags = ["--device", device, "--precision", precision]
        scores_path = output_directory / "scores.csv"
        predictions_path = output_directory / "predictions.csv"
        run_directory = output_directory / "run"
        call_main(score.main, *inputs, *device_flags, "--output", scores_path, "--save", run_directory)
        assert has_gpu_events() == (device == "cuda")
        call_main(predict.main, run_directory, pool, *device_flags, "--output", predictions_path)
        assert has_gpu_events() == (device == "cuda")
        results[device, precision] = [read_labels_and_scores(path) for path in (scores_path, predictions_path)]

    for (labels, scores), (cpu_labels, cpu_scores) in zip(results["cuda", "fp32"], results["cpu", "fp32"]):
        assert labels == cpu_labels
        np.testing.assert_allclose(scores, cpu_scores, atol=1e-2)
    # Half precision reorders nearly tied scores.
    for (labels, _), (cpu_labels, _) in zip(results["cuda", "auto"], results["cpu", "fp32"]):
        assert labels[:INLIER_COUNT] == cpu_labels[:INLIER_COUNT]


@pytest.mark.parametrize("method", ["tune", "mtcf"])
def test_train_with_pretrained_backbone_runs_on_gpu_and_cpu(monkeypatch, training_flags, tiny_timm, tmp_path, method):
    flags = [*remove_flag(training_flags, "--device"), *format_flags(tiny_timm), "--method", method, "--steps", 6]
    metrics = run_training(*flags, tmp_path)
    assert has_gpu_events()
    assert metrics["accuracy"] > 0.9
    forbid_training(monkeypatch)
    assert run_training(*flags, tmp_path) == metrics
    pool = get_flag_value(training_flags, "--unlabeled")
    gpu_predictions, cpu_predictions = (Predictor(tmp_path, device).predict(pool) for device in ("cuda", "cpu"))
    expected_labels = [row.label for row in cpu_predictions[:INLIER_COUNT]]
    assert [row.label for row in gpu_predictions[:INLIER_COUNT]] == expected_labels


def test_train_and_predictor_support_fp32_precision_settings(training_flags, tmp_path):
    with (
        override_fp32_precision(torch.backends.cuda.matmul, "tf32"),
        override_fp32_precision(torch.backends.cudnn.conv, "ieee"),
    ):
        assert kernel_check.is_matmul_precision_reduced(GPU)
        run_training(*remove_flag(training_flags, "--device"), "--method", "dsa", "--steps", 5, tmp_path)
        assert len(Predictor(tmp_path, "cuda").predict(get_flag_value(training_flags, "--unlabeled"))) == 60
    assert not kernel_check.is_matmul_precision_reduced(GPU)

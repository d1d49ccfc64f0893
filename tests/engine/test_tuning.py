"""Fine-tuning a pretrained backbone: the default method, regression detection, and head initialization."""

import os
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from sdm_fast import InputError, Predictor
from sdm_fast.cli import train
from sdm_fast.config import Config
from sdm_fast.engine import finalizer
from sdm_fast.engine.regression import detect_regression
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.models.token_dropping import enable_token_dropping
from sdm_fast.openset import FitResult, HeadConfig, OpenSetPredictions, OutOfFoldPredictions
from sdm_fast.pipeline.fitting import FrozenFeatureFit
from sdm_fast.runs import checkpoint, logs
from sdm_fast.runs.defaults import resolve_settings
from tests.engine.support import PAPER_METHODS, make_step, patch_before_step
from tests.support import (
    assert_same_weights,
    capture_cli_error,
    load_checkpoint_tensors,
    make_training_flags,
    read_csv_rows,
    run_training,
    write_class_directories,
)

IMAGE_SIZES = {"test_vit": 160, "test_resnet": 32}
parametrize_networks = pytest.mark.parametrize("network", IMAGE_SIZES)


@pytest.fixture
def flags(training_flags, tmp_path, network):
    """Return the flags of a short run on a tiny backbone, whose random weights are in a local file."""
    file = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model(network).state_dict(), file)
    return [*training_flags, "--arch", f"timm/{network}", "--weights", file, "--image-size", IMAGE_SIZES[network]]


@pytest.fixture
def network():
    return "test_resnet"


def find_changed_weights(tmp_path):
    """Return the names of the backbone tensors that differ between the run's model and the pretrained weights."""
    pretrained = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    saved = checkpoint.load_tensor_file(tmp_path / "run/model.safetensors").tensors
    names = [name for name in pretrained if f"backbone.network.{name}" in saved]
    assert names
    return {name for name in names if not torch.equal(pretrained[name], saved[f"backbone.network.{name}"])}


def test_tune_is_default_only_for_pretrained_backbone_on_user_images():
    user_data_settings = resolve_settings(Config(), own_images=True)
    assert (user_data_settings.method, user_data_settings.optimizer, user_data_settings.image_size) == (
        "tune",
        "adamw",
        224,
    )
    assert resolve_settings(Config(arch="small"), own_images=True).method == "sdm"
    assert resolve_settings(Config(dataset="cifar10", arch="timm/test_vit")).method == "sdm"
    preset = resolve_settings(Config(dataset="cifar10"))
    assert (preset.optimizer, preset.warm_up_share, preset.lr) == ("sgd", 0, 0.03)
    with pytest.raises(InputError, match="needs a pretrained backbone"):
        resolve_settings(Config(method="tune"))


@parametrize_networks
def test_tune_trains_last_layers_and_holds_out_no_labels(flags, tmp_path, monkeypatch, network):
    monkeypatch.setattr(finalizer, "detect_regression", lambda *_: None)
    metrics = run_training(*flags, tmp_path / "run")
    assert metrics["calibration_images"] == 0
    assert metrics["threshold"] is not None
    assert min(metrics["accuracy"], metrics["auroc"], metrics["estimated_accuracy"]) > 0.9
    assert "fall_back" not in metrics

    names = [name for name, _ in timm.create_model(network, num_classes=0).named_parameters()]
    changed = find_changed_weights(tmp_path)
    assert names[-1] in changed
    assert not changed & set(names[: len(names) // 2])


@parametrize_networks
def test_tune_table_matches_saved_model_and_embeds_each_image_at_most_twice(
    flags, training_flags, tmp_path, monkeypatch
):
    counts = []
    forward = InferenceBackbone.forward
    monkeypatch.setattr(InferenceBackbone, "forward", lambda self, x: counts.append(len(x)) or forward(self, x))
    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "cache"))
    run_training(*flags, tmp_path / "run")
    labeled, pool, test = 60, 60, 40
    assert sum(counts) == 2 * (labeled + pool) + test

    table = {row["path"]: row for row in read_csv_rows(tmp_path / "run/predictions.csv")}
    for row in Predictor(tmp_path / "run").predict(training_flags[3]):
        assert row.label == table[row.path]["label"]
        assert row.inlier_score == pytest.approx(float(table[row.path]["inlier_score"]), abs=0.02)


def test_checkpoint_stores_each_frozen_parameter_once(flags, tmp_path):
    run_training(*flags, tmp_path / "run")
    keys = load_checkpoint_tensors(tmp_path / "run")
    assert [key for key in keys if key.endswith("network.conv1.0.weight")] == ["model.backbone.network.conv1.0.weight"]
    assert sum(key.endswith("network.layer4.0.conv2.weight") for key in keys) == 3


@pytest.mark.parametrize("network", ["test_resnet", pytest.param("test_vit", marks=pytest.mark.slow)])
def test_tune_resumes_exactly_without_pretrained_weights(flags, tmp_path, monkeypatch):
    uninterrupted = run_training(*flags, "--eval-every", 5, tmp_path / "uninterrupted")
    assert [record["step"] for record in logs.read_log(tmp_path / "uninterrupted/log.jsonl") if "auroc" in record] == [
        5,
        10,
        12,
    ]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 6, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        run_training(*flags, tmp_path / "interrupted")
    (tmp_path / "weights.safetensors").unlink()
    assert run_training(*flags, tmp_path / "interrupted")["threshold"] == uninterrupted["threshold"]
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_tune_falls_back_to_pretrained_backbone_after_regression(flags, tmp_path, monkeypatch, capsys):
    def zero_weights(step):
        for group, ema_weights in zip(step.optimizer.groups, step.ema.flat_weights):
            group.flat_weights.zero_()
            ema_weights.zero_()

    patch_before_step(monkeypatch, 11, zero_weights)
    metrics = run_training(*flags, tmp_path / "run")
    assert "the cross-validated accuracy fell from" in metrics["fall_back"]
    assert metrics["fall_back"] in capsys.readouterr().err
    assert "fine-tuning did not help" in (tmp_path / "run/report.html").read_text()
    assert not find_changed_weights(tmp_path)
    assert metrics["accuracy"] > 0.9


def test_tune_subsamples_large_pool_for_training_and_predicts_all_of_it(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(HeadConfig, "get_max_pool_nodes", lambda *_: 25)
    run_training(*flags, tmp_path / "run")
    assert len(load_checkpoint_tensors(tmp_path / "run")["model.smoothed_embeddings"]) == 25
    assert len(read_csv_rows(tmp_path / "run/predictions.csv")) == 60


def test_tune_gives_duplicates_of_labeled_images_zero_soft_labels(flags, training_flags, tmp_path):
    pool = shutil.copytree(training_flags[1], tmp_path / "copies")
    run_training(*flags, "--unlabeled", pool, tmp_path / "run")
    assert not load_checkpoint_tensors(tmp_path / "run")["model.soft_labels"].any()


def test_tune_warns_of_lower_recall_with_two_labels_per_class(flags, tmp_path, capsys):
    metrics = run_training(*flags, *make_training_flags(tmp_path, labeled_count=2)[:6], tmp_path / "run")
    assert metrics["threshold"] is not None
    assert "needs at least 19 distinct" in capsys.readouterr().err


def test_tune_sets_no_threshold_with_one_label_per_class(flags, tmp_path, capsys):
    metrics = run_training(*flags, *make_training_flags(tmp_path, labeled_count=1)[:6], tmp_path / "run")
    assert metrics["threshold"] is None
    assert "label two distinct images of a class" in capsys.readouterr().err


def test_tune_accepts_pool_of_one_image(flags, tmp_path):
    run_training(*flags, "--unlabeled", write_class_directories(tmp_path / "pool", ["odd"], 1), tmp_path / "run")
    assert len(read_csv_rows(tmp_path / "run/predictions.csv")) == 1


def test_tune_rejects_fully_frozen_backbone(flags, tmp_path, capsys):
    assert "nothing to train" in capture_cli_error(
        train.main, capsys, *flags, "--frozen-share", 1, "--out", tmp_path / "run"
    )


def test_tune_batch_has_no_labeled_images():
    step = make_step(method="tune")
    batch = step.loader(torch.tensor(0))
    assert (len(batch.labels), len(batch.images), len(batch.pool_indices)) == (0, 4, 4)


def test_token_dropping_applies_only_in_training_mode():
    network = timm.create_model("test_vit", num_classes=0).eval()
    images = torch.randn(2, 3, 160, 160)
    expected = network.forward_features(images)
    enable_token_dropping(network)
    assert torch.equal(network.forward_features(images), expected)
    assert network.train().forward_features(images).shape[1] == 1 + 100 // 2


@pytest.mark.parametrize(
    "method",
    [name if name in ("sdm", "openmatch") else pytest.param(name, marks=pytest.mark.slow) for name in PAPER_METHODS],
)
def test_paper_methods_keep_accuracy_of_head_initialization(flags, tmp_path, method):
    metrics = run_training(*flags, "--method", method, tmp_path / "run")
    assert (
        checkpoint.load_tensor_file(tmp_path / "run/model.safetensors").header.model_spec.settings.optimizer == "adamw"
    )
    assert metrics["accuracy"] > 0.9


LABELS = np.arange(60) % 2
BASELINE_SCORES = np.linspace(0.4, 0.8, 60)


def make_fit(error_indices=(), scores=BASELINE_SCORES):
    """Return a fit with these out-of-fold scores, which misclassifies the images at ``error_indices``."""
    predicted = LABELS.copy()
    predicted[list(error_indices)] ^= 1
    fit_result = FitResult(None, None, None, None, OutOfFoldPredictions(np.eye(2)[predicted], scores))
    return FrozenFeatureFit(None, None, fit_result, OpenSetPredictions(None, None, np.linspace(0, 1, 1000), None))


@pytest.mark.parametrize(
    ("after", "expected_message"),
    [
        (make_fit(), None),
        (make_fit(error_indices=[0]), None),
        (make_fit(scores=BASELINE_SCORES[::-1] - 0.01), None),
        (make_fit(error_indices=range(6), scores=BASELINE_SCORES + 0.1), "accuracy fell from 100.0% to 90.0%"),
        (make_fit(scores=BASELINE_SCORES - 0.1), "outscores fell from 60.0% to 50.0%"),
        (make_fit(error_indices=[0], scores=BASELINE_SCORES[::-1] - 0.01), "98.3%, and the fraction"),
    ],
)
def test_detect_regression_requires_one_significant_drop_or_two_drops(after, expected_message):
    regression = detect_regression(make_fit(), after, LABELS)
    assert regression is None if expected_message is None else expected_message in regression

"""Fine-tuning of the default backbone on cached activations, with tiny networks that also run in int8."""

import os
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from timm.models.vision_transformer import Block

from sdm_fast import Predictor
from sdm_fast.config import Config
from sdm_fast.config.options import DEFAULT_BACKBONE
from sdm_fast.data.datasets import ImageDataset
from sdm_fast.engine import finalizer
from sdm_fast.engine.activation_cache import ActivationCache
from sdm_fast.engine.distillation import build_teacher_features, compute_distillation_targets, compute_teacher_targets
from sdm_fast.methods.activations import get_tuned_network
from sdm_fast.methods.attention_tune import compute_class_token
from sdm_fast.models import build_backbone, catalog
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.ops import int8_transformer
from sdm_fast.pipeline.feature_cache import extract_pixel_features
from sdm_fast.pipeline.fitting import fit_head
from sdm_fast.runs.defaults import resolve_settings
from sdm_fast.runs.logs import read_log
from tests.engine.support import patch_before_step
from tests.models.support import install_tiny_default_backbone
from tests.support import (
    assert_same_weights,
    load_checkpoint_tensors,
    read_csv_rows,
    remove_flag,
    run_training,
    write_class_directories,
)

CLIP_PREFIX = "backbone.network.towers.0.network."


@pytest.fixture
def weights(monkeypatch, tmp_path):
    """Install tiny networks with one attention head of 64 channels, as int8 needs, and serve them as pinned files."""
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda _, **options: create_model("test_vit", num_heads=1, **options))
    directory = install_tiny_default_backbone(monkeypatch, tmp_path / "weights")
    monkeypatch.setattr(catalog, "fetch_weights", lambda network: directory / network.file_name)
    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "cache"))
    return directory


@pytest.fixture
def flags(training_flags, weights):
    return [*training_flags, "--arch", DEFAULT_BACKBONE, "--image-size", 32]


def count_forward_images(monkeypatch):
    counts = []
    forward = InferenceBackbone.forward
    monkeypatch.setattr(InferenceBackbone, "forward", lambda self, x: counts.append(len(x)) or forward(self, x))
    return counts


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"method": "tune", "steps": 500}, True),
        ({"frozen_share": 0.5}, False),
        ({"method": "sdm"}, False),
        ({"arch": "timm/test_vit"}, False),
    ],
)
def test_resolve_settings_caches_activations_only_for_default_backbone_and_layers(options, expected):
    assert resolve_settings(Config(**options), own_images=True).caches_activations == expected


@pytest.mark.parametrize("layer_scale", [None, 0.5])
def test_compute_class_token_matches_timm_block_on_repeated_tokens(layer_scale):
    torch.manual_seed(0)
    block = Block(24, num_heads=3, qkv_bias=True, init_values=layer_scale).double()
    parameters = [torch.nn.init.normal_(parameter, std=0.3) for parameter in block.parameters()]
    tokens = torch.randn(2, 5, 24, dtype=torch.float64)
    sizes = torch.tensor([1, 3, 1, 2, 4])
    expected = block(tokens.repeat_interleave(sizes, 1))[:, 0]
    actual = compute_class_token(block, tokens, sizes.double().expand(2, -1))
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.square().sum(), parameters) for output in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.int8, 0), (torch.int16, 1e-5), (torch.float32, 1e-5), (torch.bfloat16, 1e-2)]
)
def test_activation_cache_stores_features_of_whole_forward_pass(weights, monkeypatch, dtype, tolerance):
    if dtype == torch.int8 and int8_transformer.select_instruction_set() is None:
        pytest.skip("this CPU has no int8 kernels")
    image_size = 128  # 64 patches, which int8 inference merges
    decoder = resolve_settings(Config(image_size=image_size), own_images=True).decoding
    pixels = np.random.default_rng(0).integers(256, size=(9, image_size, image_size, 3), dtype=np.uint8)
    images = ImageDataset.from_array(pixels, np.zeros(9))
    backbone = build_backbone(DEFAULT_BACKBONE, 3, image_size)
    cache = ActivationCache(InferenceBackbone(backbone, dtype), decoder)
    frozen_features, _ = cache.load_features_and_patch_means(images)

    torch.nn.init.normal_(get_tuned_network(backbone).blocks[-1].attn.qkv.weight, std=0.2)
    tuned = InferenceBackbone(backbone, dtype)
    expected = tuned.embed_batches([pixels])
    assert np.abs(expected - frozen_features).max() > 0.02
    counts = count_forward_images(monkeypatch)
    cache.store_features(tuned, images)
    np.testing.assert_allclose(extract_pixel_features(tuned, images, decoder), expected, rtol=0, atol=tolerance)
    assert not counts


def test_compute_teacher_targets_rotates_teacher_toward_student():
    generator = np.random.default_rng(0)
    labels = np.arange(90) % 3
    features, patch_means = (np.eye(3, dim)[labels] + generator.normal(0, 0.3, (90, dim)) for dim in (8, 12))
    feature_sets, mean_sets = (np.split(values.astype(np.float32), [15]) for values in (features, 50 * patch_means))
    teacher_sets = build_teacher_features(feature_sets, mean_sets)
    variances = np.concatenate(teacher_sets).var(0)
    assert variances[:8].sum() == pytest.approx(variances[8:].sum(), rel=1e-4)

    student, teacher = (
        fit_head(labeled, labels[:15], pool, 0.9, torch.device("cpu")) for labeled, pool in (feature_sets, teacher_sets)
    )
    own_targets = compute_distillation_targets(student).smoothed_embeddings
    torch.testing.assert_close(compute_teacher_targets(student, student).smoothed_embeddings, own_targets)
    assert (compute_teacher_targets(student, teacher).smoothed_embeddings * own_targets).sum(1).mean() > 0.7


def test_attention_tune_trains_last_attention_with_one_forward_pass_per_image(
    flags, training_flags, weights, tmp_path, monkeypatch
):
    monkeypatch.setattr(finalizer, "detect_regression", lambda *_: None)
    counts = count_forward_images(monkeypatch)
    metrics = run_training(*flags, "--steps", 20, "--log-every", 10, "--lr", 1e-4, tmp_path / "run")
    labeled, pool, test, probe = 60, 60, 40, 1
    assert sum(counts) == labeled + pool + test + probe
    assert metrics["accuracy"] > 0.9
    first_loss, last_loss = (record["loss"] for record in read_log(tmp_path / "run/log.jsonl") if "loss" in record)
    assert last_loss < first_loss

    saved = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    pretrained = build_backbone(DEFAULT_BACKBONE, 3, 32).state_dict(prefix="backbone.")
    changed = {key.rpartition(".")[0] for key, tensor in pretrained.items() if not torch.equal(tensor, saved[key])}
    last_block = [f"blocks.5.{name}" for name in ("norm1", "attn.qkv", "attn.proj", "norm2")]
    assert changed == {CLIP_PREFIX + name for name in (*last_block, "norm", "head")}

    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "empty-cache"))
    table = {row["path"]: row for row in read_csv_rows(tmp_path / "run/predictions.csv")}
    for row in Predictor(tmp_path / "run").predict(training_flags[3]):
        assert row.label == table[row.path]["label"]
        assert row.inlier_score == pytest.approx(float(table[row.path]["inlier_score"]), abs=0.02)


@pytest.mark.parametrize("is_pinned", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_attention_tune_resumes_exactly_without_cache(flags, weights, tmp_path, monkeypatch, is_pinned):
    flags = [*remove_flag(flags, "--test"), *([] if is_pinned else ["--weights", weights])]
    uninterrupted = run_training(*flags, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 6, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        run_training(*flags, tmp_path / "interrupted")
    keys = load_checkpoint_tensors(tmp_path / "interrupted")
    assert sum(key.endswith("towers.0.network.pos_embed") for key in keys) == (0 if is_pinned else 1)

    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "empty-cache"))
    if not is_pinned:
        shutil.rmtree(weights)
    assert run_training(*flags, tmp_path / "interrupted")["threshold"] == uninterrupted["threshold"]
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_attention_tune_accepts_pool_of_one_image(flags, tmp_path):
    run_training(*flags, "--unlabeled", write_class_directories(tmp_path / "pool", ["odd"], 1), tmp_path / "run")
    assert len(read_csv_rows(tmp_path / "run/predictions.csv")) == 1


def test_tune_trains_both_towers_on_pixels_with_frozen_share(flags, tmp_path):
    run_training(*flags, "--frozen-share", 0.8, "--steps", 2, tmp_path / "run")
    keys = load_checkpoint_tensors(tmp_path / "run")
    for tower_index in range(2):
        assert f"ema.backbone.network.towers.{tower_index}.network.blocks.5.mlp.fc1.weight" in keys

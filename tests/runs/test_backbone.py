"""A run saves its backbone whole, rebuilds it identically or stops, and exports it."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch

from sdm_fast import InputError, Predictor, embed
from sdm_fast.cli import export, score, train
from sdm_fast.config.options import DEFAULT_BACKBONE
from sdm_fast.engine import finalizer
from sdm_fast.models import build_backbone, catalog, timm_networks
from sdm_fast.models.signature import compute_signature
from sdm_fast.pipeline import onnx_export
from sdm_fast.runs.checkpoint import load_tensor_file
from tests.engine.support import PAPER_METHODS
from tests.models.support import TINY_TOWER_NAMES, install_tiny_default_backbone
from tests.support import (
    call_main,
    capture_cli_error,
    make_training_flags,
    mark_slow_except,
    read_csv_rows,
    remove_flag,
    run_training,
    write_class_directories,
)


@pytest.fixture
def joined_flags(training_flags, tmp_path, monkeypatch):
    """Return the flags of a short run on the default backbone, whose tiny weights replace the download."""
    weights = install_tiny_default_backbone(monkeypatch, tmp_path / "weights")
    monkeypatch.setattr(catalog, "fetch_weights", lambda network: weights / network.file_name)
    return [*remove_flag(training_flags, "--arch"), "--image-size", 64]


def save_scored_run(directory, name, image_size):
    """Run `score --save` on the timm model ``name``, with random weights. Return the options of its backbone."""
    state = timm.create_model(name).state_dict()
    for key, tensor in state.items():
        if key.endswith("running_var"):
            tensor.fill_(1e-3)  # A small variance makes the epsilon matter.
            state[key.replace("running_var", "weight")].fill_(0.03)
            state[key.replace("running_var", "bias")].fill_(0.1)
        elif key.endswith("attention_biases"):  # LeViT caches these in evaluation mode.
            tensor.normal_(std=3)
    weights = directory / "weights.safetensors"
    safetensors.torch.save_file(state, weights)
    sources = ["--labeled", write_class_directories(directory / "labeled", ["ant", "bee"], 2)]
    sources += ["--unlabeled", write_class_directories(directory / "pool", ["ant", "bee"], 1, seed=1)]
    backbone = ["--arch", f"timm/{name}", "--weights", weights, "--image-size", image_size]
    call_main(score.main, *sources, *backbone, "--output", directory / "scores.csv", "--save", directory / "run")
    return {"arch": f"timm/{name}", "weights": weights, "image_size": image_size}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param((), id="last attention"),
        pytest.param(("--frozen-share", 0.667), id="each tower", marks=pytest.mark.slow),
    ],
)
def test_tune_trains_selected_layers_and_export_matches_predictor(
    joined_flags, training_flags, tmp_path, monkeypatch, options
):
    monkeypatch.setattr(finalizer, "detect_regression", lambda *_: None)
    assert run_training(*joined_flags, *options, tmp_path / "run")["accuracy"] > 0.9
    saved = load_tensor_file(tmp_path / "run/model.safetensors").tensors
    for index, tower in enumerate(catalog.NAMED_BACKBONES[DEFAULT_BACKBONE]):
        pretrained = safetensors.torch.load_file(tmp_path / "weights" / tower.network.file_name)
        last_block = len(timm.create_model(TINY_TOWER_NAMES[index]).blocks) - 1
        for block, expected_unchanged in ((0, True), (last_block, not options)):
            key = f"blocks.{block}.mlp.fc1.weight"
            tuned = saved[f"backbone.network.towers.{index}.network.{key}"]
            assert torch.equal(tuned, pretrained[key]) == expected_unchanged, (index, key)
        key = f"blocks.{last_block}.attn.proj.weight"
        tuned = saved[f"backbone.network.towers.{index}.network.{key}"]
        assert torch.equal(tuned, pretrained[key]) == (index > 0 and not options), index

    # The run needs neither the weight files nor the current weights of the towers.
    monkeypatch.setattr(catalog, "fetch_weights", None)
    reweighted = tuple(tower._replace(weight=0.5) for tower in catalog.NAMED_BACKBONES[DEFAULT_BACKBONE])
    monkeypatch.setitem(catalog.NAMED_BACKBONES, DEFAULT_BACKBONE, reweighted)
    predictor = Predictor(tmp_path / "run", precision="fp32")
    rows = predictor.predict(training_flags[5])

    call_main(export.main, tmp_path / "run")
    session = onnxruntime.InferenceSession(tmp_path / "run/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["resize_mode"]) == "whole_frame"
    pixels = predictor.decoder.decode_files([row.path for row in rows]).pixels
    probabilities, scores, flags = session.run(None, {"images": pixels})
    np.testing.assert_allclose(probabilities.max(1), [row.confidence for row in rows], atol=1e-3)
    np.testing.assert_allclose(scores, [row.inlier_score for row in rows], atol=1e-3)
    assert flags.tolist() == [row.is_outlier for row in rows]

    for name in ("model.safetensors", "model.onnx"):
        content = (tmp_path / "run" / name).read_bytes()
        for directory_name in (tmp_path.name, training_flags[1].parent.name + "/", "site-packages"):
            assert directory_name.encode() not in content, name


@pytest.mark.parametrize("method", mark_slow_except(PAPER_METHODS, "sdm-bank", "t2t"))
def test_paper_methods_train_on_default_backbone(joined_flags, tmp_path, method):
    metrics = run_training(*joined_flags, "--method", method, "--steps", 4, "--image-size", 32, tmp_path / "run")
    assert metrics["accuracy"] > 0.9


@pytest.mark.parametrize(("name", "image_size"), [("fbnetc_100", 32), ("levit_128s", 128)])
def test_predictor_rebuilds_backbone_that_score_used(tmp_path, name, image_size):
    options = save_scored_run(tmp_path, name, image_size)
    predictor = Predictor(tmp_path / "run", precision="fp32")
    pixels = np.random.default_rng(0).integers(256, size=(2, image_size, image_size, 3), dtype=np.uint8)
    expected = embed(pixels, precision="fp32", **options)
    error = np.linalg.norm(predictor.model.backbone.embed_batches([pixels]) - expected) / np.linalg.norm(expected)
    assert error < 1e-4


def test_predictor_rejects_backbone_that_timm_builds_differently(tmp_path, monkeypatch):
    save_scored_run(tmp_path, "fbnetc_100", 32)
    monkeypatch.delitem(timm_networks._PRETRAINED_OPTIONS, "fbnetc_100")
    with pytest.raises(InputError, match="computes different features than when it was saved"):
        Predictor(tmp_path / "run")


def test_build_backbone_takes_tag_and_normalization_from_signature():
    signature = compute_signature(build_backbone("timm/resnet18.tv_in1k", 3, 32, pretrained=False), 32)
    signature.mean[:] = [0.1, 0.2, 0.3]
    backbone = build_backbone("timm/resnet18", 3, 32, pretrained=False, signature=signature)
    assert (backbone.network.pretrained_cfg["tag"], backbone.mean) == ("tv_in1k", (0.1, 0.2, 0.3))
    assert timm_networks.apply_tag("resnet18", "hf-hub:other/model") == "resnet18"


def test_export_omits_is_outlier_without_threshold_and_train_removes_stale_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = make_training_flags(Path(), labeled_count=3)
    assert run_training(*flags, Path("run"))["threshold"] is None
    call_main(export.main, "run")
    assert "no is_outlier output" in capsys.readouterr().err
    outputs = onnxruntime.InferenceSession("run/model.onnx").get_outputs()
    assert [output.name for output in outputs] == ["probabilities", "inlier_score"]

    for name in ("model.safetensors", "checkpoint.safetensors"):
        Path("run", name).unlink()
    monkeypatch.setattr("sdm_fast.engine.training.finalize_run", lambda *_: {})
    call_main(train.main, *flags, "--out", "run")
    assert not Path("run/model.onnx").exists()


def test_export_refuses_model_above_onnx_size_limit_before_loading(tmp_path, capsys):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(onnx_export._MAX_MODEL_BYTES + 1)  # a sparse file
    assert re.search("has 2.10 GB.*one ONNX file", capture_cli_error(export.main, capsys, tmp_path))


def test_train_with_keep_1_holds_out_no_labels_and_flags_nothing(training_flags, tmp_path, capsys):
    metrics = run_training(*training_flags, "--keep", 1, tmp_path / "run")
    assert (metrics["calibration_images"], metrics["known_kept"], metrics["outliers_flagged"]) == (0, 1, 0)
    assert {row["is_outlier"] for row in read_csv_rows(tmp_path / "run/predictions.csv")} == {"False"}
    assert "too few labeled" not in capsys.readouterr().err
    assert run_training("--dataset", "digits", "--steps", 1, "--keep", 1, tmp_path / "preset")["known_kept"] == 1

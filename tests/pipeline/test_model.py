"""Load a saved model of the default backbone."""

import numpy as np
import timm
import torch

from sdm_fast.cli import score
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.pipeline import model as model_loading
from tests.models.test_int8_network import generate_images, pytestmark, weights  # noqa: F401 (a mark and a fixture)
from tests.support import call_main, write_class_directories

CPU = torch.device("cpu")


def test_load_model_restores_int8_backbone_without_timm(tmp_path, monkeypatch):
    images = write_class_directories(tmp_path / "images", ["ant", "bee"], 3)
    outputs = ["--output", tmp_path / "scores.csv", "--save", tmp_path / "run"]
    monkeypatch.setenv("SDM_FAST_CACHE", str(tmp_path / "cache"))
    call_main(score.main, "--labeled", images, "--unlabeled", images, "--image-size", 64, "--device", "cpu", *outputs)
    expected_model, _ = model_loading.load_float32_model(tmp_path / "run", CPU)
    expected_model.backbone = InferenceBackbone(expected_model.backbone, torch.int8)

    monkeypatch.delattr(timm, "create_model")
    model, _ = model_loading.load_model(tmp_path / "run", CPU)
    batches = [generate_images(3, 64)]
    actual, expected = (model_loading.predict_images(m, batches, return_features=True) for m in (model, expected_model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert np.ptp(actual.features.numpy(), axis=0).any()

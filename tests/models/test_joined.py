"""The default backbone: how its networks are joined, optimized and found."""

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdm_fast import InputError, embed
from sdm_fast.config import Config
from sdm_fast.config.options import DEFAULT_BACKBONE, DINOV2_BACKBONE
from sdm_fast.models import build_backbone, catalog
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.models.joined import InputFormat, Tower, build_resize_matrix, get_component_networks
from sdm_fast.models.token_dropping import enable_token_dropping
from sdm_fast.pipeline import embedding
from sdm_fast.pipeline.lazy_backbone import LazyBackbone
from sdm_fast.runs.defaults import resolve_settings
from tests.models.support import TINY_TOWER_NAMES, install_tiny_default_backbone

PIXELS = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)


@pytest.fixture
def weights(monkeypatch, tmp_path):
    return install_tiny_default_backbone(monkeypatch, tmp_path / "weights")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(input_size=st.integers(8, 64), output_size=st.integers(8, 64))
def test_build_resize_matrix_matches_pillow(input_size, output_size):
    image = np.random.default_rng(0).random((input_size, input_size), np.float32)
    expected = Image.fromarray(image).resize((output_size, output_size), Image.Resampling.BICUBIC)
    matrix = build_resize_matrix(input_size, output_size).numpy()
    np.testing.assert_allclose(matrix @ image @ matrix.T, np.asarray(expected), atol=1e-4)


def test_tower_converts_to_normalization_of_its_network():
    input_format = InputFormat(4, [0.5, 0.4, 0.3], [0.1, 0.2, 0.3])
    network_format = InputFormat(4, [0.1, 0.2, 0.7], [0.5, 0.6, 0.2])
    pixels = torch.rand(2, 3, 4, 4)

    def normalize_pixels(image_format):
        return (pixels - torch.tensor(image_format.mean).view(3, 1, 1)) / torch.tensor(image_format.std).view(3, 1, 1)

    features = Tower(torch.nn.Flatten(), input_format, network_format, weight=0.25)(normalize_pixels(input_format))
    torch.testing.assert_close(features, 0.5 * F.normalize(normalize_pixels(network_format).flatten(1)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.int16, 1e-3), (torch.bfloat16, 2e-2)])
def test_default_backbone_matches_separate_timm_networks(weights, dtype, tolerance):
    parts = []
    images = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
    for name, file, size, options, weight in (
        (TINY_TOWER_NAMES[0], "open_clip_model.safetensors", 64, {}, 1 - catalog.DINOV2_WEIGHT),
        (TINY_TOWER_NAMES[1], "model.safetensors", 48, {"num_classes": 0}, catalog.DINOV2_WEIGHT),
    ):
        overlay = {"file": str(weights / file)}
        network = timm.create_model(name, True, pretrained_cfg_overlay=overlay, img_size=size, **options).eval()
        mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
        inputs = F.interpolate((images - mean) / std, (size, size), mode="bicubic", antialias=True)
        parts.append(weight**0.5 * F.normalize(network(inputs).detach()))

    backbone = InferenceBackbone(build_backbone(DEFAULT_BACKBONE, 3, 64, weights=weights), dtype)
    errors = np.linalg.norm(backbone.embed_batches([PIXELS]) - torch.cat(parts, 1).numpy(), axis=1)
    assert errors.max() < tolerance


def test_inference_backbone_optimizes_each_tower(weights, monkeypatch):
    optimized_networks = []
    monkeypatch.setattr(
        "sdm_fast.models.inference.optimize_transformer", lambda network, *_: optimized_networks.append(network)
    )
    backbone = InferenceBackbone(build_backbone(DEFAULT_BACKBONE, 3, 64, weights=weights), torch.float32)
    assert optimized_networks == [tower.network for tower in backbone.network.towers]


def test_token_dropping_applies_to_each_tower(weights):
    backbone = build_backbone(DEFAULT_BACKBONE, 3, 224, weights=weights).train()
    enable_token_dropping(backbone.network)
    token_counts = []
    for network in get_component_networks(backbone.network):
        network.blocks[-1].register_forward_hook(
            lambda _block, _inputs, tokens, network=network: token_counts.append(
                tokens.shape[1] - network.num_prefix_tokens
            )
        )
    backbone(torch.zeros(1, 3, 224, 224))
    assert token_counts == [66, 50]  # every third of 14 x 14 tokens, and every second of 10 x 10


def test_default_backbone_accepts_grayscale_preset_size(weights):
    backbone = build_backbone(DEFAULT_BACKBONE, 1, 28, weights=weights)
    assert backbone(torch.zeros(2, 1, 28, 28)).shape == (2, backbone.feature_dim)


def test_resolve_settings_selects_backbone_and_resize_mode(tmp_path):
    def resolve_options(**options):
        resolved = resolve_settings(Config(**options), own_images="dataset" not in options)
        return resolved.arch, resolved.image_size, resolved.decoding.resize_mode

    assert resolve_options() == ("clip-dinov2", 224, "whole_frame")
    assert resolve_options(method="sdm") == ("clip-dinov2", 224, "whole_frame")
    assert resolve_options(arch="siglip2", image_size=250) == ("siglip2", 256, "whole_frame")
    assert resolve_options(weights=tmp_path, method="sdm") == (DINOV2_BACKBONE, 154, "whole_frame")
    assert resolve_options(arch="small") == ("small", 128, "whole_frame")
    assert resolve_options(dataset="imagenet30") == ("resnet18", 224, "center_crop")


@pytest.mark.parametrize("network", [catalog.CLIP, catalog.DINOV2, catalog.SIGLIP2], ids=lambda item: item.timm_name)
def test_fetch_weights_requests_pinned_revision_only_if_not_cached(network, tmp_path, monkeypatch):
    requests = []

    def download_file(repository, file_name, revision):
        requests.append(revision)
        path = tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / revision / file_name
        path.parent.mkdir(parents=True)
        path.touch()
        return str(path)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert catalog.fetch_weights(network) == catalog.fetch_weights(network)
    assert requests == [network.revision]
    assert len(network.revision) == 40
    assert timm.is_model(network.timm_name)


@pytest.mark.parametrize("arch", [DEFAULT_BACKBONE, "siglip2", DINOV2_BACKBONE])
def test_build_backbone_explains_offline_download(arch, tmp_path, monkeypatch):
    def raise_error(*_args, **_kwargs):
        raise OSError("No network.")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_error)
    with pytest.raises(InputError, match=r"No network.*hf download .* --revision [0-9a-f]{40}.*--weights"):
        build_backbone(arch, 3, 224)


def test_build_backbone_names_missing_files_of_weights_directory(weights):
    (weights / "model.safetensors").unlink()
    for path in (weights, weights / "open_clip_model.safetensors"):
        with pytest.raises(InputError, match="contains open_clip_model.safetensors and model.safetensors"):
            build_backbone(DEFAULT_BACKBONE, 3, 64, weights=path)


def test_embed_sees_edges_of_wide_frame(weights):
    frames = np.zeros((2, 36, 64, 3), np.uint8)
    frames[1, :, :8] = 255
    features = embed(frames, arch=DEFAULT_BACKBONE, weights=weights, image_size=32)
    assert np.linalg.norm(features[0] - features[1]) > 0.05


def test_embed_reloads_backbone_only_if_options_or_weights_change(weights, monkeypatch):
    loaded_sizes = []
    load = LazyBackbone.load

    def record_load(backbone):
        loaded_sizes.extend([] if backbone.is_loaded else [backbone.image_size])
        return load(backbone)

    monkeypatch.setattr(LazyBackbone, "load", record_load)

    def embed_pixels(image_size):
        return embed(PIXELS, arch=DEFAULT_BACKBONE, weights=weights, image_size=image_size)

    np.testing.assert_array_equal(embed_pixels(32), embed_pixels(32))
    before = embed_pixels(64)
    safetensors.torch.save_file(timm.create_model(TINY_TOWER_NAMES[1]).state_dict(), weights / "model.safetensors")
    assert not np.allclose(embed_pixels(64), before, atol=1e-3)
    embedding.clear_backbone_cache()
    embed_pixels(64)
    assert loaded_sizes == [32, 64, 64, 64]

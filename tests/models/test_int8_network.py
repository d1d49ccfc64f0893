"""The default backbone with int8 linear layers and token merging, on tiny networks of the same structure."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from sdm_fast import InputError, embed
from sdm_fast.config.options import DEFAULT_BACKBONE, DINOV2_BACKBONE
from sdm_fast.models import build_backbone, catalog
from sdm_fast.models.inference import (
    InferenceBackbone,
    get_numerics_key,
    load_inference_backbone,
    resolve_inference_dtype,
)
from sdm_fast.models.int8_loading import restore_int8_backbone
from sdm_fast.ops import int8_transformer, native
from sdm_fast.pipeline.backbone_identity import identify_backbone

pytestmark = pytest.mark.skipif(not native.module.get_int8_instruction_sets(), reason="no int8 instruction set")
CPU = torch.device("cpu")
# timm's names for parts of the keys, and OpenCLIP's.
OPEN_CLIP_NAMES = {
    "norm_pre": "ln_pre",
    "norm.": "ln_post.",
    "norm": "ln_",
    "patch_embed.proj": "conv1",
    "qkv.": "in_proj_",
    "attn.proj": "attn.out_proj",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "blocks": "transformer.resblocks",
}


def convert_to_open_clip(state):
    del state["head.bias"]
    converted = {
        "logit_scale": torch.ones(()),
        "visual.class_embedding": state.pop("cls_token")[0, 0],
        "visual.positional_embedding": state.pop("pos_embed")[0],
        "visual.proj": state.pop("head.weight").T.contiguous(),
    }
    for key, tensor in state.items():
        for old, new in OPEN_CLIP_NAMES.items():
            key = key.replace(old, new)
        converted[f"visual.{key}"] = tensor
    return converted


@pytest.fixture(autouse=True)
def weights(monkeypatch, tmp_path):
    """Make timm build narrow versions of the default's networks, and replace their pinned files."""
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model(name, embed_dim=64, num_heads=1, **options)
    )
    for network, options in ((catalog.CLIP, {}), (catalog.DINOV2, {"num_classes": 0, "init_values": 0.5})):
        torch.manual_seed(0)
        state = timm.create_model(network.timm_name, **options).state_dict()
        state = {key: tensor + 0.03 * torch.randn_like(tensor) for key, tensor in state.items()}
        state = convert_to_open_clip(state) if network is catalog.CLIP else state
        safetensors.torch.save_file(state, tmp_path / network.file_name)
    monkeypatch.setattr(catalog, "fetch_weights", lambda network: tmp_path / network.file_name)
    monkeypatch.setattr("sdm_fast.models.inference.get_fastest_dtype", lambda device: torch.float32)
    return tmp_path


def generate_images(count, size):
    patterns = np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(pattern).resize((size, size)) for pattern in patterns])


@pytest.mark.parametrize(("image_size", "tolerance"), [(96, 0.03), (224, 0.1)], ids=["all tokens", "merged tokens"])
def test_int8_backbone_matches_float32_however_it_is_loaded(image_size, tolerance):
    pixels = generate_images(3, image_size)
    backbone = build_backbone(DEFAULT_BACKBONE, 3, image_size)
    expected = backbone(backbone.preprocess_pixels(pixels)).detach()
    converted = InferenceBackbone(backbone, torch.int8)
    features = converted.embed_batches([pixels])
    assert F.pairwise_distance(torch.from_numpy(features), expected).max() < tolerance < F.pdist(expected).min()
    assert torch.equal(backbone(backbone.preprocess_pixels(pixels)), expected)

    loaded = load_inference_backbone(DEFAULT_BACKBONE, image_size, None, CPU, torch.int8)
    np.testing.assert_array_equal(loaded.embed_batches([pixels]), features)
    restored = InferenceBackbone(
        restore_int8_backbone(DEFAULT_BACKBONE, image_size, backbone.network.state_dict()), torch.int8
    )
    assert identify_backbone(loaded) == identify_backbone(converted) == identify_backbone(restored)
    assert identify_backbone(loaded) != identify_backbone(InferenceBackbone(backbone, torch.int16))


def test_embed_is_bitwise_independent_of_batch_and_threads(weights, two_threads, monkeypatch):
    pixels = generate_images(23, 224)
    features = embed(pixels, arch=DEFAULT_BACKBONE, weights=weights)
    monkeypatch.delattr(timm, "create_model")  # The pinned files load without timm.
    backbone = load_inference_backbone(DEFAULT_BACKBONE, 224, None, CPU, torch.int8)
    np.testing.assert_array_equal(backbone.embed_batches([pixels[:2:-1].copy()]), features[:2:-1])
    torch.set_num_threads(1)
    np.testing.assert_array_equal(backbone.embed_batches(np.split(pixels[:7], [1, 3])), features[:7])


def test_load_inference_backbone_reports_corrupt_file(weights):
    (weights / catalog.DINOV2.file_name).write_bytes(b"truncated")
    with pytest.raises(InputError, match="model.safetensors.*delete it"):
        load_inference_backbone(DEFAULT_BACKBONE, 224, None, CPU, torch.int8)


def test_resolve_inference_dtype_selects_int8_only_for_default_backbone_with_working_kernels(monkeypatch):
    assert resolve_inference_dtype("auto", CPU, DEFAULT_BACKBONE) == torch.int8
    assert resolve_inference_dtype("fp32", CPU, DEFAULT_BACKBONE) == torch.float32
    assert resolve_inference_dtype("auto", CPU, DINOV2_BACKBONE) != torch.int8
    key = get_numerics_key(torch.int8, CPU)
    monkeypatch.setattr(int8_transformer, "select_instruction_set", lambda: None)
    assert resolve_inference_dtype("auto", CPU, DEFAULT_BACKBONE) != torch.int8
    assert get_numerics_key(torch.int8, CPU) != key

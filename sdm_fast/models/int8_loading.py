"""Build int8 networks directly from pinned or saved weights, without the seconds that importing timm takes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.models import catalog
from sdm_fast.models.backbone import Backbone, build_named_network
from sdm_fast.models.int8_network import Int8Transformer
from sdm_fast.models.timm_networks import TimmNetwork

State = dict[str, Tensor]

# Parts of OpenCLIP's keys, and timm's names for them.
_OPEN_CLIP_RENAMES = {
    "transformer.resblocks": "blocks",
    "conv1": "patch_embed.proj",
    "ln_pre": "norm_pre",
    "ln_post": "norm",
    "ln_": "norm",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


def _convert_open_clip_state(file_state: State) -> State:
    state = {}
    for key, tensor in file_state.items():
        prefix, _, name = key.partition(".")
        if prefix == "visual":
            for old, new in _OPEN_CLIP_RENAMES.items():
                name = name.replace(old, new)
            state[name] = tensor
    state["cls_token"] = state.pop("class_embedding")[None, None]
    state["pos_embed"] = state.pop("positional_embedding")[None]
    state["head.weight"] = state.pop("proj").T
    state["head.bias"] = torch.zeros_like(state["head.weight"][:, 0])
    return state


class _Definition(NamedTuple):
    """What timm's definition of a network adds to its weight file."""

    convert_state: Callable[[State], State]
    norm_eps: float
    mean: Sequence[float]
    std: Sequence[float]


_DEFINITIONS = {
    catalog.CLIP: _Definition(
        _convert_open_clip_state, 1e-5, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    ),
    catalog.DINOV2: _Definition(dict, 1e-6, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def _resample_position_embedding(embedding: Tensor, grid_size: int) -> Tensor:
    """Resample the patches' part of a (1, 1 + patch_count, width) embedding to another square grid, as timm does."""
    saved_grid_size = math.isqrt(embedding.shape[1] - 1)
    if saved_grid_size == grid_size:
        return embedding
    grid = embedding[:, 1:].unflatten(1, (saved_grid_size, saved_grid_size)).permute(0, 3, 1, 2)
    resampled = F.interpolate(grid, grid_size, mode="bicubic", antialias=True)
    return torch.cat([embedding[:, :1], resampled.flatten(2).mT], 1)


def _build_network(definition: _Definition, state: State) -> TimmNetwork:
    transformer = Int8Transformer(state, definition.norm_eps)
    return TimmNetwork(transformer, transformer.feature_dim, definition.mean, definition.std)


def _load_network(network: catalog.PinnedNetwork, image_size: int) -> TimmNetwork:
    definition = _DEFINITIONS[network]
    path = catalog.fetch_weights(network)
    try:
        state = definition.convert_state(safetensors.torch.load_file(path))
    except safetensors.SafetensorError as error:
        raise InputError(f"could not load {path}: {error}; delete it, so that it is downloaded again") from None
    state["pos_embed"] = _resample_position_embedding(state["pos_embed"], image_size // network.patch_size)
    return _build_network(definition, state)


def _get_defined_networks(arch: str) -> list[catalog.PinnedNetwork]:
    """Return the networks of ``arch``, or an empty list if only timm can build it."""
    networks = [tower.network for tower in catalog.NAMED_BACKBONES.get(arch, ())]
    return networks if all(network in _DEFINITIONS for network in networks) else []


def load_int8_backbone(arch: str, image_size: int) -> Backbone | None:
    """Load the pretrained RGB backbone ``arch`` with int8 networks, or return None if only timm can build it."""
    networks = _get_defined_networks(arch)
    if not networks:
        return None
    return Backbone(*build_named_network(arch, image_size, lambda index, size: _load_network(networks[index], size)))


def restore_int8_backbone(arch: str, image_size: int, state: State) -> Backbone | None:
    """Like ``load_int8_backbone``, from the ``state_dict`` of a saved float32 ``JoinedNetwork``."""
    networks = _get_defined_networks(arch)
    if len(networks) < 2 or len(state["towers.0.input_scale"]) != len(_DEFINITIONS[networks[0]].mean):
        return None

    def restore_network(index: int, _size: int) -> TimmNetwork:
        prefix = f"towers.{index}.network."
        own_state = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        return _build_network(_DEFINITIONS[networks[index]], own_state)

    backbone = Backbone(*build_named_network(arch, image_size, restore_network))
    for key, buffer in backbone.network.state_dict().items():
        if ".network." not in key:  # the towers' scales
            buffer.copy_(state[key])
    return backbone

"""Run the default backbone on a CPU with int8 linear layers and token merging.

Every step computes each image on its own, so an image's features are bitwise independent of its batch.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdm_fast.models.joined import Tower, get_component_networks
from sdm_fast.ops.int8_transformer import HEAD_DIM, Int8Block, Tokens, select_instruction_set
from sdm_fast.ops.quantized_linear import QuantizedLinear

# The fraction of the patch tokens that remain after each of these blocks. For the same saving, merging in earlier
# blocks or dropping tokens instead changes the features several times as much.
MERGE_SCHEDULE = {4: 0.85, 6: 0.7, 8: 0.55}
MIN_MERGED_PATCH_COUNT = 49  # An image with fewer patches has too little redundancy, and keeps them all.
_MAX_TOKENS_PER_CALL = 256  # The activations of this many tokens fit in an L2 cache.


class Int8Transformer(nn.Module):
    """A frozen vision transformer that maps (B, C, H, W) images to the features of their class tokens.

    The patch embedding and the head are in int16, which is nearly exact.

    Args:
        state: the float32 ``state_dict`` of timm's ``VisionTransformer``. It is copied.
        norm_eps: the epsilon of all layer norms.
    """

    def __init__(self, state: Mapping[str, Tensor], norm_eps: float) -> None:
        super().__init__()
        instruction_set = select_instruction_set()
        if instruction_set is None:
            raise ValueError("dtype=torch.int8 needs the compiled kernels, and a CPU with AVX2 or Arm's dot product")
        self.norm_eps = norm_eps
        block_states: dict[int, dict[str, Tensor]] = {}
        self.tensors = nn.ParameterDict()
        for key, tensor in sorted(state.items()):
            if key.startswith("blocks."):
                _, index, name = key.split(".", 2)
                block_states.setdefault(int(index), {})[name] = tensor
            else:
                owned = tensor.detach().clone(memory_format=torch.contiguous_format)
                self.tensors[key.replace(".", "_")] = nn.Parameter(owned, requires_grad=False)
        self.blocks = nn.ModuleList(
            Int8Block(block_states[index], norm_eps, instruction_set) for index in sorted(block_states)
        )

        filters = state["patch_embed.proj.weight"]
        self.patch_size = filters.shape[-1]
        self.embed_patches = QuantizedLinear(
            filters.permute(0, 2, 3, 1).flatten(1), self.tensors.get("patch_embed_proj_bias")
        )
        has_head = "head.weight" in state
        self.head = QuantizedLinear(state["head.weight"], self.tensors["head_bias"]) if has_head else None
        self.feature_dim = self.head.out_features if self.head else len(filters)

        patch_count = state["pos_embed"].shape[1] - 1
        schedule = MERGE_SCHEDULE if patch_count >= MIN_MERGED_PATCH_COUNT else {}
        self.output_counts = []  # the number of tokens after each block
        kept_fraction = 1.0
        for block_index in range(len(self.blocks) - 1):
            kept_fraction = schedule.get(block_index, kept_fraction)
            self.output_counts.append(1 + round(kept_fraction * patch_count))
        self.output_counts.append(1)

    def extra_repr(self) -> str:
        return f"output_counts={self.output_counts}"

    def forward(self, images: Tensor) -> Tensor:
        images_per_call = max(1, _MAX_TOKENS_PER_CALL // self.tensors["pos_embed"].shape[1])
        chunks = images.tensor_split(max(1, math.ceil(len(images) / images_per_call)))
        return self.forward_head(torch.cat([self._compute_class_tokens(chunk) for chunk in chunks]))

    def forward_head(self, class_tokens: Tensor) -> Tensor:
        """Map the last block's (B, width) class tokens to features."""
        features = self._normalize("norm", class_tokens)
        return self.head(features) if self.head else features

    def _normalize(self, name: str, values: Tensor) -> Tensor:
        if f"{name}_weight" not in self.tensors:
            return values
        weight = self.tensors[f"{name}_weight"]
        return F.layer_norm(values, weight.shape, weight, self.tensors[f"{name}_bias"], self.norm_eps)

    def _compute_class_tokens(self, images: Tensor) -> Tensor:
        size = self.patch_size
        patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
        class_tokens = self.tensors["cls_token"].expand(len(images), -1, -1)
        values = torch.cat([class_tokens, self.embed_patches(patches)], 1).add_(self.tensors["pos_embed"])
        tokens = Tokens(self._normalize("norm_pre", values), values.new_ones(values.shape[:2]))
        for block, output_count in zip(self.blocks, self.output_counts):
            tokens = block(tokens, output_count)
        return tokens.values[:, 0]


class _BatchInvariantTower(Tower):
    """A tower that resizes without BLAS, whose rounding depends on the batch size."""

    def resize_images(self, images: Tensor, resize_matrix: Tensor) -> Tensor:
        return F.interpolate(images, len(resize_matrix), mode="bicubic", antialias=True)


def _is_supported(network: Any) -> bool:
    """Return whether ``Int8Transformer`` computes the same function as ``network``, which is from a named backbone."""
    attention = getattr(network.blocks[0], "attn", None)
    return network.global_pool == "token" and getattr(attention, "head_dim", None) == HEAD_DIM


def convert_to_int8(network: nn.Module) -> nn.Module | None:
    """Return a copy of ``network`` whose transformers are ``Int8Transformer``, or None if one is not supported."""
    replacements = {}
    components: list[Any] = get_component_networks(network)
    for component in components:
        if isinstance(component, Int8Transformer):
            replacements[id(component)] = component
        elif _is_supported(component):
            replacements[id(component)] = Int8Transformer(component.state_dict(), component.norm.eps)
        else:
            return None
    converted = copy.deepcopy(network, memo=replacements)
    for module in converted.modules():
        if type(module) is Tower:
            module.__class__ = _BatchInvariantTower
    return converted

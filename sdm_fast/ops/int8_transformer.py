"""Frozen transformer blocks with int8 linear layers, and token merging, on the CPU.

csrc/transformer/ describes the algorithms. An image's result depends neither on its batch nor on the thread count.
"""

import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdm_fast.ops import native

logger = logging.getLogger(__name__)

HEAD_DIM = 64  # kGroupSize in csrc/transformer/params.h, which must also divide the width of every layer
MIN_MERGED_COUNT = 3
_PACKED_GROUP_ROWS = 17  # kPackedGroupRows
_CPU = torch.device("cpu")
# Images, tokens, width and MLP width. Each spans several tiles or passes of the kernels, and ends in a partial one.
_SELF_CHECK_SHAPE = (2, 35, 128, 320)
_MAX_SELF_CHECK_ERROR = 0.06  # relative, of a token's update; quantization causes about a third of this


def _get_pointer(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    return native.get_data_ptr(tensor, _CPU, dtype)


def _allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


class _Int8Linear(nn.Module):
    """The packed parameters of ``(x @ weight.T + bias) * output_scale``."""

    weights: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, output_scale: Tensor | float, instruction_set: int) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        if self.out_features % HEAD_DIM or self.in_features % HEAD_DIM or bias.shape != (self.out_features,):
            raise ValueError(
                f"weight.shape={tuple(weight.shape)} must be multiples of {HEAD_DIM} "
                f"that match bias.shape={tuple(bias.shape)}"
            )
        weight = weight.contiguous()
        packed = _allocate(self.out_features // HEAD_DIM, self.in_features * _PACKED_GROUP_ROWS, dtype=torch.int32)
        scales = _allocate(self.out_features)
        native.module.pack_int8_weights(
            instruction_set,
            _get_pointer(weight),
            _get_pointer(packed, torch.int32),
            _get_pointer(scales),
            self.out_features,
            self.in_features,
            torch.get_num_threads(),
        )
        self.register_buffer("weights", packed)
        self.register_buffer("scales", scales * output_scale)
        self.register_buffer("bias", bias * output_scale)

    def interleave_heads(self) -> None:
        """Reorder the panels of a QKV layer, so that the query, key and value of each head are consecutive."""
        head_count = self.out_features // (3 * HEAD_DIM)
        for name, tensor in list(self.named_buffers()):
            setattr(self, name, tensor.view(3, head_count, -1).transpose(0, 1).reshape(tensor.shape))

    def get_pointers(self) -> tuple[int, int, int]:
        return _get_pointer(self.weights, torch.int32), _get_pointer(self.scales), _get_pointer(self.bias)


class Tokens(NamedTuple):
    """The tokens of a batch of images. Each image's first token is its class token."""

    values: Tensor  # (B, N, width) float32
    sizes: Tensor  # (B, N) the number of original tokens that each token represents


class Int8Block(nn.Module):
    """A pre-norm transformer block with GELU and heads of ``HEAD_DIM`` channels.

    Args:
        state: the float32 ``state_dict`` of timm's ``Block``, with or without LayerScale. It is copied.
        norm_eps: the epsilon of both layer norms.
        instruction_set: one of ``native.module.get_int8_instruction_sets()``.
    """

    norm_affine: Tensor

    @torch.no_grad()
    def __init__(self, state: Mapping[str, Tensor], norm_eps: float, instruction_set: str) -> None:
        super().__init__()
        self.norm_eps = norm_eps
        self.instruction_set = native.module.get_int8_instruction_sets().index(instruction_set)
        norm_keys = ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias")
        self.register_buffer("norm_affine", torch.stack([state[key] for key in norm_keys]))
        self.width = width = self.norm_affine.shape[1]

        def pack_layer(name: str, output_scale: Tensor | float, in_features: int, out_features: int) -> _Int8Linear:
            weight = state[f"{name}.weight"]
            if weight.shape != (out_features, in_features):
                raise ValueError(f"{name}.weight must have shape {out_features, in_features}, not {(*weight.shape,)}")
            return _Int8Linear(weight, state[f"{name}.bias"], output_scale, self.instruction_set)

        qkv_scale = _allocate(3 * width).fill_(1)
        qkv_scale[:width] = HEAD_DIM**-0.5
        mlp_width = len(state["mlp.fc1.weight"])
        self.qkv = pack_layer("attn.qkv", qkv_scale, width, 3 * width)
        self.qkv.interleave_heads()
        self.proj = pack_layer("attn.proj", state.get("ls1.gamma", 1), width, width)
        self.fc1 = pack_layer("mlp.fc1", 1, width, mlp_width)
        self.fc2 = pack_layer("mlp.fc2", state.get("ls2.gamma", 1), mlp_width, width)

    def extra_repr(self) -> str:
        return f"norm_eps={self.norm_eps}"

    def forward(self, tokens: Tokens, output_count: int) -> Tokens:
        """Apply the block. This may overwrite ``tokens.values``.

        Args:
            tokens: N tokens of each image.
            output_count: N to keep all tokens, 1 to compute only the class token, or the number, from
                ``MIN_MERGED_COUNT`` on, to merge them to between the attention and the MLP.
        """
        values, sizes = tokens
        image_count, token_count, width = values.shape
        if width != self.width or sizes.shape != (image_count, token_count):
            raise ValueError(
                f"expected (B, N, {self.width}) values and (B, N) sizes, not {values.shape}, {sizes.shape}"
            )
        if not (0 < output_count <= token_count) or 1 < output_count < min(MIN_MERGED_COUNT, token_count):
            raise ValueError(f"output_count must be 1, or from {MIN_MERGED_COUNT} to {token_count}, not {output_count}")

        output = Tokens(values[:, :1].clone(), sizes[:, :1].clone()) if output_count == 1 else tokens
        class_attention = _allocate(width // HEAD_DIM, image_count, token_count)
        native.module.add_int8_attention(
            *self._get_branch_arguments(values, output.values, self.norm_affine[:2], self.qkv, self.proj),
            _get_pointer(sizes),
            _get_pointer(class_attention),
            output.values.shape[1],
            torch.get_num_threads(),
        )
        if output_count < output.values.shape[1]:
            output = self._merge_tokens(output, class_attention, output_count)
        native.module.add_int8_mlp(
            *self._get_branch_arguments(output.values, output.values, self.norm_affine[2:], self.fc1, self.fc2),
            torch.get_num_threads(),
        )
        return output

    def _get_branch_arguments(
        self, values: Tensor, residual: Tensor, norm_affine: Tensor, first: _Int8Linear, second: _Int8Linear
    ) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...], float]:
        parameters = (_get_pointer(norm_affine), *first.get_pointers(), *second.get_pointers())
        shape = (*values.shape, second.in_features)
        return self.instruction_set, _get_pointer(values), _get_pointer(residual), parameters, shape, self.norm_eps

    def _merge_tokens(self, tokens: Tokens, class_attention: Tensor, merged_count: int) -> Tokens:
        image_count, token_count, width = tokens.values.shape
        merged = Tokens(_allocate(image_count, merged_count, width), _allocate(image_count, merged_count))
        native.module.merge_tokens(
            self.instruction_set,
            _get_pointer(tokens.values),
            _get_pointer(tokens.sizes),
            _get_pointer(class_attention),
            _get_pointer(merged.values),
            _get_pointer(merged.sizes),
            image_count,
            token_count,
            merged_count,
            width,
            torch.get_num_threads(),
        )
        return merged


def _apply_reference_block(state: Mapping[str, Tensor], values: Tensor, norm_eps: float) -> Tensor:
    def apply_layer(name: str, inputs: Tensor) -> Tensor:
        weight, bias = state[f"{name}.weight"].double(), state[f"{name}.bias"].double()
        is_norm = weight.ndim == 1
        return F.layer_norm(inputs, weight.shape, weight, bias, norm_eps) if is_norm else F.linear(inputs, weight, bias)

    projections = apply_layer("attn.qkv", apply_layer("norm1", values))
    queries, keys, contents = projections.unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
    attended = (queries @ keys.mT / HEAD_DIM**0.5).softmax(-1) @ contents
    values = values + apply_layer("attn.proj", attended.transpose(1, 2).flatten(2))
    return values + apply_layer("mlp.fc2", F.gelu(apply_layer("mlp.fc1", apply_layer("norm2", values))))


def _measure_self_check_error(instruction_set: str) -> float:
    """Compare a random block with float64. Its input has duplicate tokens, so merging those changes no result."""
    image_count, token_count, width, mlp_width = _SELF_CHECK_SHAPE
    norm_eps = 1e-6
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape: int) -> Tensor:
        return _allocate(*shape).normal_(generator=generator)

    state = {f"norm{index}.{part}": 0.5 + 0.3 * sample_normal(width) for index in (1, 2) for part in ("weight", "bias")}
    for name, out_features, in_features in (
        ("attn.qkv", 3 * width, width),
        ("attn.proj", width, width),
        ("mlp.fc1", mlp_width, width),
        ("mlp.fc2", width, mlp_width),
    ):
        state[f"{name}.weight"] = sample_normal(out_features, in_features) / in_features**0.5
        state[f"{name}.bias"] = 0.1 * sample_normal(out_features)
    distinct = sample_normal(image_count, token_count, width)
    values = torch.cat([distinct, distinct[:, -4:]], 1)
    expected = _apply_reference_block(state, values.double(), norm_eps)[:, :token_count]
    tokens = Tokens(values, values.new_ones(values.shape[:2]))
    actual = Int8Block(state, norm_eps, instruction_set)(tokens, token_count).values
    # Either copy of a duplicate may remain, so each expected token is compared with the nearest actual one.
    errors = torch.cdist(expected, actual.double()).amin(2)
    return float((errors / (expected - distinct).norm(dim=2)).max())


@functools.cache
def select_instruction_set() -> str | None:
    """Return the fastest int8 instruction set that passes a self-check, or None. Warns once if one fails."""
    for instruction_set in native.module.get_int8_instruction_sets() if native.IS_BUILT else ():
        with torch.autocast("cpu", enabled=False):
            error = _measure_self_check_error(instruction_set)
        if error <= _MAX_SELF_CHECK_ERROR:
            return instruction_set
        logger.warning(
            "the %s int8 kernels failed their self-check on this CPU (relative error %.2g, limit %.2g), "
            "so slower kernels are used",
            instruction_set,
            error,
            _MAX_SELF_CHECK_ERROR,
        )
    return None

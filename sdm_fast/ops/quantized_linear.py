"""A frozen linear layer with dynamic int16 quantization, for CPUs without bf16.

csrc/quantized_linear/quantized_linear.h describes the quantization scheme.
"""

import functools
import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.ops import native
from sdm_fast.ops.native import get_data_ptr

logger = logging.getLogger(__name__)

_QUANTIZED_ROW_NORM = 32000  # kQuantizedRowNorm in csrc/kernel_params.h
_PANEL_WIDTH = 32  # kPanelWidth in csrc/kernel_params.h
_CPU = torch.device("cpu")
# Rows, input features and output features. Each spans several blocks of the kernel, and ends in a partial one.
_SELF_CHECK_SHAPE = (211, 131, 77)
_MAX_SELF_CHECK_ERROR = 1e-4  # relative to the product of the norms of an input row and a weight row


def is_faster_than_float() -> bool:
    """Returns whether the CPU has AVX2, whose int16 multiply-add makes this layer faster than float32."""
    return native.IS_BUILT and "avx2" in native.module.get_instruction_sets()


@functools.cache
def passes_self_check() -> bool:
    """Returns whether the kernel matches float64 on this CPU. Only the first call runs the check, and may warn."""
    row_count, in_features, out_features = _SELF_CHECK_SHAPE
    generator = torch.Generator().manual_seed(0)
    input, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)
        for shape in ((row_count, in_features), (out_features, in_features), (out_features,))
    )
    input[:out_features] = weight  # Parallel rows give the largest sums in the accumulator.
    expected = F.linear(input.double(), weight.double(), bias.double())
    norm_products = input.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    error = float(((QuantizedLinear(weight, bias)(input) - expected).abs() / norm_products).max())
    if error <= _MAX_SELF_CHECK_ERROR:
        return True
    logger.warning(
        "the int16 kernel failed its self-check on this CPU (relative error %.2g, limit %.2g); using float32 instead",
        error,
        _MAX_SELF_CHECK_ERROR,
    )
    return False


def is_usable() -> bool:
    """Returns whether this layer should replace float32 on this CPU: it is both faster and correct."""
    return is_faster_than_float() and passes_self_check()


class QuantizedLinear:
    """Computes ``input @ weight.T + bias`` for float32 CPU input of shape (..., in_features), without autograd.

    The typical error of an output is 1e-5 times the product of the L2 norms of its input row and its weight row. Each
    input row is quantized independently, so the result does not depend on the rest of the batch.

    Args:
        weight: (out_features, in_features).
        bias: (out_features), or None.

    Example:
        >>> layer = torch.nn.Linear(384, 1536)
        >>> QuantizedLinear(layer.weight, layer.bias)(torch.randn(8, 122, 384)).shape
        torch.Size([8, 122, 1536])
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.out_features, self.in_features = weight.shape
        weight_float64 = weight.detach().double()
        scales = weight_float64.norm(dim=1) / _QUANTIZED_ROW_NORM
        quantized_weight = (weight_float64 / scales[:, None]).nan_to_num(0).round().to(torch.int16)
        padded = F.pad(quantized_weight, (0, self.in_features % 2, 0, -self.out_features % _PANEL_WIDTH))
        # Pack the weight into contiguous panels of output channels, in the order in which the kernel reads them.
        self.quantized_weight = padded.contiguous().view(torch.int32).unflatten(0, (-1, _PANEL_WIDTH)).mT.contiguous()
        self.scales = scales.float()
        self.bias = torch.zeros_like(self.scales) if bias is None else bias.detach().float().contiguous()

    def __call__(self, input: Tensor) -> Tensor:
        if input.shape[-1] != self.in_features:
            raise ValueError(f"input.shape[-1] must be in_features={self.in_features}, not {input.shape[-1]}")
        input = input.contiguous()
        out = input.new_empty((*input.shape[:-1], self.out_features))
        native.module.quantized_linear_forward(
            get_data_ptr(input, _CPU, torch.float32),
            get_data_ptr(self.quantized_weight, _CPU, torch.int32),
            get_data_ptr(self.scales, _CPU, torch.float32),
            get_data_ptr(self.bias, _CPU, torch.float32),
            get_data_ptr(out, _CPU, torch.float32),
            input.shape[:-1].numel(),
            self.in_features,
            self.out_features,
            torch.get_num_threads(),
        )
        return out

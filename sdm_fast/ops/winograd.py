"""3 x 3 convolutions by Winograd's algorithm, for training on the CPU. See csrc/convolution/winograd.h."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sdm_fast.ops import feature_maps, kernel_check, native
from sdm_fast.ops.feature_maps import CPU, allocate_maps, get_maps_ptr, to_channels_last
from sdm_fast.ops.registration import Gradients

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # the finite interpolation points, kA and kB
_POSITION_COUNT = 36  # kWinogradPositions
_PANEL_WIDTH = 32  # kWinogradPanelWidth
_TILE_SIZE = 4
_MAX_CHANNELS = 128  # The transformed weights of wider layers are too large for the cache.
# With fewer tiles for each thread, transforming the weights and summing their gradients outweighs the saving.
_MIN_TILES_PER_THREAD = 96


@functools.cache
def _get_filter_transform() -> Tensor:
    """Return the (36, 9) matrix that maps a flattened filter w to G w G^T."""
    rows = [
        [point**power / math.prod(point - other for other in _POINTS if other != point) for power in range(3)]
        for point in _POINTS
    ]
    matrix = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device=CPU)
    return torch.kron(matrix, matrix).float()


def _get_shape(input: Tensor, out_channels: int) -> tuple[int, ...]:
    batch_size, in_channels, height, width = input.shape
    return batch_size, height, width, in_channels, out_channels


def _convolve(input: Tensor, weight: Tensor) -> Tensor:
    out_channels, in_channels = weight.shape[:2]
    padded = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, -out_channels % _PANEL_WIDTH))
    panels = padded.unflatten(0, (-1, _PANEL_WIDTH)).permute(3, 4, 0, 2, 1)
    transformed = _get_filter_transform() @ panels.reshape(9, -1)
    output = allocate_maps(len(input), out_channels, *input.shape[2:])
    native.module.convolve_winograd(
        _get_shape(input, out_channels),
        get_maps_ptr(input),
        native.get_data_ptr(transformed, CPU, torch.float32),
        get_maps_ptr(output),
        torch.get_num_threads(),
    )
    return output


def _compute_weight_gradient(input: Tensor, grad_output: Tensor) -> Tensor:
    in_channels, out_channels = input.shape[1], grad_output.shape[1]
    partial_sums = input.new_zeros(torch.get_num_threads(), _POSITION_COUNT, in_channels * out_channels)
    native.module.accumulate_winograd_weight_gradient(
        _get_shape(input, out_channels),
        get_maps_ptr(input),
        get_maps_ptr(grad_output),
        native.get_data_ptr(partial_sums, CPU, torch.float32),
        len(partial_sums),
    )
    gradient = _get_filter_transform().T @ partial_sums.sum(0)
    return gradient.view(3, 3, in_channels, out_channels).permute(3, 2, 0, 1)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        input = to_channels_last(input)
        ctx.save_for_backward(input, weight)
        return _convolve(input, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        input, weight = ctx.saved_tensors
        grad_output = to_channels_last(grad_output)
        needs_grad_input, needs_grad_weight = ctx.needs_input_grad
        return (
            _convolve(grad_output, weight.transpose(0, 1).flip(2, 3)) if needs_grad_input else None,
            _compute_weight_gradient(input, grad_output) if needs_grad_weight else None,
        )


def _is_weight_supported(input: Tensor, weight: Tensor) -> bool:
    out_channels, in_channels, *kernel_size = weight.shape
    is_aligned = in_channels % feature_maps.CHANNEL_MULTIPLE == 0 and out_channels % _PANEL_WIDTH == 0
    is_in_range = min(in_channels, out_channels) > 0 and max(in_channels, out_channels) <= _MAX_CHANNELS
    return is_aligned and is_in_range and kernel_size == [3, 3] and input.shape[1] == in_channels


def convolve(input: Tensor, weight: Tensor) -> Tensor:
    """Compute ``F.conv2d(input, weight, padding=1)`` on the CPU in float32, with a relative error of about 1e-6.

    Args:
        input: (B, C, H, W) feature maps. The channels-last memory format avoids a copy.
        weight: (K, C, 3, 3). C is a multiple of 16 and K of 32, and both are at most 128.

    Returns:
        (B, K, H, W) channels-last feature maps.
    """
    if not _is_weight_supported(input, weight):
        raise ValueError(f"there is no kernel for input.shape={(*input.shape,)} and weight.shape={(*weight.shape,)}")
    return _WinogradConvolution.apply(input, weight)


def _measure_kernel_error(weight_shape: torch.Size) -> float:
    out_channels, in_channels = weight_shape[:2]
    maps = kernel_check.generate_inputs(5, in_channels + out_channels, 7, 9)
    input, grad_output = maps.split([in_channels, out_channels], 1)

    def run_layer(function: Any, dtype: torch.dtype) -> list[Tensor]:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (input, weight)]
        output = function(*inputs)
        return [output, *torch.autograd.grad(output, inputs, grad_output.to(dtype))]

    weight = kernel_check.generate_inputs(*weight_shape)
    expected = run_layer(functools.partial(F.conv2d, padding=1), torch.float64)
    return kernel_check.compute_relative_error(run_layer(convolve, torch.float32), expected)


def should_replace(layer: nn.Conv2d, input: Tensor) -> bool:
    """Return whether ``convolve`` computes ``layer(input)`` faster, and has passed its check on this CPU."""
    if not feature_maps.is_supported(input) or not _is_weight_supported(input, layer.weight):
        return False
    options = (layer.stride, layer.padding, layer.dilation, layer.padding_mode, layer.bias)
    if options != ((1, 1), (1, 1), (1, 1), "zeros", None):
        return False
    batch_size, _, height, width = input.shape
    tile_count = batch_size * math.ceil(height / _TILE_SIZE) * math.ceil(width / _TILE_SIZE)
    is_mostly_padding = tile_count * _TILE_SIZE**2 > 1.5 * batch_size * height * width
    if is_mostly_padding or tile_count < _MIN_TILES_PER_THREAD * torch.get_num_threads():
        return False
    shape = layer.weight.shape
    return kernel_check.verify_kernel("Winograd convolution", CPU, lambda: _measure_kernel_error(shape), shape)

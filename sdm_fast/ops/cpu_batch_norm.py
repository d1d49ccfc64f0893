"""Fused residual addition, batch norm and leaky ReLU, for training on the CPU. See csrc/batch_norm/batch_norm.h."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sdm_fast.ops import batch_norm, feature_maps, kernel_check, native
from sdm_fast.ops.feature_maps import CPU, allocate_maps, get_maps_ptr, to_channels_last
from sdm_fast.ops.registration import Gradients


def _get_common_arguments(
    input: Tensor, vectors: tuple[Tensor, ...], negative_slope: float
) -> tuple[list[int], int, int, float]:
    """Return the leading arguments of both kernels. ``vectors`` are the weight, the bias and the statistics."""
    pointers = [get_maps_ptr(input), *(native.get_data_ptr(vector, CPU, torch.float32) for vector in vectors)]
    channels = input.shape[1]
    return pointers, input.numel() // channels, channels, negative_slope


class _AddNormActivate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        negative_slope: float,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        input = to_channels_last(input)
        residual = None if residual is None else to_channels_last(residual)
        summed = None if residual is None else allocate_maps(*input.shape)
        output = allocate_maps(*input.shape)
        statistics = weight.new_empty(3, len(weight))
        native.module.batch_norm_forward(
            *_get_common_arguments(input, (weight, bias, statistics), negative_slope),
            get_maps_ptr(residual),
            get_maps_ptr(summed),
            get_maps_ptr(output),
            eps,
            torch.get_num_threads(),
        )
        ctx.save_for_backward(input if summed is None else summed, weight, bias, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        ctx.negative_slope = negative_slope
        return output, summed, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None, _: None) -> Gradients:
        grad_input, grad_affine = grad_sum, (None, None)
        if grad_output is not None:
            input, *vectors = ctx.saved_tensors
            grad_output = to_channels_last(grad_output)
            grad_sum = None if grad_sum is None else to_channels_last(grad_sum)
            grad_input = allocate_maps(*input.shape)
            grad_affine = input.new_empty(2, input.shape[1])
            native.module.batch_norm_backward(
                *_get_common_arguments(input, tuple(vectors), ctx.negative_slope),
                get_maps_ptr(grad_output),
                get_maps_ptr(grad_sum),
                get_maps_ptr(grad_input),
                native.get_data_ptr(grad_affine, CPU, torch.float32),
                torch.get_num_threads(),
            )
        return grad_input, grad_input if ctx.needs_input_grad[1] else None, *grad_affine, None, None


def add_norm_activate(
    input: Tensor, residual: Tensor | None, norm: nn.BatchNorm2d, negative_slope: float
) -> tuple[Tensor, Tensor]:
    """Compute ``batch_norm.add_norm_activate`` in training mode, for float32 CPU inputs of 16, 32, 48... channels."""
    channels = input.shape[1]
    if channels != len(norm.weight) or channels % feature_maps.CHANNEL_MULTIPLE or input.numel() <= channels:
        raise ValueError(f"there is no kernel for input.shape={(*input.shape,)} and {len(norm.weight)} channels")
    if residual is not None and residual.shape != input.shape:
        raise ValueError(f"residual must have shape {(*input.shape,)}, not {(*residual.shape,)}")
    output, summed, statistics = _AddNormActivate.apply(
        input, residual, norm.weight, norm.bias, norm.eps, negative_slope
    )
    mean, _, variance = statistics
    row_count = input.numel() // channels
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (row_count / (row_count - 1)), norm.momentum)
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    return output, input if summed is None else summed


def _measure_kernel_error() -> float:
    def run_layer(function: Callable[..., tuple[Tensor, Tensor]], dtype: torch.dtype) -> list[Tensor]:
        maps = kernel_check.generate_inputs(4, 3, 48, 5, 7).to(dtype).requires_grad_()
        norm = nn.BatchNorm2d(48, device=CPU, dtype=dtype)
        outputs = function(maps[0], maps[1], norm, 0.5)
        gradients = torch.autograd.grad(outputs, (maps, *norm.parameters()), (maps[2], maps[3]))
        return [*outputs, *gradients, *norm.buffers()]

    expected = run_layer(functools.partial(batch_norm.add_norm_activate, backend="reference"), torch.float64)
    return kernel_check.compute_relative_error(run_layer(add_norm_activate, torch.float32), expected)


def should_replace(norm: nn.BatchNorm2d, input: Tensor) -> bool:
    """Return whether ``add_norm_activate`` can run ``norm`` on ``input``, and has passed its check on this CPU."""
    if not norm.training or not feature_maps.is_supported(input) or input.numel() <= norm.num_features:
        return False
    return kernel_check.verify_kernel("CPU batch norm", CPU, _measure_kernel_error)

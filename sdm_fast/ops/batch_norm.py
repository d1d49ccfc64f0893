"""Fused residual addition, batch norm and leaky ReLU, for training pre-activation residual networks on a GPU."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sdm_fast.ops import backends, kernel_check, registration
from sdm_fast.ops.backends import Backend, BackendRequest
from sdm_fast.ops.registration import Gradients

_CHECKED_SLOPE = 0.5  # A smaller one would amplify the rounding of inputs near zero.


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _allocate_channels_last(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.channels_last)


def _forward(input: Tensor, residual: Tensor | None, *layer_args: Any) -> tuple[Tensor, Tensor, Tensor]:
    # Imported lazily because Triton is optional.
    from sdm_fast.kernels import batch_norm as kernels

    if residual is not None:
        return kernels.batch_norm_forward(_to_channels_last(input), _to_channels_last(residual), *layer_args)
    output, _, statistics = kernels.batch_norm_forward(_to_channels_last(input), None, *layer_args)
    return output, input.new_empty(0), statistics  # A custom op's output may not alias its input.


def _fake_forward(input: Tensor, residual: Tensor | None, weight: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    summed = input.new_empty(0) if residual is None else _allocate_channels_last(input)
    return _allocate_channels_last(input), summed, weight.new_empty((2, *weight.shape))


def _backward(
    grad_output: Tensor, grad_sum: Tensor | None, input: Tensor, *layer_args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    from sdm_fast.kernels import batch_norm as kernels

    grad_sum = None if grad_sum is None else _to_channels_last(grad_sum)
    return kernels.batch_norm_backward(_to_channels_last(grad_output), grad_sum, _to_channels_last(input), *layer_args)


def _fake_backward(
    grad_output: Tensor, grad_sum: Tensor | None, input: Tensor, statistics: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate_channels_last(input), torch.empty_like(weight), torch.empty_like(weight)


_forward_op = registration.register_op(
    "add_norm_activate(Tensor input, Tensor? residual, Tensor weight, Tensor bias, Tensor(a!) running_mean,"
    " Tensor(b!) running_variance, float momentum, float eps, float negative_slope) -> (Tensor, Tensor, Tensor)",
    _forward,
    fake=_fake_forward,
)
_backward_op = registration.register_op(
    "add_norm_activate_backward(Tensor grad_output, Tensor? grad_sum, Tensor input, Tensor statistics,"
    " Tensor weight, Tensor bias, float negative_slope) -> (Tensor, Tensor, Tensor)",
    _backward,
    fake=_fake_backward,
)


class _AddNormActivate(torch.autograd.Function):
    """Connects the forward and backward ops. ``register_autograd`` rejects ops that mutate their arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        norm_state: tuple[Any, ...],
        negative_slope: float,
    ) -> tuple[Tensor, ...]:
        output, summed, statistics = _forward_op(input, residual, weight, bias, *norm_state, negative_slope)
        ctx.save_for_backward(input if residual is None else summed, statistics, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.negative_slope = negative_slope
        ctx.has_residual = residual is not None
        return (output, summed) if ctx.has_residual else (output,)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None = None) -> Gradients:
        grad_input, grad_weight, grad_bias = grad_sum, None, None
        if grad_output is not None:
            grad_input, grad_weight, grad_bias = _backward_op(
                grad_output, grad_sum, *ctx.saved_tensors, ctx.negative_slope
            )
        return grad_input, grad_input if ctx.has_residual else None, grad_weight, grad_bias, None, None


def _measure_kernel_error(device: torch.device, dtype: torch.dtype, channel_count: int) -> float:
    feature_maps = kernel_check.generate_inputs(4, 4, channel_count, 8, 8).to(dtype)

    def run_layers(maps: Tensor, backend: BackendRequest) -> list[Tensor]:
        norm = nn.BatchNorm2d(channel_count, device=maps.device, dtype=torch.promote_types(maps.dtype, torch.float32))
        input, residual, *grad_outputs = maps.requires_grad_()
        hidden, summed = add_norm_activate(input, residual, norm, _CHECKED_SLOPE, backend)
        output, _ = add_norm_activate(hidden, None, norm, _CHECKED_SLOPE, backend)
        gradients = torch.autograd.grad((output, summed), (maps, *norm.parameters()), grad_outputs)
        running_mean, running_variance, _ = norm.buffers()
        return [output, gradients[0], torch.cat(gradients[1:]), torch.cat([running_mean, running_variance])]

    expected = run_layers(feature_maps.double(), "reference")
    return kernel_check.compute_relative_error(run_layers(feature_maps.to(device), "triton"), expected)


@registration.assume_constant_result
def select_backend(backend: BackendRequest, device: torch.device, dtype: torch.dtype, channel_count: int) -> Backend:
    """Returns the backend of ``add_norm_activate`` in training mode: ``triton`` or ``reference``."""
    selected_backend = backends.resolve_backend(backend, ("triton",), device, dtype)
    if backend == "auto" and selected_backend == "triton":
        measure_error = functools.partial(_measure_kernel_error, device, dtype, channel_count)
        tolerance = kernel_check.get_tolerance(device, dtype)
        if not kernel_check.verify_kernel("batch norm", device, measure_error, (dtype, channel_count), tolerance):
            return "reference"
    return selected_backend


def add_norm_activate(
    input: Tensor,
    residual: Tensor | None,
    norm: nn.BatchNorm2d,
    negative_slope: float,
    backend: BackendRequest = "auto",
) -> tuple[Tensor, Tensor]:
    """Computes ``leaky_relu(norm(input + residual))``.

    Args:
        input: (B, C, H, W) feature maps. The channels-last memory format avoids a copy.
        residual: a tensor with the shape and dtype of ``input``, or None to skip the addition.
        norm: an affine layer with running statistics and a momentum. Training mode updates those statistics.
        negative_slope: the slope of the leaky ReLU for negative inputs.
        backend: ``auto``, ``triton`` or ``reference``. A layer in eval mode always uses ``reference``.

    Returns:
        The (B, C, H, W) activations, and the (B, C, H, W) sum before normalization.

    Example:
        >>> branch, shortcut = torch.randn(2, 8, 16, 32, 32)
        >>> output, summed = add_norm_activate(branch, shortcut, nn.BatchNorm2d(16), negative_slope=0.1)
        >>> torch.equal(summed, branch + shortcut)
        True
    """
    # With one value per channel the variance is undefined, so the reference path raises torch's error.
    is_training = norm.training and input.numel() > norm.num_features
    if not is_training or select_backend(backend, input.device, input.dtype, norm.num_features) == "reference":
        summed = input if residual is None else input + residual
        return F.leaky_relu_(norm(summed), negative_slope), summed

    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    norm_state = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
    outputs = _AddNormActivate.apply(input, residual, norm.weight, norm.bias, norm_state, negative_slope)
    return outputs[0], input if residual is None else outputs[1]

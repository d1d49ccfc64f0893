"""Python bindings of the stub GPU: its event log, and patches for calls that LD_PRELOAD cannot intercept."""

import ctypes
import functools
import os
import warnings
from typing import NamedTuple

import torch

from sdm_fast.ops import kernel_check, native
from tests.stub_gpu import host_execution

ARCHITECTURE = os.environ["STUB_GPU"]
COMPUTES_VALUES = os.environ["STUB_GPU_VALUES"] == "1"

_stub = ctypes.CDLL(os.environ["LD_PRELOAD"])
_overrides = torch.library.Library("aten", "IMPL")

# Positions of the sizes in the argument lists of sdm_fast._native, which all end with (device, stream_or_threads).
_SINKHORN_SIZES = slice(8, 12)  # batch, M, N and d
_AUGMENT_SIZES = slice(7, 8)  # batch
_SINGLE_CPU_THREAD = (-1, 1)


class Event(NamedTuple):
    """A captured graph node, a host synchronization, or a violation of the CUDA API's rules."""

    kind: str  # "cuda", "triton", "library", "nccl" or "memory" for a node; otherwise "sync" or "fault"
    name: str


def pop_events():
    """Returns the events since the previous call, and clears the log."""
    return [Event(*line.split(" ", 1)) for line in _call_stub("pop_log", ctypes.c_char_p).decode().splitlines()]


def _call_stub(name, result_type, *integers):
    function = getattr(_stub, f"stub_{name}")
    function.restype = result_type
    # Like the extension module, the stub's entry points take only integers.
    return function(*map(ctypes.c_int64, integers))


def _enqueue_node(kind, name):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if _stub.stub_enqueue(kind.encode(), name.encode(), stream):
        raise RuntimeError(f"the stub GPU rejected {name}")


def _redirect_function(module, name, sizes, *leading_args):
    """Redirects GPU calls of ``module.name`` to library/launches.cu. The CPU kernel computes their results."""
    original = getattr(module, name)

    def call_redirected(*arguments):
        *kernel_args, device, stream = arguments
        if device < 0:
            return original(*arguments)
        error = _call_stub(name, ctypes.c_char_p, *leading_args, *kernel_args[sizes], device, stream)
        if error:
            raise RuntimeError(error.decode())
        if COMPUTES_VALUES:
            host_execution.run_or_capture(functools.partial(original, *kernel_args, *_SINGLE_CPU_THREAD))

    setattr(module, name, call_redirected)


def _redirect_native_kernels():
    native.module.CUDA_BUILD_INFO = "the stub GPU"
    native.module.is_cuda_usable = functools.partial(_call_stub, "is_cuda_usable", ctypes.c_bool)
    _redirect_function(native.module, "augment_images", _AUGMENT_SIZES)
    for dtype, module in native.KERNELS_BY_DTYPE.items():
        module.sinkhorn_fits_shared_memory = functools.partial(
            _call_stub, "sinkhorn_fits_shared_memory", ctypes.c_bool, dtype.itemsize
        )
        _redirect_function(module, "sinkhorn_forward", _SINKHORN_SIZES, dtype.itemsize)


def _get_memory_format(images, weight):
    """Returns the memory format of cuDNN's output, which is channels-last if either input is."""
    is_channels_last = any(tensor.shape[1] > 1 and tensor.stride(1) == 1 for tensor in (images, weight))
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _convolution_forward(images, weight, bias, stride, padding, dilation, *_):
    if (images.device, images.dtype) != (weight.device, weight.dtype):
        raise RuntimeError(f"input is {images.dtype} on {images.device}, weight is {weight.dtype} on {weight.device}")
    _enqueue_node("library", "convolution")
    output_size = []
    for axis in (0, -1):  # An argument may have one value for both axes.
        kernel_extent = dilation[axis] * (weight.shape[2:][axis] - 1) + 1
        output_size.append((images.shape[2:][axis] + 2 * padding[axis] - kernel_extent) // stride[axis] + 1)
    shape = (len(images), len(weight), *output_size)
    memory_format = _get_memory_format(images, weight)
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=memory_format)


def _convolution_backward(grad_output, images, weight, *options):
    memory_format = _get_memory_format(images, weight)
    gradients = [torch.empty_like(tensor, memory_format=memory_format) for tensor in (images, weight)]
    gradients.append(weight.new_empty(len(weight)))
    output_mask = options[-1]
    for _ in range(sum(output_mask)):
        _enqueue_node("library", "convolution_backward")
    return tuple(gradient if is_needed else None for gradient, is_needed in zip(gradients, output_mask))


def _replace_cudnn():
    """Replaces cuDNN's convolution with one graph node and disables its attention. That API is too large to stub."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    with warnings.catch_warnings(action="ignore"):  # torch warns about every overridden kernel.
        _overrides.impl("convolution", _convolution_forward, "CUDA")
        _overrides.impl("convolution_backward", _convolution_backward, "CUDA")


def install_hooks():
    _redirect_native_kernels()
    _replace_cudnn()
    if COMPUTES_VALUES:
        host_execution.install_hooks(functools.partial(_enqueue_node, "triton"))
    else:
        kernel_check.verify_kernel = lambda *args, **kwargs: True  # A check would compare uninitialized memory.

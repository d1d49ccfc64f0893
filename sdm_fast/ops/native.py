"""Loads the extension module, and validates a tensor's layout, device and dtype before a kernel gets its pointer."""

import functools
import logging
from typing import NoReturn

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

INTERFACE_VERSION = 8  # kInterfaceVersion in csrc/bindings.cpp
_REINSTALL_HINT = "run `pip install .` in the checkout"
MISSING_MODULE_REASON = "sdm_fast was installed without a C++ compiler"
INSTALL_HINT = (
    "install GCC or Clang (`apt install g++ python3-dev`, `xcode-select --install`, or WSL on Windows), "
    f"then {_REINSTALL_HINT}"
)
_NULL = 0
_CPU_INDEX = -1


class _MissingModule:
    """Replaces the extension module in an installation without one."""

    def __getattr__(self, name: str) -> NoReturn:
        error_type = AttributeError if name.startswith("_") else ImportError  # Introspection probes private names.
        raise error_type(f"{name} needs the compiled kernels, but {MISSING_MODULE_REASON}: {INSTALL_HINT}")


try:
    # torch is imported first, so that both share one OpenMP runtime.
    import sdm_fast._native as module
except ModuleNotFoundError:  # A module that exists but cannot be loaded raises a plain ImportError.
    module = _MissingModule()  # type: ignore[assignment]
IS_BUILT = not isinstance(module, _MissingModule)
if IS_BUILT and module.INTERFACE_VERSION != INTERFACE_VERSION:
    raise ImportError(f"{module.__file__} was built from another version of sdm_fast: {_REINSTALL_HINT}")

KERNELS_BY_DTYPE = {torch.float32: module.f32, torch.float64: module.f64} if IS_BUILT else {}


def warn_if_missing() -> None:
    """Logs how to get the compiled kernels, if this installation has none."""
    if not IS_BUILT:
        logger.warning("%s, so it uses the slower reference backend: %s", MISSING_MODULE_REASON, INSTALL_HINT)


def get_data_ptr(tensor: Tensor | None, device: torch.device, dtype: torch.dtype) -> int:
    """Returns the tensor's data pointer, or null for None. The caller must keep the tensor alive while it is in use.

    Raises:
        ValueError: unless ``tensor`` is contiguous and has this ``device`` and ``dtype``.
    """
    if tensor is None:
        return _NULL
    if tensor.dtype is dtype and tensor.is_contiguous() and tensor.device == device:
        return tensor.data_ptr()
    raise ValueError(f"a kernel needs contiguous {dtype} on {device}, but got {tensor.dtype} on {tensor.device}")


def make_contiguous(tensor: Tensor | None) -> Tensor | None:
    """Makes an optional tensor contiguous."""
    return None if tensor is None else tensor.contiguous()


def get_launch_target(device: torch.device) -> tuple[int, int]:
    """Returns a kernel's launch arguments: (-1, thread count) on the CPU, or (GPU index, current stream handle)."""
    if device.index is None:
        return _CPU_INDEX, torch.get_num_threads()
    return device.index, torch.cuda.current_stream(device).cuda_stream


def get_gpu_index(device: torch.device) -> int:
    """Returns the index of ``device``, or of the current GPU for ``torch.device("cuda")``."""
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def is_cuda_usable(device: torch.device) -> bool:
    """Returns whether the CUDA kernels were built and the driver can run them on ``device``.

    Example:
        >>> is_cuda_usable(torch.device("cpu"))
        False
    """
    is_nvidia_gpu = device.type == "cuda" and torch.version.hip is None  # ROCm names its devices "cuda" too.
    has_cuda_kernels = IS_BUILT and module.CUDA_BUILD_INFO is not None
    return is_nvidia_gpu and has_cuda_kernels and module.is_cuda_usable(get_gpu_index(device))

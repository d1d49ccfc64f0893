"""Backend names, and the rules that select a backend for a call."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Literal, get_args

import torch

from sdm_fast.ops import native

Backend = Literal["cpu", "cuda", "triton", "reference"]
# The type of a `backend` argument. "auto" selects the first backend that can run.
BackendRequest = Literal["auto", Backend]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

# A CUDA compute capability, as (major, minor).
Capability = tuple[int, int]
_MIN_TF32_CAPABILITY = (8, 0)  # Triton uses tensor cores only on sm_80 and later.
_ROCM_REASON = "its kernels need an NVIDIA GPU, and torch is built for ROCm"


def _find_missing_build_tool() -> str | None:
    """Returns what Triton lacks to compile its kernel launchers at run time, or None if it lacks nothing."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler ({' or '.join(compilers)})"
    # Debian's default scheme names an include directory under /usr/local, which Triton does not use.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return "Python's C headers (Python.h)"
    return None


# Evaluated at import, because torch.compile traces backend selection and cannot trace file system calls.
_MISSING_BUILD_TOOL = _find_missing_build_tool()


def get_triton_environment_error() -> str | None:
    """Returns the reason why this installation cannot run the Triton kernels on any GPU, or None."""
    if torch.version.hip is not None:
        return _ROCM_REASON
    if _MISSING_BUILD_TOOL is not None:
        return f"Triton needs {_MISSING_BUILD_TOOL} at run time"
    return None


def check_backend_name(backend: BackendRequest) -> None:
    """Raises ValueError unless ``backend`` is ``auto`` or a backend name."""
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {BACKENDS}, not {backend!r}")


def _get_cuda_unsupported_reason(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the inputs are on {device}"
    if native.is_cuda_usable(device):
        return None
    if torch.version.hip is not None:
        return _ROCM_REASON
    if native.module.CUDA_BUILD_INFO:
        return "the driver cannot run this build"
    return "sdm_fast was built without nvcc"


def _get_triton_unsupported_reason(
    device: torch.device, dtype: torch.dtype, allow_interpreter: bool, min_capability: Capability
) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype == torch.float64:
        return "its kernels are float32"
    if device.type != "cuda":
        is_interpreted = allow_interpreter and os.environ.get("TRITON_INTERPRET") == "1"
        return None if is_interpreted else f"the inputs are on {device}"
    if torch.cuda.get_device_capability(device) < min_capability:
        return f"Triton needs sm_{min_capability[0]}{min_capability[1]} or later"
    return get_triton_environment_error()


def _get_unsupported_reason(
    backend: Backend, device: torch.device, dtype: torch.dtype, allow_interpreter: bool, min_capability: Capability
) -> str | None:
    """Returns the reason why ``backend`` cannot run, or None if it can."""
    if backend in ("cpu", "cuda") and not native.IS_BUILT:
        return f"{native.MISSING_MODULE_REASON}: {native.INSTALL_HINT}"
    if backend == "cpu" and device.type != "cpu":
        return f"the inputs are on {device}"
    if backend == "cuda":
        return _get_cuda_unsupported_reason(device)
    if backend == "triton":
        return _get_triton_unsupported_reason(device, dtype, allow_interpreter, min_capability)
    return None


@functools.cache
def resolve_backend(
    backend: BackendRequest,
    candidates: tuple[Backend, ...],
    device: torch.device,
    dtype: torch.dtype,
    min_capability: Capability = _MIN_TF32_CAPABILITY,
) -> Backend:
    """Resolves a ``backend`` argument to the backend that runs the call.

    Args:
        backend: ``auto`` or a backend name.
        candidates: the backends that have a kernel for this call, best first. ``reference`` is the fallback.
        device: the device of the inputs.
        dtype: the compute dtype.
        min_capability: the minimum compute capability of the op's Triton kernels.

    Raises:
        ValueError: if ``backend`` is unknown, or names a backend that cannot run.
    """
    check_backend_name(backend)
    if backend == "auto":
        for candidate in candidates:
            # Triton's interpreter is too slow for "auto", so it runs only for backend="triton".
            if (
                _get_unsupported_reason(
                    candidate, device, dtype, allow_interpreter=False, min_capability=min_capability
                )
                is None
            ):
                return candidate
        return "reference"

    if backend != "reference" and backend not in candidates:
        raise ValueError(
            f"backend={backend!r} cannot run: it has no kernel for this op, at this size and with these options"
        )
    reason = _get_unsupported_reason(backend, device, dtype, allow_interpreter=True, min_capability=min_capability)
    if reason is not None:
        raise ValueError(f"backend={backend!r} cannot run: {reason}")
    return backend

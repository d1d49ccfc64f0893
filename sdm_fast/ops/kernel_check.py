"""The check of a kernel against its reference implementation, before a job relies on it.

With ``backend="auto"``, each op checks its GPU kernels at their first use in a process. A kernel that fails is rejected
for the rest of the process: the op warns, and uses its reference implementation. A named backend is never checked.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Hashable, Iterable

import torch
from torch import Tensor

from sdm_fast.ops import native, registration

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # This bounds the relative L1 error.
_REDUCED_PRECISION_TOLERANCE = 3e-2  # for TF32 and bf16

_lock = threading.RLock()
_verified: set[tuple[str, torch.device, Hashable]] = set()
_rejected: set[tuple[str, torch.device]] = set()


def is_matmul_precision_reduced(device: torch.device) -> bool:
    """Returns whether float32 matmuls may run in TF32 or bf16."""
    # `fp32_precision` also reflects the legacy flags, whose getters raise once `fp32_precision` has been set.
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")  # type: ignore[attr-defined]


def get_tolerance(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Returns the bound on ``compute_relative_error`` for a kernel that computes in ``dtype``."""
    is_reduced = dtype.itemsize < torch.float32.itemsize or is_matmul_precision_reduced(device)
    return _REDUCED_PRECISION_TOLERANCE if is_reduced else _TOLERANCE


def compute_relative_error(results: Iterable[Tensor], expected_results: Iterable[Tensor]) -> float:
    """Returns the largest relative L1 error of any of ``results``, or NaN if one contains NaN."""
    pairs = [(result.detach().cpu(), expected.detach().cpu()) for result, expected in zip(results, expected_results)]
    errors = [(result.double() - expected).abs().sum() / expected.double().abs().sum() for result, expected in pairs]
    return float(torch.stack(errors).max())


def generate_inputs(*shape: int) -> Tensor:
    """Returns fixed, normally distributed float32 values on the CPU, without advancing the global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _resolve_index(device: torch.device) -> torch.device:
    return torch.device("cuda", native.get_gpu_index(device)) if device.type == "cuda" else device


def is_rejected(name: str, device: torch.device) -> bool:
    """Returns whether the kernels of the op ``name`` have failed a check on ``device``."""
    return bool(_rejected) and (name, _resolve_index(device)) in _rejected


def _can_run_check(device: torch.device) -> bool:
    """Returns False during graph capture, ``torch.func`` transforms and tracing, where a check cannot read values."""
    if registration.is_graph_capturing(device) or registration.is_transformed(()) or torch.jit.is_tracing():
        return False
    return type(torch.empty(0)) is Tensor


@contextlib.contextmanager
def _isolate_from_caller(device: torch.device) -> Generator[None]:
    """Resets the modes of the call that triggers a check. Its saved-tensor hooks may be those of a checkpoint."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        if device.type == "cuda" and (sync_debug_mode := torch.cuda.get_sync_debug_mode()):
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, sync_debug_mode)
        yield


def _find_fault(device: torch.device, measure_error: Callable[[], float], tolerance: float) -> str | None:
    try:
        with _isolate_from_caller(device):
            error = measure_error()
    except torch.OutOfMemoryError:
        raise  # This says nothing about the kernel.
    except Exception as exception:  # Triton's compiler, ptxas and the driver each raise their own types.
        return f"{type(exception).__name__}: {(str(exception).strip().splitlines() or [''])[-1]}"
    return None if error <= tolerance else f"error {error:.2g}, tolerance {tolerance:.2g}"


def verify_kernel(
    name: str,
    device: torch.device,
    measure_error: Callable[[], float],
    variant: Hashable = None,
    tolerance: float | None = None,
) -> bool:
    """Returns whether the kernels of the op ``name`` may be used on ``device``, and checks them if that is unknown.

    Args:
        name: the op. One failed variant rejects all of its kernels on ``device``.
        device: the device of the inputs.
        measure_error: runs the kernels and the reference on a small input, and returns their difference.
        variant: identifies the kernels that ``measure_error`` runs. Each variant is checked once. Where no check can
            run, such as during graph capture, it is postponed to the next call.
        tolerance: the largest error that passes, by default ``get_tolerance(device)``. NaN or an exception fails.
    """
    device = _resolve_index(device)
    if is_rejected(name, device):
        return False
    key = name, device, variant
    if key in _verified or not _can_run_check(device):
        return True
    with _lock:
        if key in _verified or is_rejected(name, device):
            return not is_rejected(name, device)
        fault = _find_fault(device, measure_error, get_tolerance(device) if tolerance is None else tolerance)
        if fault is None:
            _verified.add(key)
            return True
        _rejected.add((name, device))
    logger.warning(
        f"the {name} kernel failed its check on {device} ({fault}); using the slower reference implementation. "
        "Please report this with the output of `sdm-fast info`"
    )
    return False

"""Backend selection for the matrix ops."""

import functools

import torch

from sdm_fast.ops import backends, kernel_check, registration
from sdm_fast.ops.backends import Backend, BackendRequest
from sdm_fast.ops.matrix import cpu
from sdm_fast.ops.matrix.series import MatrixKernels

_CHECK_NAME = "MCR"


def _measure_kernel_error(backend: Backend, device: torch.device) -> float:
    from sdm_fast.ops.matrix.mcr import mcr_loss  # That module imports this one.

    first, noise = kernel_check.generate_inputs(2, 32, 48)
    views = torch.stack([first, first + noise])

    def compute_loss_and_gradient(inputs: torch.Tensor, request: BackendRequest) -> list[torch.Tensor]:
        z1, z2 = inputs.requires_grad_()
        loss = mcr_loss(z1, z2, backend=request)
        return [loss, *torch.autograd.grad(loss, inputs)]

    expected = compute_loss_and_gradient(views.double(), "reference")
    return kernel_check.compute_relative_error(compute_loss_and_gradient(views.to(device), backend), expected)


def verify_kernels(backend: Backend, device: torch.device) -> bool:
    """Returns whether the kernels of ``backend`` agree with the reference on ``device``. They are checked once."""
    return kernel_check.verify_kernel(_CHECK_NAME, device, functools.partial(_measure_kernel_error, backend, device))


@registration.assume_constant_result
def select_backend(backend: BackendRequest, device: torch.device, dtype: torch.dtype) -> Backend:
    """Returns the backend of ``mcr_loss`` and ``matrix_log`` for a finite ``order``.

    Args:
        backend: ``auto`` or a backend name.
        device: the device of the inputs.
        dtype: float32 or float64.

    Raises:
        ValueError: if ``backend`` is unknown or cannot run.

    Example:
        >>> select_backend("auto", torch.device("cpu"), torch.float32)
        'cpu'
    """
    selected_backend = backends.resolve_backend(backend, ("cpu", "triton"), device, dtype)
    if backend == "auto" and selected_backend == "triton":
        verify_kernels(selected_backend, device)
    return "reference" if backend == "auto" and kernel_check.is_rejected(_CHECK_NAME, device) else selected_backend


@registration.assume_constant_result
def check_exact_backend(backend: BackendRequest, device: torch.device, dtype: torch.dtype) -> None:
    """Raises ValueError if ``backend`` cannot run ``order=None``, which has no custom GPU kernel."""
    backends.resolve_backend(backend, ("cpu",), device, dtype)


@functools.cache
def get_matrix_kernels(backend: Backend) -> MatrixKernels:
    """Returns the module that implements ``MatrixKernels`` for the ``cpu`` or ``triton`` backend."""
    if backend == "triton":
        # Imported lazily because Triton is optional.
        from sdm_fast.kernels import mcr as kernels

        return kernels
    return cpu

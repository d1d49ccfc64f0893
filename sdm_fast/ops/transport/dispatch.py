"""The custom op for entropic transport: backend selection, convergence checks and the autograd formula."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from sdm_fast.ops import backends, kernel_check, registration
from sdm_fast.ops.backends import Backend, BackendRequest
from sdm_fast.ops.native import is_cuda_usable
from sdm_fast.ops.registration import Gradients
from sdm_fast.ops.transport import check, gradient, native, reference, residual_tracking, triton
from sdm_fast.ops.transport.problem import (
    InputGradients,
    Problem,
    Solution,
    Solver,
    allocate_gradients,
    allocate_solution,
    check_weights,
    read_residuals,
    warn_if_unconverged,
)

_SOLVERS: dict[Backend, Solver] = {"cpu": native, "cuda": native, "triton": triton, "reference": reference}
_GPU_CHECKS = {"cuda": check.verify_cuda_solver, "triton": check.verify_triton_solver}

# Up to this M * N * d, one thread block computes the cost matrix faster than Triton's sequence of launches.
_MAX_SINGLE_BLOCK_WORK = 2**26
# The minimum tolerance of the backward pass in machine epsilons. Rounding keeps its residual above a few of them.
_MIN_BACKWARD_TOL_IN_EPSILONS = 8


@functools.lru_cache(maxsize=1024)
def _select_supported_backend(
    backend: BackendRequest, device: torch.device, dtype: torch.dtype, m: int, n: int, d: int
) -> Backend:
    if is_cuda_usable(device):
        is_too_slow = backend != "cuda" and m * n * d > _MAX_SINGLE_BLOCK_WORK
        if is_too_slow or not native.fits_shared_memory(device, dtype, m, n):
            return backends.resolve_backend(backend, ("cpu", "triton"), device, dtype, triton.MIN_CAPABILITY)
    return backends.resolve_backend(backend, ("cpu", "cuda", "triton"), device, dtype, triton.MIN_CAPABILITY)


def select_backend(
    backend: BackendRequest, device: torch.device, dtype: torch.dtype, m: int, n: int, d: int
) -> Backend:
    """Returns the backend of ``dsa_scores`` and ``pot_scores`` for ``eps`` > 0.

    Args:
        backend: ``auto`` or a backend name.
        device: the device of the features.
        dtype: float32 or float64.
        m: the number of unlabeled samples.
        n: the number of labeled samples.
        d: the feature dimension.

    Raises:
        ValueError: if ``backend`` is unknown or cannot run.

    Example:
        >>> select_backend("auto", torch.device("cpu"), torch.float32, 128, 64, 128)
        'cpu'
    """
    if backend == "auto" and kernel_check.is_rejected(check.NAME, device):
        return "reference"
    return _select_supported_backend(backend, device, dtype, m, n, d)


def _check_convergence(problem: Problem, stats: Tensor) -> None:
    """Raises for invalid weights, and warns at ``max_iter``. The weights are read only if a solve did not converge."""
    residuals = read_residuals(stats)
    has_nan = math.isnan(sum(residuals))
    if has_nan or max(residuals) > problem.tol:
        k = problem.tau_or_k if problem.partial else None
        check_weights(problem.a, problem.b, k)
        warn_if_unconverged(residuals, problem.tol)


def _solve(
    x: Tensor,
    y: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    init: Tensor | None,
    partial: bool,
    tau_or_k: float,
    eps: float,
    tol: float,
    max_iter: int,
    log: bool,
    backend: BackendRequest,
) -> Solution:
    """Solves a ``Problem``, passed field by field because an op schema has no struct type."""
    device = x.device
    *batch_shape, m, d = x.shape
    selected_backend = select_backend(backend, device, x.dtype, m, y.shape[-2], d)
    if 0 in batch_shape:
        return allocate_solution(x, y)

    problem = Problem(x, y, a, b, init, partial, tau_or_k, eps, tol, max_iter, log)
    if backend == "auto" and selected_backend in _GPU_CHECKS and not _GPU_CHECKS[selected_backend](problem):
        selected_backend = "reference"
    scores, potentials, stats = _SOLVERS[selected_backend].solve(problem)

    # Synchronizing after the CUDA kernel would stall a training step, so it happens only for an explicit max_iter.
    is_async = selected_backend == "cuda" and max_iter == 0
    if registration.is_graph_capturing(device):
        residual_tracking.report_residual(scores, stats, tol)
    elif not is_async:
        _check_convergence(problem, stats)
    return scores, potentials, stats


def _compute_gradients(
    grad_output: Tensor,
    x: Tensor,
    y: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    scores: Tensor,
    potentials: Tensor,
    partial: bool,
    tau_or_k: float,
    eps: float,
    tol: float,
    log: bool,
    backend: BackendRequest,
) -> InputGradients:
    """Returns the gradients of x, y, a and b, given a solved problem and the gradient of its scores."""
    if 0 in x.shape[:-2]:
        return allocate_gradients(x, y)
    tol = max(tol, _MIN_BACKWARD_TOL_IN_EPSILONS * torch.finfo(x.dtype).eps)
    problem = Problem(x, y, a, b, init=None, partial=partial, tau_or_k=tau_or_k, eps=eps, tol=tol, max_iter=0, log=log)
    n, d = y.shape[-2:]
    selected_backend = select_backend(backend, x.device, x.dtype, x.shape[-2], n, d)
    if selected_backend == "cpu":
        return native.compute_gradients(problem, scores, potentials, grad_output)
    uses_triton = selected_backend == "triton" and n > gradient.MAX_DIRECT_COLUMNS
    if uses_triton and (backend != "auto" or check.verify_triton_plan(problem)):
        return gradient.compute_gradients(problem, scores, potentials, grad_output, triton.create_implicit_plan)
    return gradient.compute_gradients(problem, scores, potentials, grad_output)


def _fake_gradients(grad_output: Tensor, x: Tensor, y: Tensor, *_: object) -> InputGradients:
    return allocate_gradients(x, y)


_backward_op = registration.register_op(
    "transport_backward(Tensor grad_output, Tensor x, Tensor y, Tensor? a, Tensor? b, Tensor scores,"
    " Tensor potentials, bool partial, float tau_or_k, float eps, float tol, bool log, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _compute_gradients,
    fake=_fake_gradients,
    supports_batch_dims=True,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Solution) -> None:
    x, y, a, b, _init, partial, tau_or_k, eps, tol, _max_iter, log, backend = inputs
    scores, potentials, stats = output
    ctx.save_for_backward(x, y, a, b, scores, potentials)
    ctx.mark_non_differentiable(potentials, stats)
    ctx.options = (partial, tau_or_k, eps, tol, log, backend)


def _backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> Gradients:
    input_grads = _backward_op(grad_output, *ctx.saved_tensors, *ctx.options)
    needs_grad = ctx.needs_input_grad
    # Only the first four arguments, x, y, a and b, have a gradient.
    grads: list[Tensor | None] = [None] * len(needs_grad)
    for index, grad in enumerate(input_grads):
        if needs_grad[index]:
            grads[index] = grad
    return tuple(grads)


op = registration.register_op(
    "transport(Tensor x, Tensor y, Tensor? a, Tensor? b, Tensor? init, bool partial, float tau_or_k, float eps,"
    " float tol, int max_iter, bool log, str backend) -> (Tensor, Tensor, Tensor)",
    _solve,
    fake=allocate_solution,
    setup_context=_setup_context,
    backward=_backward,
    supports_batch_dims=True,
)

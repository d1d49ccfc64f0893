"""Gradients of the transport scores by implicit differentiation, whose memory does not grow with the iterations.

At the solution, row i distributes its mass S_i over the columns as p_ij = softmax_j(z_ij + g_j), where z = cos / eps
and g is the potentials over eps. The elasticity theta relates the log mass to the row's log-sum-exp:

    d log S_i = theta_i d LSE_j(z_ij + g_j)

For DSA theta is eps / (tau + eps). For partial transport it is 0 on saturated rows and 1 on the others. A mass
therefore has an elastic part, theta S, and an inelastic part, (1 - theta) S. Let w be the gradient of the loss with
respect to log S. The column sums must equal b, and lam holds the Lagrange multipliers of that constraint:

    H lam = p^T (theta w),      H = diag(p^T S) - p^T diag((1 - theta) S) p         the adjoint system
    dL/dz_ij = p_ij (theta_i w_i + (1 - theta_i) S_i (p lam)_i - S_i lam_j)
    dL/db = lam

The ``cpu`` backend implements this in one native kernel. The ``triton`` backend supplies its own matmuls with p, and
the other backends use ``BlockedPlan``.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from sdm_fast.ops import registration
from sdm_fast.ops.transport import problem as common
from sdm_fast.ops.transport.problem import InputGradients, Problem
from sdm_fast.reference.transport import compute_reciprocal_norm, get_weights_or_uniform, l2_normalize

# Up to this many columns, forming and factoring H costs less than conjugate gradients.
MAX_DIRECT_COLUMNS = 256

# A block of p should fit in a CPU's cache, or be large enough to saturate a GPU.
_CPU_BLOCK_BYTES = 8 << 20
_GPU_BLOCK_BYTES = 128 << 20
_MIN_BLOCK_ROWS = 16

# H is singular if all rows are saturated, or a column has zero weight. A ridge term keeps it positive definite: the
# first two constants in the direct solve, and a few machine epsilons in the iterative solve.
_RELATIVE_RIDGE = 1e-14
_ABSOLUTE_RIDGE = 1e-300
_RIDGE_EPSILONS = 4
# A column is treated as empty if its sum is below this multiple of the smallest normal number, to avoid overflow.
_EMPTY_COLUMN_MARGIN = 1e8
# The relative residual above which a solve in a CUDA graph has failed. The default tol is too near the rounding error.
_MAX_CAPTURED_RESIDUAL = 1e-3


class PlanOperator(Protocol):
    """The products with p (batch, M, N) that the backward pass needs."""

    def compute_column_sums(self, *weights: Tensor) -> tuple[Tensor, ...]:
        """Returns p^T v as (batch, N) for each v of (batch, M)."""

    def apply_coupling(self, inelastic_mass: Tensor, vector: Tensor) -> Tensor:
        """Returns p^T diag(inelastic_mass) p vector as (batch, N)."""

    def compute_normalized_gradients(
        self, theta_w: Tensor, inelastic_mass: Tensor, mass: Tensor, lam: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of the L2-normalized rows of x and of y, and p lam."""


# Constructs the operator from x (batch, M, d), y (batch, N, d), the potentials (batch, N) and eps.
PlanFactory = Callable[[Tensor, Tensor, Tensor, float], PlanOperator]


class BlockedPlan:
    """Iterates over p (batch, M, N) in row blocks, cached up to the memory budget and otherwise recomputed."""

    def __init__(self, x: Tensor, y: Tensor, potentials: Tensor, eps: float) -> None:
        self.eps = eps
        self.x = x  # (batch, M, d)
        self.x_reciprocal_norms = compute_reciprocal_norm(x)  # (batch, M, 1)
        self.y_over_eps = l2_normalize(y).mT / eps  # (batch, d, N)
        self.g = potentials[:, None] / eps  # (batch, 1, N)

        batch_size, n, d = y.shape
        row_bytes = batch_size * max(n, d) * x.element_size()
        block_bytes = _CPU_BLOCK_BYTES if x.is_cpu else _GPU_BLOCK_BYTES
        self.block_rows = max(_MIN_BLOCK_ROWS, block_bytes // row_bytes)
        self.max_cached_blocks = common.MEMORY_BUDGET // (self.block_rows * row_bytes)
        self.cached_blocks: list[Tensor] = []

    def get_normalized_x(self, rows: slice) -> Tensor:
        return self.x[:, rows] * self.x_reciprocal_norms[:, rows]

    def _compute_block(self, rows: slice) -> Tensor:
        p = torch.baddbmm(self.g, self.get_normalized_x(rows), self.y_over_eps).softmax(-1)
        # Flush negligible entries to zero, because their products would be slow denormals.
        negligible = torch.finfo(p.dtype).eps ** 2
        return torch.threshold_(p, negligible, 0)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        for block_index, start in enumerate(range(0, self.x.shape[1], self.block_rows)):
            rows = slice(start, start + self.block_rows)
            if block_index < len(self.cached_blocks):
                p = self.cached_blocks[block_index]
            else:
                p = self._compute_block(rows)
                if block_index < self.max_cached_blocks:
                    self.cached_blocks.append(p)
            yield rows, p

    def compute_column_sums(self, *weights: Tensor) -> tuple[Tensor, ...]:
        """Returns p^T v as (batch, N) for each v of (batch, M), from one pass over p."""
        stacked = torch.stack(weights, 1)
        sums = stacked.new_zeros(())
        for rows, p in self:
            sums = sums + stacked[..., rows] @ p
        return sums.unbind(1)

    def apply_coupling(self, inelastic_mass: Tensor, vector: Tensor) -> Tensor:
        product = torch.zeros_like(vector)
        for rows, p in self:
            row_values = (vector[:, None] @ p.mT) * inelastic_mass[:, None, rows]
            product += (row_values @ p)[:, 0]
        return product

    def compute_normalized_gradients(
        self, theta_w: Tensor, inelastic_mass: Tensor, mass: Tensor, lam: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_x = self.x.new_empty(self.x.shape)
        grad_y = self.x.new_zeros(self.y_over_eps.mT.shape)
        p_lam = torch.empty_like(theta_w)
        for rows, p in self:
            p_lam[:, rows] = (lam[:, None] @ p.mT)[:, 0]
            row_term = torch.addcmul(theta_w[:, rows], inelastic_mass[:, rows], p_lam[:, rows])
            grad_z = torch.addcmul(row_term[..., None], mass[:, rows, None], lam[:, None], value=-1)
            grad_z.mul_(p)
            grad_x[:, rows] = grad_z @ self.y_over_eps.mT
            grad_y.baddbmm_(grad_z.mT, self.get_normalized_x(rows), alpha=1 / self.eps)
        return grad_x, grad_y, p_lam


def _solve_cholesky(plan: BlockedPlan, inelastic_mass: Tensor, elastic_sums: Tensor, rhs: Tensor) -> Tensor:
    """Solves H lam = rhs by a Cholesky factorization in float64.

    With the coupling K = p^T diag((1 - theta) S) p, H is the graph Laplacian of K plus diag(p^T (theta S)). Building
    the diagonal from those parts avoids a cancellation.
    """
    coupling = rhs.new_zeros((), dtype=torch.float64)
    for rows, p in plan:
        coupling = coupling + (p.mT @ (p * inelastic_mass[:, rows, None])).double()
    diagonal = (coupling.sum(-1) + elastic_sums) * (1 + _RELATIVE_RIDGE) + _ABSOLUTE_RIDGE
    hessian = torch.diag_embed(diagonal) - (coupling + coupling.mT) / 2

    factor = torch.linalg.cholesky_ex(hessian).L
    lam = torch.cholesky_solve(rhs.double()[..., None], factor)
    return lam[..., 0].to(rhs.dtype)


def _compute_row_dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _solve_conjugate_gradient(
    plan: PlanOperator, inelastic_mass: Tensor, column_sums: Tensor, rhs: Tensor, problem: Problem
) -> Tensor:
    """Solves H lam = rhs by conjugate gradients, preconditioned by the column sums. Each iteration reads p once."""
    finfo = torch.finfo(rhs.dtype)
    diagonal = column_sums * (1 + _RIDGE_EPSILONS * finfo.eps)
    preconditioner = torch.where(column_sums > _EMPTY_COLUMN_MARGIN * finfo.tiny, 1 / column_sums, 0)

    # During CUDA graph capture the host cannot read the residual, so the iteration count is fixed.
    allow_sync = not registration.is_graph_capturing(rhs.device)
    max_iter = common.MAX_ITER if allow_sync else common.get_captured_iteration_count(problem)

    # The system is solved for a right-hand side of L1 norm 1, which makes the tolerance relative.
    scale = rhs.abs().sum(-1, keepdim=True) + finfo.tiny
    residual = rhs / scale
    lam = torch.zeros_like(rhs)
    direction = residual * preconditioner
    rz = _compute_row_dot(residual, direction)
    for _ in range(max_iter):
        error = residual.abs().sum(-1, keepdim=True)
        is_unconverged = error > problem.tol
        if allow_sync and not is_unconverged.any():
            return lam * scale

        hessian_direction = diagonal * direction - plan.apply_coupling(inelastic_mass, direction)
        step_size = torch.where(is_unconverged, rz / _compute_row_dot(direction, hessian_direction), 0)
        lam = lam + step_size * direction
        residual = residual - step_size * hessian_direction

        previous_rz = rz
        rz = _compute_row_dot(residual.square(), preconditioner)
        beta = rz / (previous_rz + finfo.tiny)
        direction = residual * preconditioner + beta * direction

    if allow_sync:
        common.warn_if_unconverged(error.flatten().tolist(), problem.tol)
        return lam * scale
    # A CUDA graph cannot warn, so the gradients of an unconverged problem are NaN.
    is_unconverged = residual.abs().sum(-1, keepdim=True) > max(problem.tol, _MAX_CAPTURED_RESIDUAL)
    return torch.where(is_unconverged, math.nan, lam * scale)


def _l2_normalize_backward(grad: Tensor, z: Tensor) -> Tensor:
    """Converts the gradient of u = z / |z| to the gradient of z, in place: (grad - u <u, grad>) / |z|."""
    reciprocal_norms = compute_reciprocal_norm(z)
    normalized = z * reciprocal_norms
    projection = torch.linalg.vecdot(normalized, grad)[..., None]
    grad.addcmul_(normalized, projection, value=-1)
    return grad.mul_(reciprocal_norms)


def compute_gradients(
    problem: Problem, scores: Tensor, potentials: Tensor, grad_output: Tensor, create_plan: PlanFactory = BlockedPlan
) -> InputGradients:
    """Differentiates a solved batch of problems.

    Args:
        problem: the problem of the forward pass. Its ``tol`` is the tolerance for the adjoint system.
        scores: (..., M), from the forward pass.
        potentials: (..., N), from the forward pass.
        grad_output: (..., M), the gradient of the scores.
        create_plan: constructs the operator for p, if N is too large for the direct solve.

    Returns:
        The gradients of x, y, a and b.
    """
    # Flatten the batch dimensions.
    m, d = problem.x.shape[-2:]
    n = problem.y.shape[-2]
    x = problem.x.reshape(-1, m, d)
    y = problem.y.reshape(-1, n, d)
    a = get_weights_or_uniform(problem.a, problem.x).reshape(-1, m)
    total_b = 1.0 if problem.b is None else problem.b.reshape(-1, n).sum(-1, keepdim=True)
    scores = scores.reshape(-1, m)
    grad_output = grad_output.reshape(-1, m)

    # The terms of the formulas, with the masses scaled to sum to 1.
    if problem.log:
        w = torch.where(scores == -math.inf, 0, grad_output)
        scores = scores.exp()
    else:
        w = grad_output * scores
    theta: Tensor | float
    if problem.partial:
        mass = scores * a * problem.tau_or_k / total_b
        theta = (scores < 1).to(x.dtype)
    else:
        mass = scores / total_b
        theta = problem.eps / (problem.tau_or_k + problem.eps)
    inelastic_mass = mass * (1 - theta)
    theta_w = theta * w

    # The adjoint system.
    potentials = potentials.reshape(-1, n)
    plan: PlanOperator
    if n <= MAX_DIRECT_COLUMNS:
        plan = BlockedPlan(x, y, potentials, problem.eps)
        rhs, elastic_sums = plan.compute_column_sums(theta_w, mass * theta)
        lam = _solve_cholesky(plan, inelastic_mass, elastic_sums, rhs)
    else:
        plan = create_plan(x, y, potentials, problem.eps)
        rhs, column_sums = plan.compute_column_sums(theta_w, mass)
        lam = _solve_conjugate_gradient(plan, inelastic_mass, column_sums, rhs, problem)

    # The gradients of the features.
    grad_x, grad_y, p_lam = plan.compute_normalized_gradients(theta_w, inelastic_mass, mass, lam)
    _l2_normalize_backward(grad_x, x)
    _l2_normalize_backward(grad_y, y)

    # The gradients of the weights. A partial score is mass / (k * a), which subtracts w from the gradient of log a.
    constraint_term = inelastic_mass * p_lam
    grad_log_a = -constraint_term - theta_w if problem.partial else w - theta_w - constraint_term
    grad_a = torch.where(a > 0, grad_log_a / a, 0)
    grad_b = lam / total_b
    return (
        grad_x.view(problem.x.shape),
        grad_y.view(problem.y.shape),
        grad_a.contiguous().view(problem.x.shape[:-1]),
        grad_b.contiguous().view(problem.y.shape[:-1]),
    )

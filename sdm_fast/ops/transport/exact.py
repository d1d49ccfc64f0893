"""Exact DSA, for ``eps=0`` (SDM paper, proposition 3.1).

Without entropic regularization, the plan's nonzero entries form a forest over the M rows followed by the N columns.
csrc/sinkhorn/exact_solver.cpp finds that forest. The masses then have a closed form, which this module evaluates in
torch so that autograd can differentiate it.
"""

import itertools
import math

import torch
from torch import Tensor

from sdm_fast.errors import InputError
from sdm_fast.ops import native, registration
from sdm_fast.ops.backends import BackendRequest
from sdm_fast.ops.transport.problem import (
    ITERATIONS,
    RESIDUAL,
    Problem,
    Solution,
    check_weights,
    read_residuals,
    warn_if_unconverged,
)
from sdm_fast.reference.transport import compute_cosine_cost, get_weights_or_uniform, l2_normalize

MAX_ENTRIES = 2**26  # A dense float64 cost matrix of this size fills the memory budget of 512 MiB.
_DEFAULT_PIVOTS_PER_NODE = 1000
_NO_PARENT = -1

# Each node's parent (..., M + N), the potentials (..., N) and the statistics (..., 2): pivots and the duality gap.
Forest = tuple[Tensor, Tensor, Tensor]


def _allocate_forest(x: Tensor, y: Tensor, *_: object) -> Forest:
    *batch_shape, m, _d = x.shape
    n = y.shape[-2]
    parents = x.new_empty((*batch_shape, m + n), dtype=torch.int64)
    potentials = x.new_empty((*batch_shape, n))
    stats = x.new_empty((*batch_shape, 2))
    return parents, potentials, stats


def _find_forest(x: Tensor, y: Tensor, a: Tensor, b: Tensor, tau: float, max_iter: int) -> Forest:
    """Solves one problem, in float64 on the CPU."""
    parents, potentials, stats = _allocate_forest(x, y)
    parents.fill_(_NO_PARENT)
    if not all(tensor.isfinite().all() for tensor in (x, y, a, b)):
        potentials.fill_(math.nan)
        stats[ITERATIONS] = 0
        stats[RESIDUAL] = math.nan
        return parents, potentials, stats

    # The kernel takes only the rows and columns of positive weight, with each side's weights summing to 1.
    rows = a.nonzero()[:, 0]
    columns = b.nonzero()[:, 0]
    nodes = torch.cat([rows, columns + len(x)])
    cost = compute_cosine_cost(x[rows], y[columns])
    row_weights = a[rows] / a.sum()
    column_weights = b[columns] / b.sum()
    kernel_parents = torch.empty_like(nodes)
    kernel_potentials = x.new_empty(len(columns))
    native.module.solve_exact_transport(
        native.get_data_ptr(cost, x.device, torch.float64),
        native.get_data_ptr(row_weights, x.device, torch.float64),
        native.get_data_ptr(column_weights, x.device, torch.float64),
        len(rows),
        len(columns),
        tau,
        max_iter or _DEFAULT_PIVOTS_PER_NODE * len(nodes),
        native.get_data_ptr(kernel_parents, x.device, torch.int64),
        native.get_data_ptr(kernel_potentials, x.device, torch.float64),
        native.get_data_ptr(stats, x.device, torch.float64),
    )
    parents[nodes] = torch.where(kernel_parents == _NO_PARENT, _NO_PARENT, nodes[kernel_parents])
    potentials.fill_(-math.inf)
    potentials[columns] = kernel_potentials
    return parents, potentials, stats


def _find_forests(x: Tensor, y: Tensor, a: Tensor, b: Tensor, tau: float, tol: float, max_iter: int) -> Forest:
    """Solves each problem of the batch on the CPU, and returns the results on the inputs' device."""
    check_weights(a, b)
    device = x.device
    x, y, a, b = (tensor.cpu() for tensor in (x, y, a, b))
    parents, potentials, stats = _allocate_forest(x, y)
    for index in itertools.product(*(range(size) for size in x.shape[:-2])):
        parents[index], potentials[index], stats[index] = _find_forest(
            x[index], y[index], a[index], b[index], tau, max_iter
        )
    warn_if_unconverged(read_residuals(stats), tol)
    return parents.to(device), potentials.to(device), stats.to(device)


_forest_op = registration.register_op(
    "transport_forest(Tensor x, Tensor y, Tensor a, Tensor b, float tau, float tol, int max_iter)"
    " -> (Tensor, Tensor, Tensor)",
    _find_forests,
    fake=_allocate_forest,
)


def _compute_potentials_and_roots(x: Tensor, y: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each node's potential relative to its tree's root, and that root. Both are (..., M + N).

    Along an edge u_i + v_j = C_ij. So u at a row, and -v at a column, is a sum of signed edge costs up to the root.
    """
    node_count = parents.shape[-1]
    nodes = torch.arange(node_count, device=x.device)
    is_row = nodes < x.shape[-2]
    is_root = parents == _NO_PARENT
    ancestors = torch.where(is_root, nodes, parents)

    normalized = torch.cat([l2_normalize(x), l2_normalize(y)], -2)
    parent_features = normalized.take_along_dim(ancestors[..., None], -2)
    edge_costs = 1 - (normalized * parent_features).sum(-1)
    sums = torch.where(is_root, 0, torch.where(is_row, edge_costs, -edge_costs))

    # Pointer doubling: each round doubles the length of the path that a node has summed.
    for _ in range(int(node_count).bit_length()):
        sums = sums + sums.gather(-1, ancestors)
        ancestors = ancestors.gather(-1, ancestors)
    return sums, ancestors


def _compute_log_masses(x: Tensor, y: Tensor, a: Tensor, b: Tensor, parents: Tensor, tau: float) -> Tensor:
    """Returns log S as (..., M). A tree's column weight is split over its rows in proportion to a_i exp(-u_i / tau).

    S_i = demand * a_i exp(-u_i / tau) / supply,    demand = sum_j b_j,    supply = sum_i a_i exp(-u_i / tau)
    """
    m = x.shape[-2]
    potentials, roots = _compute_potentials_and_roots(x, y, parents)
    row_roots = roots[..., :m]
    column_roots = roots[..., m:]
    # Each tree's sums are scattered to its root, and then gathered by each of its rows.
    zeros = torch.zeros_like(potentials)

    has_weight = a > 0
    logits = torch.where(has_weight, a, 1).log() - potentials[..., :m] / tau
    tree_max = zeros.scatter_reduce(-1, row_roots, logits.detach(), "amax", include_self=False)
    logits = logits - tree_max.gather(-1, row_roots)

    supply = zeros.scatter_add(-1, row_roots, logits.exp()).gather(-1, row_roots)
    demand = zeros.scatter_add(-1, column_roots, b).gather(-1, row_roots)
    log_scale = (torch.where(has_weight, demand, 1) / supply).log()
    return torch.where(has_weight, logits + log_scale, -math.inf)


def solve(problem: Problem, backend: BackendRequest) -> Solution:
    """Solves a batch of DSA problems exactly. The scores are differentiable in the features and the weights."""
    if backend not in ("auto", "cpu"):
        raise ValueError(f"backend={backend!r} cannot run: eps=0 is solved on the CPU")
    if not native.IS_BUILT:
        raise InputError(
            f"eps=0 needs the compiled kernels, but {native.MISSING_MODULE_REASON}; use a small positive eps, or "
            f"{native.INSTALL_HINT}"
        )
    if problem.x.shape[-2] * problem.y.shape[-2] > MAX_ENTRIES:
        raise ValueError(f"eps=0 requires M * N to be at most {MAX_ENTRIES:,}; use a small positive eps")

    x = problem.x.double()
    y = problem.y.double()
    a = get_weights_or_uniform(problem.a, x).double()
    b = get_weights_or_uniform(problem.b, y).double()
    tau = problem.tau_or_k
    parents, potentials, stats = _forest_op(
        x.detach(), y.detach(), a.detach(), b.detach(), tau, problem.tol, problem.max_iter
    )

    # Non-finite inputs give NaN scores. The NaN is added, not selected, so that it propagates to the gradients.
    nan_if_invalid = torch.where(stats[..., RESIDUAL, None].isfinite(), 0.0, math.nan)
    log_scores = _compute_log_masses(x, y, a, b, parents, tau) + nan_if_invalid
    scores = log_scores if problem.log else log_scores.exp()
    dtype = problem.x.dtype
    return scores.to(dtype), potentials.to(dtype), stats.to(dtype)

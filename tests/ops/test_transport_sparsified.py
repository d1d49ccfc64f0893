"""Tests the CPU solver above its memory budget, where it iterates on a sparsified plan."""

import math

import pytest
import torch

from sdm_fast import dsa_scores, pot_scores
from sdm_fast.ops.transport import get_default_tolerance
from tests.ops.support import compute_dsa_oracle, compute_l1_error, make_clusters

# The rows are sorted by class and end inside a tile. The columns end inside the sparsified plan's second column block.
ROW_COUNTS = [60] * 6 + [41]
COLUMN_COUNTS = [180, 200, 150, 210, 160, 137, 0]
# This fits the sparsified plan and one or two tiles of the 1.7 MB matrix.
MEMORY_BUDGET = 500_000


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr("sdm_fast.ops.transport.problem.MEMORY_BUDGET", MEMORY_BUDGET)


def solve_with_gradients(scores, x, y, **options):
    """Returns the scores, the SolverInfo, and the gradients of all tensors."""
    tensors = {"unlabeled": x, "labeled": y} | {name: options.pop(name) for name in "ab" if name in options}
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    result, info = scores(**leaves, return_info=True, **options)
    grad_output = torch.arange(len(x)).cos().to(result)
    return result.detach(), info, torch.autograd.grad(result, list(leaves.values()), grad_output)


def assert_matches_reference(scores, x, y, **options):
    """Checks the scores and the gradients against plain PyTorch in float64, and returns the number of iterations."""
    result, info, grads = solve_with_gradients(scores, x, y, **options)
    tol = get_default_tolerance(x.dtype, options["eps"])
    expected, _, expected_grads = solve_with_gradients(
        scores, x.double(), y.double(), backend="reference", tol=tol / 50, **options
    )
    assert info.converged
    if options.get("log"):
        torch.testing.assert_close(result.double(), expected, atol=1e-3, rtol=0)
    else:
        assert compute_l1_error(result, expected) < tol
    # The gradient amplifies the solver's error, with or without sparsification: about 17 times at eps = 0.001.
    for grad, expected_grad in zip(grads, expected_grads):
        assert compute_l1_error(grad, expected_grad) < (30 if options["eps"] <= 0.001 else 10) * tol
    return int(info.iterations)


@pytest.mark.parametrize(
    ("scores", "options"),
    [
        pytest.param(dsa_scores, {"eps": 0.005, "tau": 0.005}, id="peaked"),
        pytest.param(dsa_scores, {"eps": 0.01, "log": True}, id="logarithms"),
        pytest.param(dsa_scores, {"eps": 0.001, "tau": 0.001}, id="tiny eps"),
        pytest.param(dsa_scores, {"eps": 1.0, "tau": 1.0}, id="flat"),
        pytest.param(pot_scores, {"eps": 0.1}, id="partial"),
    ],
)
def test_sparse_solver_converges_in_few_iterations(scores, options):
    x, y = make_clusters(ROW_COUNTS, COLUMN_COUNTS, spread=1.0)
    assert assert_matches_reference(scores, x, y, **options) <= 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sparse_solver_is_deterministic_on_each_instruction_set(two_threads, instruction_set, dtype):
    x, y = (side.to(dtype) for side in make_clusters(ROW_COUNTS, COLUMN_COUNTS, spread=1.0, d=21))
    result, info, grads = solve_with_gradients(dsa_scores, x, y, tau=0.003, eps=0.003, tol=1e-4)
    repeated, _, repeated_grads = solve_with_gradients(dsa_scores, x, y, tau=0.003, eps=0.003, tol=1e-4)
    assert info.iterations <= 4
    assert compute_l1_error(result, compute_dsa_oracle(x, y, tau=0.003, eps=0.003)) < 1e-4
    assert all(map(torch.equal, (result, *grads), (repeated, *repeated_grads)))

    # Both backends differentiate the same solution here.
    _, _, expected = solve_with_gradients(
        dsa_scores, x, y, tau=0.003, eps=0.003, tol=1e-4, init=info.potentials, backend="reference"
    )
    assert max(map(compute_l1_error, grads, expected)) < 1e-3


def test_sparse_solver_handles_zero_and_wide_range_weights():
    x, y = make_clusters(ROW_COUNTS, COLUMN_COUNTS, spread=1.0)
    a = torch.logspace(-6, 0, len(x))
    b = torch.logspace(-3, 0, len(y))
    a[:100] = 0
    b[::7] = 0
    result = dsa_scores(x, y, a=a, b=b)
    assert (result[:100] == 0).all()
    assert compute_l1_error(result[100:], compute_dsa_oracle(x[100:], y[b > 0], a[100:], b[b > 0])) < 2e-5
    assert_matches_reference(dsa_scores, x, y, a=a + 0.1, b=b + 0.1, eps=0.005, tau=0.005)


@pytest.mark.parametrize("zero_count", [0, 600])
def test_uncached_rows_are_rescaled_when_later_columns_are_much_closer(instruction_set, zero_count):
    """A row's first columns are of other classes or have no weight, so they underestimate its maximum."""
    x, y = make_clusters(ROW_COUNTS, COLUMN_COUNTS, spread=0.3)
    b = torch.ones(len(y))
    b[:zero_count] = 0
    result = dsa_scores(x, y, b=b / b.sum(), tau=0.005, eps=0.005)
    expected = compute_dsa_oracle(x, y[zero_count:], tau=0.005, eps=0.005)
    assert compute_l1_error(result, expected) < get_default_tolerance(x.dtype, 0.005)


@pytest.mark.parametrize("spread", [0, 0.3, 1.0])
@pytest.mark.parametrize("tol", [1e-1, 1e-3])
def test_sparse_solver_residual_bounds_error(spread, tol):
    x, y = make_clusters(ROW_COUNTS, COLUMN_COUNTS, spread=spread)
    result, info = dsa_scores(x, y, tau=0.3, eps=0.03, tol=tol, return_info=True)
    rounding = 1e-6
    assert compute_l1_error(result, compute_dsa_oracle(x, y, tau=0.3, eps=0.03)) - rounding <= info.residual <= tol


def test_sparse_solver_falls_back_to_dense_iterations(monkeypatch):
    # Most of the mass must cross between tight clusters, so early plans predict the final sparsity pattern poorly.
    x, y = make_clusters([41, 60, 300], [900, 100, 37], spread=0.05)
    result, info = pot_scores(x, y, eps=0.003, return_info=True)
    monkeypatch.undo()
    expected, dense_info = pot_scores(x, y, eps=0.003, return_info=True)
    assert info.converged
    assert info.iterations < 2 * dense_info.iterations + 20
    assert compute_l1_error(result, expected) < 2e-4


@pytest.mark.parametrize("row", [0, -1])
def test_sparse_solver_confines_nan_to_its_problem(row):
    x, y = make_clusters(ROW_COUNTS, COLUMN_COUNTS, spread=1.0)
    x = x.repeat(2, 1, 1)
    x[0, row] = math.nan
    result = dsa_scores(x.requires_grad_(), y)
    (grad,) = torch.autograd.grad(result, x, torch.randn_like(result))
    assert result[0].isnan().all()
    assert grad[0].isnan().all()
    assert result[1].isfinite().all()
    assert grad[1].isfinite().all()

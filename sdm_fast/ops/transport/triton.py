"""The ``triton`` transport backend. It supports any size, since it can recompute the cost matrix in each iteration."""

import functools
from typing import TYPE_CHECKING

from torch import Tensor

from sdm_fast.ops.transport import log_domain
from sdm_fast.ops.transport.gradient import PlanOperator
from sdm_fast.ops.transport.problem import MAX_ITER, Problem, Solution

# The functions import the kernels lazily, because Triton is optional.
if TYPE_CHECKING:
    from sdm_fast.kernels.sinkhorn.config import LaunchConfig

# The kernels have a launch configuration for the T4 (sm_75), where their matmuls do not use tensor cores.
MIN_CAPABILITY = (7, 5)


def _run_sinkhorn(
    problem: Problem, a: Tensor, b: Tensor, max_iter: int, allow_sync: bool, config: "LaunchConfig | None"
) -> Solution:
    from sdm_fast.kernels.sinkhorn.solver import solve_sinkhorn

    return solve_sinkhorn(
        problem.x,
        problem.y,
        a,
        b,
        problem.init,
        problem.partial,
        problem.tau_or_k,
        problem.eps,
        problem.tol,
        max_iter,
        allow_sync=allow_sync,
        config=config,
    )


def solve(problem: Problem, config: "LaunchConfig | None" = None) -> Solution:
    """Solves a float32 batch on its GPU, or in Triton's interpreter. ``config`` replaces that of the device."""
    return log_domain.solve(problem, functools.partial(_run_sinkhorn, config=config))


def get_equivalent_config(problem: Problem) -> "LaunchConfig":
    """Returns a configuration with which a problem of any size runs the kernels of ``problem``."""
    from sdm_fast.kernels.sinkhorn import solver

    return solver.get_equivalent_config(problem.x, problem.y, problem.eps, problem.tol, problem.max_iter or MAX_ITER)


def create_implicit_plan(x: Tensor, y: Tensor, potentials: Tensor, eps: float) -> PlanOperator:
    """Returns the operator of the backward pass, whose Triton matmuls never materialize the plan."""
    from sdm_fast.kernels.sinkhorn.backward import ImplicitPlan

    return ImplicitPlan(x, y, potentials, eps)

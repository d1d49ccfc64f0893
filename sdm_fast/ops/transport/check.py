"""The first-use checks of the GPU transport kernels, on small problems that run the same kernels as a given one."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sdm_fast.ops import kernel_check
from sdm_fast.ops.transport import gradient, native, reference, triton
from sdm_fast.ops.transport.problem import MAX_ITER, Problem, Solution

NAME = "transport"
_SHAPE = (144, 80)  # M and N; more than one tile of rows, and more than the CUDA kernel keeps in registers
_REGISTER_SHAPE = (128, 64)  # the largest problem that the CUDA kernel keeps in registers
_SMALL_SHAPE = (64, 48)
_RANK = 6  # of the features, so that their cosines vary at any dimension
_EPS = 0.1
_TAU = 0.1
_K = 1.5
_TOL = 1e-4
_MAX_ITER = 100  # A correct kernel needs about 10 iterations.


def _generate_features(m: int, n: int, d: int) -> tuple[Tensor, Tensor]:
    coefficients, basis = kernel_check.generate_inputs(m + n + d, _RANK).split([m + n, d])
    x, y = (coefficients.double() @ basis.double().T).split([m, n])
    return x, y


def _measure_solver_error(solve: Callable[[Problem], Solution], like: Problem, shape: tuple[int, int]) -> float:
    x, y = _generate_features(*shape, like.x.shape[-1])
    tau_or_k = _K if like.partial else _TAU
    problem = Problem(x, y, None, None, None, like.partial, tau_or_k, _EPS, _TOL, _MAX_ITER, log=False)
    scores, _, _ = solve(problem._replace(x=x.to(like.x), y=y.to(like.y)))
    expected, _, _ = reference.solve(problem._replace(max_iter=MAX_ITER))
    return kernel_check.compute_relative_error([scores], [expected])


def _measure_plan_error(device: torch.device, d: int) -> float:
    m, n = _SHAPE
    x, y = _generate_features(m, n, d)
    row_vectors = kernel_check.generate_inputs(3, 1, m).double().abs()
    potentials, multipliers = kernel_check.generate_inputs(2, 1, n).double() * _EPS

    def apply_plan(create_plan: gradient.PlanFactory, convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
        plan = create_plan(convert(x[None]), convert(y[None]), convert(potentials), _EPS)
        theta_w, inelastic_mass, mass = map(convert, row_vectors)
        gradients = plan.compute_normalized_gradients(theta_w, inelastic_mass, mass, convert(multipliers))
        return [*plan.compute_column_sums(mass), *gradients]

    results = apply_plan(triton.create_implicit_plan, lambda tensor: tensor.to(device, torch.float32))
    return kernel_check.compute_relative_error(results, apply_plan(gradient.BlockedPlan, Tensor.clone))


def verify_cuda_solver(problem: Problem) -> bool:
    """Returns whether the CUDA kernel may solve ``problem``."""
    m = problem.x.shape[-2]
    n = problem.y.shape[-2]
    is_small = m <= _REGISTER_SHAPE[0] and n <= _REGISTER_SHAPE[1]
    shape = _SMALL_SHAPE if is_small else (min(m, _SHAPE[0]), min(n, _SHAPE[1]))
    measure_error = functools.partial(_measure_solver_error, native.solve, problem, shape)
    variant = "cuda", is_small, problem.x.dtype, problem.partial
    return kernel_check.verify_kernel(NAME, problem.x.device, measure_error, variant)


def verify_triton_solver(problem: Problem) -> bool:
    """Returns whether the Triton kernels may solve ``problem``."""
    config = triton.get_equivalent_config(problem)
    solve = functools.partial(triton.solve, config=config)
    measure_error = functools.partial(_measure_solver_error, solve, problem, _SHAPE)
    is_tf32 = kernel_check.is_matmul_precision_reduced(problem.x.device)
    variant = "triton", config, problem.x.shape[-1], problem.partial, is_tf32
    return kernel_check.verify_kernel(NAME, problem.x.device, measure_error, variant)


def verify_triton_plan(problem: Problem) -> bool:
    """Returns whether the Triton kernels may differentiate ``problem``."""
    device = problem.x.device
    d = problem.x.shape[-1]
    measure_error = functools.partial(_measure_plan_error, device, d)
    return kernel_check.verify_kernel(NAME, device, measure_error, variant=("triton backward", d))

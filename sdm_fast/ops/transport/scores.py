"""``dsa_scores`` and ``pot_scores``, and their argument validation."""

from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from sdm_fast.ops import backends, checks, kernel_check, registration
from sdm_fast.ops.backends import BackendRequest
from sdm_fast.ops.transport import check, dispatch, exact, native
from sdm_fast.ops.transport.problem import ITERATIONS, RESIDUAL, Problem

_EXACT_TOLERANCE = 1e-9  # the default bound on the duality gap, for eps = 0
_MAX_ITERATION_COUNT = 2**24  # The kernels count iterations in float32, which is exact up to this value.
# The rounding error of the masses is proportional to 1 / eps. At these values it is 0.2%.
_MIN_EPS_FLOAT32 = 1e-4
_MIN_EPS_FLOAT64 = 1e-12
_CPU = torch.device("cpu")

# The features x and y, the weights a and b, and the initial potentials.
_Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


class SolverInfo(NamedTuple):
    """Convergence information. All fields are tensors on the input device, so returning them does not synchronize.

    Example:
        >>> unlabeled, labeled = torch.randn(128, 32), torch.randn(64, 32)
        >>> masses, info = dsa_scores(unlabeled, labeled, return_info=True)
        >>> bool(info.converged)
        True
        >>> masses = dsa_scores(unlabeled + 0.01, labeled, init=info.potentials)  # a warm start
    """

    iterations: Tensor  # (...) Sinkhorn iterations; pivots for eps = 0
    residual: Tensor  # (...) an upper bound on the masses' L1 error over sum(b); the duality gap for eps = 0
    converged: Tensor  # (...) residual <= tol
    potentials: Tensor  # (..., N) v, with plan_ij = mass_i * softmax_j((v_j - C_ij) / eps); pass it as `init`


class _SharedOptions(TypedDict, total=False):
    a: Tensor | None
    b: Tensor | None
    eps: float
    tol: float | None
    max_iter: int | None
    init: Tensor | None
    backend: BackendRequest


class DSAOptions(_SharedOptions, total=False):
    """The problem and solver options of ``dsa_scores``, for wrappers that forward them."""

    tau: float


class POTOptions(_SharedOptions, total=False):
    """The problem and solver options of ``pot_scores``."""

    k: float


def get_default_tolerance(dtype: torch.dtype, eps: float) -> float:
    """Returns a tolerance slightly above the rounding error of the masses in ``dtype``.

    The rounding error of a cosine is amplified by 1 / eps. For large ``eps``, the summation error dominates.
    """
    if dtype == torch.float64:
        cosine_error, sum_error = 2e-15, 1e-12
    else:
        cosine_error, sum_error = 2e-7, 2e-5
    return max(sum_error, cosine_error / eps)


def _check_eps_precision(eps: float, dtype: torch.dtype) -> None:
    """Raises ValueError for a positive ``eps`` at which rounding in ``dtype`` would dominate the result."""
    min_eps = _MIN_EPS_FLOAT64 if dtype == torch.float64 else _MIN_EPS_FLOAT32
    if 0 < eps < min_eps:
        raise ValueError(
            f"eps={eps} is too small for {dtype}, whose rounding error it would amplify: the minimum is "
            f"{_MIN_EPS_FLOAT32} for float32 features, and {_MIN_EPS_FLOAT64} for float64 features"
        )


def _get_batch_shape(x: Tensor, y: Tensor, a: Tensor | None, b: Tensor | None, init: Tensor | None) -> torch.Size:
    """Validates ``a``, ``b`` and ``init``, and returns the broadcast shape of all batch dimensions."""
    m = x.shape[-2]
    n = y.shape[-2]
    batch_shapes = {"unlabeled": x.shape[:-2], "labeled": y.shape[:-2]}
    for name, vector, size in (("a", a, m), ("b", b, n), ("init", init, n)):
        if vector is None:
            continue
        checks.check_floating_tensor(name, vector, dims=1)
        checks.check_same_device(name, vector, "unlabeled", x)
        if vector.shape[-1] != size:
            raise ValueError(f"{name} must have {size} entries, but has shape {tuple(vector.shape)}")
        batch_shapes[name] = vector.shape[:-1]
    # torch.broadcast_shapes is slow, and seldom needed.
    if all(shape == batch_shapes["unlabeled"] for shape in batch_shapes.values()):
        return batch_shapes["unlabeled"]
    try:
        return torch.broadcast_shapes(*batch_shapes.values())
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in batch_shapes.items())
        raise ValueError(f"the batch dimensions do not broadcast: {shapes}") from None


def _broadcast_tensor(tensor: Tensor, dtype: torch.dtype, batch_shape: torch.Size, dims: int) -> Tensor:
    """Casts ``tensor`` to ``dtype``, and expands the dimensions before its last ``dims`` to ``batch_shape``."""
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    shape = tensor.shape
    if shape[:-dims] != batch_shape:
        tensor = tensor.expand(*batch_shape, *shape[-dims:])
    return tensor


def _broadcast_vector(vector: Tensor | None, dtype: torch.dtype, batch_shape: torch.Size) -> Tensor | None:
    return None if vector is None else _broadcast_tensor(vector, dtype, batch_shape, dims=1)


def _prepare_inputs(x: Tensor, y: Tensor, a: Tensor | None, b: Tensor | None, init: Tensor | None) -> _Tensors:
    """Validates the tensors, and converts them to a common dtype and batch shape."""
    checks.check_floating_tensor("unlabeled", x, 2)
    checks.check_floating_tensor("labeled", y, 2)
    checks.check_same_device("labeled", y, "unlabeled", x)
    if x.size(-1) != y.size(-1):
        raise ValueError(f"unlabeled has feature dimension {x.shape[-1]}, but labeled has {y.shape[-1]}")
    dtype = checks.get_compute_dtype(x, y)

    # The common case needs no conversion, whose overhead is significant for a small problem.
    has_no_vectors = a is None and b is None and init is None
    if has_no_vectors and x.ndim == y.ndim == 2 and x.dtype is y.dtype is dtype:
        return x, y, None, None, None

    batch_shape = _get_batch_shape(x, y, a, b, init)
    return (
        _broadcast_tensor(x, dtype, batch_shape, dims=2),
        _broadcast_tensor(y, dtype, batch_shape, dims=2),
        _broadcast_vector(a, dtype, batch_shape),
        _broadcast_vector(b, dtype, batch_shape),
        _broadcast_vector(init, dtype, batch_shape),
    )


def _compute_scores(
    tensors: _Tensors,
    *,
    partial: bool,
    tau_or_k: float,
    eps: float,
    log: bool,
    tol: float | None,
    max_iter: int | None,
    return_info: bool,
    backend: BackendRequest,
) -> Tensor | tuple[Tensor, SolverInfo]:
    """Validates the arguments, and runs the solver. ``Problem`` documents ``partial`` and ``tau_or_k``."""
    x, y, a, b, init = tensors
    # Fast path for default arguments on the CPU, where the general path's overhead rivals a training-size solve.
    has_defaults = a is b is init is tol is max_iter is None and backend == "auto" and not return_info
    has_defaults = has_defaults and eps >= _MIN_EPS_FLOAT32
    is_plain_call = has_defaults and registration.can_bypass_dispatcher(x, y)
    if is_plain_call and native.supports_fast_path(x, y) and not kernel_check.is_rejected(check.NAME, _CPU):
        return native.compute_scores_fast_path(x, y, partial, tau_or_k, eps, get_default_tolerance(x.dtype, eps), log)

    x, y, a, b, init = _prepare_inputs(x, y, a, b, init)
    _check_eps_precision(eps, x.dtype)
    if tol is None:
        tol = _EXACT_TOLERANCE if eps == 0 else get_default_tolerance(x.dtype, eps)
    else:
        checks.check_at_least("tol", tol, 0)
    if max_iter is None:
        max_iter = 0  # 0 selects the backend's default.
    else:
        checks.check_at_least("max_iter", max_iter, 1)
    backends.check_backend_name(backend)

    if eps == 0:
        problem = Problem(x, y, a, b, init, partial, tau_or_k, eps, tol, max_iter, log)
        scores, potentials, stats = exact.solve(problem, backend)
    else:
        init = None if init is None else init.detach()
        max_iter = min(max_iter, _MAX_ITERATION_COUNT)
        scores, potentials, stats = dispatch.op(x, y, a, b, init, partial, tau_or_k, eps, tol, max_iter, log, backend)

    if not return_info:
        return scores
    iterations = stats[..., ITERATIONS].long()
    residual = stats[..., RESIDUAL]
    return scores, SolverInfo(iterations, residual, residual <= tol, potentials)


@overload
def dsa_scores(
    unlabeled: Tensor,
    labeled: Tensor,
    *,
    log: bool = ...,
    return_info: Literal[False] = ...,
    **options: Unpack[DSAOptions],
) -> Tensor: ...
@overload
def dsa_scores(
    unlabeled: Tensor, labeled: Tensor, *, log: bool = ..., return_info: Literal[True], **options: Unpack[DSAOptions]
) -> tuple[Tensor, SolverInfo]: ...
def dsa_scores(
    unlabeled: Tensor,
    labeled: Tensor,
    *,
    a: Tensor | None = None,
    b: Tensor | None = None,
    tau: float = 0.01,
    eps: float = 0.01,
    log: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    init: Tensor | None = None,
    return_info: bool = False,
    backend: BackendRequest = "auto",
) -> Tensor | tuple[Tensor, SolverInfo]:
    """Scores unlabeled samples by Dynamic Score Aggregation (DSA; SDM paper, section 3.3).

    A sample's score is the mass that it sends to the labeled samples in semi-unbalanced optimal transport, with the
    cost 1 - cosine. A higher score means a likelier inlier. The scores are differentiable in the features and weights.

    The default ``tau`` is the paper's, for a training batch. Use ``tau=1`` for a whole pool. With any ``tau``, DSA
    assumes that the known classes have the same proportions in ``unlabeled`` as in ``b``. Where one class dominates the
    pool, its samples score below the outliers: pass the classes' sizes in ``b``, or use ``OpenSetClassifier``.

    Masses are relative to their pool. For a threshold, append n labeled samples to the pool instead of ``labeled``. A
    new inlier reaches the k-th smallest of their scores with probability 1 - k / (n + 1).

    Args:
        unlabeled: (..., M, d) features. The batch dimensions of all tensors broadcast.
        labeled: (..., N, d) features.
        a: (..., M) weights of the unlabeled samples, 1 / M by default. A zero weight excludes its sample.
        b: (..., N) masses that the labeled samples receive, 1 / N by default.
        tau: the weight of the KL penalty between the masses and ``a``.
        eps: the entropic regularization strength, at least 1e-4 in float32 and 1e-12 in float64. 0 solves the exact
            problem.
        log: whether to return log masses, which preserve the order of masses that underflow.
        tol: the maximum L1 error of the masses, relative to ``b.sum()``. The default depends on the dtype and ``eps``.
        max_iter: the maximum number of iterations. Reaching it issues a ``ConvergenceWarning``. A CUDA graph cannot
            warn, so there the scores are NaN instead, unless ``tol`` is 0.
        init: (..., N) initial potentials, such as those of a similar problem.
        return_info: whether to also return a ``SolverInfo``.
        backend: ``auto``, ``cpu``, ``cuda``, ``triton`` or ``reference``.

    Returns:
        (..., M) masses that sum to ``b.sum()`` or, with ``return_info``, the masses and a ``SolverInfo``.

    Example:
        >>> unlabeled = torch.tensor([[1.0, 0.1], [0.1, 1.0], [-1.0, -1.0]])
        >>> dsa_scores(unlabeled, torch.eye(2)).round(decimals=3)
        tensor([0.5000, 0.5000, 0.0000])

        A whole pool whose last class is unknown, with a threshold that keeps about 95% of the inliers:

        >>> generator = torch.Generator().manual_seed(0)
        >>> features = 3 * torch.eye(4, 32) + 0.5 * torch.randn(230, 4, 32, generator=generator)  # 4 classes
        >>> labeled, held_out = features[:10, :3].flatten(0, 1), features[10:30, :3].flatten(0, 1)
        >>> pool = features[30:].flatten(0, 1)
        >>> scores = dsa_scores(torch.cat([pool, held_out]), labeled, tau=1.0, log=True)
        >>> threshold = scores[len(pool) :].kthvalue(max(1, (len(held_out) + 1) // 20)).values
        >>> is_outlier = scores[: len(pool)] < threshold
        >>> (is_outlier.view(200, 4).float().mean(0) > 0.5).tolist()
        [False, False, False, True]
    """
    checks.check_positive("tau", tau)
    checks.check_at_least("eps", eps, 0)
    return _compute_scores(
        (unlabeled, labeled, a, b, init),
        partial=False,
        tau_or_k=tau,
        eps=eps,
        log=log,
        tol=tol,
        max_iter=max_iter,
        return_info=return_info,
        backend=backend,
    )


@overload
def pot_scores(
    unlabeled: Tensor,
    labeled: Tensor,
    *,
    log: bool = ...,
    return_info: Literal[False] = ...,
    **options: Unpack[POTOptions],
) -> Tensor: ...
@overload
def pot_scores(
    unlabeled: Tensor, labeled: Tensor, *, log: bool = ..., return_info: Literal[True], **options: Unpack[POTOptions]
) -> tuple[Tensor, SolverInfo]: ...
def pot_scores(
    unlabeled: Tensor,
    labeled: Tensor,
    *,
    a: Tensor | None = None,
    b: Tensor | None = None,
    k: float = 2.0,
    eps: float = 0.05,
    log: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    init: Tensor | None = None,
    return_info: bool = False,
    backend: BackendRequest = "auto",
) -> Tensor | tuple[Tensor, SolverInfo]:
    """Scores unlabeled samples by entropic partial optimal transport (POT paper, section 4).

    Each labeled sample sends exactly its ``b``, and each unlabeled sample receives at most its capacity, ``k * a``. The
    score is the fraction of that capacity that it receives. ``dsa_scores`` documents the remaining arguments.

    Args:
        unlabeled: (..., M, d) features.
        labeled: (..., N, d) features.
        k: the capacities as a multiple of ``a``. It is at least 1, and ``k * a.sum()`` must be at least ``b.sum()``.
        eps: the entropic regularization strength, at least 1e-4 in float32 and 1e-12 in float64.

    Returns:
        (..., M) scores in [0, 1] or, with ``return_info``, the scores and a ``SolverInfo``.

    Example:
        >>> unlabeled = torch.tensor([[1.0, 0.1], [0.1, 1.0], [-1.0, 0.0], [0.0, -1.0]])
        >>> pot_scores(unlabeled, torch.eye(2), k=2.0).round(decimals=2)
        tensor([1., 1., 0., 0.])
    """
    checks.check_at_least("k", k, 1)
    checks.check_positive("eps", eps)
    return _compute_scores(
        (unlabeled, labeled, a, b, init),
        partial=True,
        tau_or_k=k,
        eps=eps,
        log=log,
        tol=tol,
        max_iter=max_iter,
        return_info=return_info,
        backend=backend,
    )

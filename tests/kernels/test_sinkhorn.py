"""The Triton solver's code paths for large problems, forced on small inputs: fp16, the cost cache and split-K."""

import math

import pytest
import torch

from sdm_fast import ConvergenceWarning, dsa_scores, pot_scores, reference
from tests.ops.support import TRITON, compute_dsa_oracle, compute_l1_error, get_oracle, make_clusters

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", [TRITON])

RECOMPUTED = {"min_fp16_work": 0, "min_cached_feature_dim": math.inf}
CACHED = {"min_fp16_work": 0, "min_cached_feature_dim": 0}


@pytest.fixture
def override_config(monkeypatch):
    """Returns a function that overrides fields of the launch configuration. It sets sm_count=64 to force split-K."""
    from sdm_fast.kernels.sinkhorn import config

    get_default = config.get_launch_config

    def apply_overrides(**overrides):
        monkeypatch.setattr(
            config, "get_launch_config", lambda device: get_default(device)._replace(sm_count=64, **overrides)
        )

    return apply_overrides


@pytest.fixture
def launched_kernels(monkeypatch):
    """Returns a list that records the name of each kernel that a ``CosineLauncher`` launches."""
    from sdm_fast.kernels.sinkhorn.cosines import CosineLauncher

    names = []
    original_launch = CosineLauncher.__call__

    def record_launch(launcher, kernel, *args, **kwargs):
        names.append(kernel.fn.__name__)
        original_launch(launcher, kernel, *args, **kwargs)

    monkeypatch.setattr(CosineLauncher, "__call__", record_launch)
    return names


def compute_true_residual(x, y, masses, potentials, eps):
    """Returns |c - b|_1 in float64, for the plan defined by ``masses`` and ``potentials``."""
    logits = (potentials.double() - reference.transport.compute_cosine_cost(x.double(), y.double())) / eps
    column_sums = masses.double() @ logits.softmax(1)
    return float((column_sums - 1 / len(y)).abs().sum())


@pytest.mark.parametrize(
    ("overrides", "score_function", "shape"),
    [(RECOMPUTED, dsa_scores, (70, 40, 16)), (CACHED, dsa_scores, (40, 70, 130)), (CACHED, pot_scores, (30, 20, 100))],
)
def test_residual_correction_reaches_full_precision(
    backend, override_config, launched_kernels, overrides, score_function, shape
):
    m, n, d = shape
    x = torch.randn(m, d)
    y = torch.randn(n, d)
    a = torch.rand(m) + 0.5
    b = torch.rand(n) / 2 + 0.1
    a[:3] = 0
    b[-2:] = 0
    override_config(**overrides)
    result = backend(score_function, x, y, a=a, b=b)

    assert "residual_correction_kernel" in launched_kernels
    assert ("fill_cache_kernel" in launched_kernels) == (overrides is CACHED)
    assert (result[:3] == 0).all()
    assert compute_l1_error(result[3:], get_oracle(score_function)(x[3:], y[:-2], a[3:], b[:-2])) < 3e-5


def make_worst_case_rows(row_count):
    """Returns nearly equal unit rows. Within a row, float16 rounds all entries in the same, random direction."""
    d = 64
    fp16_midpoint = 1 + 2**-11
    rows = torch.zeros(row_count, d)
    rows[:, :-1] = (fp16_midpoint + 2**-14 * torch.randn(row_count, 1).sign()) / 8
    rows[:, -1] = (1 - rows.square().sum(1)).sqrt()
    return rows


@pytest.mark.parametrize("tol", [1e-1, 1e-3])
def test_residual_correction_bounds_error_under_worst_case_rounding(backend, override_config, tol):
    x = make_worst_case_rows(24)
    y = make_worst_case_rows(10)
    override_config(**RECOMPUTED)
    masses, info = backend(dsa_scores, x, y, tol=tol, return_info=True)

    float32_error = 1e-5
    assert info.residual <= tol
    assert compute_l1_error(masses.cpu(), compute_dsa_oracle(x, y)) <= info.residual + float32_error
    assert compute_true_residual(x, y, masses.cpu(), info.potentials.cpu(), eps=0.01) <= info.residual + float32_error


def test_solver_corrects_residual_at_max_iter_and_isolates_non_finite_problem(backend, override_config):
    x, y = make_clusters([14, 30, 20], [16, 5, 11], spread=0.3)
    batched_x = torch.stack([x, x])
    batched_x[0, 3, 1] = math.inf
    override_config(**CACHED)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        masses, info = backend(dsa_scores, batched_x, y, tau=1, max_iter=8, return_info=True)

    assert masses[0].isnan().all()
    assert info.iterations[1] == 8
    residual = compute_true_residual(x, y, masses[1].cpu(), info.potentials[1].cpu(), eps=0.01)
    assert residual <= info.residual[1] <= 1.01 * residual


@pytest.mark.parametrize("options", [{"eps": 0.001, "tol": 1.0}, {"tol": 0.0, "max_iter": 8}, {"max_iter": 1}])
@pytest.mark.filterwarnings("ignore::sdm_fast.ConvergenceWarning")
def test_solver_uses_split_fp16_when_correction_is_unsupported(backend, override_config, launched_kernels, options):
    override_config(**CACHED)
    backend(dsa_scores, torch.randn(5, 8), torch.randn(1, 8), **options)
    assert set(launched_kernels) == {"logsumexp_kernel"}


def test_cost_cache_falls_back_to_recomputation_without_memory(backend, override_config, launched_kernels, monkeypatch):
    new_empty = torch.Tensor.new_empty

    def raise_out_of_memory(tensor, *args, **kwargs):
        if kwargs.get("dtype") == torch.int16:
            raise torch.OutOfMemoryError
        return new_empty(tensor, *args, **kwargs)

    x = torch.randn(5, 8)
    y = torch.randn(1, 8)
    override_config(**CACHED, max_cache_bytes=1000)
    over_budget_scores = backend(dsa_scores, x, y)
    override_config(**CACHED)
    monkeypatch.setattr(torch.Tensor, "new_empty", raise_out_of_memory)
    out_of_memory_scores = backend(dsa_scores, x, y)

    assert "fill_cache_kernel" not in launched_kernels
    assert compute_l1_error(over_budget_scores, compute_dsa_oracle(x, y)) < 1e-4
    assert torch.equal(over_budget_scores, out_of_memory_scores)


@pytest.mark.parametrize(
    ("score_function", "options", "shape", "grad_scale"),
    [(dsa_scores, {"log": True}, (1, 70, 20, 130), 1e-20), (pot_scores, {"k": 1.3}, (2, 12, 9, 40), 1e12)],
)
def test_backward_kernels_match_float64(
    backend, override_config, launched_kernels, monkeypatch, score_function, options, shape, grad_scale
):
    batch_size, m, n, d = shape
    x = torch.randn(batch_size, m, d)
    y = torch.randn(batch_size, n, d)
    a = torch.rand(batch_size, m) + 0.5
    b = torch.rand(batch_size, n) + 0.1
    y[:, 1] = 0
    b[:, 0] = 0
    b *= a.sum(-1, keepdim=True) / b.sum(-1, keepdim=True)
    grad_output = grad_scale * torch.randn(batch_size, m)
    float64_inputs = [tensor.double().requires_grad_() for tensor in (x, y, a, b)]
    expected_scores, info = score_function(
        *float64_inputs[:2], a=float64_inputs[2], b=float64_inputs[3], backend="reference", return_info=True, **options
    )
    expected = torch.autograd.grad(expected_scores, float64_inputs, grad_output.double())

    override_config()
    monkeypatch.setattr("sdm_fast.ops.transport.gradient.MAX_DIRECT_COLUMNS", 0)
    inputs = [tensor.requires_grad_() for tensor in (x, y, a, b)]
    result = backend(score_function, x, y, a=a, b=b, init=info.potentials.float(), **options)
    grads = torch.autograd.grad(result, inputs, grad_output)

    assert "feature_gradient_kernel" in launched_kernels
    for grad, expected_grad in zip(grads, expected):
        assert compute_l1_error(grad, expected_grad) < 3e-4

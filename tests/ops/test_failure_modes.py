"""Tests that the ops refuse, mark or avoid what they cannot compute. GPU properties are mocked."""

import sysconfig

import pytest
import torch

from sdm_fast import dsa_scores, pot_scores
from sdm_fast.ops import backends, native, registration
from sdm_fast.ops.transport import gradient, problem
from sdm_fast.ops.transport.residual_tracking import track_max_residual
from tests.ops.support import needs_triton

GPU = torch.device("cuda", 0)
SCORE_FUNCTIONS = pytest.mark.parametrize("score_function", [dsa_scores, pot_scores])


@SCORE_FUNCTIONS
@pytest.mark.parametrize("options", [{}, {"return_info": True}, {"tol": 1e-3}, {"backend": "reference"}])
@pytest.mark.parametrize(
    ("dtype", "eps"), [(torch.float32, 1e-9), (torch.float32, 9e-5), (torch.bfloat16, 1e-6), (torch.float64, 1e-13)]
)
def test_scores_reject_eps_below_precision_of_dtype(score_function, options, dtype, eps):
    with pytest.raises(ValueError, match=f"eps={eps} is too small"):
        score_function(torch.randn(64, 8, dtype=dtype), torch.randn(16, 8, dtype=dtype), eps=eps, **options)


@pytest.mark.filterwarnings("ignore::sdm_fast.ConvergenceWarning")
@pytest.mark.parametrize(("dtype", "eps"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_pot_scores_at_minimum_eps_conserve_mass_or_report_no_convergence(dtype, eps):
    x, y = torch.randn(64, 8, dtype=dtype), torch.randn(16, 8, dtype=dtype)
    scores, info = pot_scores(x, y, k=2, eps=eps, return_info=True)
    assert bool(info.converged) <= (scores.sum().item() == pytest.approx(32, rel=2e-3))


@SCORE_FUNCTIONS
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_captured_solve_returns_nan_only_for_unconverged_problem(monkeypatch, score_function, backend):
    x, y = torch.randn(2, 40, 8), torch.randn(2, 20, 8)
    init = score_function(x, y, return_info=True)[1].potentials
    init[1] = 0  # Only the first problem starts at its solution.
    monkeypatch.setattr(registration, "is_graph_capturing", lambda device: True)
    scores, info = score_function(x, y, init=init, tol=1e-3, max_iter=2, backend=backend, return_info=True)
    assert info.converged.tolist() == [True, False]
    assert scores[0].isfinite().all() and scores[1].isnan().all()
    assert info.potentials.isfinite().all()


def test_captured_solve_keeps_scores_if_tracked_or_tol_is_zero(monkeypatch):
    monkeypatch.setattr(registration, "is_graph_capturing", lambda device: True)
    x, y = torch.randn(40, 8), torch.randn(20, 8)
    assert dsa_scores(x, y, max_iter=2, tol=0).isfinite().all()
    max_residual = torch.zeros(())
    with track_max_residual(max_residual):
        assert dsa_scores(x, y, max_iter=2).isfinite().all()
    assert max_residual > 1


@pytest.mark.parametrize("is_converged", [True, False])
def test_captured_backward_returns_nan_only_if_unconverged(monkeypatch, is_converged):
    x = torch.randn(40, 8, requires_grad=True)
    loss = dsa_scores(x, torch.randn(20, 8), tau=0.1, eps=0.05, backend="reference").square().sum()
    monkeypatch.setattr(gradient, "MAX_DIRECT_COLUMNS", 0)
    monkeypatch.setattr(registration, "is_graph_capturing", lambda device: True)
    if not is_converged:
        monkeypatch.setattr(problem, "get_captured_iteration_count", lambda _: 1)
    loss.backward()
    assert (x.grad.isfinite() if is_converged else x.grad.isnan()).all()


@pytest.fixture
def mock_gpu(monkeypatch):
    """Mocks a GPU on which both the CUDA and the Triton kernels run, and bypasses the caches of backend selection."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(backends, "_MISSING_BUILD_TOOL", None)
    monkeypatch.setattr(backends, "resolve_backend", backends.resolve_backend.__wrapped__)
    monkeypatch.setattr(native, "is_cuda_usable", native.is_cuda_usable.__wrapped__)
    monkeypatch.setattr(native.module, "CUDA_BUILD_INFO", "mock")
    monkeypatch.setattr(native.module, "is_cuda_usable", lambda index: True, raising=False)


@needs_triton
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_resolve_backend_selects_reference_on_rocm(mock_gpu, monkeypatch, backend):
    assert backends.resolve_backend("auto", (backend,), GPU, torch.float32) == backend
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert backends.resolve_backend("auto", (backend,), GPU, torch.float32) == "reference"
    with pytest.raises(ValueError, match="ROCm"):
        backends.resolve_backend(backend, (backend,), GPU, torch.float32)


@needs_triton
@pytest.mark.parametrize(
    ("file_names", "compiler_variable", "expected_reason"),
    [
        (["gcc", "Python.h"], None, None),
        (["my-cc", "Python.h"], "my-cc", None),
        (["Python.h"], None, "C compiler"),
        (["gcc", "Python.h"], "missing-cc", "missing-cc"),
        (["clang"], None, "Python.h"),
    ],
)
def test_resolve_backend_selects_reference_without_build_tools(
    mock_gpu, monkeypatch, tmp_path, file_names, compiler_variable, expected_reason
):
    for name in file_names:
        (tmp_path / name).touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler_variable:
        monkeypatch.setenv("CC", compiler_variable)
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path))
    monkeypatch.setattr(backends, "_MISSING_BUILD_TOOL", backends._find_missing_build_tool())
    selected = backends.resolve_backend("auto", ("triton",), GPU, torch.float32)
    assert selected == ("reference" if expected_reason else "triton")
    if expected_reason:
        with pytest.raises(ValueError, match=expected_reason):
            backends.resolve_backend("triton", ("triton",), GPU, torch.float32)

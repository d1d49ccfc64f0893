"""Tests MCR and the matrix logarithm."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdm_fast import matrix_log, mcr_loss, reference
from tests.ops.support import all_series_backends


def compute_mcr_oracle(z1, z2, lam=1.0, gamma=1.0, mu=1.0, order=4):
    """Evaluates the paper's formula in NumPy, with SciPy's logarithm."""
    x, y = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (z1.double().numpy(), z2.double().numpy()))
    rows, d = x.shape
    centering = (np.eye(rows) - 1 / rows) / rows
    c11 = x.T @ centering @ x
    c12 = x.T @ centering @ y
    c22 = y.T @ centering @ y
    eye = np.eye(d)

    def compute_shifted_log(c):
        if order is None:
            return scipy.linalg.logm(mu * eye + c).real
        return math.log(mu) * eye - sum(np.linalg.matrix_power(-c / mu, k) / k for k in range(1, order + 1))

    uniformity = np.trace(compute_shifted_log(c12))
    alignment = np.trace(c22 - (mu * eye + c11) @ compute_shifted_log(c22))
    return -lam * uniformity + gamma * alignment


def make_views(*shape, dtype=torch.float32):
    """Returns two correlated low-rank views, for which the higher-order terms of the series are significant."""
    z = torch.randn(*shape[:-1], 2, dtype=dtype) @ torch.randn(2, shape[-1], dtype=dtype)
    return z + 0.3 * torch.randn_like(z), z + 0.3 * torch.randn_like(z)


def compute_output_and_gradients(function, *inputs):
    """Returns the result and each input's gradient in float64, for a strided output gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    grad_output = torch.linspace(0.5, 2, 2 * result.numel())[::2].reshape(result.shape).to(result.dtype)
    grads = torch.autograd.grad(result, inputs, grad_output)
    return [tensor.detach().double() for tensor in (result, *grads)]


@given(
    rows=st.integers(1, 20),
    d=st.integers(1, 20),
    order=st.sampled_from([1, 2, 3, 4, 7, None]),
    mu=st.sampled_from([1.0, 1.7]),
)
def test_mcr_matches_paper_formula(rows, d, order, mu):
    z1, z2 = make_views(rows, d, dtype=torch.float64)
    options = {"lam": 0.6, "gamma": 1.3, "mu": mu, "order": order}
    expected = compute_mcr_oracle(z1, z2, **options)
    for backend_name in ("auto", "reference"):
        assert mcr_loss(z1, z2, backend=backend_name, **options).item() == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("shape", [(2, 4, 6), (7, 3), (4, 4)])
@pytest.mark.parametrize(
    "options",
    [{}, {"order": 1}, {"order": 5, "mu": 1.5, "lam": 0.3, "gamma": 2.0}, {"order": None}, {"order": None, "mu": 2.0}],
)
def test_mcr_passes_gradcheck(shape, options):
    inputs = [z.requires_grad_() for z in make_views(*shape, dtype=torch.float64)]
    assert torch.autograd.gradcheck(lambda z1, z2: mcr_loss(z1, z2, **options), inputs)


@all_series_backends
@pytest.mark.parametrize("shape", [(65, 100), (3, 7), (2, 2, 33, 16), (32, 32), (1, 8), (10, 130)])
def test_mcr_computes_float32_from_strided_views_under_autocast(backend, shape):
    z1, z2 = (z.mT.contiguous().mT for z in make_views(*shape))
    with torch.autocast(backend.device, torch.bfloat16):
        loss = backend(mcr_loss, z1.requires_grad_(), z2, mu=1.2)
    assert loss.dtype == torch.float32
    assert loss.shape == shape[:-2]
    result = compute_output_and_gradients(lambda *z: backend(mcr_loss, *z, mu=1.2), z1, z2)
    expected = compute_output_and_gradients(lambda *z: reference.mcr_loss(*z, mu=1.2), z1.double(), z2.double())
    torch.testing.assert_close([loss.detach().double(), *result[1:]], expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize(
    "shape",
    [(128, 128), (55, 301), (301, 55), (263, 270), (5, 37, 70), (3, 70, 37), (2, 1), (1, 2)],
    ids=["whole blocks", "wide", "tall", "several chunks", "wide batch", "tall batch", "one column", "one row"],
)
def test_mcr_matches_reference_for_each_instruction_set_and_work_partition(
    instruction_set, request, shape, dtype, tolerance
):
    z1, z2 = make_views(*shape, dtype=dtype)
    expected = compute_output_and_gradients(lambda *z: reference.mcr_loss(*z, mu=1.2), z1.double(), z2.double())
    request.getfixturevalue("two_threads")  # requested late, since two threads slow the reference under load
    result = compute_output_and_gradients(lambda *z: mcr_loss(*z, mu=1.2, backend="cpu"), z1, z2)
    for part, expected_part in zip(result, expected):
        assert (part - expected_part).abs().sum() <= tolerance * max(expected_part.abs().sum(), 1)


@pytest.mark.parametrize("order", [1, 2, 3, 6])
@pytest.mark.parametrize("shape", [(80, 90), (90, 80), (700, 80)])
def test_mcr_with_concurrent_products_matches_reference_at_each_order(request, shape, order):
    z1, z2 = make_views(*shape, dtype=torch.float64)
    expected = compute_output_and_gradients(lambda *z: reference.mcr_loss(*z, order=order), z1, z2)
    request.getfixturevalue("two_threads")
    result = compute_output_and_gradients(lambda *z: mcr_loss(*z, order=order, backend="cpu"), z1, z2)
    torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-13)


@all_series_backends
def test_mcr_handles_float16_zero_rows_and_nan(backend):
    z1, z2 = ((300 * z).half() for z in make_views(2, 12, 20))
    z1[0, 0] = 0
    loss, grad_z1, _ = compute_output_and_gradients(lambda *z: backend(mcr_loss, *z), z1, z2)
    torch.testing.assert_close(loss, reference.mcr_loss(z1.double() / 300, z2.double()), rtol=1e-5, atol=1e-6)
    assert grad_z1.isfinite().all()
    assert not grad_z1[0, 0].any()

    z2[0, 3, 1] = math.inf
    assert backend(mcr_loss, z1, z2).isnan().tolist() == [True, False]
    assert mcr_loss(z1, z2, order=None).isnan().tolist() == [True, False]


@pytest.mark.parametrize("order", [4, None])
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "z",
    [torch.cat([torch.eye(3), -torch.eye(3)]), torch.eye(6)[:3], torch.ones(1, 4), torch.ones(3, 4)],
    ids=["identity", "B<d", "B=1", "equal"],
)
def test_mcr_passes_gradcheck_at_repeated_eigenvalues(z, backend, order):
    inputs = z.double().requires_grad_(), z.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z1, z2: mcr_loss(z1, z2, order=order, backend=backend), inputs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-11)])
def test_matrix_log_matches_scipy(dtype, tolerance):
    root = torch.randn(2, 3, 9, 12, dtype=dtype)
    matrices = root @ root.mT * 50
    expected = np.stack([scipy.linalg.logm(matrix) for matrix in matrices.flatten(0, 1).double().numpy()])
    assert matrix_log(matrices).dtype == dtype
    np.testing.assert_allclose(matrix_log(matrices).flatten(0, 1), expected, atol=tolerance)


@pytest.mark.parametrize("order", [None, 1, 5])
@pytest.mark.parametrize("values", [[1.0, 1, 1], [0.5, 0.5, 2], [0.3, 1, 1 + 1e-9]])
def test_matrix_log_passes_gradcheck_at_repeated_eigenvalues(values, order):
    basis = torch.linalg.qr(torch.randn(3, 3).double()).Q
    matrix = (basis * torch.tensor(values, dtype=torch.float64) @ basis.T).requires_grad_()
    assert torch.autograd.gradcheck(lambda m: matrix_log(m, order=order), matrix)


@all_series_backends
def test_matrix_log_series_matches_polynomial_and_converges(backend):
    matrices = (torch.eye(33) + 0.02 * torch.randn(2, 33, 33)).mT
    result = compute_output_and_gradients(lambda m: backend(matrix_log, m, order=3), matrices)
    polynomial = compute_output_and_gradients(lambda m: reference.matrix_log(m, order=3), matrices.double())
    torch.testing.assert_close(result, polynomial, rtol=1e-5, atol=1e-5)

    logarithm = scipy.linalg.logm(matrices[0].double().numpy())
    np.testing.assert_allclose(backend(matrix_log, matrices, order=8)[0], logarithm, atol=1e-6)


@pytest.mark.parametrize(
    ("matrix", "pattern"),
    [
        ([[1.0, 0], [0, -1]], "positive definite"),
        ([[0.1, 0.3], [0.3, 0.9]], "positive definite"),
        ([[0.0]], "positive definite"),
        ([[1.0, 0.5], [0, 1]], "symmetric"),
    ],
)
def test_matrix_log_rejects_non_spd_matrix(matrix, pattern):
    with pytest.raises(ValueError, match=pattern):
        matrix_log(torch.tensor(matrix))


def test_matrix_log_propagates_nan():
    with_nan = torch.tensor([[1, math.nan], [0, 1]])
    result = matrix_log(torch.stack([with_nan, torch.eye(2)]))
    assert result[0].isnan().all()
    assert not result[1].any()

"""Backend parametrizations, and float64 oracles from the Python Optimal Transport library."""

import importlib.util
import warnings
from typing import NamedTuple

import numpy as np
import ot
import pytest
import torch
from scipy.spatial.distance import cdist

from sdm_fast import dsa_scores
from sdm_fast.ops import native
from sdm_fast.utils.devices import supports_gpu_compile
from tests.kernels.interpreter import cache_language_patches

HAS_GPU = torch.cuda.is_available()
A100_SHARED_BYTES = 163 << 10  # The tests' sizes for the CUDA kernel fit in this.


def _has_small_shared_memory():
    return torch.cuda.get_device_properties().shared_memory_per_block_optin < A100_SHARED_BYTES


class Backend(NamedTuple):
    """A backend name and its device. Tests call an op through it: ``backend(dsa_scores, x, y)``."""

    name: str
    device: str

    def __call__(self, op, *tensors, **options):
        """Runs ``op`` on this backend. A single-tensor result is copied to the CPU."""
        tensors = [tensor.to(self.device) for tensor in tensors]
        options = {key: value.to(self.device) if torch.is_tensor(value) else value for key, value in options.items()}
        try:
            result = op(*tensors, backend=self.name, **options)
        except ValueError as error:
            if self.name == "cuda" and "at this size" in str(error) and _has_small_shared_memory():
                pytest.skip("the problem does not fit in this GPU's shared memory")
            raise
        return result.cpu() if torch.is_tensor(result) else result


needs_nvcc = pytest.mark.skipif(not native.module.CUDA_BUILD_INFO, reason="built without nvcc")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
needs_ampere = pytest.mark.skipif(
    HAS_GPU and not supports_gpu_compile(torch.device("cuda")), reason="the GPU is too old"
)

CPU = pytest.param(Backend("cpu", "cpu"), id="cpu")
REFERENCE = pytest.param(Backend("reference", "cpu"), id="reference")
CUDA = pytest.param(Backend("cuda", "cuda"), id="cuda", marks=[pytest.mark.gpu, needs_nvcc])
if HAS_GPU:
    TRITON = pytest.param(Backend("triton", "cuda"), id="triton", marks=[pytest.mark.gpu, needs_triton])
else:
    # Triton's interpreter runs the kernels on the CPU.
    TRITON = pytest.param(Backend("triton", "cpu"), id="triton", marks=[pytest.mark.gpu_build, needs_triton])
all_transport_backends = pytest.mark.parametrize("backend", [CPU, REFERENCE, TRITON, CUDA])
SERIES_TRITON = pytest.param(*TRITON.values, id="triton", marks=[*TRITON.marks, needs_ampere])
all_series_backends = pytest.mark.parametrize("backend", [CPU, REFERENCE, SERIES_TRITON])

if not HAS_GPU and importlib.util.find_spec("triton"):
    cache_language_patches()


def compute_cost_oracle(x, y):
    """Returns SciPy's cosine cost, with a cost of 1 for a zero row."""
    cost = cdist(x.double().numpy(), y.double().numpy(), "cosine")
    return np.nan_to_num(cost, nan=1.0)


def _get_weights(weights, count):
    return np.full(count, 1 / count) if weights is None else weights.double().numpy()


def compute_dsa_oracle(x, y, a=None, b=None, tau=0.01, eps=0.01):
    a = _get_weights(a, len(x))
    b = _get_weights(b, len(y))
    cost = compute_cost_oracle(x, y)
    # Subtracting a constant from a column changes no mass, and prevents underflow of the Gibbs kernel at eps = 0.001.
    cost = cost - cost.min(0)
    with warnings.catch_warnings(action="ignore"):
        plan = ot.sinkhorn_unbalanced(
            a, b, cost, eps, (tau, np.inf), reg_type="entropy", numItermax=50_000, stopThr=1e-13
        )
    assert np.abs(plan.sum(0) - b).sum() < 1e-9 * b.sum()
    return torch.from_numpy(plan.sum(1))


def compute_pot_oracle(x, y, a=None, b=None, k=2.0, eps=0.05):
    capacities = k * _get_weights(a, len(x))
    b = _get_weights(b, len(y))
    # The library rejects a total that rounding has put above sum(b).
    total = b.sum() * (1 - 1e-14)
    plan = ot.partial.entropic_partial_wasserstein(
        capacities, b, compute_cost_oracle(x, y), eps, m=total, numItermax=100_000, stopThr=1e-13
    )
    assert np.abs(plan.sum(0) - b).sum() < 1e-7 * b.sum()
    assert (plan.sum(1) <= capacities * (1 + 1e-6)).all()
    return torch.from_numpy(plan.sum(1) / capacities)


def get_oracle(scores):
    """Returns the oracle of ``dsa_scores`` or ``pot_scores``."""
    return compute_dsa_oracle if scores is dsa_scores else compute_pot_oracle


def compute_l1_error(result, expected):
    """Returns the L1 error relative to the expected values' L1 norm."""
    error = (result.double() - expected.double()).abs().sum()
    return float(error / expected.double().abs().sum())


def make_clusters(row_counts, column_counts, spread=0.02, d=16):
    """Samples x and y around shared centers. ``rows`` and ``columns`` list each cluster's size in x and in y."""
    centers = torch.randn(len(row_counts), d)

    def sample_points(sizes):
        points = centers.repeat_interleave(torch.tensor(sizes), 0)
        return points + spread * torch.randn(sum(sizes), d)

    return sample_points(row_counts), sample_points(column_counts)

"""The fused top-k search, against a float64 product."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.fx.experimental.proxy_tensor import make_fx

from sdm_fast.ops.top_k import compute_squared_distances, find_top_k


def check_top_k(query_count, candidate_count, dim, k):
    """Small integers make the products exact and full of ties, which the lower index must win."""
    generator = torch.Generator().manual_seed(0)
    queries = torch.randint(-4, 5, (query_count, dim), generator=generator).float()
    candidates = torch.randint(-4, 5, (dim, candidate_count), generator=generator).float().T
    expected = (queries.double() @ candidates.double().T).sort(descending=True, stable=True)
    values, indices = find_top_k(queries, candidates, k)
    assert torch.equal(values.double(), expected.values[:, :k])
    assert torch.equal(indices, expected.indices[:, :k])


@pytest.mark.parametrize("shape", [(0, 3, 2, 1), (1, 1, 1, 1), (1100, 300, 65, 21), (13, 129, 300, 129)])
def test_find_top_k_matches_stable_sort_in_each_instruction_set(instruction_set, shape):
    check_top_k(*shape)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(1, 300), st.integers(1, 40), st.integers(1, 40))
def test_find_top_k_matches_stable_sort_at_any_shape(query_count, candidate_count, dim, k):
    check_top_k(query_count, candidate_count, dim, min(k, candidate_count))


def test_find_top_k_reference_matches_kernel():
    generator = torch.Generator().manual_seed(0)
    queries, candidates = torch.randn(600, 16, generator=generator), torch.randn(50, 16, generator=generator)
    values, _ = find_top_k(queries.double(), candidates.double(), 5)
    torch.testing.assert_close(values.float(), find_top_k(queries, candidates, 5)[0])


@pytest.mark.parametrize(("dim", "k"), [(4, 0), (4, 4), (5, 1)])
def test_find_top_k_rejects_invalid_shapes(dim, k):
    with pytest.raises(ValueError, match=f"k={k}"):
        find_top_k(torch.ones(2, 4), torch.ones(3, dim), k)


def test_find_top_k_is_visible_to_a_tracer():
    graph = make_fx(lambda queries: find_top_k(queries, torch.eye(3), 1))(torch.eye(3))
    assert graph(torch.eye(3).flip(0))[1].tolist() == [[2], [1], [0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize(("query_count", "dim", "k"), [(0, 3, 2), (1, 1, 1), (7, 37, 5), (1600, 64, 21)])
def test_compute_squared_distances_matches_scipy(two_threads, instruction_set, dtype, query_count, dim, k):
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(query_count, dim, generator=generator, dtype=dtype)
    candidates = torch.randn(dim, 30, generator=generator, dtype=dtype).T
    indices = torch.randint(30, (k, query_count), generator=generator).T
    expected = np.take_along_axis(cdist(queries, candidates, "sqeuclidean"), indices.numpy(), 1)
    np.testing.assert_allclose(compute_squared_distances(queries, candidates, indices), expected, rtol=1e-6)


@pytest.mark.parametrize("index", [-1, 3])
def test_compute_squared_distances_rejects_index_out_of_range(index):
    with pytest.raises(IndexError, match="from 0 to 2"):
        compute_squared_distances(torch.ones(1, 4), torch.ones(3, 4), torch.tensor([[0, index]]))

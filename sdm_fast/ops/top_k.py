"""Exact maximum inner product search. csrc/top_k/top_k.h describes the CPU kernel."""

import torch
from torch import Tensor

from sdm_fast.ops import native
from sdm_fast.ops.native import get_data_ptr
from sdm_fast.ops.registration import can_bypass_dispatcher

_REFERENCE_BATCH_SIZE = 512  # queries whose products with all candidates are stored at once


def find_top_k(queries: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and indices (m, k) of ``(queries @ candidates.T).topk(k)``, without storing the product.

    Args:
        queries: (m, d) finite values.
        candidates: (n, d) finite values.
        k: from 1 to n.

    Example:
        >>> find_top_k(torch.tensor([[1.0, 2.0]]), torch.eye(2), k=1)
        (tensor([[2.]]), tensor([[1]]))
    """
    if torch.compiler.is_compiling():  # The number of batches must not depend on a symbolic m.
        values, indices = (queries @ candidates.T).topk(k)
        return values, indices
    if not 1 <= k <= len(candidates) or queries.shape[1] != candidates.shape[1]:
        raise ValueError(f"cannot find k={k} of candidates {tuple(candidates.shape)} for {tuple(queries.shape)}")
    if _is_kernel_usable(queries) and _is_kernel_usable(candidates):
        return _run_kernel(queries.contiguous(), candidates.contiguous(), k)
    batches = [(batch @ candidates.T).topk(k) for batch in queries.split(_REFERENCE_BATCH_SIZE)]
    return torch.cat([batch.values for batch in batches]), torch.cat([batch.indices for batch in batches])


def compute_squared_distances(queries: Tensor, candidates: Tensor, indices: Tensor) -> Tensor:
    """Return the squared Euclidean distances (m, k) of each query to some candidates, without gathering those.

    Args:
        queries: (m, d).
        candidates: (n, d).
        indices: (m, k) int64 indices of the candidates, from 0 to n - 1.

    Example:
        >>> compute_squared_distances(torch.tensor([[1.0, 2.0]]), torch.eye(2), torch.tensor([[1, 0]]))
        tensor([[2., 4.]])
    """
    if torch.compiler.is_compiling() or not (_is_kernel_usable(queries) and _is_kernel_usable(candidates)):
        return torch.linalg.vector_norm(candidates[indices] - queries[:, None], dim=-1).square()
    if len(indices) != len(queries) or queries.shape[1] != candidates.shape[1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (queries, candidates, indices))
        raise ValueError(f"queries, candidates and indices have incompatible shapes: {shapes}")
    queries, candidates, indices = queries.contiguous(), candidates.contiguous(), indices.contiguous()
    distances = queries.new_empty(indices.shape)
    is_in_range = native.module.compute_squared_distances(
        *_get_kernel_arguments(queries, candidates, distances, indices)
    )
    if not is_in_range:
        raise IndexError(f"indices must be from 0 to {len(candidates) - 1}")
    return distances


def _is_kernel_usable(tensor: Tensor) -> bool:
    return native.IS_BUILT and tensor.is_cpu and tensor.dtype == torch.float32 and can_bypass_dispatcher(tensor)


def _run_kernel(queries: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values = queries.new_empty(len(queries), k)
    indices = queries.new_empty(len(queries), k, dtype=torch.int64)
    native.module.find_top_k(*_get_kernel_arguments(queries, candidates, values, indices))
    return values, indices


def _get_kernel_arguments(queries: Tensor, candidates: Tensor, values: Tensor, indices: Tensor) -> tuple[int, ...]:
    """Return the fields of ``TopKParams`` in csrc/kernel_params.h, and the thread count."""
    device = queries.device
    addresses = (get_data_ptr(tensor, device, torch.float32) for tensor in (queries, candidates, values))
    query_count, k = indices.shape
    sizes = query_count, len(candidates), candidates.shape[1], k
    return *addresses, get_data_ptr(indices, device, torch.int64), *sizes, torch.get_num_threads()

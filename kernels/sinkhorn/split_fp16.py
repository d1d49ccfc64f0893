"""L2 normalization of the features into high and low float16 parts, the operand format of the Sinkhorn kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdm_fast.kernels.l2_norm import compute_inverse_norms, get_row_reduction_blocks, load_tile
from sdm_fast.kernels.launch import launch_kernel

FP16_SCALE = 1024.0  # keeps the low parts above float16's subnormal range

_FEATURE_ALIGNMENT = 64  # Rows are zero-padded to a whole number of MMA steps.
_PART_COUNT = 2  # high and low


@triton.jit
def split_fp16_kernel(
    z_ptr: tl.tensor,  # (m, d)
    out_ptr: tl.tensor,  # (m, 2, padded_d) float16
    m: tl.tensor,
    d: tl.tensor,
    padded_d: tl.tensor,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Stores hi = float16(u) and lo = float16(u - hi), where u = SCALE z / |z|. The grid is (row tiles)."""
    offsets_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    inverse_norms = compute_inverse_norms(z_ptr, offsets_m, m, d, BLOCK_M, BLOCK_D)
    for start_d in range(0, padded_d, BLOCK_D):
        offsets_d = start_d + tl.arange(0, BLOCK_D)
        u = load_tile(z_ptr, offsets_m, offsets_d, m, d) * inverse_norms[:, None] * SCALE
        hi = u.to(tl.float16)
        mask = (offsets_m < m)[:, None] & (offsets_d < padded_d)[None, :]
        hi_ptrs = out_ptr + offsets_m[:, None] * (2 * padded_d) + offsets_d[None, :]
        tl.store(hi_ptrs, hi, mask=mask)
        lo = (u - hi.to(tl.float32)).to(tl.float16)
        tl.store(hi_ptrs + padded_d, lo, mask=mask)


def get_padded_dim(d: int) -> int:
    """Returns the length of the zero-padded rows for ``d`` features."""
    return triton.cdiv(d, _FEATURE_ALIGNMENT) * _FEATURE_ALIGNMENT


def split_fp16_hi_lo(z: Tensor) -> Tensor:
    """L2-normalizes each row, multiplies it by ``FP16_SCALE``, and splits it into two float16 addends.

    The high part has 11 significant bits, like TF32. Both parts together have 22.

    Args:
        z: (batch, M, d) features.

    Returns:
        A (batch, M, 2, padded_d) float16 tensor of high and low parts, zero-padded along the last axis.
    """
    batch_size, m, d = z.shape
    padded_d = get_padded_dim(d)
    out = z.new_empty((batch_size, m, _PART_COUNT, padded_d), dtype=torch.float16)
    blocks = get_row_reduction_blocks(d)
    grid = (triton.cdiv(batch_size * m, blocks["BLOCK_M"]),)
    launch_kernel(split_fp16_kernel, grid, z.contiguous(), out, batch_size * m, d, padded_d, SCALE=FP16_SCALE, **blocks)
    return out

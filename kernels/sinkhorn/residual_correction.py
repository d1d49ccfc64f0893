"""Residual correction: one split-fp16 reduction that corrects the approximate iterations and bounds their error.

An approximate iteration, on fp16 or cached cosines, produces the row LSEs r and the row masses S. At the same
potentials g, the correction recomputes the logits z in split fp16:

    p_ij = 2^(z_ij + g_j - r_i),      P_ij = S_i p_ij

The sum of row i of p is the factor by which 2^r_i is in error, so it corrects r and then S. The ratio of the column
sums C of P to the approximate column sums is applied to each column in all later iterations. The row sums and the
column sums do not depend on each other, so one kernel computes both.

**Error bound.** The corrected masses scale row i of P by a factor alpha_i near 1, so the true column sums are
c = P^T alpha. The approximate column reduction that follows the correction gives c' = Q^T alpha, where Q is the
approximate plan with its columns scaled to sum to C. Then c - c' = (P - Q)^T (alpha - 1). If no approximate logit has
an error above delta, every entry of Q is within a factor of e^(2 delta) of the same entry of P, and

    |c - b|_1 <= |c' - b|_1 + error_bound * mass_error
    error_bound = e^(2 delta) - 1,      mass_error = sum_ij |alpha_i - 1| P_ij

The right-hand side is the residual of a correction iteration. A solve with residual correction terminates only on such
an iteration.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdm_fast.kernels.sinkhorn.bfgs_step import PHASE_CORRECT, STATE_SIZE, STATE_ZETA
from sdm_fast.kernels.sinkhorn.config import TileConfig
from sdm_fast.kernels.sinkhorn.cosines import (
    MAX_FP16_ERROR,
    CosineLauncher,
    compute_dot_tile,
    get_logit_scale,
    get_tile_indices,
    load_row_tile,
)
from sdm_fast.kernels.sinkhorn.cost_cache import MAX_QUANTIZATION_ERROR

_MAX_COSINE_ERROR = MAX_FP16_ERROR + MAX_QUANTIZATION_ERROR
# compute_error_bound(eps) <= 1 for eps >= MIN_EPS. For smaller eps, approximate iterations are too inaccurate to use.
MIN_EPS = 2 * _MAX_COSINE_ERROR / math.log(2)


def compute_error_bound(eps: float) -> float:
    """Returns the bound on the L1 error of the corrected column sums, per unit of ``mass_error``."""
    return math.expm1(2 * _MAX_COSINE_ERROR / eps)


@triton.jit
def residual_correction_kernel(
    x_ptr: tl.tensor,  # (batch, m, 2, PADDED_D) float16
    y_ptr: tl.tensor,  # (batch, n, 2, PADDED_D) float16
    m: tl.tensor,
    n: tl.tensor,
    split_size: tl.tensor,
    g_ptr: tl.tensor,  # (batch, n)
    row_lse_ptr: tl.tensor,  # (batch, m) r
    log_mass_ptr: tl.tensor,  # (batch, m) log S + zeta
    partial_lse_ptr: tl.tensor,  # (batch, num_splits, m) output: the corrected LSE of each split
    column_sums_ptr: tl.tensor,  # (batch, n) float64 accumulator for C
    state_ptr: tl.tensor,  # (batch, STATE_SIZE)
    phase_ptr: tl.tensor,  # (batch)
    logit_scale: tl.tensor,
    PADDED_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes the row sums of p and the column sums of P. The grid is (batch * row tiles, splits)."""
    batch_index, offsets_m = get_tile_indices(m, BLOCK_M)
    if tl.load(phase_ptr + batch_index) == PHASE_CORRECT:
        x_tile = load_row_tile(x_ptr + batch_index * m * (2 * PADDED_D), offsets_m, m, PADDED_D, BLOCK_K)
        y_ptr += batch_index * n * (2 * PADDED_D)
        g_ptr += batch_index * n
        column_sums_ptr += batch_index * n
        r = tl.load(row_lse_ptr + batch_index * m + offsets_m, mask=offsets_m < m, other=float("inf"))
        log_mass = tl.load(log_mass_ptr + batch_index * m + offsets_m, mask=offsets_m < m, other=float("-inf"))
        mass = tl.exp2(log_mass - tl.load(state_ptr + batch_index * STATE_SIZE + STATE_ZETA))

        row_sums = tl.full([BLOCK_M], 0.0, tl.float32)
        split_start = tl.program_id(1) * split_size
        for start_n in range(split_start, tl.minimum(split_start + split_size, n), BLOCK_N):
            offsets_n = start_n + tl.arange(0, BLOCK_N)
            dots = compute_dot_tile(x_tile, y_ptr, offsets_n, n, True, PADDED_D, BLOCK_K)
            g = tl.load(g_ptr + offsets_n, mask=offsets_n < n, other=float("-inf"))
            p = tl.exp2(dots * logit_scale + g[None, :] - r[:, None])
            row_sums += tl.sum(p, 1)
            # In float64, the effect of the atomics' nondeterministic order stays far below float32's rounding error.
            column_sums = tl.sum(p * mass[:, None], 0).to(tl.float64)
            tl.atomic_add(column_sums_ptr + offsets_n, column_sums, mask=offsets_n < n, sem="relaxed")

        split_index = batch_index * tl.num_programs(1) + tl.program_id(1)
        tl.store(partial_lse_ptr + split_index * m + offsets_m, r + tl.log2(row_sums), mask=offsets_m < m)


class ResidualCorrection:
    """Buffers and launch of ``residual_correction_kernel``. ``x`` and ``y`` are outputs of ``split_fp16_hi_lo``."""

    def __init__(self, x: Tensor, y: Tensor, eps: float, tile: TileConfig, sm_count: int) -> None:
        batch_size, n, _, _ = y.shape
        self.launcher = CosineLauncher(x, y, tile, sm_count)
        self.logit_scale = get_logit_scale(eps)
        self.error_bound = compute_error_bound(eps)
        self.partial_lse = x.new_empty(self.launcher.partial_shape, dtype=torch.float32)
        self.column_sums = x.new_zeros((batch_size, n), dtype=torch.float64)  # reset by column_sums_kernel

    def __call__(self, g: Tensor, row_lse: Tensor, log_mass: Tensor, state: Tensor, phase: Tensor) -> None:
        """Fills ``partial_lse`` and ``column_sums`` for the problems whose phase is PHASE_CORRECT."""
        args = (g, row_lse, log_mass, self.partial_lse, self.column_sums, state, phase, self.logit_scale)
        self.launcher(residual_correction_kernel, *args)

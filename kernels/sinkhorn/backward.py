"""Matmuls with the converged transport plan, for the backward pass. sdm_fast/ops/transport/gradient.py has the math.

The row-normalized plan is p_ij = 2^(z_ij + g_j - r_i), where r is the log-sum-exp of each row. p is recomputed tile by
tile and never materialized. A kernel's M axis indexes the rows of p, or its columns if TRANSPOSED.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdm_fast.kernels.l2_norm import TINY
from sdm_fast.kernels.launch import device_guard
from sdm_fast.kernels.sinkhorn import config as launch_config
from sdm_fast.kernels.sinkhorn.bfgs_step import PHASE_DONE
from sdm_fast.kernels.sinkhorn.cosines import (
    LOG2_E,
    CosineLauncher,
    compute_dot_tile,
    get_logit_scale,
    get_tile_indices,
    load_row_tile,
)
from sdm_fast.kernels.sinkhorn.logsumexp import RecomputedLogSumExp
from sdm_fast.kernels.sinkhorn.split_fp16 import FP16_SCALE, split_fp16_hi_lo

_FP16_SCALE = tl.constexpr(FP16_SCALE)


@triton.jit
def _load_broadcast(
    values_ptr: tl.tensor,  # (batch, length)
    batch_index: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    AXIS: tl.constexpr,  # the tile axis along which the values vary
    OTHER: tl.constexpr,  # the value of out-of-bounds elements
) -> tl.tensor:
    """Loads a block of a vector, shaped to broadcast against a 2D tile."""
    values = tl.load(values_ptr + batch_index * length + offsets, mask=offsets < length, other=OTHER)
    return tl.expand_dims(values, 1 - AXIS)


@triton.jit
def _compute_plan_tile(z: tl.tensor, bias_m: tl.tensor, bias_n: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Returns a tile of p. Both orientations add g first, so they round identically and H stays symmetric."""
    return tl.exp2(z + bias_m + bias_n) if TRANSPOSED else tl.exp2(z + bias_n + bias_m)


@triton.jit
def plan_matvec_kernel(
    x_ptr: tl.tensor,  # (batch, m, 2, PADDED_D) float16
    y_ptr: tl.tensor,  # (batch, n, 2, PADDED_D) float16
    m: tl.tensor,
    n: tl.tensor,
    split_size: tl.tensor,
    bias_m_ptr: tl.tensor,  # (batch, m) -r, or g if TRANSPOSED
    bias_n_ptr: tl.tensor,  # (batch, n) g, or -r if TRANSPOSED
    vector_ptr: tl.tensor,  # (batch, n)
    partial_sums_ptr: tl.tensor,  # (batch, num_splits, m) output
    logit_scale: tl.tensor,
    TRANSPOSED: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes one split of p @ vector, or of p^T @ vector if TRANSPOSED. The grid is (batch * row tiles, splits)."""
    batch_index, offsets_m = get_tile_indices(m, BLOCK_M)
    x_tile = load_row_tile(x_ptr + batch_index * m * (2 * PADDED_D), offsets_m, m, PADDED_D, BLOCK_K)
    y_ptr += batch_index * n * (2 * PADDED_D)
    bias_m = _load_broadcast(bias_m_ptr, batch_index, offsets_m, m, 0, float("-inf"))
    accumulator = tl.full([BLOCK_M], 0.0, tl.float32)
    split_start = tl.program_id(1) * split_size
    for start_n in range(split_start, tl.minimum(split_start + split_size, n), BLOCK_N):
        offsets_n = start_n + tl.arange(0, BLOCK_N)
        z = compute_dot_tile(x_tile, y_ptr, offsets_n, n, True, PADDED_D, BLOCK_K) * logit_scale
        bias_n = _load_broadcast(bias_n_ptr, batch_index, offsets_n, n, 1, float("-inf"))
        p = _compute_plan_tile(z, bias_m, bias_n, TRANSPOSED)
        accumulator += tl.sum(p * _load_broadcast(vector_ptr, batch_index, offsets_n, n, 1, 0.0), 1)
    split_index = batch_index * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial_sums_ptr + split_index * m + offsets_m, accumulator, mask=offsets_m < m)


@triton.jit
def feature_gradient_kernel(
    x_ptr: tl.tensor,  # (batch, m, 2, PADDED_D) float16
    y_ptr: tl.tensor,  # (batch, n, 2, PADDED_D) float16
    m: tl.tensor,
    n: tl.tensor,
    split_size: tl.tensor,
    bias_m_ptr: tl.tensor,  # (batch, m) -r, or g if TRANSPOSED
    bias_n_ptr: tl.tensor,  # (batch, n) g, or -r if TRANSPOSED
    row_term_ptr: tl.tensor,  # (batch, rows of p)
    mass_ptr: tl.tensor,  # (batch, rows of p)
    lam_ptr: tl.tensor,  # (batch, columns of p) Lagrange multipliers
    partial_sums_ptr: tl.tensor,  # (batch, num_splits, m, d) output
    d: tl.tensor,
    logit_scale: tl.tensor,
    output_scale: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes one split of dL/dz @ y, where dL/dz_ij = p_ij (row_term_i - mass_i lam_j) and y is normalized.

    dL/dz has unbounded range, so each row is divided by its running maximum magnitude before the split into float16.
    The grid is (batch * row tiles, splits, feature tiles).
    """
    batch_index, offsets_m = get_tile_indices(m, BLOCK_M)
    x_tile = load_row_tile(x_ptr + batch_index * m * (2 * PADDED_D), offsets_m, m, PADDED_D, BLOCK_K)
    y_ptr += batch_index * n * (2 * PADDED_D)
    bias_m = _load_broadcast(bias_m_ptr, batch_index, offsets_m, m, 0, float("-inf"))
    offsets_d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    running_max = tl.full([BLOCK_M], TINY * _FP16_SCALE, tl.float32)
    accumulator = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)
    split_start = tl.program_id(1) * split_size
    for start_n in range(split_start, tl.minimum(split_start + split_size, n), BLOCK_N):
        offsets_n = start_n + tl.arange(0, BLOCK_N)
        z = compute_dot_tile(x_tile, y_ptr, offsets_n, n, True, PADDED_D, BLOCK_K) * logit_scale
        bias_n = _load_broadcast(bias_n_ptr, batch_index, offsets_n, n, 1, float("-inf"))
        p = _compute_plan_tile(z, bias_m, bias_n, TRANSPOSED)
        if TRANSPOSED:
            mass = _load_broadcast(mass_ptr, batch_index, offsets_n, n, 1, 0.0)
            mass_lam = mass * _load_broadcast(lam_ptr, batch_index, offsets_m, m, 0, 0.0)
            grad_z = p * (_load_broadcast(row_term_ptr, batch_index, offsets_n, n, 1, 0.0) - mass_lam)
        else:
            mass = _load_broadcast(mass_ptr, batch_index, offsets_m, m, 0, 0.0)
            mass_lam = mass * _load_broadcast(lam_ptr, batch_index, offsets_n, n, 1, 0.0)
            grad_z = p * (_load_broadcast(row_term_ptr, batch_index, offsets_m, m, 0, 0.0) - mass_lam)

        new_max = tl.maximum(running_max, tl.max(tl.abs(grad_z), 1))
        scaled_grad = grad_z * (1 / new_max * _FP16_SCALE)[:, None]
        grad_hi = scaled_grad.to(tl.float16)
        grad_lo = (scaled_grad - grad_hi.to(tl.float32)).to(tl.float16)
        mask_d = (offsets_d < PADDED_D)[None, :]
        y_ptrs = y_ptr + tl.minimum(offsets_n, n - 1).to(tl.int64)[:, None] * (2 * PADDED_D) + offsets_d[None, :]
        y_hi = tl.load(y_ptrs, mask=mask_d, other=0.0)
        y_lo = tl.load(y_ptrs + PADDED_D, mask=mask_d, other=0.0)
        accumulator = tl.dot(grad_lo, y_hi, accumulator * (running_max / new_max)[:, None])
        accumulator = tl.dot(grad_hi, y_lo, accumulator)
        accumulator = tl.dot(grad_hi, y_hi, accumulator)
        running_max = new_max

    split_index = batch_index * tl.num_programs(1) + tl.program_id(1)
    mask = (offsets_m < m)[:, None] & (offsets_d < d)[None, :]
    result = accumulator * output_scale * running_max[:, None]
    tl.store(partial_sums_ptr + (split_index * m + offsets_m)[:, None] * d + offsets_d[None, :], result, mask=mask)


def _sum_splits(partial_sums: Tensor) -> Tensor:
    """Reduces a (batch, num_splits, ...) tensor over the splits."""
    return partial_sums[:, 0] if partial_sums.shape[1] == 1 else partial_sums.sum(1)


class _PlanOperator:
    """The matrix p, or p^T if ``transposed``, as a linear operator."""

    def __init__(self, x: Tensor, y: Tensor, bias_m: Tensor, bias_n: Tensor, eps: float, transposed: bool) -> None:
        self.x = x
        self.y = y
        self.biases = (bias_m, bias_n)
        self.eps = eps
        self.transposed = transposed
        self.config = launch_config.get_launch_config(x.device)

    def matvec(self, vector: Tensor) -> Tensor:
        """Returns the (batch, m) product of this operator and ``vector`` (batch, n)."""
        batch_size, m, _, padded_d = self.x.shape
        tile = self.config.select_matmul_tile(batch_size * m * self.y.shape[1], padded_d, split_fp16=True)
        launcher = CosineLauncher(self.x, self.y, tile.halve_occupancy(), self.config.sm_count)
        partial_sums = vector.new_empty(launcher.partial_shape)
        args = (*self.biases, vector.contiguous(), partial_sums, get_logit_scale(self.eps))
        with device_guard(vector.device):
            launcher(plan_matvec_kernel, *args, TRANSPOSED=self.transposed)
        return _sum_splits(partial_sums)

    def compute_feature_gradient(self, row_term: Tensor, mass: Tensor, lam: Tensor, d: int) -> Tensor:
        """Returns the (batch, m, d) gradient with respect to the normalized rows of ``self.x``."""
        block_d = min(self.config.gradient_block_d, self.x.shape[-1])
        feature_tile_count = triton.cdiv(d, block_d)
        launcher = CosineLauncher(self.x, self.y, self.config.gradient_tile, self.config.sm_count, feature_tile_count)
        partial_sums = lam.new_empty((*launcher.partial_shape, d))
        terms = (row_term.contiguous(), mass.contiguous(), lam.contiguous())
        output_scale = 1 / (self.eps * FP16_SCALE**2)
        args = (*self.biases, *terms, partial_sums, d, get_logit_scale(self.eps), output_scale)
        with device_guard(lam.device):
            launcher(feature_gradient_kernel, *args, TRANSPOSED=self.transposed, BLOCK_D=block_d)
        return _sum_splits(partial_sums)


class ImplicitPlan:
    """The row-normalized plan p, which each matmul recomputes from split-fp16 cosines.

    Args:
        x: (batch, M, d) row features.
        y: (batch, N, d) column features.
        potentials: (batch, N) converged column potentials.
        eps: The entropic regularization.
    """

    def __init__(self, x: Tensor, y: Tensor, potentials: Tensor, eps: float) -> None:
        batch_size, m, self.d = x.shape
        g = (potentials * (LOG2_E / eps)).contiguous()
        config = launch_config.get_launch_config(x.device)
        with device_guard(x.device):
            x_hi_lo = split_fp16_hi_lo(x)
            y_hi_lo = split_fp16_hi_lo(y)
            tile = config.select_matmul_tile(batch_size * m * y.shape[1], x_hi_lo.shape[-1], split_fp16=True)
            reduce_rows = RecomputedLogSumExp(x_hi_lo, y_hi_lo, eps, True, tile, config.sm_count)
            phase = x.new_zeros(batch_size, dtype=torch.int32)
            partial_lse = reduce_rows(g, x.new_zeros((batch_size, m)), phase, skip_phase=PHASE_DONE.value)
        # The two changes of base run in float64, so they add no rounding error to r.
        negative_r = ((partial_lse.double() / LOG2_E).logsumexp(1) * -LOG2_E).float()
        self.p = _PlanOperator(x_hi_lo, y_hi_lo, negative_r, g, eps, transposed=False)
        self.p_transposed = _PlanOperator(y_hi_lo, x_hi_lo, g, negative_r, eps, transposed=True)

    def compute_column_sums(self, *weights: Tensor) -> tuple[Tensor, ...]:
        """Returns p^T v, of shape (batch, N), for each (batch, M) tensor v in ``weights``."""
        return tuple(self.p_transposed.matvec(v) for v in weights)

    def apply_coupling(self, inelastic_mass: Tensor, vector: Tensor) -> Tensor:
        """Returns p^T diag(inelastic_mass) p vector, of shape (batch, N)."""
        return self.p_transposed.matvec(inelastic_mass * self.p.matvec(vector))

    def compute_normalized_gradients(
        self, theta_w: Tensor, inelastic_mass: Tensor, mass: Tensor, lam: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients with respect to the normalized rows of x and of y, and the product p lam."""
        p_lam = self.p.matvec(lam)
        row_term = torch.addcmul(theta_w, inelastic_mass, p_lam)
        grad_x = self.p.compute_feature_gradient(row_term, mass, lam, self.d)
        grad_y = self.p_transposed.compute_feature_gradient(row_term, mass, lam, self.d)
        return grad_x, grad_y, p_lam

"""Row reduction shift_i + LSE_j(z_ij + bias_j), with the logits z recomputed on the fly. LSE is log-sum-exp.

Each program reduces one tile of rows over one split of the columns (split-K), and ``combine_splits`` merges the
partial results. A running maximum and sum prevent overflow, as in Milakov and Gimelshein, "Online normalizer
calculation for softmax" (2018). With x and y swapped, the same kernel performs the column reduction.
"""

from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdm_fast.kernels.sinkhorn.config import TileConfig
from sdm_fast.kernels.sinkhorn.cosines import (
    CosineLauncher,
    compute_dot_tile,
    get_logit_scale,
    get_tile_indices,
    load_row_tile,
)

# Initial value of a running maximum. With -inf, a fully masked split would compute -inf - -inf = NaN.
INITIAL_MAX = tl.constexpr(-1e30)


class LogSumExp(Protocol):
    """The row reduction or the column reduction of a Sinkhorn iteration."""

    def __call__(self, bias: Tensor, shift: Tensor, phase: Tensor, skip_phase: int) -> Tensor:
        """Returns the (batch, num_splits, rows) partial results, in a buffer that the next call overwrites.

        Problems with ``phase >= skip_phase`` are skipped.
        """


@triton.jit
def update_online_lse(
    running_max: tl.tensor, running_sum: tl.tensor, logits: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    """Accumulates a tile of logits into the running maximum and the running sum of 2^(logit - maximum)."""
    new_max = tl.maximum(running_max, tl.max(logits, AXIS))
    tile_sum = tl.sum(tl.exp2(logits - tl.expand_dims(new_max, AXIS)), AXIS)
    return new_max, running_sum * tl.exp2(running_max - new_max) + tile_sum


@triton.jit
def store_partial_lse(
    partial_lse_ptr: tl.tensor,  # (batch, num_splits, m)
    shift_ptr: tl.tensor,  # (batch, m)
    batch_index: tl.tensor,
    offsets_m: tl.tensor,
    m: tl.tensor,
    running_max: tl.tensor,
    running_sum: tl.tensor,
) -> None:
    """Stores this split's shifted LSE. The shift nearly cancels the maximum, so it is added first for accuracy."""
    shift = tl.load(shift_ptr + batch_index * m + offsets_m, mask=offsets_m < m, other=0.0)
    split_index = batch_index * tl.num_programs(1) + tl.program_id(1)
    tl.store(
        partial_lse_ptr + split_index * m + offsets_m, (running_max + shift) + tl.log2(running_sum), mask=offsets_m < m
    )


@triton.jit(do_not_specialize=["skip_phase"])
def logsumexp_kernel(
    x_ptr: tl.tensor,  # (batch, m, 2, PADDED_D) float16
    y_ptr: tl.tensor,  # (batch, n, 2, PADDED_D) float16
    m: tl.tensor,
    n: tl.tensor,
    split_size: tl.tensor,
    bias_ptr: tl.tensor,  # (batch, n)
    shift_ptr: tl.tensor,  # (batch, m)
    partial_lse_ptr: tl.tensor,  # (batch, num_splits, m) output
    phase_ptr: tl.tensor,  # (batch)
    skip_phase: tl.tensor,
    logit_scale: tl.tensor,
    SPLIT_FP16: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes each row's shifted LSE over one split of the columns. The grid is (batch * row tiles, splits)."""
    batch_index, offsets_m = get_tile_indices(m, BLOCK_M)
    if tl.load(phase_ptr + batch_index) < skip_phase:
        x_tile = load_row_tile(x_ptr + batch_index * m * (2 * PADDED_D), offsets_m, m, PADDED_D, BLOCK_K)
        y_ptr += batch_index * n * (2 * PADDED_D)
        bias_ptr += batch_index * n
        running_max = tl.full([BLOCK_M], INITIAL_MAX, tl.float32)
        running_sum = tl.full([BLOCK_M], 0.0, tl.float32)
        split_start = tl.program_id(1) * split_size
        for start_n in range(split_start, tl.minimum(split_start + split_size, n), BLOCK_N):
            offsets_n = start_n + tl.arange(0, BLOCK_N)
            dots = compute_dot_tile(x_tile, y_ptr, offsets_n, n, SPLIT_FP16, PADDED_D, BLOCK_K)
            bias = tl.load(bias_ptr + offsets_n, mask=offsets_n < n, other=float("-inf"))
            logits = dots * logit_scale + bias[None, :]
            running_max, running_sum = update_online_lse(running_max, running_sum, logits, 1)
        store_partial_lse(partial_lse_ptr, shift_ptr, batch_index, offsets_m, m, running_max, running_sum)


class RecomputedLogSumExp:
    """A ``LogSumExp`` over the rows of ``y`` for each row of ``x``. Both are outputs of ``split_fp16_hi_lo``."""

    def __init__(self, x: Tensor, y: Tensor, eps: float, split_fp16: bool, tile: TileConfig, sm_count: int) -> None:
        self.launcher = CosineLauncher(x, y, tile, sm_count)
        self.logit_scale = get_logit_scale(eps)
        self.split_fp16 = split_fp16
        self.partial_lse = x.new_empty(self.launcher.partial_shape, dtype=torch.float32)

    def __call__(self, bias: Tensor, shift: Tensor, phase: Tensor, skip_phase: int) -> Tensor:
        args = (bias, shift, self.partial_lse, phase, skip_phase, self.logit_scale)
        self.launcher(logsumexp_kernel, *args, SPLIT_FP16=self.split_fp16)
        return self.partial_lse


@triton.jit
def combine_splits(
    partial_lse_ptr: tl.tensor,  # (num_splits, length) partial results of one problem
    num_splits: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,  # >= num_splits
) -> tl.tensor:
    """Returns the LSE over all splits at ``offsets``, and -inf where ``offsets >= length``."""
    split_indices = tl.arange(0, BLOCK_SPLITS).to(tl.int64)[:, None]
    mask = (split_indices < num_splits) & (offsets < length)[None, :]
    partial_lse = tl.load(partial_lse_ptr + split_indices * length + offsets[None, :], mask=mask, other=float("-inf"))
    if BLOCK_SPLITS == 1:
        lse = tl.reshape(partial_lse, offsets.shape)
    else:
        max_lse = tl.maximum(tl.max(partial_lse, 0), INITIAL_MAX)
        lse = max_lse + tl.log2(tl.sum(tl.exp2(partial_lse - max_lse[None, :]), 0))
    return lse

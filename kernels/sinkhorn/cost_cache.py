"""Cached cost matrix: fp16 cosines kept in device memory, so that a reduction reads two bytes per pair for any d.

Each cosine is quantized to 16-bit fixed point. The values do not depend on the potentials, so the cache is built once
per solve. It is laid out in panels of PANEL_WIDTH columns, which makes every tile contiguous for both the row
reduction and the column reduction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdm_fast.kernels.launch import get_max_registers, launch_kernel
from sdm_fast.kernels.sinkhorn.config import LaunchConfig, TileConfig, select_split_k
from sdm_fast.kernels.sinkhorn.cosines import LOG2_E, CosineLauncher, compute_dot_tile, get_tile_indices, load_row_tile
from sdm_fast.kernels.sinkhorn.logsumexp import INITIAL_MAX, store_partial_lse, update_online_lse
from sdm_fast.kernels.sinkhorn.split_fp16 import FP16_SCALE

PANEL_WIDTH = tl.constexpr(64)
_QUANTIZATION_SCALE = 32000  # fixed-point value of cos = 1, with headroom for fp16 cosines slightly above 1
MAX_QUANTIZATION_ERROR = 0.5 / _QUANTIZATION_SCALE  # absolute error of a cosine

# A float32 in [2^23, 2^24) holds an integer in its mantissa, so one addition converts in either direction. A conversion
# instruction would compete with the exponentials for the special function unit.
_MAGIC_EXPONENT_BITS = tl.constexpr(0x4B000000)  # bit pattern of 2^23
_MAGIC_ZERO_POINT = tl.constexpr(2.0**23 + 2.0**15)

_PADDING_MULTIPLE = 256  # Both axes are padded to a multiple of every tile size, so cache accesses need no mask.


@triton.jit
def _get_cache_pointers(
    cache_ptr: tl.tensor,  # (panels, padded_m, PANEL_WIDTH) cosines of one problem
    offsets_m: tl.tensor,
    offsets_n: tl.tensor,
    padded_m: tl.tensor,
) -> tl.tensor:
    panels = (offsets_n // PANEL_WIDTH).to(tl.int64)
    return (
        cache_ptr + (panels[None, :] * padded_m + offsets_m[:, None]) * PANEL_WIDTH + (offsets_n % PANEL_WIDTH)[None, :]
    )


@triton.jit
def fill_cache_kernel(
    x_ptr: tl.tensor,  # (batch, m, 2, PADDED_D) float16
    y_ptr: tl.tensor,  # (batch, n, 2, PADDED_D) float16
    m: tl.tensor,
    n: tl.tensor,
    split_size: tl.tensor,
    cache_ptr: tl.tensor,  # (batch, padded_n / PANEL_WIDTH, padded_m, PANEL_WIDTH) int16 output
    padded_m: tl.tensor,
    padded_n: tl.tensor,
    quantization_scale: tl.tensor,  # converts a dot product to fixed point
    PADDED_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes, quantizes and stores the fp16 cosines. The grid is (batch * row tiles, splits)."""
    batch_index, offsets_m = get_tile_indices(m, BLOCK_M)
    x_tile = load_row_tile(x_ptr + batch_index * m * (2 * PADDED_D), offsets_m, m, PADDED_D, BLOCK_K)
    y_ptr += batch_index * n * (2 * PADDED_D)
    cache_ptr += batch_index * padded_m * padded_n
    split_start = tl.program_id(1) * split_size
    for start_n in range(split_start, tl.minimum(split_start + split_size, n), BLOCK_N):
        offsets_n = tl.multiple_of(start_n, BLOCK_N) + tl.arange(0, BLOCK_N)
        dots = compute_dot_tile(x_tile, y_ptr, offsets_n, n, False, PADDED_D, BLOCK_K)
        quantized = dots * quantization_scale + _MAGIC_ZERO_POINT
        cache_ptrs = _get_cache_pointers(cache_ptr, offsets_m, offsets_n, padded_m)
        tl.store(cache_ptrs, quantized.to(tl.int32, bitcast=True).to(tl.int16))


@triton.jit(do_not_specialize=["skip_phase"])
def cached_logsumexp_kernel(
    cache_ptr: tl.tensor,  # (batch, padded_n / PANEL_WIDTH, padded_m, PANEL_WIDTH) int16
    padded_m: tl.tensor,
    padded_n: tl.tensor,
    output_length: tl.tensor,  # length of the axis that is not reduced
    reduce_length: tl.tensor,  # length of the reduced axis
    split_size: tl.tensor,
    bias_ptr: tl.tensor,  # (batch, reduce_length)
    shift_ptr: tl.tensor,  # (batch, output_length)
    partial_lse_ptr: tl.tensor,  # (batch, num_splits, output_length) output
    phase_ptr: tl.tensor,  # (batch)
    skip_phase: tl.tensor,
    logit_scale: tl.tensor,  # converts a fixed-point cosine to the logit z
    AXIS: tl.constexpr,  # the reduced axis
    BLOCK_OUTPUT: tl.constexpr,
    BLOCK_REDUCE: tl.constexpr,
) -> None:
    """Computes the shifted LSE over one split of AXIS. The grid is (batch * output tiles, splits)."""
    batch_index, output_offsets = get_tile_indices(output_length, BLOCK_OUTPUT)
    if tl.load(phase_ptr + batch_index) < skip_phase:
        cache_ptr += batch_index * padded_m * padded_n
        bias_ptr += batch_index * reduce_length
        running_max = tl.full([BLOCK_OUTPUT], INITIAL_MAX, tl.float32)
        running_sum = tl.full([BLOCK_OUTPUT], 0.0, tl.float32)
        split_start = tl.program_id(1) * split_size
        for start in range(split_start, tl.minimum(split_start + split_size, reduce_length), BLOCK_REDUCE):
            reduce_offsets = tl.multiple_of(start, BLOCK_REDUCE) + tl.arange(0, BLOCK_REDUCE)
            if AXIS == 1:
                tile = tl.load(_get_cache_pointers(cache_ptr, output_offsets, reduce_offsets, padded_m))
            else:
                tile = tl.load(_get_cache_pointers(cache_ptr, reduce_offsets, output_offsets, padded_m))
            bits = tile.to(tl.uint16, bitcast=True).to(tl.int32) | _MAGIC_EXPONENT_BITS
            quantized = bits.to(tl.float32, bitcast=True) - _MAGIC_ZERO_POINT
            # The padding may be uninitialized. Any bit pattern decodes to a finite value, which a bias of -inf masks.
            bias = tl.load(bias_ptr + reduce_offsets, mask=reduce_offsets < reduce_length, other=float("-inf"))
            logits = quantized * logit_scale + tl.expand_dims(bias, 1 - AXIS)
            running_max, running_sum = update_online_lse(running_max, running_sum, logits, AXIS)
        store_partial_lse(
            partial_lse_ptr, shift_ptr, batch_index, output_offsets, output_length, running_max, running_sum
        )


class CachedLogSumExp:
    """A ``LogSumExp`` along ``axis`` of an ``m`` x ``n`` matrix from ``build_cost_cache``."""

    def __init__(self, cache: Tensor, m: int, n: int, axis: int, eps: float, tile: TileConfig, sm_count: int) -> None:
        batch_size, panel_count, padded_m, _ = cache.shape
        output_length, reduce_length = m, n
        if axis == 0:
            tile = tile._replace(block_m=tile.block_n, block_n=tile.block_m)
            output_length, reduce_length = n, m
        output_tile_count = batch_size * triton.cdiv(output_length, tile.block_m)
        num_splits, split_size = select_split_k(output_tile_count, reduce_length, tile, sm_count)

        self.grid = (output_tile_count, num_splits)
        self.args = (cache, padded_m, panel_count * PANEL_WIDTH.value, output_length, reduce_length, split_size)
        self.meta = {
            "AXIS": axis,
            "BLOCK_OUTPUT": tile.block_m,
            "BLOCK_REDUCE": tile.block_n,
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
            "maxnreg": get_max_registers(tile.num_warps * tile.programs_per_sm),
        }
        self.logit_scale = LOG2_E / (eps * _QUANTIZATION_SCALE)
        self.partial_lse = cache.new_empty((batch_size, num_splits, output_length), dtype=torch.float32)

    def __call__(self, bias: Tensor, shift: Tensor, phase: Tensor, skip_phase: int) -> Tensor:
        args = (*self.args, bias, shift, self.partial_lse, phase, skip_phase, self.logit_scale)
        launch_kernel(cached_logsumexp_kernel, self.grid, *args, **self.meta)
        return self.partial_lse


def build_cost_cache(x: Tensor, y: Tensor, config: LaunchConfig) -> Tensor | None:
    """Returns the quantized cosines between ``x`` and ``y``, which are outputs of ``split_fp16_hi_lo``.

    The result is None if padded_d < ``config.min_cached_feature_dim``, if the cache would exceed
    ``config.max_cache_bytes``, or if its allocation fails.
    """
    batch_size, m, _, padded_d = x.shape
    n = y.shape[1]
    padded_m = triton.cdiv(m, _PADDING_MULTIPLE) * _PADDING_MULTIPLE
    padded_n = triton.cdiv(n, _PADDING_MULTIPLE) * _PADDING_MULTIPLE
    cache_bytes = batch_size * padded_m * padded_n * torch.int16.itemsize
    if padded_d < config.min_cached_feature_dim or cache_bytes > config.max_cache_bytes:
        return None
    try:
        cache = x.new_empty((batch_size, padded_n // PANEL_WIDTH.value, padded_m, PANEL_WIDTH.value), dtype=torch.int16)
    except torch.OutOfMemoryError:
        return None

    tile = config.select_matmul_tile(batch_size * m * n, padded_d, split_fp16=False)
    launcher = CosineLauncher(x, y, tile, config.sm_count)
    launcher(fill_cache_kernel, cache, padded_m, padded_n, _QUANTIZATION_SCALE / FP16_SCALE**2)
    return cache

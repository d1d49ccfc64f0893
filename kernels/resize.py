"""Antialiased bicubic resizing of uint8 frames of different sizes, in one launch.

The arithmetic is that of torch's CPU kernel for uint8, so the pixels are identical: a horizontal pass in fixed point,
rounded to uint8, and then a vertical one. The horizontal pass is recomputed for each vertical tap. That costs a small
fraction of a backbone's time, and needs no intermediate buffer. ``sdm_fast/data/packed_frames.py`` defines the input.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdm_fast.kernels.launch import device_guard, launch_kernel

_CHANNELS = tl.constexpr(3)
_HEADER_FIELDS = tl.constexpr(8)
_WORD_BYTES = tl.constexpr(4)
_BLOCK_SIZE = 512


@triton.jit
def _load_table(words_ptr: tl.tensor, fields_ptr: tl.tensor) -> tl.tuple:
    """Returns the pointer to one axis's resampling table, its tap count and its precision."""
    return words_ptr + tl.load(fields_ptr) // _WORD_BYTES, tl.load(fields_ptr + 1), tl.load(fields_ptr + 2)


@triton.jit
def _round_to_pixel(total: tl.tensor, precision: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(((total >> (precision - 1)) + 1) >> 1, 0), 255)


@triton.jit
def resize_kernel(
    bytes_ptr: tl.tensor,  # the block, as uint8
    words_ptr: tl.tensor,  # the same block, as int32
    out_ptr: tl.tensor,  # (frames, SIZE, SIZE, 3) uint8
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Computes BLOCK_SIZE consecutive bytes of one output image. The grid is (blocks, frames)."""
    IMAGE_BYTES: tl.constexpr = SIZE * SIZE * _CHANNELS
    header_ptr = words_ptr + tl.program_id(1) * _HEADER_FIELDS
    row_stride = tl.load(header_ptr + 1) * _CHANNELS
    x_table_ptr, x_tap_count, x_precision = _load_table(words_ptr, header_ptr + 2)
    y_table_ptr, y_tap_count, y_precision = _load_table(words_ptr, header_ptr + 5)

    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    pixel_indices = tl.minimum(offsets, IMAGE_BYTES - 1) // _CHANNELS
    x_ptrs = x_table_ptr + pixel_indices % SIZE
    y_ptrs = y_table_ptr + pixel_indices // SIZE
    starts = tl.load(header_ptr) + tl.load(y_ptrs) * row_stride + tl.load(x_ptrs) * _CHANNELS + offsets % _CHANNELS

    total = tl.zeros([BLOCK_SIZE], tl.int32)
    for y_tap in range(y_tap_count):
        y_weights = tl.load(y_ptrs + (y_tap + 1) * SIZE)
        row_total = tl.zeros([BLOCK_SIZE], tl.int32)
        for x_tap in range(x_tap_count):
            x_weights = tl.load(x_ptrs + (x_tap + 1) * SIZE)
            # A tap outside the frame has a weight of zero.
            mask = (x_weights != 0) & (y_weights != 0)
            pixels = tl.load(bytes_ptr + (starts + y_tap * row_stride + x_tap * _CHANNELS), mask=mask, other=0)
            row_total += x_weights * pixels.to(tl.int32)
        total += y_weights * _round_to_pixel(row_total, x_precision)
    out_ptrs = out_ptr + tl.program_id(1) * IMAGE_BYTES + offsets
    tl.store(out_ptrs, _round_to_pixel(total, y_precision).to(tl.uint8), mask=offsets < IMAGE_BYTES)


def resize_frames(block: Tensor, frame_count: int, size: int) -> Tensor:
    """Returns the (frame_count, size, size, 3) uint8 images of a uint8 ``block`` from ``pack_frames``."""
    out = block.new_empty((frame_count, size, size, _CHANNELS.value))
    grid = (triton.cdiv(size * size * _CHANNELS.value, _BLOCK_SIZE), frame_count)
    with device_guard(block.device):
        launch_kernel(resize_kernel, grid, block, block.view(torch.int32), out, SIZE=size, BLOCK_SIZE=_BLOCK_SIZE)
    return out

"""Decode images into one block of bytes that a GPU can resize. Workers import this module, so it does not import torch.

A block starts with a row of ``HEADER_FIELDS`` int32 values for each frame: the byte offset of its (height, width, 3)
pixels, its width, and then for the horizontal and for the vertical axis the byte offset, tap count and precision of a
resampling table. ``kernels/resize.py`` reads this layout.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from sdm_fast.data import reader_pool, reading
from sdm_fast.data.decoding import ImageDecoder, preprocess

HEADER_FIELDS = 8
_MAX_SIDE_RATIO = 16  # A frame with a longer side, relative to the output size, is resized before it is packed.
_ALIGNMENT = 16  # of each part of a block, in bytes
_CUBIC_A = -0.5  # the parameter of Keys' cubic kernel in Pillow and in torch's antialiased filter
_CUBIC_SUPPORT = 2
_MAX_PRECISION = 22  # fractional bits of a weight
_MAX_WEIGHT = 2**15  # torch stores the weights as int16.


class ResamplingTable(NamedTuple):
    """A fixed-point filter along one axis: output i = sum_t weight[t, i] * input[start[i] + t] >> precision."""

    rows: np.ndarray  # (1 + tap_count, output_size) int32: the starts, then the weights of each tap
    precision: int


class PackedChunk(NamedTuple):
    """The result of ``decode_into_block``. The last three fields are those of a ``DecodedChunk``."""

    byte_count: int
    oversized_block: np.ndarray | None  # (byte_count,) uint8, if the block did not fit in its part of the shared buffer
    indices: list[int]
    errors: dict[int, str]
    stale_indices: list[int]


def _evaluate_cubic(distances: np.ndarray) -> np.ndarray:
    x = np.abs(distances)
    inner = ((_CUBIC_A + 2) * x - (_CUBIC_A + 3)) * x * x + 1
    outer = ((_CUBIC_A * x - 5 * _CUBIC_A) * x + 8 * _CUBIC_A) * x - 4 * _CUBIC_A
    return np.where(x < 1, inner, np.where(x < _CUBIC_SUPPORT, outer, 0))


@functools.lru_cache(maxsize=1024)
def build_resampling_table(input_size: int, output_size: int) -> ResamplingTable:
    """Return the antialiased bicubic filter of ``preprocess.resize_to_square``, with the same integer weights."""
    scale = input_size / output_size
    stretch = max(scale, 1)
    centers = scale * (np.arange(output_size) + 0.5)
    starts = (centers - _CUBIC_SUPPORT * stretch + 0.5).astype(int).clip(min=0)
    stops = (centers + _CUBIC_SUPPORT * stretch + 0.5).astype(int).clip(max=input_size)
    positions = starts + np.arange((stops - starts).max())[:, None]
    weights = np.where(positions < stops, _evaluate_cubic((positions - centers + 0.5) * (1 / stretch)), 0)
    weights /= weights.sum(0)

    max_weight = weights.max()
    precision = 0
    while precision < _MAX_PRECISION and int(0.5 + max_weight * 2 ** (precision + 1)) < _MAX_WEIGHT:
        precision += 1
    integer_weights = np.trunc(weights * 2**precision + np.copysign(0.5, weights))
    return ResamplingTable(np.vstack([starts, integer_weights]).astype(np.int32), precision)


def pack_frames(frames: Sequence[np.ndarray], size: int, buffer: np.ndarray | None = None) -> np.ndarray:
    """Return the block for resizing (height, width, 3) uint8 ``frames`` to ``size``, in ``buffer`` if it fits there."""
    header = np.empty((len(frames), HEADER_FIELDS), np.int32)
    parts: dict[int, np.ndarray] = {}  # by byte offset
    byte_count = 0

    def append_part(part: np.ndarray) -> int:
        nonlocal byte_count
        offset = byte_count
        parts[offset] = part
        byte_count += math.ceil(part.nbytes / _ALIGNMENT) * _ALIGNMENT
        return offset

    @functools.cache
    def append_table(side: int) -> tuple[int, int, int]:
        table = build_resampling_table(side, size)
        return append_part(table.rows), len(table.rows) - 1, table.precision

    append_part(header)
    for row, frame in zip(header, frames):
        height, width, _ = frame.shape
        row[:] = append_part(frame), width, *append_table(width), *append_table(height)

    block = buffer[:byte_count] if buffer is not None and byte_count <= len(buffer) else np.empty(byte_count, np.uint8)
    for offset, part in parts.items():
        block[offset : offset + part.nbytes].view(part.dtype).reshape(part.shape)[:] = part
    return block


def decode_into_block(
    requests: Sequence[reading.ReadRequest],
    decoder: ImageDecoder,
    expected_digests: Mapping[int, int],
    buffer_slice: slice,
    resizes_on_gpu: bool,
) -> PackedChunk:
    """In a worker of a ``ReaderPool``, decode ``requests`` into ``buffer_slice`` of its shared buffer.

    The arguments are those of ``reading.decode_requests``. Without ``resizes_on_gpu``, the block is a plain
    (readable_count, size, size, 3) array, and the worker imports torch to resize the frames.
    """
    buffer = np.frombuffer(reader_pool.get_shared_buffer(), np.uint8)[buffer_slice]
    max_side = _MAX_SIDE_RATIO * decoder.size if resizes_on_gpu else 0
    frames: dict[int, np.ndarray] = {}

    def decode_frame(position: int, file: BinaryIO | Image.Image) -> None:
        assert not isinstance(file, Image.Image)
        frame = decoder.decode_frame(file)
        if decoder.resize_mode == "center_crop":
            frame = preprocess.crop_center_square(frame)
        is_too_large = max(frame.shape[:2]) > max_side
        frames[position] = preprocess.resize_to_square(frame, decoder.size) if is_too_large else frame

    indices, errors, stale_indices = reading.apply_to_requests(requests, decode_frame, expected_digests)
    readable_frames = [frames[position] for position in range(len(indices))]
    if resizes_on_gpu:
        block = pack_frames(readable_frames, decoder.size, buffer)
    else:
        block = np.array(readable_frames, np.uint8).reshape(-1)
        if len(block) <= len(buffer):
            buffer[: len(block)] = block
    return PackedChunk(len(block), block if len(block) > len(buffer) else None, indices, errors, stale_indices)

"""Decode image files in worker processes, and deliver their pixels on a GPU.

Each worker has a thread here, which sends it a chunk of files and uploads the result from pinned shared memory on a
separate stream. The calling thread only launches kernels. So decoding, transfers and computation all overlap.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from sdm_fast.data import packed_frames, reader_pool, reading
from sdm_fast.data.cache.file_index import FileIndex
from sdm_fast.data.decoding import ImageDecoder, preprocess
from sdm_fast.data.packed_frames import PackedChunk
from sdm_fast.ops import kernel_check
from sdm_fast.utils.devices import supports_gpu_compile
from sdm_fast.utils.parallel import get_cpu_count, map_in_threads

_SLOT_COUNT = 2  # in each worker's buffer: it fills one slot while the GPU reads the other
_SLOT_BYTES = reader_pool.SHARED_BUFFER_BYTES // _SLOT_COUNT
_SLOT_FILL_FRACTION = 0.9  # leaves a margin for frames that are larger than the previous ones
_INITIAL_CHUNK_SIZE = 8
_MAX_CHUNK_SIZE = 128
_CUDA_HOST_REGISTER_PORTABLE = 1
# Reduction, enlargement and no change, relative to the output size.
_CHECKED_SIDE_RATIOS = ((1.07, 1.43), (0.4, 1))


class GpuChunk(NamedTuple):
    """A ``DecodedChunk`` whose pixels are on the GPU, and ready in the current stream."""

    pixels: Tensor
    indices: list[int]
    errors: dict[int, str]
    stale_indices: list[int]


class _Slot(NamedTuple):
    """A part of a worker's shared buffer."""

    buffer_slice: slice
    memory: Tensor  # (_SLOT_BYTES,) uint8
    upload_event: torch.cuda.Event  # recorded after the latest copy from `memory`


def _resize_frames(block: Tensor, frame_count: int, size: int) -> Tensor:
    from sdm_fast.kernels import resize  # lazy, because Triton is optional

    return resize.resize_frames(block, frame_count, size)


def _measure_resize_error(device: torch.device, size: int) -> float:
    generator = np.random.default_rng(0)
    shapes = [(*(max(1, round(ratio * size)) for ratio in ratios), 3) for ratios in _CHECKED_SIDE_RATIOS]
    frames = [generator.integers(256, size=shape, dtype=np.uint8) for shape in shapes]
    block = torch.from_numpy(packed_frames.pack_frames(frames, size)).to(device)
    expected = np.stack([preprocess.resize_to_square(frame, size) for frame in frames])
    return float(np.abs(_resize_frames(block, len(frames), size).cpu().numpy().astype(int) - expected).max())


def _can_resize_on_gpu(device: torch.device, size: int) -> bool:
    """Return whether the kernel runs, and gives exactly the pixels of the CPU, which smaller jobs use."""
    measure_error = functools.partial(_measure_resize_error, device, size)
    return supports_gpu_compile(device) and kernel_check.verify_kernel(
        "resize", device, measure_error, size, tolerance=0
    )


@contextlib.contextmanager
def _pin_slots(worker: reader_pool.Worker, device: torch.device) -> Generator[collections.deque[_Slot]]:
    """Page-lock the worker's buffer for asynchronous copies. If the system refuses, each copy blocks its thread."""
    memory = torch.frombuffer(worker.shared_buffer, dtype=torch.uint8)
    slices = [slice(start, start + _SLOT_BYTES) for start in range(0, len(memory), _SLOT_BYTES)]
    slots = collections.deque(_Slot(part, memory[part], torch.cuda.Event(blocking=True)) for part in slices)
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        is_pinned = not int(runtime.cudaHostRegister(memory.data_ptr(), len(memory), _CUDA_HOST_REGISTER_PORTABLE))
        if not is_pinned:
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device)  # The next launch raises, and thereby clears, the runtime's last error.
    try:
        yield slots
    finally:
        for slot in slots:
            _wait_for_upload(slot)
        if is_pinned:
            with torch.cuda.device(device):
                runtime.cudaHostUnregister(memory.data_ptr())


def _wait_for_upload(slot: _Slot) -> None:
    if not slot.upload_event.query():
        slot.upload_event.synchronize()


def iter_gpu_chunks(
    files: FileIndex, indices: np.ndarray, decoder: ImageDecoder, device: torch.device
) -> Generator[GpuChunk]:
    """Decode the ``files`` at ``indices``, with the same pixels and errors as ``reading.decode_requests``."""
    upload_stream = torch.cuda.Stream(device)
    compute_stream = torch.cuda.current_stream(device)
    requests = itertools.chain.from_iterable(reading.iter_request_chunks(files.paths, indices, _INITIAL_CHUNK_SIZE))
    max_chunk_size = max(_INITIAL_CHUNK_SIZE, min(_MAX_CHUNK_SIZE, len(indices) // (4 * get_cpu_count())))
    chunk_size = _INITIAL_CHUNK_SIZE

    def iter_request_lists() -> Iterator[list[reading.ReadRequest]]:
        while request_list := next(reading.group_requests(requests, chunk_size), None):
            yield request_list

    def decode_and_upload(request_list: list[reading.ReadRequest]) -> tuple[PackedChunk, Tensor, torch.cuda.Event]:
        digests = {request.image_index: int(files.digests[request.image_index]) for request in request_list}
        with pool.acquire_worker() as worker:
            slots = slots_by_worker[worker]
            slots.rotate()
            slot = slots[0]
            _wait_for_upload(slot)
            arguments = request_list, decoder, digests, slot.buffer_slice, resizes_on_gpu
            chunk = worker.call(packed_frames.decode_into_block, *arguments)
            is_in_slot = chunk.oversized_block is None
            source = slot.memory[: chunk.byte_count] if is_in_slot else torch.from_numpy(chunk.oversized_block)
            with torch.cuda.stream(upload_stream):
                block = source.to(device, non_blocking=True)
                slot.upload_event.record()
                return chunk, block, upload_stream.record_event()

    with reader_pool.acquire_pool(get_cpu_count()) as pool, contextlib.ExitStack() as stack:
        resizes_on_gpu = _can_resize_on_gpu(device, decoder.size)
        slots_by_worker = {worker: stack.enter_context(_pin_slots(worker, device)) for worker in pool.workers}
        results = map_in_threads(decode_and_upload, iter_request_lists(), len(pool.workers))
        stack.callback(cast(Generator[object], results).close)  # The threads must end before the slots are unpinned.
        for chunk, block, upload_event in results:
            frame_count = len(chunk.indices)
            compute_stream.wait_event(upload_event)
            block.record_stream(compute_stream)
            if resizes_on_gpu and frame_count:
                pixels = _resize_frames(block, frame_count, decoder.size)
            else:
                pixels = block.view(frame_count, decoder.size, decoder.size, 3)
            if frame_count:
                fitting_count = int(_SLOT_FILL_FRACTION * _SLOT_BYTES * frame_count / chunk.byte_count)
                chunk_size = max(1, min(fitting_count, max_chunk_size))
            yield GpuChunk(pixels, chunk.indices, chunk.errors, chunk.stale_indices)

"""Run a backbone on a sequence of batches, keeping the device busy."""

import collections
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from sdm_fast.models.backbone import Backbone
from sdm_fast.ops.augment import normalize_images
from sdm_fast.utils.batch_parallel import map_batches

logger = logging.getLogger(__name__)

_PIXELS_PER_SM = 2 * 224**2  # in one batch; with fewer, the GEMMs of a vision transformer leave SMs idle
_MAX_IMAGES_PER_SM = 4
_MIN_GPU_BATCH_SIZE = 8
_MAX_PENDING_BATCHES = 2  # that the GPU may still be computing while the host prepares the next

Outputs = tuple[Tensor, ...]
BatchFunction = Callable[[Tensor], Outputs]
Pixels = np.ndarray | Tensor  # (B, H, W, C) uint8; an array on the host, or a tensor on the GPU

_reduced_batch_sizes: weakref.WeakKeyDictionary[Backbone, int] = weakref.WeakKeyDictionary()  # after out-of-memory


def get_gpu_batch_size(device: torch.device, pixel_count: int) -> int:
    """Return a power of two that saturates ``device`` with images of ``pixel_count``: 256 at 224 px on an H100."""
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    image_count = sm_count * min(_PIXELS_PER_SM / pixel_count, _MAX_IMAGES_PER_SM)
    return max(_MIN_GPU_BATCH_SIZE, 2 ** math.floor(math.log2(image_count)))


def _regroup_chunks(chunks: Iterable[Pixels], device: torch.device) -> Iterator[tuple[list[Pixels], int]]:
    """Yield the consecutive slices of ``chunks`` that form each batch, and the batch size. The last may have fewer."""
    parts: list[Pixels] = []
    batch_size = row_count = 0
    for chunk in chunks:
        batch_size = batch_size or get_gpu_batch_size(device, chunk.shape[1] * chunk.shape[2])
        remaining = chunk
        while len(remaining):
            parts.append(remaining[: batch_size - row_count])
            remaining = remaining[len(parts[-1]) :]
            row_count += len(parts[-1])
            if row_count == batch_size:
                yield parts, batch_size
                parts, row_count = [], 0
    if parts:
        yield parts, batch_size


def _concatenate_and_pad(parts: list[Pixels], batch_size: int) -> Tensor:
    """Return a batch that ends with black images, in pinned memory if ``parts`` are on the host."""
    shape = (batch_size, *parts[0].shape[1:])
    row_count = sum(map(len, parts))
    if isinstance(parts[0], Tensor):
        batch = parts[0].new_empty(shape)
        torch.cat([torch.as_tensor(part) for part in parts], out=batch[:row_count])
    else:
        batch = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        np.concatenate(parts, out=batch.numpy()[:row_count])
    if row_count < batch_size:
        batch[row_count:].zero_()
    return batch


@torch.no_grad()
def _enqueue_batch(backbone: Backbone, function: BatchFunction, batch: Tensor, row_count: int) -> list[Outputs]:
    """Enqueue the first ``row_count`` images of ``batch``, in equal parts that fit in memory, and their download."""

    def enqueue_part(start: int, part_size: int) -> Outputs:
        pixels = batch[start : start + part_size]
        if pixels.is_cuda:
            inputs = normalize_images(pixels, backbone.mean, backbone.std)
        else:
            inputs = backbone.preprocess_pixels(pixels.numpy())
        return tuple(output[: row_count - start].to("cpu", non_blocking=True) for output in function(inputs))

    while True:
        part_size = min(len(batch), _reduced_batch_sizes.get(backbone, len(batch)))
        try:
            return [enqueue_part(start, part_size) for start in range(0, row_count, part_size)]
        except torch.OutOfMemoryError:
            if part_size == 1:
                raise
        _reduced_batch_sizes[backbone] = part_size // 2
        logger.info("%s is out of memory: continuing with batches of %d images", backbone.device, part_size // 2)


def iter_gpu_outputs(backbone: Backbone, function: BatchFunction, chunks: Iterable[Pixels]) -> Iterator[Outputs]:
    """Yield the CPU outputs of ``function`` for consecutive images of ``chunks``, while the GPU computes later ones.

    cuBLAS and cuDNN select their kernels, and so their rounding, by shape. The images are therefore regrouped and
    padded to one batch size, which makes an image's outputs independent of the other images and of their number. That
    size depends on the GPU and the image size, and is halved whenever the GPU runs out of memory.
    """
    # A batch stays in the queue, because the GPU may still be reading its pinned memory.
    pending: collections.deque[tuple[torch.cuda.Event, list[Outputs], Tensor]] = collections.deque()

    def pop_outputs(max_pending_count: int) -> Iterator[Outputs]:
        while len(pending) > max_pending_count:
            done_event, part_outputs, _ = pending.popleft()
            done_event.synchronize()
            for outputs in part_outputs:
                yield tuple(output.clone() for output in outputs)  # This releases the pinned memory for reuse.

    for parts, batch_size in _regroup_chunks(chunks, backbone.device):
        batch = _concatenate_and_pad(parts, batch_size)
        part_outputs = _enqueue_batch(backbone, function, batch, sum(map(len, parts)))
        done_event = torch.cuda.Event(blocking=True)  # The default would spin, on a core that could decode.
        done_event.record(torch.cuda.current_stream(backbone.device))
        pending.append((done_event, part_outputs, batch))
        yield from pop_outputs(_MAX_PENDING_BATCHES)
    yield from pop_outputs(0)


def run_batches(backbone: Backbone, function: BatchFunction, batches: Iterable[np.ndarray]) -> list[Outputs]:
    """Preprocess the images for ``backbone``, apply ``function`` without gradients, and copy its outputs to the CPU.

    On a GPU this is ``iter_gpu_outputs``. On a CPU it is ``map_batches``, if the backbone is thread-safe.

    Args:
        backbone: Determines the device and the input normalization.
        function: Maps a normalized (B, C, H, W) batch to a tuple of tensors with a row for each image.
        batches: (B, H, W, C) uint8 pixels. Empty batches are skipped.

    Returns:
        The outputs of ``function`` for consecutive groups of images, which on a CPU are ``batches``.
    """
    if backbone.device.type == "cuda":
        return list(iter_gpu_outputs(backbone, function, batches))

    @torch.no_grad()
    def run_batch(pixels: np.ndarray) -> Outputs:
        return function(backbone.preprocess_pixels(pixels))

    nonempty = (pixels for pixels in batches if len(pixels))
    if backbone.is_thread_safe:
        return list(map_batches(run_batch, nonempty, backbone.device))
    return [run_batch(pixels) for pixels in nonempty]

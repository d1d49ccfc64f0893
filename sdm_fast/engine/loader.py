"""Batch loaders. A batch is a pure function of the seed and the step index, so a resumed run gets the same batches.

As in ``methods``, a batch has N labeled and M unlabeled source images.
"""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdm_fast.data.datasets import DatasetSplits, ImageDataset, get_inference_batch_size
from sdm_fast.methods import Batch, Method
from sdm_fast.ops import augment, rng

_PREFETCH_DEPTH = 4  # in batches
_MAX_GPU_MEMORY_FRACTION = 1 / 3  # Images that need more of the free GPU memory are streamed from the host.
_MAX_MAPPED_BYTES = 4 << 30  # Larger stores may not stay in the page cache, so they are prefetched.


class BatchSample(NamedTuple):
    labeled_indices: Tensor  # (N) into the labeled images
    pool_indices: Tensor  # (M) into the pool
    local_indices: Tensor  # this rank's shard of those N + M indices
    augment_params: Tensor  # (this rank's shard of N + views * M, 11)


class _BatchSampler:
    """Samples the source images of a step, and the augmentation parameters of this rank's views."""

    def __init__(self, splits: DatasetSplits, model: Method, flip: bool, device: torch.device) -> None:
        self.seed = model.config.seed
        self.shard = model.shard
        self.flip = flip
        self.image_size = splits.pool.image_size
        self.labeled_count = model.config.batch_size if model.uses_labeled_images else 0
        pool_count = model.config.batch_size * model.config.unlabeled_ratio
        self.view_count = self.labeled_count + len(model.views) * pool_count
        self.local_labeled_count = self.labeled_count // self.shard.world_size
        local_pool_count = pool_count // self.shard.world_size
        self.local_count = self.local_labeled_count + local_pool_count

        # For each of the N + M source images, the size of the split that it is sampled from.
        split_sizes = [len(splits.labeled)] * self.labeled_count + [len(splits.pool)] * pool_count
        # For each of this rank's views, the index of its local source image, and whether it is strongly augmented.
        source_indices = list(range(self.local_labeled_count))
        is_strong = [False] * self.local_labeled_count
        for view in model.views:
            source_indices += range(self.local_labeled_count, self.local_count)
            is_strong += [view == "strong"] * local_pool_count
        self.split_sizes = torch.tensor(split_sizes, device=device)
        self.source_indices = torch.tensor(source_indices, device=device)
        self.is_strong = torch.tensor(is_strong, device=device)

    def __call__(self, step: Tensor) -> BatchSample:
        # There is one row per view. Column 0 selects the source images, and the others determine the augmentation.
        column_count = 1 + augment.RANDOM_VALUES_PER_VIEW
        random_bits = rng.generate_random_bits(self.seed, step, "batch", self.view_count, column_count)
        indices = rng.randint(random_bits[: len(self.split_sizes), 0], self.split_sizes)
        augment_params = augment.sample_augment_params(
            self.shard.select_rows(random_bits)[:, 1:], self.is_strong, self.image_size, self.image_size, self.flip
        )
        return BatchSample(
            labeled_indices=indices[: self.labeled_count],
            pool_indices=indices[self.labeled_count :],
            local_indices=self.shard.select_rows(indices),
            augment_params=augment_params,
        )


class BatchLoader:
    """The base class of loaders. ``prefetch_batch`` does a step's host work, and ``__call__`` its device work."""

    def __init__(self, splits: DatasetSplits, model: Method, flip: bool, device: torch.device) -> None:
        self.sampler = _BatchSampler(splits, model, flip, device)
        self.mean = model.backbone.mean
        self.std = model.backbone.std
        self.labels = torch.from_numpy(splits.labeled.labels).to(device)
        class_sizes = np.bincount(splits.labeled.labels, minlength=model.class_count).clip(min=1)
        self.class_sizes = torch.from_numpy(class_sizes).to(device)

    def prefetch_batch(self, step: int) -> None:
        """Make the source images of ``step`` available on the device. This runs outside the CUDA graph."""

    def __call__(self, step: Tensor) -> Batch:
        """Return the batch of the () ``step``. A CUDA graph can capture this."""
        sample = self.sampler(step)
        views = self._create_views(sample)
        return Batch(views, self.labels[sample.labeled_indices], sample.pool_indices, step.clone(), self.class_sizes)

    def _create_views(self, sample: BatchSample) -> Tensor:
        """Return this rank's shard of the (N + views * M, C, H, W) views, augmented and normalized."""
        raise NotImplementedError

    def _augment_images(self, images: Tensor, index: Tensor, params: Tensor) -> Tensor:
        return augment.apply_augment_params(images, params, index=index, mean=self.mean, std=self.std)


def _wrap_store(images: ImageDataset) -> tuple[Tensor, Tensor]:
    """Return the dataset's pixel store and each image's row index in it, as tensors and without a copy."""
    # Unlike from_numpy, from_dlpack accepts a read-only array without a warning.
    return torch.from_dlpack(np.asarray(images.store)), torch.from_numpy(images.indices)


class MemoryMappedLoader(BatchLoader):
    """Gathers each batch from the memory-mapped pixel stores, for training on the CPU."""

    def __init__(self, splits: DatasetSplits, model: Method, flip: bool, device: torch.device) -> None:
        super().__init__(splits, model, flip, device)
        self.pool_store, self.pool_rows = _wrap_store(splits.pool)
        self.labeled_store, self.labeled_rows = _wrap_store(splits.labeled)

    def _create_views(self, sample: BatchSample) -> Tensor:
        labeled_count = self.sampler.local_labeled_count
        labeled = self.labeled_store.index_select(0, self.labeled_rows[sample.local_indices[:labeled_count]])
        unlabeled = self.pool_store.index_select(0, self.pool_rows[sample.local_indices[labeled_count:]])
        return self._augment_images(torch.cat([labeled, unlabeled]), self.sampler.source_indices, sample.augment_params)


class DeviceLoader(BatchLoader):
    """Stores the labeled images, followed by the pool, in one GPU tensor that the augmentation kernel indexes."""

    def __init__(self, splits: DatasetSplits, model: Method, flip: bool, device: torch.device) -> None:
        super().__init__(splits, model, flip, device)
        counts = [len(splits.labeled), len(splits.pool)]
        self.store = torch.empty((sum(counts), *splits.pool.store.shape[1:]), dtype=torch.uint8, device=device)
        for images, segment in zip((splits.labeled, splits.pool), self.store.split(counts)):
            batch_size = get_inference_batch_size(images.image_size)
            for destination, pixels in zip(segment.split(batch_size), images.iter_batches()):
                destination.copy_(torch.from_numpy(pixels))
        is_pool_view = self.sampler.source_indices >= self.sampler.local_labeled_count
        self.split_offsets = is_pool_view * len(splits.labeled)  # for each view, the first row of its split

    def _create_views(self, sample: BatchSample) -> Tensor:
        store_indices = self.split_offsets + sample.local_indices[self.sampler.source_indices]
        return self._augment_images(self.store, store_indices, sample.augment_params)


class PrefetchLoader(BatchLoader):
    """Reads the images of upcoming steps in a background thread. With ``augment_on_host`` it also augments them."""

    def __init__(
        self, splits: DatasetSplits, model: Method, flip: bool, device: torch.device, augment_on_host: bool
    ) -> None:
        super().__init__(splits, model, flip, device)
        self.splits = splits
        self.augment_on_host = augment_on_host
        self.host_sampler = _BatchSampler(splits, model, flip, torch.device("cpu"))
        image_count = len(self.sampler.source_indices) if augment_on_host else self.sampler.local_count
        self.staging_buffer = torch.zeros((image_count, *splits.pool.store.shape[1:]), dtype=torch.uint8, device=device)
        self.executor = ThreadPoolExecutor(1)
        self.next_step: int | None = None  # the step whose images are at the front of the queue
        self.queue: collections.deque[Future[Tensor]] = collections.deque()

    def _read_images(self, step: int, copy_event: torch.Event | None = None) -> Tensor:
        sample = self.host_sampler(torch.tensor(step))
        labeled_count = self.host_sampler.local_labeled_count
        labeled = self.splits.labeled.get_pixels(sample.local_indices[:labeled_count].numpy())
        unlabeled = self.splits.pool.get_pixels(sample.local_indices[labeled_count:].numpy())
        images = torch.from_numpy(np.concatenate([labeled, unlabeled]))
        if self.augment_on_host:
            images = augment.apply_augment_params(images, sample.augment_params, index=self.host_sampler.source_indices)
        if copy_event:
            copy_event.synchronize()  # This bounds the pinned memory in flight; the GPU still has steps queued.
        return images.pin_memory() if self.staging_buffer.is_cuda else images

    def prefetch_batch(self, step: int) -> None:
        if step != self.next_step:
            self.queue.clear()
            for upcoming_step in range(step, step + _PREFETCH_DEPTH):
                self.queue.append(self.executor.submit(self._read_images, upcoming_step))
        self.staging_buffer.copy_(self.queue.popleft().result(), non_blocking=True)
        copy_event = torch.cuda.current_stream().record_event() if self.staging_buffer.is_cuda else None
        self.queue.append(self.executor.submit(self._read_images, step + _PREFETCH_DEPTH, copy_event))
        self.next_step = step + 1

    def _create_views(self, sample: BatchSample) -> Tensor:
        if self.augment_on_host:
            return augment.normalize_images(self.staging_buffer, self.mean, self.std)
        return self._augment_images(self.staging_buffer, self.sampler.source_indices, sample.augment_params)


def _fits_in_memory(splits: DatasetSplits, device: torch.device) -> bool:
    required_bytes = splits.pool.nbytes + splits.labeled.nbytes
    if device.type == "cpu":
        return required_bytes <= _MAX_MAPPED_BYTES
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return required_bytes <= _MAX_GPU_MEMORY_FRACTION * free_bytes


def build_loader(
    splits: DatasetSplits, model: Method, flip: bool, device: torch.device, stream: bool | None
) -> BatchLoader:
    """Select and build a loader. If ``stream`` is None, images are streamed only if they do not fit on ``device``."""
    augment_on_host = device.type == "cuda" and augment.select_backend("auto", device) == "reference"
    if stream is None:
        stream = not _fits_in_memory(splits, device)
    if stream or augment_on_host:
        return PrefetchLoader(splits, model, flip, device, augment_on_host)
    if device.type == "cpu":
        return MemoryMappedLoader(splits, model, flip, device)
    return DeviceLoader(splits, model, flip, device)

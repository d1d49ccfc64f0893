"""The batch loader of a method that trains on cached activations instead of pixels."""

import numpy as np
import torch
from torch import Tensor

from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.engine.activation_cache import ActivationCache
from sdm_fast.engine.loader import BatchLoader, BatchSample
from sdm_fast.methods import Method


class ActivationLoader(BatchLoader):
    """Copies the rows of each step's pool images from the memory-mapped cache to the device.

    After ``cache`` it takes the arguments of ``build_loader``. It never augments, and always streams.
    """

    def __init__(
        self,
        cache: ActivationCache,
        splits: DatasetSplits,
        model: Method,
        flip: bool,
        device: torch.device,
        _stream: bool | None,
    ) -> None:
        super().__init__(splits, model, flip, device)
        self.store, self.pool_rows = cache.map_rows(splits.pool)
        self.staging_buffer = torch.zeros(self.sampler.local_count, self.store.shape[1], device=device)

    def prefetch_batch(self, step: int) -> None:
        indices = self.sampler(torch.tensor(step, device=self.staging_buffer.device)).local_indices
        rows: np.ndarray = self.store[self.pool_rows[indices.cpu().numpy()]]
        self.staging_buffer.copy_(torch.from_numpy(rows))

    def _create_views(self, sample: BatchSample) -> Tensor:
        return self.staging_buffer

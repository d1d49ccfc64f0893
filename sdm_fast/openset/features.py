"""Validate feature arrays, and load samples from them as tensors."""

import mmap

import numpy as np
import torch
from torch import Tensor

from sdm_fast.errors import InputError

BATCH_SIZE = 1024  # The intermediate results of this many samples fit in the CPU cache.
SAMPLES_PER_READ = 128  # Reading one sample of a memory-mapped file can make 2 MB around it resident.


def check_features(name: str, features: np.ndarray, feature_dim: int | None = None) -> None:
    """Validate the shape and dtype of ``features``, which errors call ``name``. ``load_features`` checks the values."""
    if features.ndim != 2 or features.shape[1] == 0 or features.dtype.kind not in "fiub":
        raise InputError(
            f"{name} must be numeric with shape (samples, features), got {features.dtype} of shape {features.shape}"
        )
    if feature_dim is not None and features.shape[1] != feature_dim:
        raise InputError(
            f"{name} has {features.shape[1]} features per sample, but the labeled samples have {feature_dim}"
        )


def load_features(name: str, features: np.ndarray, indices: np.ndarray, device: torch.device) -> Tensor:
    """Return ``features[indices]`` as a float32 tensor, or raise ``InputError`` if a value is not finite."""
    selected = np.empty((len(indices), features.shape[1]), np.float32)
    for offset in range(0, len(indices), SAMPLES_PER_READ):
        batch = slice(offset, offset + SAMPLES_PER_READ)
        with np.errstate(over="ignore"):
            selected[batch] = features[indices[batch]]
        _release_pages(features)
    is_finite = np.isfinite(selected)
    if not is_finite.all():
        row = indices[is_finite.all(1).argmin()]
        raise InputError(f"row {row} of {name} contains NaN, infinity or a value that overflows float32")
    return torch.from_numpy(selected).to(device)


def is_zero_vector(features: Tensor) -> Tensor:
    """Return the mask (B) of the all-zero samples in ``features`` (B, d), whose cosine similarity is undefined."""
    return features.abs().amax(1) == 0


def _release_pages(features: np.ndarray) -> None:
    """Release the resident pages of a read-only memory map, which otherwise count toward the process's memory."""
    if not isinstance(features, np.memmap) or features.mode != "r" or not hasattr(mmap, "MADV_DONTNEED"):
        return
    owner: object = features
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)

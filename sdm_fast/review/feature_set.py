"""An immutable snapshot of the features that a session has computed so far."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

_ROWS_PER_BATCH = 16384


class SeedExamples(NamedTuple):
    """S labeled feature vectors that stand for a saved model."""

    features: np.ndarray  # (S, feature_dim)
    names: list[str]  # (S) the model's class names, or the outlier label
    image_indices: np.ndarray | None = None  # (S) if they are pool images that the model has pseudo-labeled


@dataclass(frozen=True)
class FeatureSet:
    """The features of R readable images: first those outside the pool, then those of the pool.

    The pool's rows are in the order of arrival until ``is_complete``, and then in the catalog's order.
    """

    features: np.ndarray  # (R, feature_dim) float32, may be memory-mapped
    image_indices: np.ndarray  # (R) into the catalog
    external_count: int
    catalog_size: int
    is_complete: bool
    skipped: dict[str, str] = field(default_factory=dict)  # path -> reason
    seeds: SeedExamples | None = None

    @property
    def pool_features(self) -> np.ndarray:
        return self.features[self.external_count :]

    @property
    def pool_indices(self) -> np.ndarray:
        """The catalog index of each row of ``pool_features``."""
        return self.image_indices[self.external_count :]

    @cached_property
    def rows(self) -> np.ndarray:
        """The row in ``features`` of each catalog index, or -1."""
        rows = np.full(self.catalog_size, -1)
        rows[self.image_indices] = np.arange(len(self.image_indices))
        return rows

    def rank_pool(self, query: np.ndarray) -> np.ndarray:
        """Return the pool's catalog indices by descending cosine similarity of their first ``len(query)`` features."""
        pool = self.pool_features
        similarities = np.empty(len(pool), np.float32)
        for start in range(0, len(pool), _ROWS_PER_BATCH):
            batch = pool[start : start + _ROWS_PER_BATCH, : len(query)]
            norms = np.sqrt(np.einsum("ij,ij->i", batch, batch)).clip(min=np.finfo(np.float32).tiny)
            similarities[start : start + len(batch)] = batch @ query / norms
        return self.pool_indices[np.argsort(-similarities, kind="stable")]

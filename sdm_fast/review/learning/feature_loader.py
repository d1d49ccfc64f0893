"""Compute the features of a catalog in batches, and yield a snapshot after each."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from sdm_fast.data.cache.file_index import FileIndex, scan_files
from sdm_fast.data.cache.scratch import allocate_scratch_array
from sdm_fast.errors import InputError
from sdm_fast.review.catalog import ImageCatalog
from sdm_fast.review.feature_set import FeatureSet, SeedExamples
from sdm_fast.review.learning.extractor import FeatureExtractor

# A window is a set of files that is scanned at once. Its cached features are read at once too, and the others are
# computed in batches. Both sizes grow while they take less than their target duration.
_MAX_WINDOW_SIZE = 65536
_INITIAL_WINDOW_SIZE = 128
_INITIAL_BATCH_SIZE = 16
_WINDOW_GROWTH = 8
_TARGET_SCAN_SECONDS = 0.5
_TARGET_BATCH_SECONDS = (2.0, 20.0)  # the bounds on `_TARGET_BATCH_FRACTION` of the elapsed time
_TARGET_BATCH_FRACTION = 0.05


class FeatureLoader:
    """Loads the features of all images once.

    Args:
        catalog: the images. The loader fills in their digests.
        extractor: the backbone.
        get_labeled_indices: returns the images that are loaded before all others.
        is_progressive: start with small batches of a random sample, for early suggestions.
    """

    def __init__(
        self,
        catalog: ImageCatalog,
        extractor: FeatureExtractor,
        get_labeled_indices: Callable[[], np.ndarray],
        is_progressive: bool,
    ) -> None:
        self._catalog = catalog
        self._extractor = extractor
        self._get_labeled_indices = get_labeled_indices
        self._is_progressive = is_progressive
        self._batch_size = _INITIAL_BATCH_SIZE if is_progressive else _MAX_WINDOW_SIZE
        self._start_time = time.monotonic()
        self._is_done = np.zeros(len(catalog), bool)
        self._features = np.empty((0, 0), np.float32)
        self._image_indices = np.empty(len(catalog), np.int64)
        self._row_count = 0
        self._external_count = 0
        self._skipped: dict[str, str] = {}
        self._seeds: SeedExamples | None = None
        self._seeded_row_count = 0

    def count_processed(self) -> int:
        return int(np.count_nonzero(self._is_done))

    def _scan_files(self, indices: np.ndarray) -> FileIndex:
        """Index the files. At the first high-bit-depth file, resolve the bit depth from all files, as `score` does."""
        decoder = self._extractor.decoder
        files = scan_files(self._catalog.paths[indices].tolist(), decoder)
        if decoder.bit_depth is None and files.get_bit_depth_groups():
            groups = scan_files(self._catalog.paths.tolist(), decoder).get_bit_depth_groups()
            self._extractor.decoder = decoder.resolve_bit_depth(groups)
        return files

    def _find_indices(self, paths: list[str], candidates: np.ndarray) -> np.ndarray:
        indices_by_path = dict(zip(self._catalog.paths[candidates].tolist(), candidates.tolist()))
        return np.array([indices_by_path[path] for path in paths], np.int64)

    def _load_batch(self, indices: np.ndarray) -> None:
        extracted = self._extractor.extract_features(self._catalog.paths[indices].tolist())
        if extracted.paths:
            assert extracted.digests is not None
            if self._features.size == 0:
                self._features = allocate_scratch_array((len(self._catalog), extracted.features.shape[1]), np.float32)
            readable_indices = self._find_indices(extracted.paths, indices)
            rows = slice(self._row_count, self._row_count + len(readable_indices))
            self._features[rows] = extracted.features
            self._image_indices[rows] = readable_indices
            self._row_count = rows.stop
            self._catalog.set_digests(readable_indices, extracted.digests)
        self._skipped = self._skipped | extracted.skipped
        self._is_done[indices] = True

    def _adapt_batch_size(self, seconds: float) -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        target_seconds = np.clip(_TARGET_BATCH_FRACTION * elapsed_seconds, *_TARGET_BATCH_SECONDS)
        if seconds < target_seconds / 2:
            self._batch_size = min(2 * self._batch_size, _MAX_WINDOW_SIZE)

    def _load_window(self, window: np.ndarray, files: FileIndex) -> Iterator[None]:
        cached_indices = self._find_indices(files.paths, window)[self._extractor.get_cached_mask(files)]
        if len(cached_indices):
            self._load_batch(cached_indices)
            yield
        while len(batch := window[~self._is_done[window]][: self._batch_size]):
            labeled = self._get_labeled_indices()
            labeled = labeled[~self._is_done[labeled]][: self._batch_size]
            if batch[0] < self._catalog.pool_count and len(labeled):
                self._scan_files(labeled)
                batch = np.union1d(batch, labeled)
            start_time = time.monotonic()
            self._load_batch(batch)
            self._adapt_batch_size(time.monotonic() - start_time)
            yield

    def _load_images(self, order: np.ndarray) -> Iterator[None]:
        window_size = _INITIAL_WINDOW_SIZE if self._is_progressive else _MAX_WINDOW_SIZE
        while len(window := order[~self._is_done[order]][:window_size]):
            start_time = time.monotonic()
            files = self._scan_files(window)
            if time.monotonic() - start_time < _TARGET_SCAN_SECONDS:
                window_size = min(_WINDOW_GROWTH * window_size, _MAX_WINDOW_SIZE)
            yield from self._load_window(window, files)

    def _get_pool_order(self) -> np.ndarray:
        count = self._catalog.pool_count
        if not self._is_progressive or self._catalog.is_sequential():
            return np.arange(count)
        order = np.random.default_rng(0).permutation(count)
        return order[np.argsort(~np.isin(order, self._get_labeled_indices()), kind="stable")]

    def _sort_pool_rows(self) -> None:
        """Copy the rows into the catalog's order. Earlier snapshots still refer to the old arrays."""
        order = np.arange(self._row_count)
        order[self._external_count :] = self._external_count + np.argsort(
            self._image_indices[self._external_count : self._row_count]
        )
        if np.array_equal(order, np.arange(self._row_count)):
            return
        features = allocate_scratch_array((self._row_count, self._features.shape[1]), np.float32)
        for start in range(0, len(order), _MAX_WINDOW_SIZE):
            features[start : start + _MAX_WINDOW_SIZE] = self._features[order[start : start + _MAX_WINDOW_SIZE]]
        self._features, self._image_indices = features, self._image_indices[order]

    def _create_snapshot(self, is_complete: bool) -> FeatureSet:
        features, indices = self._features[: self._row_count], self._image_indices[: self._row_count]
        saved_model = self._extractor.saved_model
        if saved_model and (is_complete or self._row_count >= 2 * self._seeded_row_count):
            self._seeds = saved_model.get_seeds(features[self._external_count :], indices[self._external_count :])
            self._seeded_row_count = self._row_count
        catalog_size = len(self._catalog)
        return FeatureSet(
            features, indices, self._external_count, catalog_size, is_complete, self._skipped, self._seeds
        )

    def iter_snapshots(self) -> Iterator[FeatureSet | None]:
        """Yield a snapshot after each batch, or None while no pool image has features. The last one is complete.

        Raises:
            InputError: no image of the pool can be read, or the backbone fails.
        """
        yield from self._load_images(np.arange(self._catalog.pool_count, len(self._catalog)))
        self._external_count = self._row_count
        for _ in self._load_images(self._get_pool_order()):
            is_useful = self._is_progressive and self._row_count > self._external_count and not self._is_done.all()
            yield self._create_snapshot(is_complete=False) if is_useful else None
        if self._row_count == self._external_count:
            path = self._catalog.paths[0]
            raise InputError(f"no image in the pool can be read; {path}: {self._skipped[path]}")
        self._sort_pool_rows()
        yield self._create_snapshot(is_complete=True)

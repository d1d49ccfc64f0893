"""Runs `sdm-fast review` on synthetic features: `python -m bench.review_server PHOTOS COUNT [FLAGS]`.

The pool is COUNT symbolic paths to the images in PHOTOS. Only the listing, the file scan and the backbone are replaced.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from bench.page import link_files
from bench.review import CLASS_COUNT
from sdm_fast.cli import review
from sdm_fast.data.cache.file_index import FileIndex
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.pipeline.feature_cache import Features
from sdm_fast.review.inputs import PoolListing

FEATURE_DIM = 896  # that of the default backbone
LATENT_DIM = 64
CLASS_SEPARATION = 0.7  # the standard deviation of the class centers, relative to that within a class


class SyntheticExtractor:
    """Stands in for ``FeatureExtractor``. The features are a Gaussian mixture, and all count as cached."""

    saved_model = None
    device = torch.device("cpu")
    decoder = ImageDecoder(224)

    def __init__(self, paths: list[str]) -> None:
        self._indices = {path: index for index, path in enumerate(paths)}
        self._generator = np.random.default_rng(0)
        self._centers = CLASS_SEPARATION * self._generator.standard_normal((CLASS_COUNT, LATENT_DIM), np.float32)
        self._basis = self._generator.standard_normal((LATENT_DIM, FEATURE_DIM), np.float32)

    def scan_files(self, paths: list[str], _: ImageDecoder) -> FileIndex:
        zeros = np.zeros(len(paths), np.uint64)
        return FileIndex(paths, zeros, zeros, zeros, {}, {})

    def get_cached_mask(self, files: FileIndex) -> np.ndarray:
        return np.ones(len(files.paths), bool)

    def extract_features(self, paths: list[str]) -> Features:
        indices = np.array([self._indices[path] for path in paths])
        noise = self._generator.standard_normal((len(paths), LATENT_DIM), np.float32)
        features = (self._centers[indices % CLASS_COUNT] + noise) @ self._basis
        return Features(features, paths, {}, digests=indices.astype(np.uint64) + 1)


def main() -> None:
    photos, count, *flags = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir=Path(photos).parent) as directory:
        paths = link_files(Path(photos), Path(directory), int(count)).paths.tolist()
        extractor = SyntheticExtractor(paths)
        with (
            mock.patch("sdm_fast.review.session.list_pool", lambda _: PoolListing("synthetic", paths, None, [])),
            mock.patch("sdm_fast.review.learning.extractor.FeatureExtractor", lambda _: extractor),
            mock.patch("sdm_fast.review.learning.feature_loader.scan_files", extractor.scan_files),
        ):
            review.main([photos, *flags])


if __name__ == "__main__":
    main()

"""The feature cache. Features are keyed by image content, so only new images pass through the backbone."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sdm_fast.data import reading
from sdm_fast.data.cache.file_index import FileIndex, get_store_name
from sdm_fast.data.cache.filling import DecodingErrors, StoredFiles, fill_store, find_uncached_indices
from sdm_fast.data.cache.row_store import RowStore
from sdm_fast.data.datasets import ImageDataset
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.models.batching import Pixels
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.pipeline.backbone_identity import BackboneIdentity, identify_backbone
from sdm_fast.pipeline.feature_stream import append_chunks, iter_decoded_chunks, iter_feature_chunks
from sdm_fast.pipeline.lazy_backbone import LazyBackbone


class Features(NamedTuple):
    """The features of the M readable samples of one source."""

    features: np.ndarray  # (M, feature_dim); float32 for images; may be memory-mapped
    paths: list[str]  # (M); "" for an in-memory image; an empty list for precomputed embeddings
    skipped: dict[str, str]  # path -> why the file was not read, or which part of it was ignored
    digests: np.ndarray | None = None  # (M) uint64 content digests; None for embeddings and for an uncached stream


class _CacheMissError(Exception):
    """A readable file has no cached features."""


def open_feature_store(identity: BackboneIdentity, decoder: ImageDecoder) -> RowStore:
    """Open the store of the features that this backbone computes from the pixels of ``decoder``."""
    return RowStore(get_store_name("features", decoder, identity.digest), (identity.feature_dim,), np.float32)


def get_cached_mask(backbone: InferenceBackbone | LazyBackbone, files: FileIndex, decoder: ImageDecoder) -> np.ndarray:
    """Return the (N,) mask of the files whose features are cached. This does not build the network."""
    identity = backbone.find_identity() if isinstance(backbone, LazyBackbone) else identify_backbone(backbone)
    if identity is None:
        return np.zeros(len(files.paths), bool)
    return open_feature_store(identity, decoder).contains(files.get_cache_keys(decoder))


def read_cached_features(
    identity: BackboneIdentity, file_indexes: Sequence[FileIndex], decoder: ImageDecoder
) -> list[Features] | None:
    """Return the features of each of ``file_indexes``, or None if those of a readable file are not cached."""
    store = open_feature_store(identity, decoder)

    def confirm_unreadable(file_index: FileIndex, _keys: np.ndarray, indices: np.ndarray) -> Iterator[DecodingErrors]:
        """Decoding errors are not cached, and must not make every job build the network."""
        for requests in reading.iter_request_chunks(file_index.paths, indices, chunk_size=1):
            decoded = reading.decode_requests(requests, decoder, file_index.digests)
            if decoded.indices:
                raise _CacheMissError
            yield DecodingErrors(decoded.errors, decoded.stale_indices)

    try:
        stored_sets = [fill_store(store, files, decoder, confirm_unreadable) for files in file_indexes]
    except _CacheMissError:
        return None
    return [_gather_features(store, stored) for stored in stored_sets]


def _gather_features(store: RowStore, stored: StoredFiles) -> Features:
    return Features(store.gather(stored.keys), stored.paths, stored.skipped, stored.digests)


def extract_pixel_features(backbone: InferenceBackbone, images: ImageDataset, decoder: ImageDecoder) -> np.ndarray:
    """Return the (M, feature_dim) float32 features of images that ``decoder`` has already decoded."""
    store = open_feature_store(identify_backbone(backbone), decoder)
    uncached = images[find_uncached_indices(store, images.cache_keys)]
    feature_chunks = iter_feature_chunks(backbone, uncached.iter_batches(), len(uncached))
    append_chunks(store, collections.deque(uncached.cache_keys), feature_chunks)
    return store.gather(images.cache_keys)


def extract_file_features(backbone: InferenceBackbone, files: FileIndex, decoder: ImageDecoder) -> Features:
    """Return the features of image files. Uncached files are decoded while the backbone runs; no pixels are stored."""
    store = open_feature_store(identify_backbone(backbone), decoder)

    def write_rows(file_index: FileIndex, keys: np.ndarray, indices: np.ndarray) -> list[DecodingErrors]:
        pending_keys: collections.deque[np.uint64] = collections.deque()  # of the images that the backbone has taken
        errors: list[DecodingErrors] = []

        def iter_batches() -> Iterator[Pixels]:
            for decoded in decoded_chunks:
                pending_keys.extend(keys[decoded.indices])
                if decoded.errors:
                    errors.append(DecodingErrors(decoded.errors, decoded.stale_indices))
                if decoded.indices:
                    yield decoded.pixels

        with contextlib.closing(iter_decoded_chunks(backbone, file_index, indices, decoder)) as decoded_chunks:
            append_chunks(store, pending_keys, iter_feature_chunks(backbone, iter_batches(), len(indices)))
        return errors

    return _gather_features(store, fill_store(store, files, decoder, write_rows))

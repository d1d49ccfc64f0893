"""The three overlapping stages from files to cached features: decode, run the backbone, and write behind."""

import collections
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from sdm_fast.data import reader_pool, reading
from sdm_fast.data.cache.file_index import FileIndex
from sdm_fast.data.cache.row_store import RowStore
from sdm_fast.data.datasets import get_inference_batch_size
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.errors import InputError
from sdm_fast.models.batching import Pixels, iter_gpu_outputs
from sdm_fast.models.inference import InferenceBackbone
from sdm_fast.pipeline.gpu_decoding import GpuChunk, iter_gpu_chunks
from sdm_fast.utils.parallel import map_in_threads
from sdm_fast.utils.progress import track_progress

_CPU_BATCHES_PER_CHUNK = 16  # per thread
_MAX_PENDING_APPENDS = 64  # bounds the memory if the disk is slower than the backbone
_RGB_CHANNELS = 3


def iter_decoded_chunks(
    backbone: InferenceBackbone, files: FileIndex, indices: np.ndarray, decoder: ImageDecoder
) -> Generator[reading.DecodedChunk | GpuChunk]:
    """Decode the ``files`` at ``indices`` in the background: in threads, or in processes for a large job on a GPU."""
    takes_gpu_pixels = backbone.device.type == "cuda" and len(backbone.mean) == _RGB_CHANNELS
    if takes_gpu_pixels and reader_pool.is_worthwhile(len(indices)):
        yield from iter_gpu_chunks(files, indices, decoder, backbone.device)
    else:
        decode = functools.partial(reading.decode_requests, decoder=decoder, expected_digests=files.digests)
        batch_size = get_inference_batch_size(decoder.size)
        yield from map_in_threads(decode, reading.iter_request_chunks(files.paths, indices, batch_size))


def _iter_cpu_features(backbone: InferenceBackbone, batches: Iterator[Pixels]) -> Iterator[np.ndarray]:
    batches_per_chunk = _CPU_BATCHES_PER_CHUNK * torch.get_num_threads()
    for first_batch in batches:
        chunk = itertools.chain([first_batch], itertools.islice(batches, batches_per_chunk - 1))
        yield backbone.embed_batches(map(np.asarray, chunk))


def iter_feature_chunks(
    backbone: InferenceBackbone, batches: Iterable[Pixels], image_count: int
) -> Iterator[np.ndarray]:
    """Run the backbone on batches of (B, H, W, C) uint8 pixels, and yield the features of several batches at once."""
    tracked = track_progress(batches, image_count, "computing features")
    chunks: Iterator[np.ndarray]
    if backbone.device.type == "cuda":
        outputs = iter_gpu_outputs(backbone, lambda inputs: (backbone(inputs),), tracked)
        chunks = (features.numpy() for (features,) in outputs)
    else:
        chunks = _iter_cpu_features(backbone, tracked)
    for chunk in chunks:
        if not np.isfinite(chunk).all():
            raise InputError("the backbone's features are NaN or infinite: check its weights, or try --precision fp32")
        yield chunk


def append_chunks(store: RowStore, pending_keys: collections.deque[np.uint64], chunks: Iterable[np.ndarray]) -> None:
    """Append each of ``chunks`` in a background thread, under the keys that it pops from ``pending_keys``.

    The chunks that were yielded before an error or an interrupt are still written, so a repeated job skips them.
    """
    appends: collections.deque[Future[None]] = collections.deque()
    with ThreadPoolExecutor(1) as writer:
        for chunk in chunks:
            keys = np.array([pending_keys.popleft() for _ in range(len(chunk))], np.uint64)
            appends.append(writer.submit(store.append, keys, chunk))
            while appends and (appends[0].done() or len(appends) > _MAX_PENDING_APPENDS):
                appends.popleft().result()
        for append in appends:
            append.result()

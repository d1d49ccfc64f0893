"""Index files by content digest and image metadata. The index is cached, so only new or modified files are read."""

import functools
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from sdm_fast.data import reader_pool, reading, sources
from sdm_fast.data.cache.paths import is_cache_writable
from sdm_fast.data.cache.row_store import RowStore, suppress_read_only_errors
from sdm_fast.data.decoding import BitDepthGroup, ImageDecoder, group_by_bit_depth
from sdm_fast.data.decoding.raw_pixels import DiscardedContent
from sdm_fast.utils.parallel import get_chunk_size, get_cpu_count, map_in_threads, map_in_workers
from sdm_fast.utils.progress import Progress

PARTIAL_READ_PREFIX = "read without "  # starts the reason for a file that is reported as skipped but is still used
# A file can change without a new timestamp: within one tick of the file system's clock (2 s on FAT), and through a
# memory map until the page is written back (within 35 s on Linux). So a younger file is hashed again by the next job.
MIN_TRUSTED_AGE_SECONDS = 60
_MAX_FILES_PER_CHUNK = 256
_DEFAULT_DECODER = ImageDecoder(size=8)  # The metadata does not depend on the size.


@dataclass(frozen=True)
class FileIndex:
    """The digests and metadata of the N files that could be opened."""

    paths: list[str]  # (N,)
    digests: np.ndarray  # (N,) uint64 hashes of the file contents
    bit_depths: np.ndarray  # (N,) `ImageMetadata.required_bit_depth`
    sample_formats: np.ndarray  # (N,) `ImageMetadata.sample_format`
    skipped: dict[str, str]  # path -> reason why the file could not be opened
    partial_reads: dict[str, str]  # path -> description of the content that decoding discards

    def get_cache_keys(self, decoder: ImageDecoder) -> np.ndarray:
        """Return the (N,) uint64 keys of the files. Only those of high-bit-depth images depend on the bit depth."""
        return np.where(self.bit_depths > 0, self.digests + np.uint64(decoder.bit_depth or 0), self.digests)

    def get_bit_depth_groups(self) -> list[BitDepthGroup]:
        """Return this index's part of the argument of ``ImageDecoder.resolve_bit_depth``."""
        return group_by_bit_depth(self.paths, self.bit_depths, self.sample_formats)


def get_store_name(kind: str, decoder: ImageDecoder, *dependencies: object) -> str:
    """Return the name of a store that is keyed by ``FileIndex.get_cache_keys``.

    The name contains a hash of ``decoder`` and of the ``repr`` of ``dependencies``.
    """
    description = f"({decoder.get_cache_id()}, {dependencies!r})"
    return f"{kind}-{decoder.size}px-{xxhash.xxh3_64_hexdigest(description.encode())}"


def _get_version_keys(paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) uint64 keys of the files' records, and the (N,) mask of the keys that identify the content."""
    now_ns = time.time_ns()
    min_age_ns = MIN_TRUSTED_AGE_SECONDS * 10**9
    keys = np.zeros(len(paths), np.uint64)
    is_trusted = np.zeros(len(paths), bool)
    for index, (source, name) in enumerate(sources.resolve_paths(paths)):
        version = source.get_version(name)
        # An mtime far in the future was copied from a device with a wrong clock, and any write would replace it.
        if version and now_ns - version.ctime_ns >= min_age_ns and abs(now_ns - version.mtime_ns) >= min_age_ns:
            keys[index] = version.key
            is_trusted[index] = True
    return keys, is_trusted


def get_file_digest(path: Path) -> int:
    """Return the content digest of a file of any type. It is read only if the cache has no trusted record of it."""
    paths = [str(path)]
    keys, is_trusted = _get_version_keys(paths)
    if not (is_trusted.all() and is_cache_writable()):
        return sources.compute_digest(path)
    store = RowStore("files-digests", (1,), np.uint64)
    if store.contains(keys).all():
        return int(store.gather(keys).item())
    digest = sources.compute_digest(path)
    if np.array_equal(_get_version_keys(paths)[0], keys):
        store.append(keys, np.array([[digest]], np.uint64))
    return digest


def _scan_chunks(
    chunks: Iterable[list[reading.ReadRequest]], file_count: int, decoder: ImageDecoder, use_reader_pool: bool
) -> Iterator[reading.ScannedChunk]:
    scan_chunk = functools.partial(reading.scan_requests, decoder=decoder)
    if use_reader_pool and reader_pool.is_worthwhile(file_count):
        with reader_pool.acquire_pool(get_cpu_count()) as pool:
            yield from map_in_threads(functools.partial(pool.call, scan_chunk), chunks, len(pool.workers))
    else:
        yield from map_in_workers(scan_chunk, chunks, file_count)


def scan_files(
    paths: Sequence[str],
    decoder: ImageDecoder = _DEFAULT_DECODER,
    stale_paths: Collection[str] = (),
    use_reader_pool: bool = False,
) -> FileIndex:
    """Return the index of ``paths``. Files that are not in the cache are read in parallel.

    Args:
        paths: Files on disk, members of containers, or rows of collections.
        decoder: Its version determines the metadata. The digests do not depend on it.
        stale_paths: Those of ``paths`` whose cached records are wrong, and are replaced.
        use_reader_pool: Read many files in the workers that will decode them for a GPU, instead of in forked processes.
    """
    store = RowStore(f"files-decoder{decoder.version}", (reading.RECORD_LENGTH,), np.uint64)
    keys, is_trusted = _get_version_keys(paths)
    is_cached = is_trusted & store.contains(keys)
    if stale_paths:
        is_cached &= np.fromiter((path not in stale_paths for path in paths), bool, len(paths))
    records = np.zeros((len(paths), reading.RECORD_LENGTH), np.uint64)
    records[is_cached] = store.gather(keys[is_cached])

    missing_indices = np.flatnonzero(~is_cached)
    chunk_size = get_chunk_size(len(missing_indices), _MAX_FILES_PER_CHUNK)
    chunks = reading.iter_request_chunks(paths, missing_indices, chunk_size)
    errors_by_index: dict[int, str] = {}
    with Progress("scanning files", len(missing_indices)) as progress:
        for indices, chunk_records, errors in _scan_chunks(chunks, len(missing_indices), decoder, use_reader_pool):
            records[indices] = chunk_records
            if is_trusted[indices].any():
                with suppress_read_only_errors():
                    store.append(keys[indices[is_trusted[indices]]], chunk_records[is_trusted[indices]])
            errors_by_index |= errors
            progress.advance(len(indices) + len(errors))

    is_indexed = np.ones(len(paths), bool)
    is_indexed[list(errors_by_index)] = False
    indexed_paths = list(itertools.compress(paths, is_indexed))
    digests, bit_depths, discarded, sample_formats = records[is_indexed].T.copy()
    skipped = {paths[index]: errors_by_index[index] for index in sorted(errors_by_index)}
    partial_reads = {
        indexed_paths[index]: PARTIAL_READ_PREFIX + DiscardedContent(int(discarded[index])).format_description()
        for index in np.flatnonzero(discarded)
    }
    return FileIndex(indexed_paths, digests, bit_depths, sample_formats, skipped, partial_reads)

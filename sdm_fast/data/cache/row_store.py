"""Implement an append-only key-value store of fixed-size rows with 64-bit keys, which processes can share.

NAME.rows contains the rows, and NAME.index one entry for each row. An entry has a checksum of its row, key and tag,
which is verified on lookup. A row that is corrupt, or was partially written by a killed process, is a cache miss.
"""

import contextlib
import errno
import logging
import math
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from sdm_fast.data.cache.paths import get_cache_directory, get_store_directory, has_free_space
from sdm_fast.data.cache.scratch import allocate_scratch_array
from sdm_fast.errors import InputError
from sdm_fast.utils.atomic_io import atomic_write, attach_error_path, write_file
from sdm_fast.utils.formatting import format_count

logger = logging.getLogger(__name__)

EXPIRY_DAYS = 30  # A row that is not accessed for this long is evicted.
# Compaction copies the remaining rows. It also evicts those that would soon expire, so it runs at most once a week.
_EARLY_EVICTION_DAYS = 7
_NOT_FOUND = -1  # the row index of a key that is not in the store
_INDEX_DTYPE = np.dtype([("key", "<u8"), ("tag", "<u8"), ("checksum", "<u8"), ("last_used", "<i8")])  # in epoch days
_READ_BUFFER_BYTES = 4 << 20
_READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)


class MappedRows(NamedTuple):
    store: np.ndarray  # all rows, memory-mapped and read-only
    indices: np.ndarray  # (N,) indices into `store`
    tags: np.ndarray  # (N,) uint64


def get_epoch_day() -> int:
    """Return the number of whole days since the Unix epoch."""
    return int(time.time() // (24 * 3600))


@contextlib.contextmanager
def suppress_read_only_errors() -> Generator[None]:
    """Suppress an ``OSError`` that is caused by missing permissions or a read-only file system."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READ_ONLY_ERRNOS:
            raise


def _get_file_size(path: Path) -> int:
    """Return the size from ``fstat``. An NFS client revalidates it on ``open``, but caches the result of ``stat``."""
    with path.open("rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_size


class StoreFiles:
    """The operations on a store's files that do not depend on the shape and dtype of its rows."""

    def __init__(self, name: str, row_bytes: int) -> None:
        self.name = name
        self.row_bytes = row_bytes
        self.rows_file = get_store_directory() / f"{name}.{row_bytes}.rows"
        self.index_file = self.rows_file.with_suffix(".index")

    @contextlib.contextmanager
    def _acquire_lock(self) -> Generator[None]:
        with contextlib.ExitStack() as stack:
            with suppress_read_only_errors():  # A read-only cache needs no lock.
                stack.enter_context(FileLock(self.rows_file.with_suffix(".lock")))
            yield

    def count_rows(self) -> int:
        """Return the number of complete rows that have a complete index entry. A writer must hold the lock."""
        try:
            entry_count = _get_file_size(self.index_file) // _INDEX_DTYPE.itemsize
            return min(entry_count, _get_file_size(self.rows_file) // self.row_bytes)
        except FileNotFoundError:
            return 0

    def read_index(self) -> np.ndarray:
        row_count = self.count_rows()
        return np.fromfile(self.index_file, _INDEX_DTYPE, row_count) if row_count else np.empty(0, _INDEX_DTYPE)

    def _read_rows(self, indices: np.ndarray) -> Iterator[bytes]:
        """Yield the rows at ascending ``indices``. Unlike a memory map, reading does not increase the resident set."""
        if len(indices):
            with self.rows_file.open("rb", buffering=min(_READ_BUFFER_BYTES, 256 * self.row_bytes)) as file:
                for index in indices.tolist():
                    file.seek(index * self.row_bytes)
                    yield file.read(self.row_bytes)

    def _delete_files(self) -> None:
        self.rows_file.unlink(missing_ok=True)
        self.index_file.unlink(missing_ok=True)

    def compact(self) -> None:
        """If any row has expired, remove it, together with the rows that would expire within a week.

        The files are replaced atomically, so the memory maps of running processes stay valid. Windows refuses to
        replace a mapped file with a permission error, which leaves the store as it is.
        """
        with suppress_read_only_errors(), self._acquire_lock():
            entries = self.read_index()
            idle_days = np.abs(get_epoch_day() - entries["last_used"])  # A wrong clock must not exempt a row.
            if len(entries) and idle_days.max() < EXPIRY_DAYS:
                return
            live_indices = np.flatnonzero(idle_days < EXPIRY_DAYS - _EARLY_EVICTION_DAYS)
            if len(live_indices) == 0:
                self._delete_files()
                return
            if has_free_space(len(live_indices) * (self.row_bytes + _INDEX_DTYPE.itemsize)):
                with atomic_write(self.rows_file) as file:
                    file.writelines(self._read_rows(live_indices))
                write_file(self.index_file, entries[live_indices].tobytes())
            elif (idle_days > 1).all():  # Without space for a copy, a store that is not in use is deleted whole.
                self._delete_files()


def list_stores() -> list[StoreFiles]:
    """Return all stores in the cache, sorted by name."""
    name_parts = [file.name.rsplit(".", 2) for file in sorted(get_store_directory().glob("*.*.rows"))]
    return [StoreFiles(name, int(row_bytes)) for name, row_bytes, _ in name_parts]


def _find_row_indices(entries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of the last entry for each of ``keys``, or ``_NOT_FOUND``."""
    if len(entries) == 0:
        return np.full(len(keys), _NOT_FOUND)
    order = np.argsort(entries["key"], kind="stable")
    indices = order[np.searchsorted(entries["key"][order], keys, side="right") - 1]
    return np.where(entries["key"][indices] == keys, indices, _NOT_FOUND)


def _truncate_and_append(path: Path, offset: int, content: np.ndarray) -> None:
    """Write ``content`` at ``offset``. Any bytes after ``offset`` are a partial write by a killed process."""
    with attach_error_path(path), path.open("ab") as file:
        if file.tell() != offset:  # Windows cannot truncate a file that a process has memory-mapped.
            file.truncate(offset)
        file.write(content.data)


class RowStore(StoreFiles):
    """A store of arrays of one ``shape`` and ``dtype``. Each row has a uint64 tag, which is stored in the index."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype | type[np.generic]) -> None:
        super().__init__(name, math.prod(shape) * np.dtype(dtype).itemsize)
        self.shape = shape
        self.dtype = dtype

    def contains(self, keys: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the uint64 ``keys`` that have a valid row, and update those rows' access time."""
        with self._acquire_lock():
            entries = self.read_index()
            indices = _find_row_indices(entries, keys)
            found_indices = np.unique(indices[indices != _NOT_FOUND])
            seeds = entries["key"][found_indices] ^ entries["tag"][found_indices]
            checksums = map(xxhash.xxh3_64_intdigest, self._read_rows(found_indices), map(int, seeds))
            is_valid = np.fromiter(checksums, np.uint64, len(found_indices)) == entries["checksum"][found_indices]
            valid_indices = found_indices[is_valid]
            if (entries["last_used"][valid_indices] != get_epoch_day()).any():
                entries["last_used"][valid_indices] = get_epoch_day()
                with suppress_read_only_errors(), self.index_file.open("r+b") as file:
                    file.write(entries.tobytes())
        if corrupt_count := len(found_indices) - len(valid_indices):
            logger.warning(
                "the cache file %s is corrupt; recomputing %s", self.rows_file, format_count(corrupt_count, "row")
            )
        return np.isin(indices, valid_indices)

    def append(self, keys: np.ndarray, rows: np.ndarray, tags: np.ndarray | None = None) -> None:
        """Append (N, *shape) ``rows`` with their (N,) uint64 ``keys`` and ``tags``. A key's last row takes effect."""
        rows = np.ascontiguousarray(rows, self.dtype)
        entries = np.zeros(len(keys), _INDEX_DTYPE)
        entries["key"] = keys
        entries["tag"] = 0 if tags is None else tags
        entries["last_used"] = get_epoch_day()
        seeds = (entries["key"] ^ entries["tag"]).tolist()
        entries["checksum"] = [xxhash.xxh3_64_intdigest(row.data, seed) for row, seed in zip(rows, seeds)]
        with self._acquire_lock():
            row_count = self.count_rows()
            _truncate_and_append(self.rows_file, row_count * self.row_bytes, rows)
            _truncate_and_append(self.index_file, row_count * _INDEX_DTYPE.itemsize, entries)

    def locate(self, keys: np.ndarray) -> MappedRows:
        """Memory-map the store and look up ``keys``, each of which ``contains`` has found or ``append`` has added."""
        with self._acquire_lock():
            entries = self.read_index()
            indices = _find_row_indices(entries, keys)
            if (indices == _NOT_FOUND).any():
                raise InputError(f"the cache in {get_cache_directory()} was cleared during this command; run it again")
            shape = (len(entries), *self.shape)
            is_empty = len(entries) == 0  # An empty file cannot be memory-mapped.
            store = np.empty(shape, self.dtype) if is_empty else np.memmap(self.rows_file, self.dtype, "r", shape=shape)
        return MappedRows(store, indices, entries["tag"][indices])

    def gather(self, keys: np.ndarray) -> np.ndarray:
        """Return a (N, *shape) copy of the rows for ``keys``, in order."""
        store, indices, _ = self.locate(keys)
        result = allocate_scratch_array((len(keys), *self.shape), store.dtype.type)
        chunk_size = max(1, _READ_BUFFER_BYTES // self.row_bytes)
        for start in range(0, len(keys), chunk_size):
            chunk_indices = indices[start : start + chunk_size]
            result[start : start + chunk_size] = store[chunk_indices]
        return result

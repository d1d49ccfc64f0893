"""The images of a session, which are identified by their index."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from sdm_fast.data import sources
from sdm_fast.data.cache.file_index import scan_files
from sdm_fast.data.decoding.files import format_error
from sdm_fast.errors import InputError
from sdm_fast.report.paths import shorten_path
from sdm_fast.utils.paths import to_forward_slashes

UNKNOWN_DIGEST = 0


def normalize_path(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (a symbolic link is an image of its own)


def _get_file_name(path: str) -> str:
    return to_forward_slashes(path).rpartition("/")[2]


class ImageCatalog:
    """The paths and content digests of N images: the pool, followed by the labeled images outside it.

    Args:
        pool_paths: the pool's files, in listing order.
        labeled_paths: files that may have a label. They are hashed at once, and those outside the pool are appended.

    Attributes:
        digests: (N) uint64, ``UNKNOWN_DIGEST`` until a file has been read.
        version: increases whenever ``digests`` changes.
    """

    def __init__(self, pool_paths: Sequence[str], labeled_paths: Iterable[str] = ()) -> None:
        self.pool_count = len(pool_paths)
        labeled = {normalize_path(path): path for path in labeled_paths}
        file_names = set(map(_get_file_name, labeled))  # Normalizing each of a million paths would take seconds.
        candidates = (item for item in enumerate(pool_paths) if file_names and _get_file_name(item[1]) in file_names)
        indices = {normalize_path(path): index for index, path in candidates if normalize_path(path) in labeled}
        external_paths = [path for key, path in labeled.items() if key not in indices]
        indices |= {normalize_path(path): index for index, path in enumerate(external_paths, self.pool_count)}

        self.paths = np.fromiter((*pool_paths, *external_paths), object)
        self.digests = np.full(len(self.paths), UNKNOWN_DIGEST, np.uint64)
        self.version = 0
        self._labeled_indices = indices
        file_index = scan_files(self.paths[list(indices.values())].tolist())
        self.set_digests([indices[normalize_path(path)] for path in file_index.paths], file_index.digests)
        prefix = to_forward_slashes(os.path.commonprefix(list(pool_paths)))
        self._root_length = prefix.rfind("/") + 1

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def _indices_by_path(self) -> dict[str, int]:
        return {normalize_path(path): index for index, path in enumerate(self.paths)}

    def find_index(self, path: str | os.PathLike[str]) -> int:
        """Return the index of the image ``path``, which may be absolute or relative to the working directory."""
        key = normalize_path(path)
        index = self._labeled_indices[key] if key in self._labeled_indices else self._indices_by_path.get(key)
        if index is None:
            raise InputError(f"{os.fspath(path)} is neither in the pool nor among the labeled images")
        return index

    def get_display_name(self, index: int) -> str:
        """Return the path below the pool's root, with forward slashes."""
        path = self.paths[index]
        return to_forward_slashes(path[self._root_length :]) if index < self.pool_count else shorten_path(path)

    def set_digests(self, indices: Sequence[int] | np.ndarray, digests: np.ndarray) -> None:
        if not np.array_equal(self.digests[indices], digests):
            self.digests[indices] = digests
            self.version += 1

    def get_digest(self, index: int) -> int:
        """Return the content digest of an image. This reads the file if it has not been scanned yet."""
        if self.digests[index] == UNKNOWN_DIGEST:
            try:
                self.set_digests([index], np.array([sources.compute_digest(self.paths[index])], np.uint64))
            except (OSError, ValueError) as error:
                raise InputError(f"{self.paths[index]} cannot be read: {format_error(error)}") from None
        return int(self.digests[index])

    def match_digests(self, digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending indices of the images that have one of ``digests``, and the index of that digest."""
        if len(digests) == 0:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        order = np.argsort(digests)
        image_digests = self.digests.copy()  # The loader thread writes to the original.
        matches = order[np.searchsorted(digests[order], image_digests).clip(max=len(order) - 1)]
        image_indices = np.flatnonzero(digests[matches] == image_digests)
        return image_indices, matches[image_indices]

    def is_sequential(self) -> bool:
        """Return whether the pool is in a container on disk that is only quick to read in storage order."""
        path = self.paths[0]
        return sources.get_container_path(Path(path)) is not None and sources.resolve_paths([path])[0][0].is_sequential

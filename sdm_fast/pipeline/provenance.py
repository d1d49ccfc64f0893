"""The hidden file beside a result table that tells ``sort`` where its images are, and what they contained.

Summaries and reports are shared, so they must not name the directories above the data. This file may.
"""

import contextlib
import os
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from sdm_fast.utils.atomic_io import atomic_write
from sdm_fast.utils.paths import get_relative_path

_SUFFIX = ".provenance.npz"


class Provenance(NamedTuple):
    """The origin of a table with M images. Paths are hashed as the table spells them."""

    base_directory: Path  # where the table's relative paths start
    source_hashes: np.ndarray  # (S) uint64, of the directories and containers that the images were listed from
    path_hashes: np.ndarray  # (M) uint64, in ascending order
    digests: np.ndarray  # (M) uint64 content digests when the images were scored

    def look_up_digests(self, paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N) mask of the ``paths`` that were scored, and (N) digests that are valid where it is set."""
        hashes = hash_paths(paths)
        indices = np.searchsorted(self.path_hashes, hashes).clip(max=len(self.path_hashes) - 1)
        return self.path_hashes[indices] == hashes, self.digests[indices]


def hash_paths(paths: Iterable[str | Path]) -> np.ndarray:
    """Return the (N) uint64 hashes of the normalized ``paths``."""
    return np.fromiter((xxhash.xxh3_64_intdigest(os.fsencode(os.path.normpath(path))) for path in paths), np.uint64)


def get_base_directory(table_path: Path) -> str:
    """Return the working directory, relative to the directory of ``table_path``."""
    return get_relative_path(Path.cwd(), table_path.parent.resolve())


def _get_provenance_path(table_path: Path) -> Path:
    return table_path.with_name(f".{table_path.stem}{_SUFFIX}")


def write_provenance(table_path: Path, sources: Sequence[Path], paths: Iterable[str], digests: np.ndarray) -> None:
    """Record that the table lists ``paths``, which were found in ``sources`` and had the (M) ``digests``."""
    hashes = hash_paths(paths)
    order = np.argsort(hashes)
    with atomic_write(_get_provenance_path(table_path)) as file:
        np.savez(
            file,
            base_directory=get_base_directory(table_path),
            source_hashes=hash_paths(sources),
            path_hashes=hashes[order],
            digests=digests[order],
        )


def _read_provenance(path: Path) -> Provenance | None:
    """Return None if the file is missing or damaged: ``sort`` works without it."""
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as arrays:
        base_directory = path.parent / str(arrays["base_directory"])
        return Provenance(base_directory, arrays["source_hashes"], arrays["path_hashes"], arrays["digests"])
    return None


def find_provenance(table_path: Path, paths: Sequence[str]) -> Provenance | None:
    """Return the provenance of the table that lists ``paths``, or None if it is unknown.

    A table that was saved under another name gets that of the latest table in its directory that has all its paths,
    unless several such tables have different base directories.
    """
    provenance = _read_provenance(_get_provenance_path(table_path))
    if provenance and provenance.look_up_digests(paths)[0].any():
        return provenance
    files = sorted(table_path.parent.glob(f".*{_SUFFIX}"), key=lambda file: file.lstat().st_mtime_ns)
    candidates = filter(None, map(_read_provenance, files))
    matches = [candidate for candidate in candidates if candidate.look_up_digests(paths)[0].all()]
    return matches[-1] if len({match.base_directory for match in matches}) == 1 else None

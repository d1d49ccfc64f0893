"""Resolve a path string to its source. A container is indexed once in a process, and again if its file changes."""

import os
import posixpath
import re
import stat
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sdm_fast.data.sources.base import Container, DataSource
from sdm_fast.data.sources.collection import RowPath
from sdm_fast.data.sources.directory import DirectorySource
from sdm_fast.data.sources.parquet import ParquetSource
from sdm_fast.data.sources.tar_archive import open_tar_archive
from sdm_fast.data.sources.zip_archive import ZipArchive
from sdm_fast.utils.paths import to_forward_slashes

AnyPath = str | os.PathLike[str]

_CONTAINER_EXTENSION = re.compile(r"\.(zip|parquet|tar|tar\.(?:gz|bz2|xz|zst)|tgz|tbz2?|txz|tzst)(?=/|\Z)", re.I)
_OPENERS: dict[str, Callable[[str, os.stat_result], Container]] = {"zip": ZipArchive, "parquet": ParquetSource}
_MAX_INDEXED_MEMBERS = 5_000_000  # bounds the memory of a process that reads ever new containers
_CONTAINER_OVERHEAD = 100  # the memory of an index without members, as a number of members
_DIRECTORY_SOURCE = DirectorySource()


class ResolvedPath(NamedTuple):
    source: DataSource
    name: str


class _ContainerCache:
    """The indexes of the containers that this process has opened most recently."""

    def __init__(self) -> None:
        self._containers: dict[str, tuple[tuple[int, ...], Container]] = {}
        self._member_count = 0
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _remove_container(self, absolute_path: str) -> None:
        if entry := self._containers.pop(absolute_path, None):
            self._member_count -= entry[1].count_members() + _CONTAINER_OVERHEAD

    def open_container(self, path: str, status: os.stat_result) -> Container:
        absolute_path = path if path.startswith("/") else os.path.abspath(path)  # noqa: PTH100
        identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with self._lock:
            entry = self._containers.get(absolute_path)
            if entry and entry[0] == identity:
                return entry[1]
            self._remove_container(absolute_path)
            while self._member_count > _MAX_INDEXED_MEMBERS:
                self._remove_container(next(iter(self._containers)))
            container = _OPENERS.get(path.rpartition(".")[2].lower(), open_tar_archive)(absolute_path, status)
            self._containers[absolute_path] = (identity, container)
            self._member_count += container.count_members() + _CONTAINER_OVERHEAD
            return container


_container_cache = _ContainerCache()


def is_container_name(name: str) -> bool:
    """Return whether the base name ``name`` has the extension of an archive or of a Parquet file."""
    return _CONTAINER_EXTENSION.search(name) is not None


def _find_container_file(path: str) -> tuple[str, os.stat_result] | None:
    for match in _CONTAINER_EXTENSION.finditer(to_forward_slashes(path)):
        prefix = path[: match.end()]
        try:
            status = os.stat(prefix)  # noqa: PTH116 (a Path object for each of many files is slow)
        except (OSError, ValueError):
            return None
        if stat.S_ISREG(status.st_mode):
            return prefix, status
    return None


def get_container_path(path: AnyPath) -> str | None:
    """Return the prefix of ``path`` that is an archive or a Parquet file on disk, or None. No file is opened."""
    found = _find_container_file(os.fspath(path))
    return found[0] if found else None


def _resolve_with_prefix(path: str) -> tuple[ResolvedPath, str | None]:
    """Also return the container's path and a slash, if ``path`` is in a container."""
    if isinstance(path, RowPath):
        return ResolvedPath(path.source, path.row_name), None
    found = _find_container_file(path)
    if found is None:
        return ResolvedPath(_DIRECTORY_SOURCE, path), None
    prefix, status = found
    name = to_forward_slashes(path[len(prefix) + 1 :])
    if "./" in f"{name}/" or "//" in f"/{name}" or name.endswith("/"):
        name = posixpath.normpath(name.lstrip("/"))
        if name.partition("/")[0] == "..":
            return _resolve_with_prefix(os.path.normpath(f"{prefix}/{name}"))[0], None
        name = "" if name == "." else name
    container = _container_cache.open_container(prefix, status)
    if not container.is_directory(""):
        return ResolvedPath(_DIRECTORY_SOURCE, path), None
    return ResolvedPath(container, name), f"{prefix}/"


def resolve_path(path: AnyPath) -> ResolvedPath:
    """Return the source of ``path`` and its name there. The file need not exist.

    Raises:
        InputError: ``path`` leads into a container that is corrupt, or that exceeds a limit.
    """
    return _resolve_with_prefix(os.fspath(path))[0]


def resolve_paths(paths: Iterable[str]) -> list[ResolvedPath]:
    """Apply ``resolve_path`` to each of ``paths``, without a system call for consecutive members of a container."""
    resolved_paths: list[ResolvedPath] = []
    prefix = None
    for path in paths:
        if prefix and path.startswith(prefix):
            resolved = ResolvedPath(resolved_paths[-1].source, path[len(prefix) :])
            if resolved.source.is_file(resolved.name):
                resolved_paths.append(resolved)
                continue
        resolved, prefix = _resolve_with_prefix(path)
        resolved_paths.append(resolved)
    return resolved_paths

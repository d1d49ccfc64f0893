"""Provide file operations that accept the path of a file on disk and of a container's member alike."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from sdm_fast.data.sources.base import DataSource, Entry, FileStatus, ImageTable
from sdm_fast.data.sources.collection import RowPath
from sdm_fast.data.sources.directory import DirectorySource
from sdm_fast.data.sources.parquet import ParquetSource
from sdm_fast.data.sources.resolution import AnyPath, ResolvedPath, get_container_path, resolve_path, resolve_paths
from sdm_fast.utils.paths import to_forward_slashes

_EXTENSIONS_BY_FORMAT = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2", "TIFF": ".tif"}  # Others are the name.


def is_file(path: AnyPath) -> bool:
    source, name = resolve_path(path)
    return source.is_file(name)


def is_directory(path: AnyPath) -> bool:
    """Return True for a directory on disk or in an archive, an archive, and a Parquet file with images."""
    source, name = resolve_path(path)
    return source.is_directory(name)


def is_member(path: AnyPath) -> bool:
    """Return whether ``path`` is inside a container or a collection, where the operating system cannot open it."""
    source, name = resolve_path(path)
    return bool(name) and not isinstance(source, DirectorySource)


def may_exist(path: AnyPath) -> bool:
    """Return whether ``path`` or the container that it leads into exists. Unlike ``path_exists``, it opens no file."""
    return os.path.exists(path) or isinstance(path, RowPath) or get_container_path(path) is not None  # noqa: PTH110


def path_exists(path: AnyPath) -> bool:
    return os.path.exists(path) or is_file(path) or is_directory(path)  # noqa: PTH110 (it accepts any string)


def list_entries(directory: AnyPath) -> list[Entry]:
    """Return all entries of ``directory``, sorted by name. The rows of a table keep their order."""
    source, name = resolve_path(directory)
    path = os.fspath(directory)
    return source.list_entries(name, path.rstrip("/") or path)


def open_file(path: AnyPath) -> BinaryIO:
    """Return a seekable file object, or raise ``OSError`` or ``ValueError`` with the reason."""
    source, name = resolve_path(path)
    return source.open_file(name)


def read_bytes(path: AnyPath) -> bytes:
    source, name = resolve_path(path)
    return source.read_bytes(name)


def read_header(path: AnyPath) -> bytes:
    """Return the leading bytes that identify a file's format. This is quick for any order of an archive's members."""
    source, name = resolve_path(path)
    return source.read_header(name)


def get_file_status(path: AnyPath) -> FileStatus:
    source, name = resolve_path(path)
    return source.get_status(name)


def compute_digest(path: AnyPath) -> int:
    """Return the 64-bit XXH3 hash of the file's content."""
    source, name = resolve_path(path)
    return source.compute_digest(name)


def get_image_table(path: AnyPath) -> ImageTable | None:
    """Return the rows of a Parquet file with images, or of one of its image columns. Return None for other paths."""
    source, name = resolve_path(path)
    if isinstance(source, ParquetSource) and source.is_directory(name):
        return source.get_image_table(name, os.fspath(path).rstrip("/"))
    return None


def get_storage_order(resolved_paths: Sequence[ResolvedPath]) -> list[int]:
    """Return the permutation that groups the files by source, and orders each container's members as stored."""
    source_ranks: dict[DataSource, int] = {}
    sort_keys = [
        (source_ranks.setdefault(source, len(source_ranks)), source.get_storage_offset(name))
        for source, name in resolved_paths
    ]
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)


def sort_by_storage_order(paths: Iterable[str]) -> list[str]:
    """Return ``paths`` in the order in which reading all of them takes one pass over each container."""
    path_list = list(paths)
    return [path_list[index] for index in get_storage_order(resolve_paths(path_list))]


def _detect_extension(source: DataSource, name: str) -> str:
    from sdm_fast.data.decoding.formats import open_with_pillow  # lazy, because the decoders import this package

    try:
        format_name = open_with_pillow(io.BytesIO(source.read_bytes(name))).format or ""
    except Exception:  # Pillow raises many exception types for corrupt files.
        return ""
    return _EXTENSIONS_BY_FORMAT.get(format_name, f".{format_name.lower()}")


def get_file_names(paths: Iterable[str]) -> dict[str, str]:
    """Map each of ``paths`` to its base name. A Parquet row without an extension gets that of its image format."""
    ordered_paths = sort_by_storage_order(paths)
    file_names = {}
    for path, (source, name) in zip(ordered_paths, resolve_paths(ordered_paths)):
        file_name = to_forward_slashes(path).rpartition("/")[2]
        needs_extension = isinstance(source, ParquetSource) and "." not in file_name
        file_names[path] = file_name + _detect_extension(source, name) if needs_extension else file_name
    return file_names

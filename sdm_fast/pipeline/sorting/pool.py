"""Locate the pool that a result table was computed from, and compare the two."""

import collections
import itertools
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdm_fast.data import sources
from sdm_fast.data.listing import list_files
from sdm_fast.errors import InputError
from sdm_fast.pipeline.provenance import Provenance, find_provenance, hash_paths
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.paths import get_relative_path
from sdm_fast.utils.serialization import parse_json

logger = logging.getLogger(__name__)

_MAX_LISTED_EXTENSIONS = 5


@dataclass(frozen=True)
class _Summary:
    """The one key that sorting reads from a summary or metrics file."""

    base_folder: str = "."


def _list_base_directories(table_path: Path, provenance: Provenance | None) -> list[Path]:
    """List the directories that the table's paths may be relative to. The recorded one comes first."""
    if provenance:
        return [provenance.base_directory, Path(), table_path.parent]
    if table_path.stem == "predictions":
        summary_path = table_path.with_name("metrics.json")
    else:
        summary_path = table_path.with_suffix(".summary.json")
    candidates = [Path(), table_path.parent]
    if summary_path.is_file():
        summary = parse_json(_Summary, summary_path.read_bytes(), summary_path)
        candidates.insert(0, table_path.parent / summary.base_folder)
    return candidates


def _find_base_directory(table_path: Path, image_paths: Sequence[str], provenance: Provenance | None) -> Path:
    """Select one base directory for all paths, so that no path resolves to a same-named file outside the pool."""
    for directory in _list_base_directories(table_path, provenance):
        if any(sources.is_file(directory / path) for path in image_paths):
            return directory
    raise InputError(
        f"no image of {table_path} exists, such as {image_paths[0]}; "
        "run the command in the directory that the table's paths are relative to"
    )


def _infer_roots(directories: Collection[Path], outside_paths: Sequence[Path]) -> list[Path]:
    """Return the fewest directories that contain the absolute ``directories``, but none of ``outside_paths``."""
    common = Path(os.path.commonpath(list(directories)))
    if not any(path.is_relative_to(common) for path in outside_paths):
        return [common]
    groups = collections.defaultdict(list)
    for directory in directories:
        if directory != common:
            groups[directory.parts[len(common.parts)]].append(directory)
    return [root for group in groups.values() for root in _infer_roots(group, outside_paths)]


def _is_below(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and os.pardir not in path.parts[len(root.parts) :]


class Pool:
    """The files behind the ``image_paths`` of a table, and the directories or containers that they were listed from.

    Attributes:
        source_paths: maps each of ``image_paths`` that exists to its path from the working directory.
    """

    def __init__(self, table_path: Path, image_paths: Sequence[str]) -> None:
        self._provenance = find_provenance(table_path, image_paths)
        self._base_directory = _find_base_directory(table_path, image_paths, self._provenance)
        joined_paths = {path: os.path.join(self._base_directory, path) for path in image_paths}  # noqa: PTH118
        self.source_paths = {path: joined for path, joined in joined_paths.items() if sources.is_file(joined)}
        self._image_directories = set(map(Path, set(map(os.path.dirname, self.source_paths))))
        self._roots = self._find_roots(table_path)

    def _find_roots(self, table_path: Path) -> list[Path]:
        if self._provenance is None:
            directories = {(self._base_directory / directory).resolve() for directory in self._image_directories}
            return _infer_roots(directories, [self._base_directory.resolve(), table_path.parent.resolve()])
        candidates = sorted({path for directory in self._image_directories for path in (directory, *directory.parents)})
        is_root = np.isin(hash_paths(candidates), self._provenance.source_hashes)
        return [self._base_directory / root for root in itertools.compress(candidates, is_root)]

    def check_outside(self, output_directory: Path) -> None:
        """Raise ``InputError`` if a job on the pool would also list the files in ``output_directory``."""
        real_output = output_directory.resolve()
        ancestors = {real_output, *real_output.parents}
        directories = [self._base_directory / directory for directory in self._image_directories]
        # A subdirectory of the pool may be a symbolic link to another location.
        subdirectories = {path for directory in directories for path in (directory, *directory.parents)}
        for root in self._roots:
            pool_directories = (path for path in (root, *subdirectories) if _is_below(path, root))
            if any(path.resolve() in ancestors for path in pool_directories):
                raise InputError(
                    f"{output_directory} is inside the pool {os.path.normpath(root)}, so the next job would find each "
                    "image twice; choose a directory outside it"
                )

    def find_changed_images(self) -> set[str]:
        """Return the table's paths of the files whose content is not what was scored. It needs the provenance."""
        if self._provenance is None:
            return set()
        from sdm_fast.data.cache.file_index import scan_files  # Its imports are slow.

        image_paths = list(self.source_paths)
        was_scored, digests = self._provenance.look_up_digests(image_paths)
        expected = dict(itertools.compress(zip(image_paths, digests.tolist()), was_scored))
        file_index = scan_files([self.source_paths[path] for path in expected])
        actual = dict(zip(file_index.paths, file_index.digests.tolist()))
        return {path for path, digest in expected.items() if actual.get(self.source_paths[path]) != digest}

    def report_unsorted_files(self) -> None:
        """Log how many visible files of the pool are not in the table, by file extension."""
        sorted_paths = set(map(os.path.abspath, self.source_paths.values()))
        listings = map(list_files, self._roots)
        pool_paths = {path for listing in listings for path in (*listing.images, *listing.ignored)}
        unsorted_paths = sorted(path for path in pool_paths if os.path.abspath(path) not in sorted_paths)  # noqa: PTH100
        if not unsorted_paths:
            return
        counts = collections.Counter(Path(path).suffix.lower() or "without extension" for path in unsorted_paths)
        listed = [f"{count:,} {extension}" for extension, count in counts.most_common(_MAX_LISTED_EXTENSIONS)]
        logger.warning(
            "left behind %s of the pool that the table does not list (%s), such as %s; do not delete the pool yet",
            format_count(len(unsorted_paths), "file"),
            ", ".join(listed + ["..."] * (len(counts) > len(listed))),
            get_relative_path(unsorted_paths[0]),
        )

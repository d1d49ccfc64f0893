"""Merge the labels of one or more directories and tables. A later source overrides the earlier ones."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sdm_fast.data.labels.directories import check_no_split_shards, exclude_mask_files, read_directory_labels
from sdm_fast.data.labels.discovery import find_table_labels
from sdm_fast.data.labels.masks import find_mask_files
from sdm_fast.data.labels.messages import format_value
from sdm_fast.data.labels.names import decode_class_name, is_unlabeled_name, normalize_class_name
from sdm_fast.data.labels.options import DEFAULT_LABEL_OPTIONS, LabelOptions
from sdm_fast.data.labels.path_resolution import SearchLocations
from sdm_fast.data.labels.result import Labels
from sdm_fast.data.labels.table import extract_table_labels, read_image_table_labels
from sdm_fast.data.labels.table_format import read_table
from sdm_fast.data.listing import check_paths_exist, find_image_tables, list_files
from sdm_fast.data.sources import get_container_path, is_directory
from sdm_fast.errors import InputError
from sdm_fast.utils.formatting import format_count

__all__ = [
    "LabelSources",
    "Labels",
    "check_not_nested",
    "format_sources",
    "get_source_paths",
    "read_image_table_labels",
    "read_labels",
    "to_path_tuple",
]

LabelSources = Path | Sequence[Path]


def to_path_tuple(sources: LabelSources) -> tuple[Path, ...]:
    return (sources,) if isinstance(sources, Path) else tuple(sources)


def get_source_paths(source: object) -> tuple[Path, ...]:
    """Return ``source`` as a tuple if it is a path or a list of paths, and an empty tuple otherwise."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    return tuple(Path(item) for item in items) if all(isinstance(item, str | os.PathLike) for item in items) else ()


def format_sources(sources: LabelSources) -> str:
    return " and ".join(map(str, to_path_tuple(sources)))


def check_not_nested(labeled: LabelSources, *other_paths: Path | None) -> None:
    """Raise ``InputError`` if one of ``other_paths`` is inside ``labeled``, where it would be read as a class."""
    for source, path in itertools.product(to_path_tuple(labeled), other_paths):
        if path and source.resolve() in path.resolve().parents:
            raise InputError(f"{path} is inside {source}, where each subdirectory is a class; move it out")


@dataclasses.dataclass(frozen=True)
class _SourceReader:
    """Reads each of ``sources`` in the context of the others."""

    sources: Sequence[Path]
    locations: SearchLocations
    options: LabelOptions
    require_classes: bool

    def _read_flat_directory(self, directory: Path) -> Labels | None:
        """Return None unless all images are directly in ``directory``, and it may be one class or have none."""
        if len(self.sources) == 1 and self.require_classes:
            return None
        listing = list_files(directory)
        if not listing.images or any(Path(path).parent != directory for path in listing.images):
            return None
        paths, findings = (listing.images, []) if self.options.legacy else exclude_mask_files(listing.images)
        if len(self.sources) == 1:
            return Labels(paths, {}, findings, listing.ignored)
        # With several sources, a flat directory is one class, as in `--labeled cats/ dogs/`.
        name = directory.resolve().name
        if get_container_path(directory) == str(directory):
            name = Path(name).stem.removesuffix(".tar")
        if is_unlabeled_name(name) and not self.options.legacy:
            return Labels(
                [], {}, [f"left out {format_count(len(paths), 'image')} of {directory}, which means unlabeled"]
            )
        return Labels(paths, dict.fromkeys(paths, decode_class_name(name)), findings, listing.ignored)

    def _read_directory(self, directory: Path) -> Labels:
        labels = None
        findings: list[str] = []
        if not self.options.legacy and not self.options.directory_level:
            source_files = {source.resolve() for source in self.sources}
            labels, findings = find_table_labels(directory, self.locations, self.options, source_files)
        labels = labels or self._read_flat_directory(directory) or read_directory_labels(directory, self.options)
        return dataclasses.replace(labels, findings=findings + labels.findings)

    def read_source(self, source: Path, known_classes: Collection[str]) -> Labels:
        if image_tables := find_image_tables(source):
            check_no_split_shards(source, (table.name for table in image_tables))
            if self._needs_classes or any(table.column_names for table in image_tables):
                return read_image_table_labels(image_tables, self.options)
            return Labels([path for table in image_tables for path in table.paths], {})
        if is_directory(source):
            return self._read_directory(source)
        return extract_table_labels(read_table(source, self.options), self.locations, self.options, known_classes)

    @property
    def _needs_classes(self) -> bool:
        return self.require_classes or len(self.sources) > 1


def _check_consistent_spelling(sources: Sequence[Path], label_maps: Sequence[dict[str, str]]) -> None:
    spellings: dict[str, tuple[str, Path]] = {}
    for source, labels_by_path in zip(sources, label_maps):
        for name in dict.fromkeys(labels_by_path.values()):
            first_spelling, first_source = spellings.setdefault(normalize_class_name(name), (name, source))
            if first_spelling != name:
                raise InputError(
                    f"the classes {format_value(first_spelling)} in {first_source} and {format_value(name)} in "
                    f"{source} are nearly the same; use one spelling"
                )


def _merge_labels(label_maps: Sequence[dict[str, str]]) -> tuple[dict[str, str], int]:
    """Merge by content digest, so that a later label also overrides those of an image's duplicates.

    Returns:
        The merged labels, and the number of labels that a later source changed.
    """
    from sdm_fast.data.cache.file_index import scan_files  # It imports torch, which reading one source does not need.

    file_index = scan_files([path for labels_by_path in label_maps for path in labels_by_path])
    digests = dict(zip(file_index.paths, file_index.digests.tolist()))
    merged: dict[str, str] = {}
    changed_count = 0
    for labels_by_path in label_maps:
        overrides = {digests.get(path, path): name for path, name in labels_by_path.items()}
        changed_count += sum(overrides.get(digests.get(path, path), name) != name for path, name in merged.items())
        merged = {path: name for path, name in merged.items() if digests.get(path, path) not in overrides}
        merged |= labels_by_path
    return merged, changed_count


def read_labels(
    sources: LabelSources,
    pool: Path | None = None,
    options: LabelOptions = DEFAULT_LABEL_OPTIONS,
    *,
    require_classes: bool = True,
) -> Labels:
    """Map each image path to its class name or to the outlier label.

    Args:
        sources: Directories, archives and tables, in increasing order of precedence.
        pool: The directory of the unlabeled images, to which a table may refer.
        options: The names of the columns.
        require_classes: If False, a single source may be a flat directory, whose images then have no labels.
    """
    sources = to_path_tuple(sources)
    check_paths_exist(*sources)
    directories = list(filter(is_directory, sources))
    locations = SearchLocations(pool, directories, [source.parent for source in sources if source not in directories])
    reader = _SourceReader(sources, locations, options, require_classes)
    results: list[Labels] = []
    known_classes: set[str] = set()
    for source in sources:
        results.append(reader.read_source(source, known_classes))
        known_classes.update(results[-1].labels_by_path.values())
    label_maps = [result.labels_by_path for result in results]
    _check_consistent_spelling(sources, label_maps)

    findings = [finding for result in results for finding in result.findings]
    labels_by_path, paths = label_maps[0], results[0].paths
    if len(sources) > 1:
        labels_by_path, changed_count = _merge_labels(label_maps)
        paths = list(labels_by_path)
        if changed_count:
            findings.append(f"later sources correct {format_count(changed_count, 'label')}")
    if not paths:
        raise InputError("; ".join([f"no image has a label in {format_sources(sources)}", *findings[-2:]]))
    if masks := find_mask_files(paths):  # A table lists them, so they are kept.
        findings.append(f"the labels include {format_count(len(masks), 'likely mask')}, such as {masks[0]}")
    ignored = {path: reason for result in results for path, reason in result.ignored.items()}
    return Labels(paths, labels_by_path, findings, ignored)

"""Find the label table that an exported dataset stores next to its images."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sdm_fast.data import sources
from sdm_fast.data.labels.directories import are_numbered_names
from sdm_fast.data.labels.file_formats import is_table_name
from sdm_fast.data.labels.messages import format_values
from sdm_fast.data.labels.names import decode_class_name, is_unlabeled_name
from sdm_fast.data.labels.options import LabelOptions
from sdm_fast.data.labels.path_resolution import SearchLocations
from sdm_fast.data.labels.result import Labels
from sdm_fast.data.labels.sheet import NotAnImageTableError
from sdm_fast.data.labels.table import extract_table_labels
from sdm_fast.data.labels.table_format import read_table
from sdm_fast.data.listing import is_image_name, list_visible_entries
from sdm_fast.errors import InputError
from sdm_fast.utils.paths import get_relative_path

_ANNOTATION_DIRECTORY = "annotations"  # of Datumaro and COCO
_MAX_TABLE_COUNT = 20  # A directory with more has one for each image.
_MAX_WRAPPER_DEPTH = 8
_OUTPUT_SUFFIXES = (".skipped.csv", ".suspects.csv", ".summary.json")  # of the files next to a result table
_IGNORE_TABLES_HINT = "To ignore the tables in the directory, pass --label-column level1"


class _Layout(NamedTuple):
    directory: Path
    tables: list[Path]
    subdirectory_names: list[str]
    has_images: bool  # directly in `directory`

    @property
    def may_have_classes(self) -> bool:
        return len(self.subdirectory_names) > 1 and not self.has_images


def _read_layout(directory: Path) -> _Layout:
    entries = list_visible_entries(directory)
    files = [entry for entry in entries if not entry.is_directory]
    subdirectory_names = [entry.name for entry in entries if entry.is_directory]
    image_names = [entry.name for entry in files if is_image_name(entry.name)]
    if _ANNOTATION_DIRECTORY in subdirectory_names:
        annotations = list_visible_entries(directory / _ANNOTATION_DIRECTORY)
        if not any(entry.is_directory or is_image_name(entry.name) for entry in annotations):
            subdirectory_names.remove(_ANNOTATION_DIRECTORY)
            files += annotations
    sidecar_stems = {*image_names, *(name.rpartition(".")[0] for name in image_names)}
    tables = [
        Path(entry.path)
        for entry in files
        if is_table_name(entry.name)
        and not entry.name.endswith(_OUTPUT_SUFFIXES)
        and not entry.name.lower().startswith(("readme", "license"))
        and entry.name.rpartition(".")[0] not in sidecar_stems
    ]
    return _Layout(directory, tables if len(tables) <= _MAX_TABLE_COUNT else [], subdirectory_names, bool(image_names))


def _is_inside(path: str, directory: Path) -> bool:
    relative_path = Path(get_relative_path(path, directory))
    return not relative_path.is_absolute() and relative_path.parts[0] != os.pardir


def _contradicts_directories(labels: Labels, directory: Path) -> bool:
    """Return whether ``labels`` gives the images in the subdirectories of ``directory`` other classes."""
    relative_paths = {Path(get_relative_path(path, directory)): label for path, label in labels.labels_by_path.items()}
    pairs = {(decode_class_name(path.parts[0]), label) for path, label in relative_paths.items()}
    pairs = {(name, label) for name, label in pairs if name != os.pardir and not is_unlabeled_name(name)}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    return not all(name == label or (is_one_to_one and label.isdecimal()) for name, label in pairs)


def _read_tables(
    layout: _Layout, locations: SearchLocations, options: LabelOptions, excluded_files: Collection[Path]
) -> tuple[dict[Path, Labels], list[str]]:
    """Return the labels of each table that should replace the directory names, and findings about the other ones."""
    labels_by_file = {}
    findings = []
    for file in layout.tables:
        try:
            if file.resolve() in excluded_files or sources.is_directory(file):  # A Parquet file may hold images.
                continue
            table = read_table(file, options)
            if table.is_result:
                continue
            labels = extract_table_labels(table, locations, options, is_export=True)
        except NotAnImageTableError:
            continue
        except InputError as error:
            if layout.may_have_classes and not are_numbered_names(layout.subdirectory_names):
                findings.append(f"ignored the table {error}")
                continue
            raise InputError(f"{error}. {_IGNORE_TABLES_HINT}") from None
        is_requested = bool(options.label_column) and table.has_column(options.label_column or "")
        if not any(_is_inside(path, layout.directory) for path in labels.paths):
            continue  # The table labels no image of this directory.
        if is_requested or not layout.may_have_classes:
            labels_by_file[file] = labels
        elif _contradicts_directories(labels, layout.directory):
            raise InputError(
                f"{file} gives the images in {layout.directory} other classes than its subdirectories "
                f"{format_values(layout.subdirectory_names)}. To use the table, pass it instead of the directory. "
                f"{_IGNORE_TABLES_HINT}"
            )
    return labels_by_file, findings


def find_table_labels(
    directory: Path, locations: SearchLocations, options: LabelOptions, excluded_files: Collection[Path]
) -> tuple[Labels | None, list[str]]:
    """Read the table in ``directory`` that labels its images, if the subdirectories are not classes.

    Args:
        directory: A source of labels. If it has only one subdirectory, that is searched too.
        locations: Where else the images of a table may be.
        options: The names of the columns.
        excluded_files: The resolved paths of tables that are sources of their own.

    Returns:
        The labels or None, and a finding for each table that lists images but could not be read.
    """
    findings = []
    for _ in range(_MAX_WRAPPER_DEPTH):
        layout = _read_layout(directory)
        labels_by_file, layout_findings = _read_tables(layout, locations, options, excluded_files)
        findings += layout_findings
        if len(labels_by_file) > 1:
            names = format_values(file.name for file in labels_by_file)
            raise InputError(
                f"{directory} has several label tables, {names}; pass one of them instead of the directory"
            )
        for file, labels in labels_by_file.items():
            return dataclasses.replace(labels, findings=[f"the labels come from {file}", *labels.findings]), findings
        if layout.has_images or len(layout.subdirectory_names) != 1:
            break
        directory /= layout.subdirectory_names[0]
    return None, findings

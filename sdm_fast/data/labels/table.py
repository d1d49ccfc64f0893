"""Read and validate the labels in a table."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sdm_fast.data import sources
from sdm_fast.data.labels.cells import format_cell, parse_label
from sdm_fast.data.labels.columns import ColumnSelector, is_true_cell, normalize_column_name
from sdm_fast.data.labels.messages import format_value, format_values, truncate_text
from sdm_fast.data.labels.names import is_unlabeled_name, normalize_class_name
from sdm_fast.data.labels.options import DEFAULT_LABEL_OPTIONS, LabelOptions
from sdm_fast.data.labels.path_resolution import ImagePathResolver, SearchLocations
from sdm_fast.data.labels.project_table import read_project_labels
from sdm_fast.data.labels.result import Labels
from sdm_fast.data.labels.sheet import Row
from sdm_fast.data.labels.table_format import Table, read_table
from sdm_fast.errors import InputError
from sdm_fast.utils.formatting import format_count

# R, pandas, databases and spreadsheets write these strings for a missing value or a formula error. Each could also be
# the name of a class.
_MISSING_VALUE = re.compile(r"NA|N/A|n/a|nan|NaN|NULL|<NA>|#N/A|#[A-Z/0]+[!?]")
_NULL_LITERALS = ("None", "null")
# Hugging Face and Roboflow use these file names, and their paths start at the table's directory.
_EXPORT_STEMS = ("metadata", "_classes")


class _Entry(NamedTuple):
    location: str  # for error messages
    reference: str  # the path as the table spells it
    label: str


def _format_left_out_rows(reasons: Iterable[str], source_name: str) -> list[str]:
    counts = Counter(reasons)
    return [f"left out {format_count(count, 'row')} of {source_name}, {reason}" for reason, count in counts.items()]


def _are_labels_predictions(table: Table, options: LabelOptions) -> bool:
    """Return whether the label column holds predictions, of which only the edited ones are labels."""
    assert table.label_column is not None
    is_requested = normalize_column_name(options.label_column or "") == table.column_keys[table.label_column]
    if options.legacy or (is_requested and (not table.is_result or table.column_keys[table.label_column] != "label")):
        return False
    if table.is_result and not table.has_column("predicted_label"):
        raise InputError(
            f"{table.name} holds predictions, and without its column predicted_label they cannot be told from your "
            "corrections. Copy the rows that you checked into a table with only the columns path and label"
        )
    if not table.is_result and table.has_column("predicted_label"):
        raise InputError(
            f"{table.name} has a column predicted_label, so its labels may be predictions. To use every row, pass "
            f"--label-column {format_value(table.header[table.label_column])}; to use the corrected rows of a result "
            "table, keep its column inlier_score"
        )
    return table.is_result


def _read_entries(
    table: Table, options: LabelOptions, known_classes: Collection[str]
) -> tuple[list[_Entry], list[str]]:
    """Return the rows that may be labels, and the reason for each row that is not."""
    if table.label_column is None:
        raise InputError(f"{table.name} has no column of labels; add one named label, or name one with --label-column")
    if not table.rows:
        raise InputError(f"{table.name} lists no images")
    are_predictions = _are_labels_predictions(table, options)
    # The label of a flagged row is only its nearest class, unless the user wrote it.
    skips_flagged_rows = table.has_column("is_outlier") and (options.legacy or not table.is_result)
    entries = []
    reasons = []
    for row in table.rows:
        if not any(format_cell(row.get_value(column)) for column in (table.columns.path, *table.columns.labels)):
            continue  # The row is a note, or gives the units of other columns.
        location = table.format_location(row)
        reference, label = table.get_path_and_label(row, location)
        if (text := row.get_value(table.label_column)) and isinstance(text, str) and text[0] in "[{":
            label = text if text in known_classes else label  # A class directory may have a name such as "[1]".
        if label and are_predictions and not table.is_label_edited(row, location):
            reasons.append("whose label is still the prediction")
        elif skips_flagged_rows and table.is_flagged_outlier(row, location):
            reasons.append("flagged as outliers")
        else:
            entries.append(_Entry(location, reference, label))
    return entries, reasons


def _validate_labels(
    entries: Sequence[_Entry], options: LabelOptions, known_classes: Collection[str]
) -> tuple[list[_Entry], list[str]]:
    """Return the entries that have a label, and the reason for each other one."""
    first_locations = {entry.label: entry.location for entry in reversed(entries)}
    labels = list(dict.fromkeys(entry.label for entry in entries))
    reasons_by_label = {"": "with no label"}
    spellings: dict[str, str] = {}
    for label in filter(None, labels):
        location = first_locations[label]
        key = normalize_class_name(label)
        may_be_null = not options.legacy and label not in known_classes
        if _MISSING_VALUE.fullmatch(label) or (may_be_null and label in _NULL_LITERALS):
            raise InputError(
                f"{location}: the label {label!r} denotes a missing value; clear the cell, or rename the class"
            )
        if may_be_null and key == "-1" and set(map(normalize_class_name, labels)) - {"", "+1"} <= {"-1", "1"}:
            raise InputError(
                f"{location}: the label -1 may be a missing value or the class opposite to 1; clear the cell, or "
                "rename the class"
            )
        if may_be_null and (key == "-1" or is_unlabeled_name(label)):
            reasons_by_label[label] = f"with the label {label!r}, which means unlabeled"
        elif spellings.setdefault(key, label) != label:
            raise InputError(
                f"{location}: the labels {format_value(label)} and {format_value(spellings[key])} are nearly the "
                "same; use one spelling"
            )
    reasons = [reasons_by_label[entry.label] for entry in entries if entry.label in reasons_by_label]
    return [entry for entry in entries if entry.label not in reasons_by_label], reasons


def _format_selected_columns(table: Table) -> list[str]:
    """Return a finding that names the columns, unless the table leaves no choice."""
    path_column, directory_column, label_columns = table.columns
    if len(label_columns) > 1:
        label_names = f"the one-hot columns {format_values(table.header[column] for column in label_columns)}"
    elif len(table.header) == 2 or table.is_result or table.has_column("seems_like"):
        return []
    else:
        label_names = format_value(table.header[label_columns[0]])
    path_names = [format_value(table.header[c]) for c in (directory_column, path_column) if c is not None]
    return [f"{table.name}: paths from {' and '.join(path_names)}, labels from {label_names}"]


def extract_table_labels(
    table: Table,
    locations: SearchLocations,
    options: LabelOptions,
    known_classes: Collection[str] = (),
    *,
    is_export: bool = False,
) -> Labels:
    """Return the labels of ``table``, in the order that class directories would give.

    Args:
        table: The parsed file.
        locations: Where else than in the table's directory its images may be.
        options: The options that ``table`` was read with.
        known_classes: The classes of earlier sources. A label such as "None" is a class if it is one of them.
        is_export: The images are stored with the table, so a file there takes precedence over any other.
    """
    if table.is_project:
        return read_project_labels(table, locations.pool)
    entries, reasons = _read_entries(table, options, known_classes)
    declared_classes = {name for names in table.sheet.class_names.values() for name in names}
    entries, unlabeled_reasons = _validate_labels(entries, options, {*known_classes, *declared_classes})

    file = Path(table.name)
    directory = file.parent
    is_export = is_export or file.stem in _EXPORT_STEMS or table.columns.directory is not None
    if table.sheet.image_directory and sources.is_directory(directory / table.sheet.image_directory):
        directory, is_export = directory / table.sheet.image_directory, True
    resolver = ImagePathResolver(directory, locations, is_export=is_export, legacy=options.legacy)
    paths = resolver.resolve_paths([(entry.reference, entry.location) for entry in entries])

    labels_by_path: dict[str, str] = {}
    for path, (location, reference, label) in zip(paths, entries):
        first_label = labels_by_path.setdefault(path, label)
        if first_label != label:
            raise InputError(
                f"{location}: {truncate_text(reference)} is labeled both {format_value(first_label)} and "
                f"{format_value(label)}"
            )
    paths = sorted(labels_by_path, key=lambda path: (labels_by_path[path], Path(path).parts))
    findings = [*_format_selected_columns(table), *_format_left_out_rows(reasons + unlabeled_reasons, table.name)]
    return Labels(paths, {path: labels_by_path[path] for path in paths}, findings)


def read_table_labels(file: Path, pool: Path | None = None, options: LabelOptions = DEFAULT_LABEL_OPTIONS) -> Labels:
    """Read the labels in the table ``file``, which may refer to images in ``pool``."""
    return extract_table_labels(read_table(file, options), SearchLocations(pool), options)


def _read_embedded_entries(table: sources.ImageTable, options: LabelOptions) -> list[_Entry]:
    # Other columns may be large, such as masks, so only the candidates for the label column are read if there are any.
    candidates = ColumnSelector(table.column_names, [], options, table.name).find_label_candidates()
    names = [table.column_names[column] for column in candidates] or table.class_label_columns
    needs_selection = len(names) != 1
    names = names or table.column_names
    rows = [Row(number, cells) for number, cells in enumerate(zip(*map(table.read_column, names)), 1)]
    columns = ColumnSelector(names, rows, options, table.name).select_label_columns() if needs_selection else (0,)
    if not columns:
        raise InputError(f"{table.name} has no column of labels")
    entries = []
    for path, row in zip(table.paths, rows):
        location = f"{table.name}, row {row.number}"
        value = (
            row.cells[columns[0]] if len(columns) == 1 else [names[c] for c in columns if is_true_cell(row.cells[c])]
        )
        entries.append(_Entry(location, path, parse_label(value, location)))
    return entries


def read_image_table_labels(
    tables: Sequence[sources.ImageTable], options: LabelOptions = DEFAULT_LABEL_OPTIONS
) -> Labels:
    """Read the labels of tables that contain their images, such as the Parquet shards of a dataset, in row order."""
    entries = [entry for table in tables for entry in _read_embedded_entries(table, options)]
    # The metadata of a ClassLabel column declares its names to be classes.
    has_declared_classes = all(table.class_label_columns for table in tables)
    known_classes = {entry.label for entry in entries} - {"-1"} if has_declared_classes else ()
    entries, reasons = _validate_labels(entries, options, known_classes)
    labels_by_path: dict[str, str] = {}
    for location, path, label in entries:
        if labels_by_path.setdefault(path, label) != label:
            labels = format_values([labels_by_path[path], label])
            raise InputError(f"{location}: {truncate_text(path)} has two labels, {labels}")
    source_name = tables[0].name if len(tables) == 1 else format_count(len(tables), "table")
    if not labels_by_path:
        raise InputError(f"no image has a label in {source_name}")
    return Labels(list(labels_by_path), labels_by_path, _format_left_out_rows(reasons, source_name))

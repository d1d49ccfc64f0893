"""Read a table of images from any supported file format, and find its header and its columns."""

import itertools
import os
import re
import urllib.parse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sdm_fast.data import sources
from sdm_fast.data.labels import columns as column_rules
from sdm_fast.data.labels.cells import format_cell, parse_label, select_single_label
from sdm_fast.data.labels.columns import Columns, ColumnSelector, is_image_reference, normalize_column_name
from sdm_fast.data.labels.file_formats import parse_sheets
from sdm_fast.data.labels.messages import format_value, format_values
from sdm_fast.data.labels.names import decode_class_name, normalize_class_name
from sdm_fast.data.labels.options import DEFAULT_LABEL_OPTIONS, LabelOptions
from sdm_fast.data.labels.sheet import NotAnImageTableError, Row, Sheet
from sdm_fast.errors import InputError

__all__ = ["Row", "Table", "escape_path", "read_table", "unescape_label"]

_BOOLEAN_VALUES = {"true": True, "1": True, "false": False, "0": False, "": False}
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")  # Output tables prefix a formula-like label with an apostrophe.
_ESCAPE_PREFIX = "file:"  # starts a percent-encoded path
# A cell cannot represent leading or trailing whitespace, line breaks, or bytes that are not valid UTF-8.
_NEEDS_ESCAPING = re.compile(rf"^\s|\s$|[\r\n\ud800-\udfff]|^{_ESCAPE_PREFIX}")
_MAX_HEADER_SEARCH_ROWS = 50  # Title rows may precede the header.
# The evidence that a row is the header, from the strongest to none.
_HAS_BOTH_NAMES, _PRECEDES_IMAGE, _HAS_ONE_NAME, _NOT_FOUND = range(4)


@dataclass(frozen=True)
class Table:
    """The data rows of a table, with its path and label columns."""

    name: str  # for messages
    rows: list[Row]  # without the header and blank rows
    header: list[str]
    columns: Columns
    sheet: Sheet = field(repr=False)
    column_keys: list[str]  # `header` in lowercase and without punctuation

    @property
    def label_column(self) -> int | None:
        """The (first) label column, or None for the result table of examples without classes."""
        return self.columns.labels[0] if self.columns.labels else None

    @property
    def is_result(self) -> bool:
        """Whether this package wrote the table, so that its column ``label`` holds predictions."""
        return column_rules.is_result_header(self.column_keys)

    @property
    def is_project(self) -> bool:
        """Whether this is the labels.csv of a review project."""
        return column_rules.is_project_header(self.column_keys)

    def format_location(self, row: Row) -> str:
        return f"{self.name}, {self.sheet.row_unit} {row.number}"

    def has_column(self, column_name: str) -> bool:
        return normalize_column_name(column_name) in self.column_keys

    def get_cell(self, row: Row, column_name: str) -> str:
        """Return the text of ``row`` in that column, or "" if the table has no such column."""
        key = normalize_column_name(column_name)
        return format_cell(row.get_value(self.column_keys.index(key))) if key in self.column_keys else ""

    def _get_label(self, row: Row, location: str) -> str:
        if self.label_column is None:
            return ""
        if len(self.columns.labels) > 1:
            labels = [self.header[c] for c in self.columns.labels if column_rules.is_true_cell(row.get_value(c))]
            return select_single_label(labels, location)
        value = row.get_value(self.label_column)
        if self.is_result or self.is_project:  # A class directory may have a name such as "[1]".
            return unescape_label(format_cell(value))
        class_names = self.sheet.class_names.get(self.header[self.label_column], ())
        return unescape_label(parse_label(value, location, class_names))

    def get_path_and_label(self, row: Row, location: str) -> tuple[str, str]:
        """Return the unescaped path and label of ``row``. The label may be empty. Errors start with ``location``."""
        if any(map(format_cell, row.cells[len(self.header) :])):
            raise InputError(f"{location}: more cells than the header has; quote any value that contains the delimiter")
        path = format_cell(row.get_value(self.columns.path))
        label = self._get_label(row, location)
        if not path:
            raise InputError(f"{location}: the path is empty")
        if self.sheet.row_unit == "line" and self.sheet.header is None and re.search(r"[\r\n]", path + label):
            raise InputError(f"{location}: a quote is not closed, or the path or the label contains a line break")
        if re.search(r"[\r\n]", label):
            raise InputError(f"{location}: the label {format_value(label)} contains a line break")
        if path.startswith(_ESCAPE_PREFIX):
            path = os.fsdecode(urllib.parse.unquote_to_bytes(path.removeprefix(_ESCAPE_PREFIX)))
        if self.columns.directory is not None:
            directory = format_cell(row.get_value(self.columns.directory)).replace("\\", "/")
            path = f"{directory.rstrip('/')}/{path}" if directory else f"./{path}"
        return path, label

    def is_flagged_outlier(self, row: Row, location: str) -> bool:
        """Return the value of the ``is_outlier`` column, or False if it is empty or absent."""
        text = self.get_cell(row, "is_outlier")
        if text.lower() not in _BOOLEAN_VALUES:
            raise InputError(f"{location}: is_outlier must be True, False or empty, not {format_value(text)}")
        return _BOOLEAN_VALUES[text.lower()]

    def is_label_edited(self, row: Row, location: str) -> bool:
        """Return whether ``row`` has a label that differs from its ``predicted_label``, if there is such a column."""
        label = self._get_label(row, location)
        if not label or not self.has_column("predicted_label"):
            return False
        predicted_label = unescape_label(self.get_cell(row, "predicted_label"))
        return normalize_class_name(label) != normalize_class_name(predicted_label)


class _HeaderMatch(NamedTuple):
    evidence: int
    header: list[str]
    rows: list[Row]
    sheet: Sheet


def escape_path(path: str) -> str:
    """Return the cell text that ``Table.get_path_and_label`` parses as ``path``.

    Example:
        >>> escape_path("pool/a b.jpg"), escape_path(" a.jpg")
        ('pool/a b.jpg', 'file:%20a.jpg')
    """
    return _ESCAPE_PREFIX + urllib.parse.quote(os.fsencode(path)) if _NEEDS_ESCAPING.search(path) else path


def unescape_label(text: str) -> str:
    """Return the class name in a cell that ``write_table`` wrote."""
    return _FORMULA_ESCAPE.sub("", decode_class_name(text))


def _format_cells(row: Row) -> list[str]:
    return list(map(format_cell, row.cells))


def _match_header(sheet: Sheet, options: LabelOptions) -> _HeaderMatch:
    """Find the row of ``sheet`` that is most likely its header."""
    rows = [row for row in sheet.rows if any(map(format_cell, row.cells))]
    first_rows = [_format_cells(row) for row in rows[:_MAX_HEADER_SEARCH_ROWS]]
    has_image = [len(cells) > 1 and any(map(is_image_reference, cells)) for cells in first_rows]

    def rate_names(names: Sequence[str]) -> int:
        keys = list(map(normalize_column_name, names))
        has_path, has_label = column_rules.has_path_key(keys, options), column_rules.has_label_key(keys, options)
        return _HAS_BOTH_NAMES if has_path and has_label else _HAS_ONE_NAME if has_path or has_label else _NOT_FOUND

    if sheet.header is not None:
        evidence = min(rate_names(sheet.header), _PRECEDES_IMAGE if any(has_image) else _NOT_FOUND)
        return _HeaderMatch(evidence, sheet.header, rows, sheet)

    # A title has one cell, and the first row with an image and another cell is data.
    filled_indices = (index for index, cells in enumerate(first_rows) if sum(map(bool, cells)) > 1)
    indices = list(itertools.takewhile(lambda index: not has_image[index], filled_indices))
    evidence, index = min(((rate_names(first_rows[index]), index) for index in indices), default=(_NOT_FOUND, 0))
    if evidence > _PRECEDES_IMAGE and any(has_image):
        if not indices:
            index = has_image.index(True)
            return _HeaderMatch(_PRECEDES_IMAGE, _create_header(first_rows[index]), rows[index:], sheet)
        evidence, index = _PRECEDES_IMAGE, indices[-1] if evidence == _NOT_FOUND else index
    if not rows:
        return _HeaderMatch(_NOT_FOUND, [], [], sheet)
    data_rows = [row for row in rows[index + 1 :] if row.cells != rows[index].cells]  # Concatenation repeats a header.
    return _HeaderMatch(evidence, first_rows[index], data_rows, sheet)


def _create_header(cells: list[str]) -> list[str]:
    """Name the columns of a table without a header, whose first row is ``cells``."""
    if not any(cells[2:]):
        return ["path", "label"] if is_image_reference(cells[0]) else ["label", "path"]
    return [str(number) for number in range(1, len(cells) + 1)]


def _select_sheet(sheets: Iterable[Sheet], options: LabelOptions, file: Path) -> _HeaderMatch:
    """Return the match of the delimiter or the worksheet that has the strongest evidence of a header."""
    matches: list[_HeaderMatch] = []
    for sheet in sheets:
        if sheet.is_fallback and any(match.evidence <= _PRECEDES_IMAGE for match in matches):
            break
        matches.append(_match_header(sheet, options))
        if matches[-1].evidence == _HAS_BOTH_NAMES and not sheet.name:
            break
    best_match = min(matches, key=lambda match: match.evidence, default=None)
    if best_match is None or not any(best_match.header):
        raise NotAnImageTableError(f"{file} lists no images")
    max_evidence = max(best_match.evidence, _PRECEDES_IMAGE)
    names = [
        match.sheet.name for match in matches if match.sheet.name and match.evidence <= max_evidence and match.rows
    ]
    if len(names) > 1 and best_match.evidence != _NOT_FOUND:
        raise InputError(f"{file} lists images in the worksheets {format_values(names)}; hide all but one of them")
    return best_match


def _needs_directory_column(table: Table, table_directory: Path) -> bool:
    """Return False if a column such as "folder" only describes the images, whose names identify them without it."""
    path_column, directory_column, _ = table.columns
    if directory_column is None or table.column_keys[directory_column] == column_rules.RELATIVE_PATH_KEY:
        return True
    names = {format_cell(row.get_value(path_column)) for row in table.rows}
    directories = {format_cell(row.get_value(directory_column)).replace("\\", "/") for row in table.rows} - {""}
    return len(names) < len(table.rows) or any(sources.is_directory(table_directory / name) for name in directories)


def read_table(file: Path, options: LabelOptions = DEFAULT_LABEL_OPTIONS) -> Table:
    """Parse ``file``, and detect its delimiter or worksheet, its header row, and the columns that ``options`` omits.

    Raises:
        NotAnImageTableError: Nothing in the file refers to an image.
        InputError: The file is invalid or ambiguous.
    """
    evidence, header, rows, sheet = _select_sheet(parse_sheets(file), options, file)
    try:
        if sheet.unclosed_quote_line:
            raise InputError(f"{file}, line {sheet.unclosed_quote_line}: a quote is not closed")
        columns = ColumnSelector(header, rows, options, str(file)).select_columns()
    except InputError as error:
        raise (error if evidence <= _PRECEDES_IMAGE else NotAnImageTableError(str(error))) from None
    table = Table(str(file), rows, header, columns, sheet, list(map(normalize_column_name, header)))
    if _needs_directory_column(table, file.parent):
        return table
    return replace(table, columns=columns._replace(directory=None))

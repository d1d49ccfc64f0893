"""Identify the columns of a table that hold the image paths and the labels."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sdm_fast.data.labels.cells import format_cell
from sdm_fast.data.labels.messages import format_value, format_values
from sdm_fast.data.labels.options import LabelOptions
from sdm_fast.data.labels.sheet import Row
from sdm_fast.data.listing import is_image_name
from sdm_fast.errors import InputError

# A key is a column name in lowercase and without punctuation. Earlier keys take precedence.
_PATH_KEYS = ("path", "paths", "filepath", "imagepath", "file", "filename", "image")
_LABEL_KEYS = ("label", "labels", "class", "classname", "category")
# A fallback key is used only if no key above is present.
_FALLBACK_PATH_KEYS = ("imgpath", "imagename", "imagefile", "imageid", "imgname", "imgid", "img", "fname", "name", "id")
_FALLBACK_LABEL_KEYS = ("target", "choice", "classid", "labelid", "tag", "y")
# These are fallback keys too, except with `LabelOptions.legacy`.
_EXPORT_PATH_KEYS = ("filepathabs", "filepathrel", "photo", "picture")
_EXPORT_LABEL_KEYS = ("species", "labelname", "categoryname", "groundtruth", "groundtruthlabel")
RELATIVE_PATH_KEY = "relativepath"  # In Timelapse it is the directory of the column File.
LABEL_STUDIO_KEYS = ("annotationid", "leadtime")
_BOOKKEEPING_KEYS = ("", "id", "index", "unnamed0", "isoutlier", "annotator", "createdat", "updatedat", "agreement")
_DIRECTORY_KEYS = ("folder", "directory", "dir", "subfolder", "path", "filepath", "imagepath")
_LABEL_TABLE_KEYS = frozenset({"", "path", "label", "seemslike"})  # of the tables that we write for users to fill in
_BINARY_VALUES = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_URL = re.compile(r"[a-z][a-z\d]+://", re.IGNORECASE)
_SAMPLE_ROW_COUNT = 50
_MAX_LISTED_COLUMNS = 16


class Columns(NamedTuple):
    """The indices of the columns that a table's paths and labels are read from."""

    path: int
    directory: int | None  # joined with `path`
    labels: tuple[int, ...]  # one column, one column per class if one-hot, or none in a result table without classes


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_image_reference(value: object) -> bool:
    """Return whether the cell ``value`` is an image's file name, path or URL."""
    return isinstance(value, str) and is_image_name(value.partition("?")[0] if _URL.match(value) else value.strip())


def is_true_cell(value: object) -> bool:
    return _BINARY_VALUES.get(format_cell(value).lower(), False)


def is_result_header(keys: Sequence[str]) -> bool:
    """Return whether ``keys`` are those of a table of predictions that this package wrote."""
    return "inlierscore" in keys or ("isoutlier" in keys and ("confidence" in keys or "predictedlabel" in keys))


def is_project_header(keys: Sequence[str]) -> bool:
    """Return whether ``keys`` are those of the labels.csv of a review project."""
    return "digest" in keys and "spotcheck" in keys


def has_path_key(keys: Iterable[str], options: LabelOptions) -> bool:
    requested_keys = [normalize_column_name(options.path_column)] if options.path_column else []
    return not {*_PATH_KEYS, *_FALLBACK_PATH_KEYS, *_EXPORT_PATH_KEYS, *requested_keys}.isdisjoint(keys)


def has_label_key(keys: Iterable[str], options: LabelOptions) -> bool:
    requested_keys = [normalize_column_name(options.label_column)] if options.label_column else []
    return not {*_LABEL_KEYS, *_FALLBACK_LABEL_KEYS, *_EXPORT_LABEL_KEYS, "isoutlier", *requested_keys}.isdisjoint(keys)


class ColumnSelector:
    """Selects columns by the user's options, then by name, then by content. An ambiguous choice raises."""

    def __init__(self, header: Sequence[str], rows: Sequence[Row], options: LabelOptions, source_name: str) -> None:
        self._header = header
        self._keys = [normalize_column_name(name) for name in header]
        self._rows = rows
        self._options = options
        self._requested_label_name = None if options.directory_level else options.label_column
        self._source_name = source_name
        self._is_label_studio = set(LABEL_STUDIO_KEYS) <= set(self._keys) and not options.legacy

    def _create_error(self, cause: str, flag: str, columns: Iterable[int] | None = None) -> InputError:
        if columns is not None:
            names = format_values(self._header[column] for column in columns)
            return InputError(f"{self._source_name}: {cause} {names}; select one with {flag}, by name or by number")
        names = format_values(filter(None, self._header), _MAX_LISTED_COLUMNS) or "none"
        return InputError(f"{self._source_name}: {cause}. Its columns are {names}; select one with {flag}")

    def _get_texts(self, column: int, row_count: int | None = None) -> list[str]:
        return [format_cell(row.get_value(column)) for row in self._rows[:row_count]]

    def _has_images(self, column: int) -> bool:
        return any(map(is_image_reference, self._get_texts(column, _SAMPLE_ROW_COUNT)))

    def _find_keys(self, keys: Iterable[str], export_keys: Iterable[str] = ()) -> list[int]:
        """Return the columns that have one of ``keys`` or ``export_keys``, in the order of the keys."""
        keys = keys if self._options.legacy else [*keys, *export_keys]
        return [column for key in keys for column, other_key in enumerate(self._keys) if key == other_key]

    def _find_requested(self, name: str | None, flag: str) -> int | None:
        """Return the column that the option ``flag`` names, or None if it is to be detected."""
        if not name:
            return None
        columns = [column for column, other_name in enumerate(self._header) if other_name == name]
        columns = columns or [column for column, key in enumerate(self._keys) if key == normalize_column_name(name)]
        if len(columns) > 1:
            raise self._create_error(f"{flag} {format_value(name)} matches the columns", flag, columns)
        if columns:
            return columns[0]
        if is_result_header(self._keys) or is_project_header(self._keys) or _LABEL_TABLE_KEYS.issuperset(self._keys):
            return None  # The option is meant for another source: this table has our own column names.
        if name.isdecimal() and 1 <= int(name) <= len(self._header):
            return int(name) - 1
        raise self._create_error(f"no column is named {format_value(name)}", flag)

    def _detect_path_column(self) -> int:
        named_columns = self._find_keys(_PATH_KEYS)
        if named_columns and (self._options.legacy or is_result_header(self._keys)):
            return named_columns[0]
        fallback_columns = self._find_keys(_FALLBACK_PATH_KEYS, _EXPORT_PATH_KEYS)
        if len(fallback_columns) > 1 or self._is_label_studio:  # "id" is then the row's id.
            fallback_columns = [column for column in fallback_columns if self._keys[column] != "id"]
        image_columns = [] if self._options.legacy else list(filter(self._has_images, range(len(self._header))))
        for columns in (self._find_keys([RELATIVE_PATH_KEY]) + named_columns, fallback_columns):
            if candidates := [column for column in columns if column in image_columns]:
                return self._select_equivalent_path_column(candidates)
        # The named columns may hold file names without an extension.
        if named_columns or (len(fallback_columns) == 1 and not image_columns):
            return (named_columns or fallback_columns)[0]
        if len(fallback_columns) > 1 or (
            fallback_columns and not self._are_same_images(fallback_columns + image_columns)
        ):
            columns = fallback_columns + image_columns
            raise self._create_error("the image paths may be in the columns", "--path-column", columns)
        if image_columns:
            return self._select_equivalent_path_column(fallback_columns + image_columns)
        raise self._create_error("no column of image paths was recognized", "--path-column")

    def _are_same_images(self, columns: list[int]) -> bool:
        """Return whether ``columns`` have the same file name in each row, with or without its extension."""
        for paths in zip(*map(self._get_texts, columns)):
            names = {re.split(r"[/\\]", path)[-1] for path in paths if path}
            if len({name.rpartition(".")[0] if is_image_name(name) else name for name in names}) > 1:
                return False
        return True

    def _select_equivalent_path_column(self, columns: list[int]) -> int:
        if len(columns) > 1 and not self._are_same_images(columns):
            raise self._create_error("different images are in the columns", "--path-column", columns)
        return columns[0]

    def _detect_directory_column(self, path_column: int) -> int | None:
        """Return the column that holds the directory of each file name in ``path_column``."""
        columns = self._find_keys([RELATIVE_PATH_KEY])
        if not self._options.path_column:  # Naming the path column disables the keys that could have another meaning.
            columns += [column for column in self._find_keys(_DIRECTORY_KEYS) if not self._is_binary(column)]
        columns = [column for column in columns if column != path_column and not self._has_images(column)]
        if not columns or self._options.legacy or is_result_header(self._keys):
            return None
        return None if any(re.search(r"[/\\]", path) for path in self._get_texts(path_column)) else columns[0]

    def _find_one_hot_columns(self, other_columns: list[int], named_columns: list[int]) -> list[int]:
        """Return the class columns of a one-hot table, or an empty list if the table is not one."""
        if self._options.legacy or not all(map(self._is_binary, named_columns)):
            return []
        used_columns = [column for column in other_columns if any(self._get_texts(column))]
        columns = list(filter(self._is_binary, used_columns))
        if len(columns) < 2:
            return []
        true_counts = {sum(is_true_cell(row.get_value(column)) for column in columns) for row in self._rows}
        if true_counts == {1}:
            return columns
        if len(columns) < len(used_columns):
            return []
        if not named_columns or self._source_name.endswith("_classes.csv"):  # Roboflow's name for a one-hot table
            return columns
        has_other_class = any(any(map(is_true_cell, self._get_texts(c))) for c in columns if c not in named_columns)
        if has_other_class and not (len(columns) == 2 and 2 in true_counts):
            raise InputError(
                f"{self._source_name}: the labels may be the 0 and 1 in the column "
                f"{format_value(self._header[named_columns[0]])}, or the table may be one-hot; select that column "
                "with --label-column, or keep only the rows with exactly one 1"
            )
        return []

    def _format_one_hot_violation(self, columns: list[int]) -> str:
        """Name the first cell of ``columns`` that is not 0 or 1, if most rows are one-hot."""
        true_counts = [sum(is_true_cell(row.get_value(column)) for column in columns) for row in self._rows]
        for row in self._rows if len(columns) > 1 and 2 * true_counts.count(1) > len(self._rows) else ():
            for text in (format_cell(row.get_value(column)) for column in columns):
                if text.lower() not in _BINARY_VALUES:
                    return f", and the table is not one-hot since row {row.number} has the value {format_value(text)}"
        return ""

    def _is_binary(self, column: int) -> bool:
        return all(format_cell(row.get_value(column)).lower() in _BINARY_VALUES for row in self._rows)

    def _select_equivalent_label_column(self, columns: list[int]) -> int:
        """Return the first nonempty one of ``columns``, provided that they group the rows into the same classes."""
        if len(columns) > 1 and not self._options.legacy:
            columns = [column for column in columns if any(self._get_texts(column))] or columns
            texts = list(map(self._get_texts, columns))
            combinations = set(zip(*texts))
            are_partly_empty = any(any(combination) and not all(combination) for combination in combinations)
            if are_partly_empty or any(len(set(column_texts)) != len(combinations) for column_texts in texts):
                raise self._create_error("different labels are in the columns", "--label-column", columns)
        return columns[0]

    def find_label_candidates(self) -> list[int]:
        """Return the column that the options name, or else those with the usual names of a label column."""
        requested_column = self._find_requested(self._requested_label_name, "--label-column")
        if requested_column is not None:
            return [requested_column]
        if is_result_header(self._keys):
            return self._find_keys(_LABEL_KEYS)[:1]
        return self._find_keys(_LABEL_KEYS) or self._find_keys(_FALLBACK_LABEL_KEYS, _EXPORT_LABEL_KEYS)

    def select_label_columns(self, path_columns: Sequence[int | None] = ()) -> tuple[int, ...]:
        """Return ``Columns.labels``, which are not among ``path_columns``."""
        columns = self.find_label_candidates()
        if (columns and self._requested_label_name) or is_result_header(self._keys):
            return tuple(columns)
        ignored_keys = {*_BOOKKEEPING_KEYS, *LABEL_STUDIO_KEYS}
        other_columns = [c for c, key in enumerate(self._keys) if c not in path_columns and key not in ignored_keys]
        if self._is_label_studio:
            # The annotation's column has the name of the control tag, and a column "label" may be imported data.
            columns = [
                c for c in self._find_keys(_LABEL_KEYS + _FALLBACK_LABEL_KEYS, _EXPORT_LABEL_KEYS) if c in other_columns
            ]
            columns = other_columns if len(other_columns) == 1 else columns
        elif one_hot_columns := self._find_one_hot_columns(other_columns, columns):
            return tuple(one_hot_columns)
        if columns:
            return (self._select_equivalent_label_column(columns),)
        if "isoutlier" in self._keys:
            return ()
        cause = f"no column of labels was recognized{self._format_one_hot_violation(other_columns)}"
        raise self._create_error(cause, "--label-column")

    def select_path_columns(self) -> tuple[int, int | None]:
        """Return ``Columns.path`` and ``Columns.directory``."""
        path_column = self._find_requested(self._options.path_column, "--path-column")
        if path_column is None:
            path_column = self._detect_path_column()
        return path_column, self._detect_directory_column(path_column)

    def select_columns(self) -> Columns:
        path_column, directory_column = self.select_path_columns()
        label_columns = self.select_label_columns([path_column, directory_column])
        if path_column in label_columns:
            raise self._create_error("the paths and the labels are in the same column", "--label-column")
        return Columns(path_column, directory_column, label_columns)

"""Write tables as Parquet, or as CSV that is escaped against formula injection in spreadsheets."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from sdm_fast.utils.outputs import Output

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_PARQUET_ROW_GROUP_SIZE = 65536
# These columns can be entirely null, so their Parquet types cannot be inferred.
_NULLABLE_COLUMN_TYPES = {"is_outlier": "bool", "group": "int64"}
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.]+")


def _format_cell(column: str, value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}"  # 9 significant digits round-trip any float32.
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) and not _NUMBER_PATTERN.fullmatch(value):
        return f"./{value}" if column == "path" else f"'{value}"
    return value


def _needs_quotes(row: Sequence[object]) -> bool:
    """Return whether a cell contains a semicolon or a tab, at which a spreadsheet could split off a formula."""
    return any(isinstance(value, str) and (";" in value or "\t" in value) for value in row)


def write_csv_rows(file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the header ``columns`` and ``rows`` to ``file``, which stays open."""
    text_stream = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
    default_writer = csv.writer(text_stream)
    quoting_writer = csv.writer(text_stream, quoting=csv.QUOTE_ALL)
    for row in itertools.chain([columns], rows):  # The header of a confusion matrix contains class names.
        writer = quoting_writer if _needs_quotes(row) else default_writer
        writer.writerow(map(_format_cell, columns, row))
    text_stream.detach()  # Flush without closing `file`.


def _write_csv(output: Output, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with output.open() as file:
        write_csv_rows(file, columns, rows)


def _escape_invalid_utf8(value: object) -> object:
    """Backslash-escape the bytes of a file name that are not UTF-8, which Parquet strings cannot store."""
    return value.encode(errors="surrogateescape").decode(errors="backslashreplace") if isinstance(value, str) else value


def _write_parquet(output: Output, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write ``rows``, which must not be empty: the schema is inferred from the first row group."""
    import pyarrow
    import pyarrow.parquet

    def build_table(row_group: Sequence[Sequence[object]]) -> pyarrow.Table:
        dtypes = map(_NULLABLE_COLUMN_TYPES.get, columns)
        arrays = [
            pyarrow.array(map(_escape_invalid_utf8, values), dtype) for values, dtype in zip(zip(*row_group), dtypes)
        ]
        return pyarrow.table(arrays, list(columns))

    tables = map(build_table, itertools.batched(rows, _PARQUET_ROW_GROUP_SIZE))
    first_table = next(tables)
    with output.open() as file, pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table)


def write_table(output: Output, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write ``rows`` as Parquet if the file extension of ``output`` is ``.parquet``, and otherwise as CSV."""
    write = _write_parquet if output.path.suffix.lower() == ".parquet" else _write_csv
    write(output, columns, rows)

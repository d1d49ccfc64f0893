"""The ``labels.csv`` of a review project, which identifies each image by its content digest."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sdm_fast.data import sources
from sdm_fast.data.labels.columns import is_true_cell
from sdm_fast.data.labels.messages import format_value
from sdm_fast.data.labels.result import Labels
from sdm_fast.data.labels.table_format import Row, Table, escape_path, unescape_label
from sdm_fast.data.listing import list_files
from sdm_fast.errors import InputError
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.paths import get_relative_path, to_forward_slashes
from sdm_fast.utils.tables import write_csv_rows

COLUMNS = ("path", "label", "digest", "group", "confirmed", "rejected", "spot_check", "imported_as")
NO_GROUP_ID = -1
_DIGEST_PATTERN = re.compile(r"xxh3:([0-9a-f]{16})")  # The prefix keeps a spreadsheet from reading it as a number.
_GROUP_PATTERN = re.compile(r"([0-9]{1,18})(\.0)?")


class LabelRecord(NamedTuple):
    """What the user has said about one image content."""

    path: str  # where the content was last seen, relative to the table's directory
    label: str = ""  # a class name or the outlier label; empty if there is none
    group_id: int = NO_GROUP_ID  # shared by the images that one answer labeled
    is_confirmed: bool = False  # If True, the label is not reported as a label error.
    rejected_class: str = ""  # a predicted class that the user called wrong
    spot_check: str = ""  # "right" or "wrong" if the image was judged in the spot check
    imported_label: str = ""  # the label that a `labeled` source gave when it was last read


def make_relative(path: str, directory: Path) -> str:
    """Return ``path`` from the real ``directory``, with forward slashes. On another drive it is absolute."""
    return to_forward_slashes(get_relative_path(path, directory))


def make_absolute(path: str, directory: Path) -> str:
    """Invert ``make_relative``."""
    return os.path.normpath(os.path.join(directory, path))  # noqa: PTH118


def encode_records(records: Mapping[int, LabelRecord]) -> bytes:
    """Return the CSV file of ``records``, whose keys are content digests."""
    rows = (
        (
            escape_path(record.path),
            record.label,
            f"xxh3:{digest:016x}",
            "" if record.group_id == NO_GROUP_ID else record.group_id,
            "true" if record.is_confirmed else "",
            record.rejected_class,
            record.spot_check,
            record.imported_label,
        )
        for digest, record in records.items()
    )
    buffer = io.BytesIO()
    write_csv_rows(buffer, COLUMNS, rows)
    return buffer.getvalue()


def _parse_digest(text: str, image_path: str, location: str) -> int:
    if match := _DIGEST_PATTERN.fullmatch(text):
        return int(match[1], 16)
    if not text and sources.is_file(image_path):  # The user has added the row.
        return sources.compute_digest(image_path)
    raise InputError(f"{location}: {format_value(text)} is not a digest; an empty digest needs an existing file")


def _parse_row(table: Table, row: Row, directory: Path) -> tuple[int, LabelRecord]:
    location = table.format_location(row)
    path, label = table.get_path_and_label(row, location)
    group = _GROUP_PATTERN.fullmatch(table.get_cell(row, "group"))
    record = LabelRecord(
        path,
        label,
        int(group[1]) if group else NO_GROUP_ID,
        is_true_cell(table.get_cell(row, "confirmed")),
        unescape_label(table.get_cell(row, "rejected")),
        table.get_cell(row, "spot_check"),
        unescape_label(table.get_cell(row, "imported_as")),
    )
    return _parse_digest(table.get_cell(row, "digest"), make_absolute(path, directory), location), record


def parse_records(table: Table) -> dict[int, LabelRecord]:
    """Return the records of a project's ``table`` by content digest. Of two rows for one digest, the last counts."""
    directory = Path(table.name).resolve().parent
    return dict(_parse_row(table, row, directory) for row in table.rows)


def read_project_labels(table: Table, pool: Path | None) -> Labels:
    """Return the labels of a project's ``table``. A file that has moved is found in ``pool`` by its content."""
    from sdm_fast.data.cache.file_index import scan_files  # Other label sources do not need its imports.

    def find_paths(paths: list[str]) -> dict[int, str]:
        file_index = scan_files(paths)
        return dict(zip(file_index.digests.tolist(), file_index.paths))

    directory = Path(table.name).resolve().parent
    records = {digest: record for digest, record in parse_records(table).items() if record.label}
    stored_paths = [make_absolute(record.path, directory) for record in records.values()]
    paths_by_digest = find_paths([make_relative(path, Path.cwd()) for path in stored_paths])
    if pool and records.keys() - paths_by_digest.keys():
        paths_by_digest = find_paths(list_files(pool).images) | paths_by_digest
    labels = {paths_by_digest[digest]: record.label for digest, record in records.items() if digest in paths_by_digest}
    findings = []
    if len(labels) < len(records):
        count = format_count(len(records) - len(labels), "row")
        findings.append(f"left out {count} of {table.name}, whose image is neither at its path nor in the pool")
    return Labels(list(labels), labels, findings)

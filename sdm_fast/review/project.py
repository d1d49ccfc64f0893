"""The project directory: ``labels.csv``, and the settings in ``review.json``.

Each edit is a read-modify-write under a file lock, and replaces a file atomically after an fsync. So a crash or a full
disk leaves the previous version, and concurrent processes see each other's edits.
"""

import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import filelock

from sdm_fast.data.labels import project_table
from sdm_fast.data.labels.project_table import LabelRecord
from sdm_fast.data.labels.table_format import read_table
from sdm_fast.errors import InputError
from sdm_fast.utils.atomic_io import write_file
from sdm_fast.utils.serialization import parse_json

_LOCK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class HistoryPoint:
    """The result of one fit."""

    answer_count: int
    accuracy: float | None  # the estimated fraction that is sorted correctly
    changed_fraction: float  # of the pool's labels, since the previous point
    interval: list[float] | None = None  # of `accuracy`


@dataclass(frozen=True)
class Settings:
    """The content of ``review.json``."""

    format: Literal[1]
    keys: dict[str, str] = field(default_factory=dict)  # class name -> digit; may include former classes
    model_classes: dict[str, str] = field(default_factory=dict)  # class of a saved model -> its current name
    keep: float | None = None  # None selects the value with the best estimate
    history: list[HistoryPoint] = field(default_factory=list)


@dataclass
class ProjectState:
    """One version of a project. Only the draft that ``Project.edit`` yields may be modified."""

    records: dict[int, LabelRecord]  # by content digest, the latest answer last
    settings: Settings

    def update_settings(self, **changes: object) -> None:
        self.settings = dataclasses.replace(self.settings, **changes)  # type: ignore[arg-type]


def _read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _sync_directory(directory: Path) -> None:
    """Make a rename durable across a power failure. Windows and some file systems cannot sync a directory."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Project:
    """A thread-safe and process-safe view of the project in ``directory``, which is created if it is missing."""

    def __init__(self, directory: Path) -> None:
        if directory.is_file():
            raise InputError(f"the project directory {directory} is a file")
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory.resolve()
        self.labels_path = self.directory / "labels.csv"
        self._settings_path = self.directory / "review.json"
        self._thread_lock = threading.RLock()
        self._file_lock = filelock.FileLock(self.directory / ".lock", timeout=_LOCK_TIMEOUT_SECONDS)
        self._contents: dict[Path, bytes | None] = {self.labels_path: None, self._settings_path: None}
        self._file_versions: list[tuple[int, ...]] = []
        self._state = ProjectState({}, Settings(format=1))
        with self.edit():
            for path in self._contents:
                for temp_path in self.directory.glob(f".{path.name}.*.partial"):  # left by a killed process
                    temp_path.unlink()

    def _get_file_versions(self) -> list[tuple[int, ...]]:
        statuses = [path.stat() for path in self._contents if path.exists()]
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]

    def _read_records(self) -> dict[int, LabelRecord]:
        table = read_table(self.labels_path)
        if sorted(table.header) != sorted(project_table.COLUMNS):
            raise InputError(
                f"{self.labels_path} does not have exactly the columns of a project ({', '.join(project_table.COLUMNS)}"
                "), so it is left unchanged; pass it to --labeled, and choose another --project"
            )
        return project_table.parse_records(table)

    def _reload(self) -> None:
        """Parse the files whose bytes differ from those last seen. The caller holds both locks."""
        versions = self._get_file_versions()
        contents = {path: _read_file(path) for path in self._contents}
        if contents != self._contents:
            records, settings = self._state.records, Settings(format=1)
            if contents[self.labels_path] != self._contents[self.labels_path]:
                records = self._read_records() if contents[self.labels_path] else {}
            if content := contents[self._settings_path]:
                settings = parse_json(Settings, content, self._settings_path, "it holds no labels, so you can move it")
            self._state, self._contents = ProjectState(records, settings), contents
        self._file_versions = versions

    def get_state(self) -> ProjectState:
        """Return the current state. Its ``records`` are the same object until one of them changes."""
        with self._thread_lock:
            if self._get_file_versions() != self._file_versions:
                with self._file_lock:
                    self._reload()
            return self._state

    def _write_file(self, path: Path, content: bytes) -> None:
        write_file(path, content)
        _sync_directory(self.directory)

    @contextlib.contextmanager
    def edit(self) -> Generator[ProjectState]:
        """Yield a draft of the latest state, and save it on exit.

        Raises:
            OSError: the draft could not be saved, for example on a full disk. The labels are then unchanged.
        """
        with self._thread_lock, self._file_lock:
            self._reload()
            current = self._state
            draft = ProjectState(dict(current.records), current.settings)
            yield draft
            contents = {}
            # The labels are written last, so an error always means that they were not saved.
            if draft.settings != current.settings:
                contents[self._settings_path] = json.dumps(dataclasses.asdict(draft.settings), indent=1).encode()
            if draft.records != current.records:
                contents[self.labels_path] = project_table.encode_records(draft.records)
            else:
                draft.records = current.records
            for path, content in contents.items():
                self._write_file(path, content)
            if contents:
                self._state, self._contents = draft, self._contents | contents
                self._file_versions = self._get_file_versions()

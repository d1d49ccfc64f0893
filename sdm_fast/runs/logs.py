"""Write a run's log as JSON Lines and as TensorBoard events, and read it back."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sdm_fast.runs.directory import RunDirectory
from sdm_fast.utils.atomic_io import write_file

LogRecord = dict[str, Any]  # has the keys "step" and "kind" ("train" or "eval"), and the metrics of that kind


def read_log(path: Path) -> list[LogRecord]:
    """Return the valid records of a log file. The last line may be truncated if the writer was killed."""
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and isinstance(record.get("step"), int)]


class LogWriter:
    """Append records to a run's log.

    Args:
        directory: the run directory.
        start_step: the step that training resumes from. Existing records of later steps are discarded.
        classes: the class names, for TensorBoard's pseudo-label counts.
    """

    def __init__(self, directory: RunDirectory, start_step: int, classes: list[str]) -> None:
        self._path = directory.log
        self._classes = classes
        retained_records = [record for record in read_log(self._path) if record["step"] <= start_step]
        write_file(self._path, "".join(json.dumps(record) + "\n" for record in retained_records))

        # TensorBoard's own writers would put the hostname in the file name.
        directory.tensorboard.mkdir(exist_ok=True)
        self._events_path = directory.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        self._write_event(file_version="brain.Event:2")
        # This event makes TensorBoard purge the later steps of earlier event files.
        self._write_event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, **fields: object) -> None:
        with self._events_path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def write_record(self, step: int, kind: str, metrics: Mapping[str, object]) -> None:
        """Append ``metrics`` to log.jsonl, and their scalars to TensorBoard. ``kind`` is "train" or "eval"."""
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "kind": kind, **metrics}) + "\n")

        scalars = {f"{kind}/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        pseudo_label_counts = metrics.get("pseudo_labels")
        if isinstance(pseudo_label_counts, list):
            scalars |= {f"pseudo_labels/{name}": count for name, count in zip(self._classes, pseudo_label_counts)}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=step, summary=Summary(value=values))

"""The JSON API. Each public method of ``Api`` is ``POST api/<name>``, and its annotation is the body's schema."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Generator
from pathlib import Path

from sdm_fast.errors import InputError
from sdm_fast.review import spot_check
from sdm_fast.review.label_editor import Change
from sdm_fast.review.server import requests
from sdm_fast.review.server.browsing import ViewRegistry
from sdm_fast.review.server.directories import ROOT_ID
from sdm_fast.review.server.state import StateReporter
from sdm_fast.review.session import ReviewSession

_MAX_UNDO_STEPS = 500


@contextlib.contextmanager
def _capture_warnings() -> Generator[list[str]]:
    """Collect the warnings that the calling thread logs."""
    messages: list[str] = []
    thread_id = threading.get_ident()

    class WarningCollector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread_id:
                messages.append(record.getMessage())

    handler = WarningCollector(logging.WARNING)
    package_logger = logging.getLogger("sdm_fast")
    package_logger.addHandler(handler)
    try:
        yield messages
    finally:
        package_logger.removeHandler(handler)


class Api:
    """The operations of the page on ``session``. An edit returns only after it is on disk."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._workspace = session.workspace
        self._editor = session.workspace.editor
        self._views = ViewRegistry(session.workspace)
        self._reporter = StateReporter(session)
        self._changes: dict[int, Change] = {}
        self._change_ids = itertools.count()
        self._export_lock = threading.Lock()

    def _register_change(self, change: Change) -> dict[str, object]:
        change_id = next(self._change_ids)
        self._changes[change_id] = change
        self._changes.pop(change_id - _MAX_UNDO_STEPS, None)
        return {"change": change_id, "count": len(change.records)}

    def get_state(self, _: requests.NoArguments) -> object:
        return self._reporter.describe_state()

    def get_directories(self, _: requests.NoArguments) -> object:
        return self._views.directories.describe_children(ROOT_ID)

    def open_view(self, request: requests.OpenView) -> object:
        return self._views.open_view(request)

    def get_tiles(self, request: requests.GetTiles) -> object:
        return self._views.get_tiles(request)

    def get_suggestions(self, request: requests.GetSuggestions) -> object:
        has_features = self._workspace.has_enough_features()
        suggestions = self._workspace.suggest_queries(
            request.count, list(map(self._views.check_index, request.skipped))
        )
        queries = [
            {"tiles": self._views.describe_images(indices), "label": label, "confidence": confidence}
            for indices, label, confidence in suggestions
        ]
        return {"queries": queries, "isProvisional": not has_features}

    def set_labels(self, request: requests.SetLabels) -> object:
        labels = {self._views.check_index(index): label for index, label in request.labels}
        stacks = {index: [index] for index in labels}
        if request.view is not None:
            stacks = self._views.get_view(request.view).expand_stacks(list(labels))
        expanded = {index: labels[representative] for representative, stack in stacks.items() for index in stack}
        groups = [list(expanded)] if request.is_group else []
        return self._register_change(self._editor.set_labels(expanded, groups, confirm=request.confirm))

    def rename_class(self, request: requests.RenameClass) -> object:
        return self._register_change(self._editor.rename_class(request.old_name, request.new_name))

    def undo_change(self, request: requests.UndoChange) -> object:
        change = self._changes.get(request.change)
        if change is None:
            raise InputError(f"only the last {_MAX_UNDO_STEPS} changes can be undone")
        self._editor.undo_change(change)
        return {}

    def set_keep(self, request: requests.SetKeep) -> object:
        self._workspace.set_keep(request.keep)
        return {}

    def get_spot_check(self, _: requests.NoArguments) -> object:
        result = spot_check.summarize_verdicts(self._workspace.project.get_state().records)
        index = spot_check.draw_image(self._workspace.get_decisions(), self._workspace.catalog.digests, result[0])
        return {"tile": None if index is None else self._views.describe_images([index])[0], **result._asdict()}

    def judge_prediction(self, request: requests.JudgePrediction) -> object:
        index = self._views.check_index(request.image)
        return self._register_change(self._editor.judge_prediction(index, request.predicted_class, request.label))

    def reset_spot_check(self, _: requests.NoArguments) -> object:
        return self._register_change(self._editor.reset_spot_check())

    def export_result(self, request: requests.ExportResult) -> object:
        feature_set = self._workspace.get_feature_set()
        if feature_set is None or not feature_set.is_complete:
            raise InputError("the features are not complete yet")
        try:
            path = Path(request.path).expanduser()
        except RuntimeError:
            raise InputError(f"{request.path} starts with the home directory of an unknown user") from None
        session = self._session
        writers = {"model": session.save_model, "table": session.write_table, "report": session.write_report}
        with self._export_lock, _capture_warnings() as warnings:
            if request.kind == "sort":
                session.sort_files(path, mode=request.mode)
            else:
                writers[request.kind](path)
        return {"path": str(path.absolute()), "warnings": warnings}

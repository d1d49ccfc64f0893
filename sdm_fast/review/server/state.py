"""The summary of a session that the page polls."""

import dataclasses
import threading
from typing import TYPE_CHECKING

from sdm_fast.report import overview
from sdm_fast.review.class_names import assign_keys
from sdm_fast.review.project import Settings
from sdm_fast.review.session import ReviewSession

if TYPE_CHECKING:
    from sdm_fast.review.learning.pool_model import PoolModel


class StateReporter:
    """Describes ``session``. ``revision`` increases whenever a tile may have changed."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._workspace = session.workspace
        self._lock = threading.Lock()
        self._revision = 0
        self._decisions: object = None
        self._counts: dict[str, object] = {}

    def _describe_progress(self) -> dict[str, object]:
        learner, worker = self._workspace.learner, self._session.worker
        feature_set = self._workspace.get_feature_set()
        error = worker and (worker.loading_error or worker.fitting_error)
        return {
            "processedCount": learner.loader.count_processed() if learner else 0,
            "totalCount": len(self._workspace.catalog),
            "hasEnoughFeatures": self._workspace.has_enough_features(),
            "isComplete": bool(feature_set and feature_set.is_complete),
            "hasBursts": bool(learner and learner.burst_ids is not None),
            "isFitting": bool(learner and feature_set and not learner.is_model_current()),
            "error": str(error) if error else None,
        }

    def _describe_overview(self, model: "PoolModel | None", settings: Settings) -> dict[str, object]:
        feature_set = self._workspace.get_feature_set()
        return {
            "metrics": overview.describe_metrics(model.get_estimates()) if model else [],
            "notes": model.format_notes() if model else [],
            "skipped": overview.describe_skipped_files(feature_set.skipped if feature_set else {}),
            "history": list(map(dataclasses.asdict, settings.history)),
        }

    def _describe_model(self, model: "PoolModel", settings: Settings) -> dict[str, object]:
        from sdm_fast.review.learning.history import has_history_plateaued  # The model has imported torch already.

        return {
            "keep": model.keep,
            "isKeepAutomatic": settings.keep is None,
            "hasThreshold": model.fit_result.threshold is not None,
            "estimate": model.get_estimates()["estimated_sorted_right"],
            "hasPlateaued": has_history_plateaued(settings.history),
        }

    def _get_default_outputs(self) -> dict[str, str]:
        directory = self._workspace.project.directory
        return {
            "sort": str(directory.parent / f"{directory.name.removesuffix('.review')}-sorted"),
            "model": str(directory / "model"),
            "table": str(directory / "scores.csv"),
            "report": str(directory / "report.html"),
        }

    def describe_state(self) -> dict[str, object]:
        with self._lock:
            # The progress is read first, so that a finished fit is never reported with older decisions.
            progress = self._describe_progress()
            model, decisions = self._workspace.get_predictions()
            if decisions is not self._decisions:
                self._decisions, self._counts = decisions, decisions.describe_counts()
                self._revision += 1
            revision, counts = self._revision, self._counts
        settings = self._workspace.project.get_state().settings
        return counts | {
            "title": self._workspace.pool.name,
            "revision": revision,
            "keys": list(assign_keys(decisions.classes, settings.keys).items()),
            "answerCount": self._workspace.editor.get_labels().answer_count,
            "progress": progress,
            "model": self._describe_model(model, settings) if model else None,
            "overview": self._describe_overview(model, settings),
            "labelsPath": str(self._workspace.project.labels_path),
            "outputs": self._get_default_outputs(),
        }

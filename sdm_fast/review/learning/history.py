"""Record how the estimate and the predictions move with the number of answers."""

import contextlib
from collections.abc import Sequence

import numpy as np

from sdm_fast.openset.learning_curve import LearningPoint, has_plateaued
from sdm_fast.review.image_labels import ImageLabels
from sdm_fast.review.learning.pool_model import PoolModel
from sdm_fast.review.project import HistoryPoint, Project
from sdm_fast.utils.labels import OUTLIER_LABEL

_MAX_POINT_COUNT = 400


def has_history_plateaued(history: Sequence[HistoryPoint]) -> bool:
    return has_plateaued([LearningPoint(row.answer_count, row.accuracy, row.changed_fraction) for row in history])


class HistoryRecorder:
    """Stores one point for each answer count that was fitted on the complete features."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._previous_names: np.ndarray | None = None

    def record_fit(self, model: PoolModel, labels: ImageLabels) -> None:
        """Add a point, and drop those with more answers, which an undo has removed. The threshold is the best one."""
        if not model.feature_set.is_complete:
            return
        model = model.with_keep(None)
        names = np.array(model.examples.classes, object)[model.predictions.labels]
        names[model.compute_outlier_mask()] = OUTLIER_LABEL
        previous_names, self._previous_names = self._previous_names, names
        estimates = model.get_estimates()
        point = HistoryPoint(
            labels.answer_count,
            estimates["estimated_sorted_right"],
            1.0 if previous_names is None else float(np.mean(names != previous_names)),
            estimates["estimated_sorted_right_interval"],
        )
        with contextlib.suppress(OSError), self._project.edit() as draft:  # A full disk only costs this point.
            history = [row for row in draft.settings.history if row.answer_count <= point.answer_count]
            if not history or history[-1].answer_count < point.answer_count:
                history.append(point)
            if len(history) > _MAX_POINT_COUNT:
                del history[1 : len(history) // 2 : 2]
            draft.update_settings(history=history)

"""The final label of each image, and its JSON form for the front end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sdm_fast.utils.labels import OUTLIER_LABEL, OUTLIER_LABEL_ID

NO_LABEL_ID = -1  # The image has no prediction yet, or the user has rejected it.


def _round_finite(value: float) -> float | None:
    return round(float(value), 4) if math.isfinite(value) else None


@dataclass(frozen=True)
class Decisions:
    """The state of N images. The first ``pool_count`` are the pool; the others are labeled images outside it."""

    classes: Sequence[str]
    pool_count: int
    labels: np.ndarray  # (N) class indices, OUTLIER_LABEL_ID or NO_LABEL_ID
    confidence: np.ndarray  # (N) NaN without a prediction
    scores: np.ndarray  # (N) inlier scores; NaN without a prediction
    is_labeled: np.ndarray  # (N) whether the user gave the label
    cluster_ids: np.ndarray  # (N) from 1 for clustered outliers; otherwise 0
    centrality: np.ndarray  # (N)
    label_errors: Mapping[int, int] = field(default_factory=dict)  # image index -> predicted label
    rejected_classes: Mapping[int, str] = field(default_factory=dict)  # unlabeled image index -> a class it is not

    def get_class_name(self, label: int) -> str | None:
        """Return the name of the label ID ``label``, or None for ``NO_LABEL_ID``."""
        if label == NO_LABEL_ID:
            return None
        return OUTLIER_LABEL if label == OUTLIER_LABEL_ID else self.classes[label]

    @cached_property
    def pool_labels(self) -> np.ndarray:
        return self.labels[: self.pool_count]

    @cached_property
    def certainty(self) -> np.ndarray:
        """The (N) sort key of the confidence order: ``1 - score`` for an outlier, and otherwise the confidence."""
        # Many confidences round to 1, so the score breaks ties.
        inlier_certainty = self.confidence + self.scores.astype(float) * 1e-6
        return np.where(self.labels == OUTLIER_LABEL_ID, 1 - self.scores, inlier_certainty)

    @cached_property
    def cluster_sizes(self) -> np.ndarray:
        """The number of images with each cluster ID."""
        return np.bincount(self.cluster_ids, minlength=1)

    def describe_image(self, index: int, name: str) -> dict[str, object]:
        """Return the tile of the image at ``index``, which is displayed as ``name``."""
        predicted_label = self.label_errors.get(index)
        return {
            "image": index,
            "name": name,
            "label": self.get_class_name(int(self.labels[index])),
            "isLabeled": bool(self.is_labeled[index]),
            "confidence": _round_finite(self.confidence[index]),
            "score": _round_finite(self.scores[index]),
            "group": int(self.cluster_ids[index]),
            "groupSize": int(self.cluster_sizes[self.cluster_ids[index]]),
            "suspectedAs": None if predicted_label is None else self.get_class_name(predicted_label),
            "rejectedClass": self.rejected_classes.get(index),
        }

    def describe_counts(self) -> dict[str, object]:
        """Return the sidebar's data: the size of each class and of each other view."""
        class_count = len(self.classes)
        counts = np.bincount(self.pool_labels[self.pool_labels >= 0], minlength=class_count).tolist()
        user_labels = self.labels[self.is_labeled]
        labeled_counts = np.bincount(user_labels[user_labels >= 0], minlength=class_count).tolist()
        rows = zip(self.classes, counts, labeled_counts)
        return {
            "classes": [{"name": name, "count": count, "labeledCount": labeled} for name, count, labeled in rows],
            "counts": {
                "all": self.pool_count,
                "outliers": int(np.count_nonzero(self.pool_labels == OUTLIER_LABEL_ID)),
                "groups": int(np.count_nonzero(self.cluster_sizes[1:])),
                "labeled": len(user_labels),
                "errors": len(self.label_errors),
                "rejected": len(self.rejected_classes),
            },
        }

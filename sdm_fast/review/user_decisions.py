"""Let the user's labels and rejections override the predictions."""

import dataclasses

import numpy as np

from sdm_fast.report.decisions import NO_LABEL_ID, Decisions
from sdm_fast.review.image_labels import ImageLabels


def create_empty_decisions(labels: ImageLabels, pool_count: int) -> Decisions:
    """Return decisions without any prediction, for the images of ``labels``."""
    count = len(labels.labels)
    return Decisions(
        classes=labels.classes,
        pool_count=pool_count,
        labels=np.full(count, NO_LABEL_ID, np.int32),
        confidence=np.full(count, np.nan, np.float32),
        scores=np.full(count, np.nan, np.float32),
        is_labeled=labels.labels != NO_LABEL_ID,
        cluster_ids=np.zeros(count, np.int32),
        centrality=np.zeros(count, np.float32),
    )


def apply_user_labels(decisions: Decisions, labels: ImageLabels) -> Decisions:
    """Overwrite the arrays of ``decisions``. An image whose predicted class was rejected gets ``NO_LABEL_ID``."""
    for index, name in labels.rejected_classes.items():
        if decisions.get_class_name(int(decisions.labels[index])) == name:
            decisions.labels[index] = NO_LABEL_ID
    decisions.labels[decisions.is_labeled] = labels.labels[decisions.is_labeled]
    decisions.cluster_ids[decisions.is_labeled] = 0
    return dataclasses.replace(decisions, rejected_classes=labels.rejected_classes)

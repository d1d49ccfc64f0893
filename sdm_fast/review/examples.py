"""Collect the labeled feature vectors that a fit or a query selection learns from."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sdm_fast.data.labels.encoding import encode_labels
from sdm_fast.data.labels.project_table import NO_GROUP_ID
from sdm_fast.report.decisions import NO_LABEL_ID
from sdm_fast.review.feature_set import FeatureSet
from sdm_fast.review.image_labels import ImageLabels
from sdm_fast.utils.labels import OUTLIER_LABEL, OUTLIER_LABEL_ID

NO_IMAGE_INDEX = -1


class Examples(NamedTuple):
    """E labeled samples: the seeds of a saved model, followed by the user's labels."""

    classes: list[str]  # sorted; each has a sample
    labels: np.ndarray  # (E) class indices, or OUTLIER_LABEL_ID
    features: np.ndarray  # (E, feature_dim)
    group_ids: np.ndarray  # (E)
    image_indices: np.ndarray  # (E) into the catalog; NO_IMAGE_INDEX for a seed

    def get_label_name(self, label: int) -> str | None:
        """Return the name of ``label``, or None for ``NO_LABEL_ID``."""
        if label == NO_LABEL_ID:
            return None
        return OUTLIER_LABEL if label == OUTLIER_LABEL_ID else self.classes[label]

    def has_same_labels(self, other: "Examples") -> bool:
        pairs = zip(
            (self.labels, self.group_ids, self.image_indices), (other.labels, other.group_ids, other.image_indices)
        )
        return self.classes == other.classes and all(np.array_equal(*pair) for pair in pairs)


def collect_examples(labels: ImageLabels, feature_set: FeatureSet, model_classes: Mapping[str, str]) -> Examples:
    """Return the labeled images that have features. ``model_classes`` renames the classes of the seeds."""
    has_features = feature_set.rows[labels.example_indices] >= 0
    indices = labels.example_indices[has_features]
    names = [OUTLIER_LABEL if label == OUTLIER_LABEL_ID else labels.classes[label] for label in labels.labels[indices]]
    features = np.asarray(feature_set.features[feature_set.rows[indices]])
    group_ids = labels.group_ids[has_features]
    if seeds := feature_set.seeds:
        rows = np.arange(len(seeds.names))
        if seeds.image_indices is not None:  # The user's answer replaces a pseudo-label.
            is_rejected = np.isin(seeds.image_indices, list(labels.rejected_classes))
            rows = rows[(labels.labels[seeds.image_indices] == NO_LABEL_ID) & ~is_rejected]
        names = [model_classes.get(seeds.names[row], seeds.names[row]) for row in rows] + names
        features = np.concatenate([seeds.features[rows], features])
        group_ids = np.pad(group_ids, (len(rows), 0), constant_values=NO_GROUP_ID)
        indices = np.pad(indices, (len(rows), 0), constant_values=NO_IMAGE_INDEX)
    encoded_labels, classes = encode_labels(names)
    return Examples(classes, encoded_labels, features, group_ids, indices)

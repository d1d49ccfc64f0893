"""Select and order the images of a view, which is what the front end's grid displays."""

from typing import Literal

import numpy as np

from sdm_fast.report.decisions import Decisions
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

Order = Literal["confident", "uncertain", "name"]


def sort_images(decisions: Decisions, indices: np.ndarray, order: Order) -> np.ndarray:
    """Order the ascending ``indices``. In both confidence orders, labeled images follow the predicted ones."""
    if order == "name":
        return indices
    keys = decisions.certainty[indices] * (1 if order == "uncertain" else -1)
    keys[decisions.is_labeled[indices]] = np.inf
    return indices[np.argsort(keys, kind="stable")]


def select_by_label(decisions: Decisions, label: int) -> np.ndarray:
    """Return the pool images whose final label is the class index or ``OUTLIER_LABEL_ID`` ``label``."""
    return np.flatnonzero(decisions.pool_labels == label)


def select_outliers(decisions: Decisions) -> np.ndarray:
    return select_by_label(decisions, OUTLIER_LABEL_ID)


def select_predicted_inliers(decisions: Decisions) -> np.ndarray:
    """Return the pool images that have a predicted class and no label from the user."""
    return np.flatnonzero((decisions.pool_labels >= 0) & ~decisions.is_labeled[: decisions.pool_count])


def split_clusters(decisions: Decisions) -> list[np.ndarray]:
    """Return the members of each outlier cluster by descending centrality, in the order of the cluster IDs."""
    indices = np.flatnonzero(decisions.cluster_ids)
    indices = indices[np.lexsort((-decisions.centrality[indices], decisions.cluster_ids[indices]))]
    _, offsets = np.unique(decisions.cluster_ids[indices], return_index=True)
    return np.split(indices, offsets[1:]) if len(indices) else []

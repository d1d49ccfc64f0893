"""The suggestions, outlier clusters and label errors that a report displays."""

from typing import NamedTuple

import numpy as np

from sdm_fast.data.datasets import ImageDataset
from sdm_fast.report.predictions import ImageFiles


class LabelErrors(NamedTuple):
    """E labeled images whose labels are probably wrong, the most probable error first."""

    images: ImageDataset | ImageFiles  # all labeled images
    indices: np.ndarray  # (E) into `images`
    given_labels: np.ndarray  # (E) class indices, or OUTLIER_LABEL_ID
    predicted_labels: np.ndarray  # (E) class indices, or OUTLIER_LABEL_ID


class ReviewData(NamedTuple):
    """The items to review in a pool of M images."""

    suggested_indices: np.ndarray  # (K) into the pool, the most informative first
    cluster_ids: np.ndarray  # (M) from 1 for outliers, the likeliest new class first; otherwise 0
    centrality: np.ndarray  # (M) higher for an image that is closer to its cluster's centroid
    is_labeled: np.ndarray  # (M) whether the user has already labeled the image
    label_errors: LabelErrors | None

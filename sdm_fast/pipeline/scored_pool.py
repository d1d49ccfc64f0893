"""A pool with a model's predictions, and the samples of it that the user should review."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from sdm_fast.openset import FitResult, OpenSetPredictions, ReviewItems, build_review
from sdm_fast.pipeline.dataset import UserLabels
from sdm_fast.pipeline.provenance import get_base_directory
from sdm_fast.report.predictions import Predictions
from sdm_fast.report.review_data import LabelErrors, ReviewData


@dataclass(frozen=True)
class PoolReview:
    """What the user has labeled, and what they should label or check next."""

    user_labels: UserLabels
    is_labeled: np.ndarray  # (M) True if the pool sample, or a duplicate of it, is in `user_labels`
    items: ReviewItems


@dataclass(frozen=True)
class ScoredPool:
    """The predictions for M samples."""

    predictions: Predictions
    classes: list[str]  # empty if the labeled samples have no classes
    threshold: float | None
    is_certain_outlier: np.ndarray | None = None  # (M) True for a sample that is flagged even without a threshold
    review: PoolReview | None = None
    is_rejected: np.ndarray | None = None  # (M) True if the user has rejected the predicted class

    def __len__(self) -> int:
        return len(self.predictions.scores)

    @property
    def sample_ids(self) -> np.ndarray:
        """The (M) paths of the images, or the row indices of the embeddings."""
        images = self.predictions.images
        return np.arange(len(self)) if images is None else images.paths

    def compute_outlier_flags(self) -> np.ndarray:
        """Return (M) flags, True for an outlier. Without a threshold, all but the certain outliers are None."""
        is_certain_outlier = np.zeros(len(self), bool) if self.is_certain_outlier is None else self.is_certain_outlier
        if self.threshold is None:
            return np.where(is_certain_outlier, True, np.array(None))
        return is_certain_outlier | (self.predictions.scores.astype(float) < self.threshold)

    def count_flagged(self) -> int | None:
        """Return the number of samples below the threshold, or None if there is no threshold."""
        return None if self.threshold is None else int(self.compute_outlier_flags().sum())

    def get_shareable_base_directory(self, table_path: Path) -> str | None:
        """Return the directory that the paths in a table start at, relative to the table's own directory.

        The result is None if it would name a directory, and "." if all paths are absolute.
        """
        images = self.predictions.images
        if images is None or all(map(os.path.isabs, images.paths)):
            return os.curdir
        base_directory = get_base_directory(table_path)
        return base_directory if set(Path(base_directory).parts) <= {os.pardir} else None


def review_pool(
    pool: ScoredPool,
    pool_features: np.ndarray,
    is_labeled: np.ndarray,
    user_labels: UserLabels,
    labeled_features: np.ndarray,
    suggestion_count: int,
    device: torch.device,
    fit_result: FitResult | None = None,
) -> ScoredPool:
    """Return ``pool`` with label suggestions, outlier clusters and likely label errors.

    Args:
        pool: the predictions of any model.
        pool_features: (M, feature_dim) features of the pool.
        is_labeled: (M) mask of the pool samples that the user has labeled.
        user_labels: the N labeled samples.
        labeled_features: their (N, feature_dim) features.
        suggestion_count: the maximum number of samples to suggest for labeling.
        device: where to fit an open-set head if ``fit_result`` is None.
        fit_result: the head that was fitted on the same features, if there is one.
    """
    scored = pool.predictions
    predictions = OpenSetPredictions(scored.labels, scored.confidence, scored.scores, is_labeled)
    items = build_review(
        labeled_features,
        user_labels.labels,
        pool_features,
        predictions,
        pool.threshold,
        suggestion_count,
        device,
        fit_result,
    )
    return dataclasses.replace(pool, review=PoolReview(user_labels, is_labeled, items))


def build_review_data(review: PoolReview) -> ReviewData:
    """Collect what a report displays of ``review``."""
    items = review.items
    label_errors = None
    if review.user_labels.images:
        indices = items.label_error_indices
        given_labels = review.user_labels.labels[indices]
        label_errors = LabelErrors(review.user_labels.images, indices, given_labels, items.label_error_predictions)
    return ReviewData(items.suggested_indices, items.cluster_ids, items.centrality, review.is_labeled, label_errors)

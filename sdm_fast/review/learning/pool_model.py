"""Fit the open-set head on a session's labels, and apply it to the pool."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from sdm_fast.config.options import DEFAULT_KEEP
from sdm_fast.openset import (
    FitResult,
    OpenSetPredictions,
    ReviewItems,
    build_review,
    fit_open_set_head,
    predict_batches,
)
from sdm_fast.pipeline.open_set_model import get_estimates
from sdm_fast.report.decisions import NO_LABEL_ID, Decisions
from sdm_fast.review.examples import NO_IMAGE_INDEX, Examples
from sdm_fast.review.feature_set import FeatureSet
from sdm_fast.review.image_labels import ImageLabels
from sdm_fast.review.user_decisions import apply_user_labels, create_empty_decisions
from sdm_fast.runs.metrics import Estimates, format_missing_estimates
from sdm_fast.utils.labels import OUTLIER_LABEL_ID


@dataclass(frozen=True)
class PoolModel:
    """A fitted head, and its outputs for the M pool rows of ``feature_set``."""

    feature_set: FeatureSet
    examples: Examples
    fit_result: FitResult  # at `keep`
    keep: float
    best_keep: float  # the value with the best estimate
    predictions: OpenSetPredictions
    items: ReviewItems | None = None  # None until `review_pool`; may be of an earlier threshold
    reviewed_keep: float | None = None  # the value that `items` belongs to

    @classmethod
    def fit(cls, feature_set: FeatureSet, examples: Examples, device: torch.device) -> Self:
        pool = feature_set.pool_features
        fit_result = fit_open_set_head(
            examples.features, examples.labels, pool, DEFAULT_KEEP, device, group_ids=examples.group_ids
        )
        keep = fit_result.find_best_recall()
        return cls(
            feature_set, examples, fit_result.with_recall(keep), keep, keep, predict_batches(fit_result.head, pool)
        )

    def with_keep(self, keep: float | None) -> Self:
        """Move the threshold to the inlier recall ``keep``, or to ``best_keep`` for None. This is quick."""
        keep = self.best_keep if keep is None else keep
        if keep == self.keep:
            return self
        return dataclasses.replace(self, fit_result=self.fit_result.with_recall(keep), keep=keep)

    def review_pool(self) -> Self:
        """Cluster the outliers at the current threshold, and find the label errors."""
        if self.reviewed_keep == self.keep:
            return self
        examples, result = self.examples, self.fit_result
        pool = self.feature_set.pool_features
        items = build_review(
            examples.features, examples.labels, pool, self.predictions, result.threshold, 0, result.head.device, result
        )
        return dataclasses.replace(self, items=items, reviewed_keep=self.keep)

    @property
    def uses_pseudo_labels(self) -> bool:
        seeds = self.feature_set.seeds
        return seeds is not None and seeds.image_indices is not None

    def get_reportable_result(self) -> FitResult:
        """Return ``fit_result``, without estimates if they would measure a model's agreement with its pseudo-labels."""
        if self.uses_pseudo_labels:
            return self.fit_result._replace(accuracy=None, outlier_fraction=None, open_set_accuracy=None)
        return self.fit_result

    def get_estimates(self) -> Estimates:
        return get_estimates(self.get_reportable_result())

    def compute_outlier_mask(self) -> np.ndarray:
        """Return the (M) mask of the scores below the threshold. A score of 0 is an outlier even without one."""
        scores = self.predictions.scores
        return (scores == 0) | (scores.astype(float) < (self.fit_result.threshold or 0))

    def format_notes(self) -> list[str]:
        """Return the fit's warnings, and why an estimate is missing."""
        estimates = self.get_estimates()
        if self.uses_pseudo_labels:
            return ["There are no estimates for a model that was saved without its examples. Use the spot check."]
        return [*estimates["warnings"], *format_missing_estimates(estimates)]

    def _map_classes(self, labels: ImageLabels) -> np.ndarray:
        """Return the current index of each fitted class. One that was renamed since is found through its examples."""
        indices_by_name = {name: index for index, name in enumerate(labels.classes)}
        mapping = np.array([indices_by_name.get(name, NO_LABEL_ID) for name in self.examples.classes])
        for label in np.flatnonzero(mapping == NO_LABEL_ID):
            members = self.examples.image_indices[self.examples.labels == label]
            current_labels, counts = np.unique(labels.labels[members[members != NO_IMAGE_INDEX]], return_counts=True)
            if len(counts):
                mapping[label] = current_labels[counts.argmax()]
        return mapping

    def _find_label_errors(self, labels: ImageLabels, class_mapping: np.ndarray) -> dict[int, int]:
        """Return the label errors that the user has neither confirmed nor edited since the fit."""
        errors = {}
        if self.items is not None:
            for row, predicted_label in zip(self.items.label_error_indices, self.items.label_error_predictions):
                index = int(self.examples.image_indices[row])
                given, predicted = class_mapping[[self.examples.labels[row], predicted_label]].tolist()
                is_open = index != NO_IMAGE_INDEX and index not in labels.confirmed_indices
                if is_open and given == labels.labels[index] != NO_LABEL_ID and predicted not in (given, NO_LABEL_ID):
                    errors[index] = predicted
        return errors

    def build_decisions(self, labels: ImageLabels, pool_count: int) -> Decisions:
        """Combine the predictions with ``labels``, which may be newer than the fit."""
        decisions = create_empty_decisions(labels, pool_count)
        indices = self.feature_set.pool_indices
        is_outlier = self.compute_outlier_mask()
        class_mapping = self._map_classes(labels)
        decisions.labels[indices] = np.where(is_outlier, OUTLIER_LABEL_ID, class_mapping[self.predictions.labels])
        decisions.scores[indices] = self.predictions.scores
        decisions.confidence[indices] = self.predictions.confidence
        if self.items is not None:
            decisions.cluster_ids[indices] = np.where(is_outlier, self.items.cluster_ids, 0)
            decisions.centrality[indices] = self.items.centrality
        decisions = dataclasses.replace(decisions, label_errors=self._find_label_errors(labels, class_mapping))
        return apply_user_labels(decisions, labels)

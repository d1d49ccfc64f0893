"""The result of fitting an ``OpenSetHead``, whose threshold can be changed without fitting again."""

from typing import NamedTuple

import numpy as np
import torch

from sdm_fast.errors import InputError
from sdm_fast.openset import calibration, estimation, queried_labels
from sdm_fast.openset.estimation import Estimate
from sdm_fast.openset.head import OpenSetHead
from sdm_fast.openset.queried_labels import PoolCoverage
from sdm_fast.openset.threshold import Threshold, compute_threshold
from sdm_fast.openset.validation import ValidationData

MIN_THRESHOLD = 1e-30  # flags only the samples with a score of exactly 0, such as the labeled outliers
CANDIDATE_RECALLS = (0.95, 0.9, 0.98, 1.0)  # The first is selected if there is no estimate.


class OutOfFoldPredictions(NamedTuple):
    """Predictions for each labeled sample by a head that saw neither its label nor those of its near-duplicates.

    Near-duplicates share the prediction for their representative. The values are NaN for a sample whose label is -1 or
    ``OUTLIER_LABEL_ID``, or is overridden by a later duplicate with ``OUTLIER_LABEL_ID``.
    """

    probabilities: np.ndarray  # (N, C); the only sample of a class has probability 0 for that class
    scores: np.ndarray  # (N)


class FitResult(NamedTuple):
    """The result of ``fit_open_set_head``. An estimate is None if the labels or the pool samples are too few for it."""

    head: OpenSetHead
    threshold: float | None  # A sample with a lower score is an outlier. None unless a class has two distinct labels.
    accuracy: Estimate | None  # on the pool's inliers; None with one class
    outlier_fraction: Estimate | None  # of the pool's unlabeled samples, each duplicate counted
    out_of_fold: OutOfFoldPredictions
    open_set_accuracy: Estimate | None = None  # the fraction of those samples that is sorted correctly
    expected_recall: float | None = None  # of the threshold: the target recall, or n / (n + 1) with only n labels
    warnings: tuple[str, ...] = ()
    validation: ValidationData | None = None  # from which the threshold and the estimates are derived
    coverage: PoolCoverage | None = None  # only for labels that answer queries

    def with_recall(self, target_recall: float) -> "FitResult":
        """Return the result with the threshold and the estimates for ``target_recall``."""
        check_recall(target_recall)
        validation, coverage = self.validation, self.coverage
        assert validation is not None
        open_set_accuracy = None
        threshold: Threshold | None
        if coverage:
            threshold = queried_labels.compute_threshold(validation, coverage, target_recall)
            accuracy = queried_labels.estimate_accuracy(validation, coverage)
            outlier_fraction = queried_labels.estimate_outlier_fraction(coverage) if accuracy else None
            if accuracy:
                open_set_accuracy = queried_labels.estimate_open_set_accuracy(validation, coverage, threshold, accuracy)
        else:
            threshold = compute_threshold(validation, target_recall)
            accuracy = estimation.estimate_accuracy(validation)
            outlier_fraction = estimation.estimate_outlier_fraction(validation)
            if threshold and accuracy and outlier_fraction:
                open_set_accuracy = estimation.estimate_open_set_accuracy(
                    validation, threshold, accuracy, outlier_fraction
                )
        return self._replace(
            threshold=_convert_threshold(threshold) if threshold else None,
            accuracy=accuracy if self.head.class_count > 1 else None,
            outlier_fraction=outlier_fraction,
            open_set_accuracy=open_set_accuracy,
            expected_recall=threshold.expected_recall if threshold else None,
        )

    def find_best_recall(self) -> float:
        """Return the target recall that is expected to sort the most samples right."""
        if self.coverage:
            return queried_labels.find_best_recall(self.coverage)
        estimates = [self.with_recall(recall).open_set_accuracy for recall in CANDIDATE_RECALLS]
        return CANDIDATE_RECALLS[int(np.argmax([estimate.value if estimate else 0 for estimate in estimates]))]


def check_recall(target_recall: float) -> None:
    """Raise ``InputError`` unless ``target_recall`` is in (0, 1]."""
    if not 0 < target_recall <= 1:
        raise InputError(f"keep (the target inlier recall) must be above 0 and at most 1, got {target_recall}")


def _convert_threshold(threshold: Threshold) -> float:
    """Return the threshold as an inlier score, computed in float32 as the scores are."""
    return max(float(calibration.convert_z_scores(torch.tensor(threshold.z_score, dtype=torch.float32))), MIN_THRESHOLD)

"""Compute the z-score below which a sample is flagged as an outlier."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sdm_fast.openset.validation import ValidationData

MIN_LABELED_SAMPLES = 2
FAR_OUTLIER_RECALL = 0.9  # A far outlier scores below the threshold with this inlier recall.
FAR_OUTLIER_RANGE = (0.03, 0.12)  # the far-outlier fractions between which outliers go from rare to frequent
MIN_POOL_SAMPLES = 40  # for the pool's own quantiles to be used
BULK_QUANTILE = 0.2  # Rare outliers hardly move the pool's quantiles from this one upward.


class Threshold(NamedTuple):
    z_score: float
    expected_recall: float  # the target recall, or less if the labeled samples are too few for it


def estimate_frequent_outlier_weight(validation: ValidationData) -> float:
    """Return 0 if the pool's outliers are rare and 1 if they are frequent, which is assumed without evidence.

    The fraction that scores below nearly all inliers misses many outliers, but is precise if there are none.
    """
    if len(validation.pool_scores) == 0:
        return 0.0
    if len(validation.scores) < MIN_LABELED_SAMPLES:
        return 1.0
    recall = min(FAR_OUTLIER_RECALL, len(validation.scores) / (len(validation.scores) + 1))
    accepted_fraction = np.mean(validation.pool_scores >= validation.get_inlier_quantile(1 - recall))
    return get_frequent_outlier_weight(float(1 - accepted_fraction / recall))


def get_frequent_outlier_weight(far_outlier_fraction: float) -> float:
    return float(np.interp(far_outlier_fraction, FAR_OUTLIER_RANGE, (0, 1)))


def compute_threshold(validation: ValidationData, target_recall: float) -> Threshold | None:
    """Return the threshold that accepts a fraction ``target_recall`` of the pool's inliers, if there is one."""
    if target_recall == 1:
        return Threshold(-math.inf, 1.0)
    sample_count = len(validation.scores)
    if sample_count < MIN_LABELED_SAMPLES:
        return None
    # A new inlier outscores the lowest of n with probability n / (n + 1).
    recall = min(target_recall, sample_count / (sample_count + 1))
    z_score = validation.get_inlier_quantile(1 - recall)
    pool_scores = validation.pool_scores
    if len(pool_scores) >= MIN_POOL_SAMPLES:
        # Flagging this fraction of the pool reaches the recall even if the pool has no outliers.
        floor = float(np.quantile(pool_scores, 1 - recall))
        z_score = max(z_score, floor, _compute_hard_label_floor(validation, recall))
        # With rare outliers the pool is a second, much larger sample of the inliers, and gets half of the weight.
        pool_z_score = max(floor, _extrapolate_quantile(pool_scores, 1 - recall))
        z_score += (1 - validation.frequent_outlier_weight) / 2 * (pool_z_score - z_score)
    return Threshold(z_score, recall)


def _compute_hard_label_floor(validation: ValidationData, recall: float) -> float:
    """Return a threshold that reaches ``recall`` even if every pool sample above the lowest label is an inlier.

    Active learning selects samples that are far from the other labels. Out of fold they score lower than the pool's
    inliers, so their own quantile would exceed ``recall``. A fraction 1 / (n + 1) of the inliers is below all n labels.
    """
    candidate_scores = np.sort(validation.pool_scores[validation.pool_scores >= validation.scores.min()])
    rejected_fraction = 1 - recall - 1 / (len(validation.scores) + 1)
    rejected_count = math.floor(rejected_fraction * (len(candidate_scores) + 1))
    return float(candidate_scores[rejected_count - 1]) if rejected_count > 0 else -math.inf


def _extrapolate_quantile(scores: np.ndarray, probability: float) -> float:
    """Return a quantile of the normal distribution that has the median and the ``BULK_QUANTILE`` of ``scores``."""
    bulk, median = np.quantile(scores, [BULK_QUANTILE, 0.5])
    return float(median + (bulk - median) * NormalDist().inv_cdf(probability) / NormalDist().inv_cdf(BULK_QUANTILE))

"""The threshold and the estimates for labels that answer the queries of a ``QuerySelector``.

Such labels are no sample of the pool. Each was selected because it was far from the others, so out of fold it looks
like an outlier, and the labels' own scores say little about those of the pool's inliers. But together they cover the
pool, so the outliers can be counted directly: they resemble a labeled outlier, or they are far from every label.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sdm_fast.openset.estimation import MIN_ESTIMATION_SAMPLES, Estimate, compute_wilson_interval
from sdm_fast.openset.linear_head import HeadOutputs, OodFeatures
from sdm_fast.openset.threshold import Threshold
from sdm_fast.openset.validation import ValidationData

MIN_GROUP_FRACTION = 0.2  # of the answers. Only queries produce groups.
MIN_COVERING_GROUP_FRACTION = 0.1  # One group per class also covers the pool, however many other labels there are.
MIN_CONFIDENCE_GAP = 0.1  # between the pool and the out-of-fold labels; it is about 0 for random labels

MIN_OUTLIER_SIMILARITY = 0.5
# A sample is far from every label if little label mass diffuses to it and no labeled node is similar. Either test
# alone also finds the members of a large class with few labels.
MAX_LABEL_DENSITY = 0.36  # relative to a uniform distribution
MAX_LABEL_SIMILARITY = 0.7  # cosine, between smoothed features
DETECTION_RATE = 0.8  # the fraction of the unlabeled classes' samples that pass both tests

OUT_OF_FOLD_WEIGHT = 0.25  # of the out-of-fold calibration error, as a correction of the pool's mean confidence
MISORDERED_FRACTION = 0.12  # of the outliers, which score above the lowest inliers
UNSEEN_CLASS_WEIGHT = 0.2  # of the squared Good-Turing estimate, because queries seek new classes
MIN_OUTLIER_FRACTION = 0.02  # Below this, a threshold flags more inliers than outliers.
BEST_RECALL = 0.99


class PoolCoverage(NamedTuple):
    """What queried labels show about the pool."""

    outlier_fraction: float  # that is evident
    singleton_fraction: float  # of the answers, which are the only ones of their class
    answer_count: int

    def compute_interval(self, proportion: float) -> Estimate:
        """Return ``proportion`` with a continuity-corrected 95% interval, in which each answer is one trial."""
        _, low, high = compute_wilson_interval(proportion, self.answer_count)
        return Estimate(proportion, max(0.0, low - 1 / self.answer_count), min(1.0, high + 1 / self.answer_count))


def is_pool_covered(labels: np.ndarray, group_count: int) -> bool:
    """Return whether queries have covered the pool, if ``group_count`` of the answers ``labels`` named a cluster."""
    return bool(group_count >= min(MIN_COVERING_GROUP_FRACTION * len(labels), labels.max() + 1))


def find_evident_outliers(outputs: HeadOutputs, label_similarity: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks (n) of the samples that resemble a labeled outlier, and of the others far from every label."""
    is_similar = outputs.outlier_similarity > MIN_OUTLIER_SIMILARITY
    label_density = outputs.ood_features[:, OodFeatures._fields.index("log_diffusion")].exp()
    is_far = (label_density < MAX_LABEL_DENSITY) & (label_similarity < MAX_LABEL_SIMILARITY) & ~is_similar
    return is_similar.cpu().numpy(), is_far.cpu().numpy()


def measure_coverage(
    validation: ValidationData, labels: np.ndarray, group_count: int, is_similar: np.ndarray, is_far: np.ndarray
) -> PoolCoverage | None:
    """Return the coverage, or None if the fitted ``labels`` look like a sample of the pool.

    ``group_count`` of the answers named a cluster. The masks are those of ``find_evident_outliers`` for the pool.
    """
    is_inlier = ~(is_similar | is_far)
    if not is_inlier.any():
        return None
    is_queried = group_count >= MIN_GROUP_FRACTION * len(labels)
    if not is_queried and len(validation.scores):
        labeled_confidence = np.average(validation.confidence, weights=validation.weights)
        is_queried = validation.pool_confidence[is_inlier].mean() - labeled_confidence >= MIN_CONFIDENCE_GAP
    if not is_queried:
        return None
    far_fraction = min(is_far.mean() / DETECTION_RATE, is_far.mean() + is_inlier.mean() / 4)
    singleton_fraction = np.sum(np.bincount(labels) == 1) / len(labels)
    return PoolCoverage(float(is_similar.mean() + far_fraction), float(singleton_fraction), len(labels))


def compute_threshold(validation: ValidationData, coverage: PoolCoverage, target_recall: float) -> Threshold:
    """Return the threshold that flags the evident outliers and a fraction ``1 - target_recall`` of the rest."""
    if target_recall == 1:
        return Threshold(-math.inf, 1.0)
    flagged_fraction = 1 - (1 - coverage.outlier_fraction) * target_recall
    return Threshold(float(np.quantile(validation.pool_scores, flagged_fraction)), target_recall)


def find_best_recall(coverage: PoolCoverage) -> float:
    return BEST_RECALL if coverage.outlier_fraction >= MIN_OUTLIER_FRACTION else 1.0


def estimate_accuracy(validation: ValidationData, coverage: PoolCoverage) -> Estimate | None:
    """Estimate the accuracy on the pool's inliers from their confidence, which is calibrated out of fold."""
    if len(validation.scores) < MIN_ESTIMATION_SAMPLES:
        return None
    is_accepted = validation.pool_scores >= np.quantile(validation.pool_scores, coverage.outlier_fraction)
    calibration_error = validation.is_correct.mean() - validation.confidence.mean()
    accuracy = validation.pool_confidence[is_accepted].mean() + OUT_OF_FOLD_WEIGHT * min(0, calibration_error)
    return coverage.compute_interval(max(0.0, float(accuracy)))


def estimate_outlier_fraction(coverage: PoolCoverage) -> Estimate:
    """Estimate the fraction of the pool that is of no labeled class, including the classes not yet found."""
    evident_fraction = coverage.outlier_fraction
    unseen_fraction = UNSEEN_CLASS_WEIGHT * coverage.singleton_fraction**2
    interval = coverage.compute_interval(max(evident_fraction, unseen_fraction))
    return interval._replace(low=min(interval.low, evident_fraction))


def estimate_open_set_accuracy(
    validation: ValidationData, coverage: PoolCoverage, threshold: Threshold, accuracy: Estimate
) -> Estimate:
    """Estimate the fraction of the pool that is either an accepted inlier with its class, or a flagged outlier."""
    outlier_fraction = estimate_outlier_fraction(coverage).value
    flagged_fraction = float(np.mean(validation.pool_scores < threshold.z_score))
    misordered_fraction = MISORDERED_FRACTION * min(coverage.outlier_fraction, 1 - coverage.outlier_fraction)
    flagged_outliers = min(flagged_fraction, coverage.outlier_fraction - misordered_fraction)
    accepted_inliers = max(0.0, 1 - flagged_fraction - (outlier_fraction - flagged_outliers))
    return coverage.compute_interval(flagged_outliers + accepted_inliers * accuracy.value)

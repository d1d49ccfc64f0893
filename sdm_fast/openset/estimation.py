"""Estimate the pool's accuracy, outlier fraction and open-set accuracy, each with a 95% interval."""

import math
from typing import NamedTuple

import numpy as np

from sdm_fast.openset.threshold import Threshold, compute_threshold
from sdm_fast.openset.validation import ValidationData

Z_95 = 1.96  # critical value of a two-sided 95% confidence interval
MAX_INFORMATIVE_WIDTH = 0.45
MIN_ESTIMATION_SAMPLES = 5  # With fewer out-of-fold samples, nothing is estimated.

CONFIDENCE_RECALL = 0.95  # The pool's mean confidence is taken above the threshold with this inlier recall.
ACCURACY_CONFIDENCE_SLOPE = 0.75  # Below 1, because some predictions are wrong at any confidence.
POOL_CONFIDENCE_WEIGHT = 0.6

# The outlier fraction is estimated at the thresholds with these inlier recalls. A high threshold admits few outliers
# (low bias), but few out-of-fold samples determine it (high variance); for a low threshold it is the reverse.
ESTIMATION_RECALLS = (0.4, 0.6, 0.8)
SAMPLING_ERROR = 1.4  # the 95% relative error of the mean of those estimates, times the root of the sample size
# Of the samples that pass for inliers, the interval allows this multiple of the detected outlier fraction to be
# outliers too, and as many again as the features confuse among the known classes.
UNDETECTED_OUTLIER_RATIO = 0.5
LABEL_BIAS = 0.12  # the relative error in the inlier fraction from labels that score slightly above the pool's inliers
TYPICALITY_FRACTION_ERROR = 0.3  # Typical labels can inflate the outlier fraction by this much per standard deviation.


class Estimate(NamedTuple):
    """A proportion in [0, 1] and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_informative(self) -> bool:
        """Whether the interval is narrow enough for ``value`` to be reported."""
        return self.high - self.low <= MAX_INFORMATIVE_WIDTH


def estimate_accuracy(validation: ValidationData) -> Estimate | None:
    """Estimate the classification accuracy on the pool's inliers.

    The result is a weighted mean of the out-of-fold accuracy (unbiased, high variance) and the pool's mean confidence
    (low variance). Labeled samples can be harder or easier than the pool's, so the first term is corrected by the
    difference in mean confidence.
    """
    if len(validation.scores) == 0:
        return None
    accuracy = np.average(validation.is_correct, weights=validation.weights)
    is_accepted = validation.pool_scores >= validation.get_inlier_quantile(1 - CONFIDENCE_RECALL)
    if is_accepted.sum() >= min(len(validation.scores), 20):
        pool_confidence = validation.pool_confidence[is_accepted].mean()
        labeled_confidence = np.average(validation.confidence, weights=validation.weights)
        corrected = np.clip(accuracy + ACCURACY_CONFIDENCE_SLOPE * (pool_confidence - labeled_confidence), 0, 1)
        accuracy = corrected + POOL_CONFIDENCE_WEIGHT * (pool_confidence - corrected)
    # Typical labels say less about the pool's hard samples.
    trial_count = validation.effective_sample_size / (1 + validation.typicality)
    if is_accepted.any():
        trial_count = 1 / (
            1 / trial_count + 1 / is_accepted.sum()
        )  # The true accuracy is also a mean over few samples.
    interval = compute_wilson_interval(float(accuracy), trial_count)
    # The estimate is always below 1, so this continuity correction lets the interval contain a perfect accuracy.
    return interval._replace(high=min(1.0, interval.high + 0.5 / trial_count))


def estimate_outlier_fraction(validation: ValidationData) -> Estimate | None:
    """Estimate the fraction of the pool that is of no known class.

    Above a high threshold nearly all pool samples are inliers, and its recall says which fraction of all inliers they
    are. Outliers that score like typical inliers are undetectable, so poorly suited features give an underestimate.

    Actively selected labels are hard samples, which can bias the estimate down to 0. ``compute_threshold`` corrects
    for that bias and so gives a lower bound: if it accepts 95% of the inliers and 76% of the pool, then at least
    1 - 76 / 95 of the pool are outliers.
    """
    threshold = compute_threshold(validation, CONFIDENCE_RECALL)
    accuracy = estimate_accuracy(validation)
    has_samples = len(validation.scores) >= MIN_ESTIMATION_SAMPLES and len(validation.pool_scores) > 0
    if threshold is None or accuracy is None or not has_samples:
        return None

    def estimate_at(z_score: float, recall: float) -> float:
        return max(0.0, 1 - float(np.mean(validation.pool_scores >= z_score)) / recall)

    estimates = [estimate_at(validation.get_inlier_quantile(1 - recall), recall) for recall in ESTIMATION_RECALLS]
    lower_bound = estimate_at(*threshold)
    # Typical labels inflate the estimates at high thresholds the most, so they shift weight to the lower bound.
    value = lower_bound + max(0.0, float(np.mean(estimates)) - lower_bound) / (1 + validation.typicality)

    # The errors are relative to the inlier fraction, which is the quantity that is measured.
    sampling_error = SAMPLING_ERROR * math.sqrt(1 / validation.effective_sample_size + 1 / len(validation.pool_scores))
    undetected_fraction = UNDETECTED_OUTLIER_RATIO * value + (1 - accuracy.value)
    min_recall = compute_wilson_interval(threshold.expected_recall, validation.effective_sample_size).low
    low = min(value, max(value - (1 - value) * sampling_error, estimate_at(threshold.z_score, min_recall)))
    low -= (1 - value) * LABEL_BIAS + TYPICALITY_FRACTION_ERROR * validation.typicality
    high = value + (1 - value) * (sampling_error + undetected_fraction)
    return Estimate(value, max(0.0, low), min(1.0, high))


def estimate_open_set_accuracy(
    validation: ValidationData, threshold: Threshold, accuracy: Estimate, outlier_fraction: Estimate
) -> Estimate:
    """Estimate the fraction of the pool that is either an accepted inlier with its class, or a flagged outlier."""
    flagged_fraction = float(np.mean(validation.pool_scores < threshold.z_score))
    recall = compute_wilson_interval(threshold.expected_recall, validation.effective_sample_size)

    def compute_open_set_accuracy(inputs: list[float]) -> float:
        accuracy, outlier_fraction, recall = inputs
        inlier_fraction = 1 - outlier_fraction
        flagged_outliers = np.clip(flagged_fraction - inlier_fraction * (1 - recall), 0, outlier_fraction)
        accepted_inliers = inlier_fraction - (flagged_fraction - flagged_outliers)
        return float(flagged_outliers + accepted_inliers * accuracy)

    estimates = (accuracy, outlier_fraction, recall)
    values = [estimate.value for estimate in estimates]
    value = compute_open_set_accuracy(values)
    # Each input moves to either end of its interval in turn, and the losses add in quadrature. The gains add
    # linearly, because labels that understate one input understate the others too.
    changes = np.array(
        [
            [
                compute_open_set_accuracy([*values[:index], bound, *values[index + 1 :]]) - value
                for bound in estimate[1:]
            ]
            for index, estimate in enumerate(estimates)
        ]
    )
    lower_error = np.linalg.norm(changes.min(1).clip(max=0))
    upper_error = changes.max(1).clip(min=0).sum() + 0.5 / validation.effective_sample_size
    return Estimate(*(float(np.clip(value + error, 0, 1)) for error in (0, -lower_error, upper_error)))


def compute_wilson_interval(proportion: float, trial_count: float) -> Estimate:
    """Return the score interval of Wilson (1927), which remains valid at a ``proportion`` of 0 or 1."""
    correction = Z_95**2 / trial_count
    center = (proportion + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    low = float(np.clip(center - half_width, 0, proportion))
    high = float(np.clip(center + half_width, proportion, 1))
    return Estimate(proportion, low, high)

"""The out-of-fold predictions for the labeled samples, adjusted to represent the pool's inliers."""

import math
from typing import NamedTuple

import numpy as np

CLASS_COUNT_RECALL = 0.9  # The pool's classes are counted above the score that this fraction of the labels reaches.
UNIFORM_PRIOR_WEIGHT = 0.2  # Those counts miss low-scoring classes, which the threshold must also accept.
# Per standard deviation of typicality, the pool's inliers score this much lower than the labeled samples do out of
# fold, and have an additional component of variation of this standard deviation. Both are in z-scores.
TYPICALITY_SCORE_SHIFT = 0.3
TYPICALITY_SCORE_STD = 0.5


class ValidationData(NamedTuple):
    """Out-of-fold predictions for N labeled samples, and predictions for M uniformly sampled pool samples."""

    is_correct: np.ndarray  # (N)
    confidence: np.ndarray  # (N)
    scores: np.ndarray  # (N) z-scores
    weights: np.ndarray  # (N) importance weights that match the pool's class prior
    pool_confidence: np.ndarray  # (M)
    pool_scores: np.ndarray  # (M) z-scores
    typicality: float = 0.0  # the result of ``measure_typicality``
    frequent_outlier_weight: float = 0.0  # the result of ``estimate_frequent_outlier_weight``

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size: the number of unweighted samples whose mean has the same variance."""
        return float(self.weights.sum() ** 2 / np.square(self.weights).sum())

    def get_inlier_quantile(self, probability: float) -> float:
        """Return the z-score that an inlier falls below with ``probability``."""
        return compute_weighted_quantile(self.scores, self.weights, probability)


def build_validation_data(
    labels: np.ndarray,
    out_of_fold: tuple[np.ndarray, np.ndarray],
    pool: tuple[np.ndarray, np.ndarray],
    typicality: float,
) -> ValidationData:
    """Build it from the class probabilities and z-scores ``out_of_fold`` and ``pool``.

    The only sample of a class is left out, because out of fold it scores like an outlier.
    """
    class_sizes = np.bincount(labels)
    mask = class_sizes[labels] > 1
    probabilities, scores = (values[mask].astype(np.float64) for values in out_of_fold)
    if typicality and len(scores) and scores.std() > 0:
        gain = math.hypot(1, TYPICALITY_SCORE_STD * typicality / scores.std())
        scores = scores.mean() - TYPICALITY_SCORE_SHIFT * typicality + gain * (scores - scores.mean())
    min_score = np.quantile(scores, 1 - CLASS_COUNT_RECALL) if len(scores) else -np.inf
    class_counts = pool[0][pool[1] >= min_score].sum(0) + 1
    class_weights = (1 - UNIFORM_PRIOR_WEIGHT) * class_counts + UNIFORM_PRIOR_WEIGHT * class_counts.mean()
    return ValidationData(
        is_correct=probabilities.argmax(1) == labels[mask],
        confidence=probabilities.max(1),
        scores=scores,
        weights=(class_weights / class_sizes)[labels[mask]],
        pool_confidence=pool[0].max(1),
        pool_scores=pool[1].astype(np.float64),
        typicality=typicality,
    )


def compute_weighted_quantile(scores: np.ndarray, weights: np.ndarray, probability: float) -> float:
    """Return the score that a new sample falls below with ``probability``.

    With equal weights, a new sample falls below the i-th lowest of n scores with probability i / (n + 1).
    """
    order = np.argsort(scores)
    weights = weights[order] / weights.mean()
    ranks = weights.cumsum() - (weights - 1) / 2
    return float(np.interp(probability, ranks / (len(scores) + 1), scores[order]))

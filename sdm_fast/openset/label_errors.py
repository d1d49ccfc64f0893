"""Detect probable label errors from out-of-fold predictions."""

import numpy as np

from sdm_fast.openset.fit_result import OutOfFoldPredictions
from sdm_fast.openset.linear import EPSILON

MIN_ODDS = 5.0  # A label is reported if another class is more than this many times as probable.


def find_label_errors(out_of_fold: OutOfFoldPredictions, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the probable label errors, by descending odds, and their predicted classes."""
    indices = _find_last_duplicates(out_of_fold)
    # Out of fold, the only sample of a class is predicted by a head without that class, so it cannot be verified.
    unique_labels = labels[indices]
    class_sizes = np.bincount(unique_labels)[unique_labels]
    indices = indices[class_sizes > 1]
    probabilities = out_of_fold.probabilities[indices]
    odds = probabilities.max(1) / (out_of_fold.probabilities[indices, labels[indices]] + EPSILON)
    order = np.argsort(-odds, kind="stable")[: np.count_nonzero(odds > MIN_ODDS)]
    return indices[order], probabilities[order].argmax(1)


def _find_last_duplicates(out_of_fold: OutOfFoldPredictions) -> np.ndarray:
    """Return the index of the last sample in each set of near-duplicates, whose label is the effective one.

    Near-duplicates are identified by their identical out-of-fold predictions.
    """
    indices = np.flatnonzero(~np.isnan(out_of_fold.scores))[::-1]
    predictions = np.stack([out_of_fold.scores, out_of_fold.probabilities.max(1)], axis=1)
    _, first_occurrences = np.unique(predictions[indices], axis=0, return_index=True)
    return indices[first_occurrences]

"""Active learning: select the samples to label next, cluster the outliers and detect label errors."""

from typing import NamedTuple

import numpy as np
import torch

from sdm_fast.errors import InputError
from sdm_fast.openset.config import DEFAULT_CONFIG
from sdm_fast.openset.features import check_features, load_features
from sdm_fast.openset.fit_result import FitResult
from sdm_fast.openset.fitting import fit_open_set_head
from sdm_fast.openset.head import OpenSetPredictions
from sdm_fast.openset.label_errors import find_label_errors
from sdm_fast.openset.outlier_clusters import cluster_outliers
from sdm_fast.openset.query_selection import QuerySelector
from sdm_fast.openset.sampling import Subset, order_round_robin

PLACEHOLDER_RECALL = 0.5  # `build_review` never uses the threshold of a head that it fits itself.


class ReviewItems(NamedTuple):
    """The result of ``build_review`` for a pool of M samples."""

    suggested_indices: np.ndarray  # (at most suggestion_count) distinct unlabeled pool samples, most informative first
    cluster_ids: np.ndarray  # (M) 0 for an inlier; otherwise from 1, the likeliest new class first and noise last
    centrality: np.ndarray  # (M) cosine similarity to the cluster's centroid; 0 for an inlier
    label_error_indices: np.ndarray  # (E) labeled samples whose label is probably wrong, the most probable first
    label_error_predictions: np.ndarray  # (E) their out-of-fold predicted classes


def build_review(
    labeled: np.ndarray,
    labels: np.ndarray | None,
    pool: np.ndarray,
    predictions: OpenSetPredictions,
    threshold: float | None,
    suggestion_count: int,
    device: torch.device,
    fit_result: FitResult | None = None,
) -> ReviewItems:
    """Select the samples that a user should review. The quadratic steps run on subsets, so the cost is linear in M.

    Args:
        labeled: (N, d) features of the labeled samples, as for ``fit_open_set_head``.
        labels: (N) their class indices, as for ``fit_open_set_head``.
        pool: (M, d) features of the unlabeled samples. It may be memory-mapped or empty.
        predictions: for ``pool``, from an ``OpenSetHead`` or any other model. Only ``scores`` is read.
        threshold: a sample with a lower score is an outlier. With None, nothing is clustered.
        suggestion_count: the query budget, which is the maximum number of samples to suggest.
        device: the device on which to fit a head if ``fit_result`` is None.
        fit_result: the result of ``fit_open_set_head`` for the same arrays, which avoids a second fit.

    Returns:
        The suggested samples, the outlier clusters and the probable label errors.

    Raises:
        InputError: if ``suggestion_count`` is negative, ``predictions`` and ``pool`` differ in length, or
            ``fit_open_set_head`` would reject the arrays.

    Example:
        >>> from sdm_fast.openset import predict_batches
        >>> generator = np.random.default_rng(0)
        >>> pool = np.repeat(np.eye(3, 16), 40, axis=0) + generator.normal(scale=0.1, size=(120, 16))
        >>> labeled, labels = pool[:80:4], np.repeat([0, 1], 10)  # Samples 80 to 119 are of an unknown class.
        >>> device = torch.device("cpu")
        >>> result = fit_open_set_head(labeled, labels, pool, 0.9, device)
        >>> predictions = predict_batches(result.head, pool)
        >>> review = build_review(labeled, labels, pool, predictions, result.threshold, 1, device, result)
        >>> (review.suggested_indices >= 80).tolist()
        [True]
    """
    if suggestion_count < 0:
        raise InputError(f"suggestion_count (ask) must be at least 0, got {suggestion_count}")
    if len(predictions.scores) != len(pool):
        raise InputError(f"predictions has {len(predictions.scores)} samples, but pool has {len(pool)}")
    labels = np.zeros(len(labeled), np.int64) if labels is None else labels
    fit_result = fit_result or fit_open_set_head(labeled, labels, pool, PLACEHOLDER_RECALL, device)
    head = fit_result.head
    check_features("the pool", pool, head.feature_dim)
    is_outlier = np.zeros(len(pool), bool) if threshold is None else predictions.scores.astype(float) < threshold
    with torch.autocast(head.device.type, enabled=False):
        subset = _sample_labeled(labeled, labels, head.device)
        cluster_ids, centrality = cluster_outliers(
            head, subset.features, labels[subset.indices], pool, predictions.scores, is_outlier
        )
    queries = []
    if suggestion_count:
        selector = QuerySelector(pool, head.device, head.embedding)
        queries = selector.select_queries(labeled, labels, suggestion_count, max_cluster_size=1)
    suggested_indices = np.array([query.indices[0] for query in queries], np.int64)
    error_indices, error_predictions = find_label_errors(fit_result.out_of_fold, labels)
    return ReviewItems(suggested_indices, cluster_ids, centrality, error_indices, error_predictions)


def _sample_labeled(labeled: np.ndarray, labels: np.ndarray, device: torch.device) -> Subset:
    """Draw a class-balanced subset of the labeled samples, in which the outlier label counts as a class."""
    indices = np.flatnonzero(labels != -1)
    indices = indices[order_round_robin(labels[indices])[: DEFAULT_CONFIG.labeled_node_count]]
    return Subset(indices, load_features("the labeled array", labeled, indices, device))

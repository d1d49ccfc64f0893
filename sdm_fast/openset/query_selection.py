"""Select the images and clusters to label next, by greedy facility location weighted by uncertainty.

The selection uses its own classifier, a kernel ridge regression without cross-validation on a subset of the pool. It
therefore works without labels, and its time does not depend on the size of the pool.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.openset import label_groups, nodes
from sdm_fast.openset.config import DEFAULT_CONFIG
from sdm_fast.openset.coverage import maximize_coverage
from sdm_fast.openset.deduplication import create_duplicate_detector, find_kth_nearest
from sdm_fast.openset.features import BATCH_SIZE, check_features, load_features
from sdm_fast.openset.knn_embedding import KnnEmbedding, fit_knn_embedding
from sdm_fast.openset.knn_graph import build_knn_graph
from sdm_fast.openset.label_propagation import (
    compute_rbf_kernel,
    predict_kernel_ridge,
    smooth_features,
    smooth_in_class_metric,
)
from sdm_fast.openset.sampling import get_fixed_permutation, order_round_robin
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

NO_PREDICTION = -1
# The selection takes quadratic time, so the candidates are a subset of a reservoir, which is a subset of the pool.
BASE_CANDIDATES = 2048
CANDIDATES_PER_CLASS = 16
RESERVOIR_SIZE = 4096
MAX_LABELED_NODES = 1024
ASSUMED_CLASS_COUNT = 10  # for the size of a neighborhood, which must be chosen before there are labels
MAX_NEIGHBORS = 10

TEMPERATURE = 0.1  # of the softmax over the class scores, which are approximately in [0, 1]
# Uncertainty and the class metric carry no information about unknown classes. Exploration makes the weights more
# uniform, and shifts the similarity toward the unsupervised metric.
MIN_WEIGHT = 0.03  # of a candidate with an uncertainty of 0; the uncertainty, at most 1, is added to it
MIN_UNSUPERVISED_WEIGHT = 0.25
EXPLORED_COVERAGE = 0.6  # A node that is less similar to every labeled one may be of an unknown class.
EXPLORATION_SLOPE = 3.0  # per unit of the fraction of such nodes

MAX_CLUSTER_SIZE = 6  # Larger clusters contain more images of other classes, and add no accuracy.
MIN_CLUSTER_SIZE = 4
MIN_MEMBER_SIMILARITY = 0.85  # of the kernel between a cluster's center and a member
MAX_CLUSTER_COVERAGE = 0.9  # A center that is more similar to a labeled sample is near a class boundary.
MIN_INLIER_COVERAGE = 0.5  # A sample that is less similar to every labeled one is predicted to be an outlier.
UNSMOOTHED_WEIGHT = 0.3  # of the samples' own similarity, in the order of a cluster's members


class Query(NamedTuple):
    """One question for the user: an image to label, or a cluster to name."""

    indices: np.ndarray  # into the pool; the center of a cluster is first
    predicted_label: int  # a class index, OUTLIER_LABEL_ID, or NO_PREDICTION if there are no classes
    confidence: float  # the probability of that label, given that the sample has one of the labels


class _Reservoir(NamedTuple):
    """Pool samples without near-duplicates, in pseudorandom order."""

    indices: np.ndarray  # (n) into the pool
    fingerprints: Tensor  # (n, fingerprint dim)
    coordinates: Tensor  # (n, axes)
    squared_radius: Tensor  # () the squared fingerprint distance of near-duplicates


class _Model(NamedTuple):
    """The selection's view of n nodes, of which the last are labeled."""

    similarities: Tensor  # (n, n) kernel
    coverage: Tensor  # (n) the largest similarity to a labeled node
    weights: Tensor  # (n) in the facility location objective
    labels: np.ndarray  # (n) predicted
    confidence: np.ndarray  # (n)


class QuerySelector:
    """Selects queries from one pool for changing labels. ``select_queries`` may be called from several threads.

    Args:
        pool: (M, d) features. The array may be memory-mapped or empty.
        device: the device of the computation.
        embedding: that of a head fitted on this pool, which saves fitting one.

    Example:
        >>> generator = np.random.default_rng(0)
        >>> pool = np.repeat(np.eye(3, 16), 40, axis=0) + generator.normal(scale=0.1, size=(120, 16))
        >>> queries = QuerySelector(pool, torch.device("cpu")).select_queries(pool[:0], np.zeros(0, int), count=3)
        >>> sorted(int(query.indices[0]) // 40 for query in queries)  # one from each class
        [0, 1, 2]
    """

    def __init__(self, pool: np.ndarray, device: torch.device, embedding: KnnEmbedding | None = None) -> None:
        check_features("the pool", pool)
        self._pool = pool
        self._device = device
        self._order = get_fixed_permutation(len(pool))
        self._embedding = embedding
        with torch.autocast(device.type, enabled=False):
            self._detector = create_duplicate_detector(
                load_features("the pool", pool, self._order[:BATCH_SIZE], device)
            )
            self._reservoir = self._fill_reservoir(self._order)

    def select_queries(
        self,
        labeled: np.ndarray,
        labels: np.ndarray,
        count: int,
        group_ids: np.ndarray | None = None,
        excluded_indices: np.ndarray | None = None,
        max_cluster_size: int = MAX_CLUSTER_SIZE,
    ) -> list[Query]:
        """Return at most ``count`` disjoint queries, the most informative first.

        Args:
            labeled: (N, d) features of the labeled samples. N may be 0. Their near-duplicates are never selected.
            labels: (N) class indices, ``OUTLIER_LABEL_ID``, or -1 for a sample to ignore.
            count: the maximum number of queries.
            group_ids: (N) as for ``fit_open_set_head``.
            excluded_indices: further pool samples that must not be selected.
            max_cluster_size: 1 selects single samples only.
        """
        check_features("the labeled array", labeled, self._pool.shape[1])
        group_ids = label_groups.check_group_ids(group_ids, len(labels))
        excluded_indices = np.zeros(0, np.int64) if excluded_indices is None else excluded_indices
        if self._reservoir is None or count <= 0:
            return []
        with torch.autocast(self._device.type, enabled=False):
            indices = np.flatnonzero(labels != -1)
            features = load_features("the labeled array", labeled, indices, self._device)
            reservoir, is_available = self._get_candidates(features, excluded_indices)
            is_medoid = label_groups.find_group_medoids(features, labels[indices], group_ids[indices])
            features, labels = features[torch.from_numpy(is_medoid)], labels[indices[is_medoid]]
            return self._select_from(reservoir, is_available, features, labels, count, max_cluster_size)

    def _fill_reservoir(self, order: np.ndarray) -> _Reservoir | None:
        """Sample from ``pool[order]``, or return None if all are zero. The first call fits the embedding."""
        subset, radii = nodes.select_distinct_samples(
            self._pool, order, RESERVOIR_SIZE, self._detector, ASSUMED_CLASS_COUNT
        )
        if len(radii) == 0:
            return None
        if self._embedding is None:
            features = subset.features[:BASE_CANDIDATES]
            node_set = nodes.NodeSet(features, radii[:BASE_CANDIDATES], ASSUMED_CLASS_COUNT, order[:0], 0, order[:0])
            weights = features.new_full((len(features),), 1 / len(features))
            self._embedding, _ = fit_knn_embedding(node_set, weights, self._detector, DEFAULT_CONFIG)
        fingerprints = self._detector.compute_fingerprints(subset.features)
        coordinates = self._embedding.compute_coordinates(subset.features)
        return _Reservoir(subset.indices, fingerprints, coordinates, radii.median())

    def _get_candidates(self, labeled: Tensor, excluded_indices: np.ndarray) -> tuple[_Reservoir, np.ndarray]:
        """Return the reservoir and the mask of its selectable samples. A depleted reservoir is refilled first."""
        fingerprints = self._detector.compute_fingerprints(labeled)

        def find_available(reservoir: _Reservoir) -> np.ndarray:
            is_available = ~np.isin(reservoir.indices, excluded_indices)
            if len(fingerprints):
                _, squared_distances = find_kth_nearest(reservoir.fingerprints, fingerprints, rank=1)
                is_available &= (squared_distances > reservoir.squared_radius).cpu().numpy()
            return is_available

        reservoir = self._reservoir
        assert reservoir is not None
        is_available = find_available(reservoir)
        if len(self._pool) > RESERVOIR_SIZE and is_available.mean() < 1 / 4:
            is_used = np.isin(self._order, np.concatenate([excluded_indices, reservoir.indices[~is_available]]))
            self._reservoir = reservoir = self._fill_reservoir(self._order[~is_used]) or reservoir
            is_available = find_available(reservoir)
        return reservoir, is_available

    def _select_from(
        self,
        reservoir: _Reservoir,
        is_available: np.ndarray,
        labeled: Tensor,
        labels: np.ndarray,
        count: int,
        max_cluster_size: int,
    ) -> list[Query]:
        assert self._embedding is not None
        class_count = len(np.unique(labels))
        selected = order_round_robin(labels)[: max(MAX_LABELED_NODES, class_count)]
        candidate_count = max(BASE_CANDIDATES, CANDIDATES_PER_CLASS * class_count, count)
        candidates = np.flatnonzero(is_available)[:candidate_count]
        if len(candidates) == 0:
            return []
        # The unavailable samples among the candidates stay in the graph, which would otherwise lose its densest parts.
        unavailable = np.flatnonzero(~is_available[:candidate_count])
        pool_coordinates = reservoir.coordinates[torch.from_numpy(np.concatenate([candidates, unavailable]))]
        labeled_coordinates = self._embedding.compute_coordinates(labeled[torch.from_numpy(selected)])
        coordinates = torch.cat([pool_coordinates, labeled_coordinates])
        embeddings = self._embedding.embed_coordinates(coordinates)
        model = _fit_model(coordinates, embeddings, labels[selected], _estimate_unseen_fraction(labels))

        used = slice(len(candidates))
        similarities = model.similarities[used, used]
        centers = maximize_coverage(
            similarities, model.coverage[used], model.weights[used], min(count, len(candidates))
        )
        is_free = np.ones(len(candidates), bool)
        is_free[centers] = False
        queries = []
        for center in centers:
            members = _find_members(model, embeddings, center, is_free, max_cluster_size - 1)
            is_free[members] = False
            indices = reservoir.indices[candidates[[center, *members]]]
            queries.append(Query(indices, _get_prediction(model, center), float(model.confidence[center])))
        return queries


def _estimate_unseen_fraction(labels: np.ndarray) -> float:
    """Return the Good-Turing estimate of the probability that the next answer names a new class."""
    _, counts = np.unique(labels, return_counts=True)
    return float(np.sum(counts == 1) / len(labels)) if len(labels) else 1.0


def _fit_model(coordinates: Tensor, embeddings: Tensor, labels: np.ndarray, unseen_fraction: float) -> _Model:
    """Classify the nodes, of which the last have ``labels``. The outlier label counts as a class."""
    node_count = len(coordinates)
    k = min(MAX_NEIGHBORS, DEFAULT_CONFIG.get_neighbor_count(node_count, ASSUMED_CLASS_COUNT))
    unsupervised = smooth_features(build_knn_graph(embeddings, k), embeddings)
    similarities = compute_rbf_kernel(unsupervised, unsupervised)
    ones = similarities.new_ones(node_count)
    if len(labels) == 0:
        return _Model(similarities, 0 * ones, ones, np.full(node_count, NO_PREDICTION), np.zeros(node_count))

    unexplored_fraction = float((similarities[-len(labels) :].amax(0) < EXPLORED_COVERAGE).float().mean())
    exploration = max(unseen_fraction, EXPLORATION_SLOPE * unexplored_fraction)
    classes, class_indices = np.unique(labels, return_inverse=True)
    labeled_indices = torch.arange(node_count - len(labels), node_count, device=coordinates.device)
    probabilities = ones[:, None]
    if len(classes) > 1:
        one_hot = F.one_hot(torch.from_numpy(class_indices)).to(coordinates)
        penalty = DEFAULT_CONFIG.kernel_ridge_penalty
        scores = predict_kernel_ridge(unsupervised, labeled_indices, one_hot, penalty)
        memberships = (scores / TEMPERATURE).softmax(1) * scores.amax(1, keepdim=True).clamp(0, 1)
        supervised = smooth_in_class_metric(coordinates, memberships.index_copy(0, labeled_indices, one_hot), k)
        scores = scores.lerp(predict_kernel_ridge(supervised, labeled_indices, one_hot, penalty), 0.5)
        probabilities = (scores / TEMPERATURE).softmax(1)
        supervised_weight = max(0.0, 1 - MIN_UNSUPERVISED_WEIGHT - exploration)
        similarities.lerp_(compute_rbf_kernel(supervised, supervised), supervised_weight)
    confidence, predicted = probabilities.max(1)
    has_classes = bool((classes != OUTLIER_LABEL_ID).any())
    return _Model(
        similarities,
        coverage=similarities[-len(labels) :].amax(0),
        weights=MIN_WEIGHT + exploration + 1 - confidence,
        labels=classes[predicted.cpu().numpy()] if has_classes else np.full(node_count, NO_PREDICTION),
        confidence=confidence.cpu().numpy(),
    )


def _find_members(model: _Model, embeddings: Tensor, center: int, is_free: np.ndarray, max_count: int) -> list[int]:
    """Return the candidates in ``is_free`` that form a cluster with ``center``, or none if they are too few."""
    used = slice(len(is_free))
    similarities = model.similarities[center, used]
    is_near = (similarities >= MIN_MEMBER_SIMILARITY) & (similarities > model.coverage[used])
    members = np.flatnonzero(is_free & is_near.cpu().numpy() & (model.labels[used] == model.labels[center]))
    if min(len(members), max_count) + 1 < MIN_CLUSTER_SIZE or model.coverage[center] > MAX_CLUSTER_COVERAGE:
        return []
    closeness = similarities.lerp(embeddings[used] @ embeddings[center], UNSMOOTHED_WEIGHT).cpu().numpy()
    return members[np.argsort(-closeness[members], kind="stable")[:max_count]].tolist()


def _get_prediction(model: _Model, index: int) -> int:
    is_outlier = model.labels[index] != NO_PREDICTION and model.coverage[index] < MIN_INLIER_COVERAGE
    return OUTLIER_LABEL_ID if is_outlier else int(model.labels[index])

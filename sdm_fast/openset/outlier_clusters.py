"""Cluster the outliers, and order the clusters by how likely each is to be a new class."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from sdm_fast.openset import linear
from sdm_fast.openset.features import BATCH_SIZE, load_features
from sdm_fast.openset.head import OpenSetHead
from sdm_fast.openset.knn_graph import build_knn_graph
from sdm_fast.openset.label_propagation import smooth_features
from sdm_fast.openset.sampling import get_fixed_permutation, sample_pool
from sdm_fast.reference.transport import l2_normalize

MAX_SUBSET_SIZE = 2048  # Linkage takes quadratic time, so it runs on a subset of the outliers.
MAX_NEIGHBORS = 10
MAX_NEIGHBOR_FRACTION = 0.1  # of the subset; more neighbors would merge the clusters of a small subset
MIN_MERGE_SIMILARITY = 0.35  # Two clusters merge if their smoothed features have at least this mean cosine similarity.
LOWEST_SCORE_FRACTION = 0.125  # of the subset; the rest is sampled uniformly
MIN_CLUSTER_SIZE = 3  # All smaller clusters share the last cluster ID.
NOISE_VARIANCE_RATIO = 1.5  # A cluster is noise if its variance exceeds this multiple of the within-class variance,
NOISE_OUTLIER_SIMILARITY = 0.5  # or if its mean similarity to the labeled outliers exceeds this.


def cluster_outliers(
    head: OpenSetHead, labeled: Tensor, labels: np.ndarray, pool: np.ndarray, scores: np.ndarray, is_outlier: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cluster ID (M) and the centrality (M) of each pool sample, as defined in ``ReviewItems``.

    The features ``labeled`` (N, d) and their ``labels`` (N) give the within-class variance, and ``scores`` (M) are the
    pool's inlier scores.
    """
    outlier_indices = np.flatnonzero(is_outlier)
    cluster_ids = is_outlier.astype(np.int64)
    centrality = np.zeros(len(pool), np.float32)
    # In a large pool most flagged samples can be inliers. The lowest scores are taken first, so that a small unknown
    # class is in the subset.
    by_score = outlier_indices[np.argsort(scores[outlier_indices], kind="stable")]
    lowest, others = np.split(by_score, [int(LOWEST_SCORE_FRACTION * MAX_SUBSET_SIZE)])
    order = np.concatenate([lowest, others[get_fixed_permutation(len(others))]])
    # Labeled outliers belong in the subset, so no fingerprint is excluded.
    features = sample_pool(
        pool, order, MAX_SUBSET_SIZE, head.duplicate_detector, head.labeled.fingerprints[:0]
    ).features
    if len(features) < MIN_CLUSTER_SIZE:
        return cluster_ids, centrality

    centroids, assignments = _fit_clusters(head.embedding.embed_features(features))
    cluster_ranks = _rank_clusters(head, features, assignments, _compute_within_class_variance(labeled, labels))
    for offset in range(0, len(outlier_indices), BATCH_SIZE):
        indices = outlier_indices[offset : offset + BATCH_SIZE]
        embeddings = head.embedding.embed_features(load_features("the pool", pool, indices, centroids.device))
        nearest = (embeddings @ centroids.T).max(1)
        cluster_ids[indices] = cluster_ranks[nearest.indices.cpu().numpy()]
        centrality[indices] = nearest.values.cpu().numpy()
    cluster_ids[outlier_indices] = 1 + np.unique(cluster_ids[outlier_indices], return_inverse=True)[1]
    return cluster_ids, centrality


def _fit_clusters(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Cluster L2-normalized ``embeddings`` (n, d) by average linkage.

    Returns:
        The L2-normalized centroids (clusters, d), and the one-hot assignments (n, clusters) to the nearest of them.
    """
    k = max(1, min(MAX_NEIGHBORS, int(MAX_NEIGHBOR_FRACTION * len(embeddings))))
    smoothed = smooth_features(build_knn_graph(embeddings, k), embeddings)
    distances = (1 - smoothed @ smoothed.T).clamp_(min=0).cpu().numpy()
    dendrogram = linkage(squareform(distances, checks=False), "average")
    clusters = torch.from_numpy(fcluster(dendrogram, 1 - MIN_MERGE_SIMILARITY, "distance") - 1).long()
    centroids = l2_normalize(F.one_hot(clusters).to(embeddings).T @ embeddings)
    nonempty_clusters, nearest = (embeddings @ centroids.T).argmax(1).unique(return_inverse=True)
    return centroids[nonempty_clusters], F.one_hot(nearest).to(embeddings)


def _rank_clusters(head: OpenSetHead, features: Tensor, assignments: Tensor, class_variance: float) -> np.ndarray:
    """Return each cluster's rank: large and compact clusters first, then noise, then one rank for all small ones."""
    sizes = assignments.sum(0)
    variances = _sum_squared_deviations(features, assignments) / (sizes - 1).clamp(min=1)
    is_noise = variances > NOISE_VARIANCE_RATIO * class_variance
    if head.linear_head.node_outlier_similarity.any():
        samples = head.embedding.embed_samples(features, head.duplicate_detector)
        outlier_similarity = head.linear_head(samples).outlier_similarity
        is_noise |= outlier_similarity @ assignments / sizes > NOISE_OUTLIER_SIMILARITY
    priorities = sizes / (variances + linear.EPSILON)
    order = np.lexsort((-priorities.cpu().numpy(), is_noise.cpu().numpy()))
    return np.where(sizes.cpu().numpy() < MIN_CLUSTER_SIZE, len(order), np.argsort(order))


def _compute_within_class_variance(labeled: Tensor, labels: np.ndarray) -> float:
    """Return the pooled variance within the known classes, or infinity if no class has two samples."""
    indices = np.flatnonzero(labels >= 0)
    classes, class_indices = np.unique(labels[indices], return_inverse=True)
    if len(class_indices) == len(classes):
        return math.inf
    assignments = F.one_hot(torch.from_numpy(class_indices)).to(labeled)
    degrees_of_freedom = len(class_indices) - len(classes)
    return float(_sum_squared_deviations(labeled[indices.tolist()], assignments).sum()) / degrees_of_freedom


def _sum_squared_deviations(features: Tensor, assignments: Tensor) -> Tensor:
    """For each column of the one-hot ``assignments``, sum the squared distances of its samples from their mean.

    The distances are between the input features, because in the learned metric noise is as compact as a class.
    """
    normalized = l2_normalize(features)
    deviations = normalized - assignments @ linear.compute_class_means(normalized, assignments)
    return deviations.square().sum(1) @ assignments

"""Select the nodes of the k-NN graph: one for each group of near-duplicates among the labeled and the pool samples."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdm_fast.openset import deduplication, sampling
from sdm_fast.openset.config import DEFAULT_CONFIG, HeadConfig
from sdm_fast.openset.deduplication import DuplicateDetector
from sdm_fast.openset.sampling import Subset
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

MAX_OUTLIER_NODES = 1024
# A group of near-duplicates extends beyond the radius of its node, and no member may have that node as a neighbor.
EXCLUSION_RADIUS_FACTOR = 1.5  # of the squared radius
MAX_MEDIAN_SAMPLES = 1024
MIN_REFERENCE_SAMPLES = 20  # In a smaller pool the labeled samples also show how far apart distinct images are.


class NodeSet(NamedTuple):
    """The graph's nodes. They are, in order: labeled samples, labeled outliers, and a subset of the pool."""

    features: Tensor  # (nodes, d)
    squared_radii: Tensor  # (nodes) the squared fingerprint distance within which a sample is a near-duplicate
    class_count: int
    labeled_indices: np.ndarray  # (labeled nodes) into the labeled samples
    outlier_count: int
    representatives: np.ndarray  # (N) for each labeled sample, the one that represents its near-duplicates

    @property
    def pool_offset(self) -> int:
        return len(self.labeled_indices) + self.outlier_count


def select_nodes(
    labeled: Tensor, labels: np.ndarray, pool: np.ndarray, detector: DuplicateDetector, config: HeadConfig
) -> NodeSet:
    """Select nodes from the distinct samples ``labeled`` (N, d) with ``labels`` (N), and from ``pool`` (M, d)."""
    class_count = int(labels.max()) + 1
    fingerprints = detector.compute_fingerprints(labeled)
    pool_order = sampling.get_fixed_permutation(len(pool))
    candidates = sampling.sample_pool(pool, pool_order, config.get_max_pool_nodes(class_count), detector, fingerprints)
    # The first of several near-duplicates represents them, so an order by content makes that independent of the input.
    pool_features = candidates.features[torch.from_numpy(deduplication.hash_samples(candidates.features).argsort())]
    pool_fingerprints = detector.compute_fingerprints(pool_features)
    # The k-th neighbor should be beyond a burst and still within a class. If most classes collapse to one group each,
    # it is in another class, because the pool's classes are small and compact.
    rank = config.get_neighbor_count(max(len(pool_features), MIN_REFERENCE_SAMPLES), class_count)
    while True:
        radii, pool_radii = _compute_squared_radii(fingerprints, pool_fingerprints, rank, config)
        representatives = deduplication.find_representatives(fingerprints, radii, labels)
        if rank <= 2 or not _are_classes_collapsed(labels, representatives):
            break
        rank //= 2

    groups = np.unique(representatives)
    inliers = groups[labels[groups] != OUTLIER_LABEL_ID]
    inliers = inliers[sampling.order_round_robin(labels[inliers])[: config.get_max_labeled_nodes(class_count)]]
    outliers = groups[labels[groups] == OUTLIER_LABEL_ID]
    outliers = outliers[sampling.get_fixed_permutation(len(outliers))[:MAX_OUTLIER_NODES]]
    selected = torch.from_numpy(np.concatenate([inliers, outliers]))

    is_novel = _find_novel_samples(fingerprints[selected], pool_fingerprints, pool_radii)
    features = torch.cat([labeled[selected], pool_features[is_novel]])
    node_radii = EXCLUSION_RADIUS_FACTOR * torch.cat([radii[selected], pool_radii[is_novel]])
    return NodeSet(features, node_radii, class_count, inliers, len(outliers), representatives)


def select_distinct_samples(
    pool: np.ndarray, order: np.ndarray, max_count: int, detector: DuplicateDetector, class_count: int
) -> tuple[Subset, Tensor]:
    """Read ``max_count`` samples of ``pool[order]``, and keep the first of each group of near-duplicates.

    Returns:
        Those samples, and their squared near-duplicate radii.
    """
    no_fingerprints = detector.projection[:0]
    subset = sampling.sample_pool(pool, order, max_count, detector, no_fingerprints)
    if len(subset.indices) == 0:
        return subset, no_fingerprints[:, 0]
    fingerprints = detector.compute_fingerprints(subset.features)
    rank = DEFAULT_CONFIG.get_neighbor_count(len(fingerprints), class_count)
    _, radii = _compute_squared_radii(no_fingerprints, fingerprints, rank, DEFAULT_CONFIG)
    is_novel = _find_novel_samples(no_fingerprints, fingerprints, radii)
    return Subset(subset.indices[is_novel.numpy()], subset.features[is_novel]), radii[is_novel]


def compute_typical_squared_radius(fingerprints: Tensor, rank: int, config: HeadConfig = DEFAULT_CONFIG) -> Tensor:
    """Return the median squared near-duplicate radius of a pool sample with these ``fingerprints``."""
    _, distances = deduplication.find_kth_nearest(fingerprints[:MAX_MEDIAN_SAMPLES], fingerprints, rank)
    return config.near_duplicate_ratio * distances.median()


def _are_classes_collapsed(labels: np.ndarray, representatives: np.ndarray) -> bool:
    """Return whether most of the classes with several labeled samples consist of one group of near-duplicates."""
    is_inlier = labels != OUTLIER_LABEL_ID
    label_counts = np.bincount(labels[is_inlier])
    group_counts = np.bincount(labels[np.unique(representatives[is_inlier])])[label_counts > 1]
    return bool(2 * np.sum(group_counts == 1) > len(group_counts))


def _find_novel_samples(labeled: Tensor, pool: Tensor, pool_radii: Tensor) -> Tensor:
    """Return the mask of the fingerprints in ``pool`` that are no near-duplicate of a labeled or an earlier one."""
    radii = torch.cat([pool_radii.new_zeros(len(labeled)), pool_radii])
    links = deduplication.find_representatives(torch.cat([labeled, pool]), radii, np.zeros(len(radii), np.int64))
    return torch.from_numpy(links == np.arange(len(links)))[len(labeled) :]


def _compute_squared_radii(labeled: Tensor, pool: Tensor, rank: int, config: HeadConfig) -> tuple[Tensor, Tensor]:
    """Return the squared near-duplicate radii of the fingerprints ``labeled`` and ``pool``.

    Labeled samples are thus near-duplicates if they are much closer to each other than to the pool, for which they
    stand in during cross-validation.
    """
    reference = pool
    if len(pool) < MIN_REFERENCE_SAMPLES:
        reference = torch.cat([pool, labeled[: config.labeled_node_count]])
    rank = min(rank, len(reference))
    _, distances = deduplication.find_kth_nearest(torch.cat([labeled, pool]), reference, rank)
    # A class that is rare in the pool is far from it, which does not make its labeled samples near-duplicates.
    typical_radius = compute_typical_squared_radius(reference, rank, config)
    radii = (config.near_duplicate_ratio * distances).minimum(typical_radius)
    radii = radii.clamp(min=deduplication.MAX_SQUARED_DISTANCE)
    return radii[: len(labeled)], radii[len(labeled) :]

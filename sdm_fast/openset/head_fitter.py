"""Build the k-NN embedding of a task once, and fit a ``LinearHead`` to any subset of its labels."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.openset import sampling
from sdm_fast.openset.class_prior import ClassPrior, count_class_prior, estimate_class_prior
from sdm_fast.openset.config import HeadConfig
from sdm_fast.openset.deduplication import DuplicateDetector
from sdm_fast.openset.knn_embedding import EmbeddedSamples, fit_knn_embedding
from sdm_fast.openset.label_propagation import LabelPropagation
from sdm_fast.openset.linear_head import HeadOutputs, LinearHead, OodFeatures, fit_linear_head
from sdm_fast.openset.nodes import select_nodes
from sdm_fast.ops.top_k import find_top_k
from sdm_fast.utils.labels import OUTLIER_LABEL_ID


class HeadFitter:
    """Fits and cross-validates linear heads on one graph.

    Args:
        labeled: (N, d) features of distinct labeled samples.
        labels: (N) their class indices, consecutive from 0, or ``OUTLIER_LABEL_ID``.
        pool: (M, d) features of the unlabeled samples.
        detector: computes the fingerprints by which near-duplicates are found.
        config: the hyperparameters.
        is_pool_covered: whether queries have put a label in every large cluster of the pool.

    Attributes:
        representatives: (N) for each labeled sample, the index of the one that represents its near-duplicates.
        sample_indices: (n) the representatives that have a class, in ascending order. Only they are fitted.
        labels: (n) their class indices.
        prior: (C) the estimated class prior of the pool's inliers.
    """

    def __init__(
        self,
        labeled: Tensor,
        labels: np.ndarray,
        pool: np.ndarray,
        detector: DuplicateDetector,
        config: HeadConfig,
        is_pool_covered: bool,
    ) -> None:
        device = labeled.device
        self.config = config
        self.detector = detector
        nodes = select_nodes(labeled, labels, pool, detector, config)
        self.representatives = nodes.representatives
        self.sample_indices = np.unique(nodes.representatives[labels != OUTLIER_LABEL_ID])
        self.labels = torch.from_numpy(labels[self.sample_indices]).to(device)
        self._node_samples = torch.from_numpy(np.searchsorted(self.sample_indices, nodes.labeled_indices)).to(device)

        node_labels = self.labels[self._node_samples]
        inlier_nodes, outlier_nodes, pool_nodes = nodes.features.tensor_split([len(node_labels), nodes.pool_offset])
        priors = [estimate_class_prior(inlier_nodes, node_labels, pool_nodes, config.class_size_log_std)]
        if is_pool_covered:
            priors.append(count_class_prior(inlier_nodes, node_labels, outlier_nodes, pool_nodes))
        # Both estimates fall back to a uniform prior, so the one that is further from it has the evidence.
        self.prior, pool_labels = min(priors, key=ClassPrior.compute_entropy)
        class_sizes = self.prior * len(pool_labels) + len(node_labels) / nodes.class_count
        node_sizes = [
            class_sizes[node_labels],
            class_sizes.mean().expand(nodes.outlier_count),
            class_sizes[pool_labels],
        ]
        weights = F.normalize(1 / torch.cat(node_sizes), p=1, dim=0)
        self.embedding, self.nodes = fit_knn_embedding(nodes, weights, detector, config)
        self.labeled = self.embed_samples(labeled[torch.from_numpy(self.sample_indices)])
        # The linear models get the mean of each group of near-duplicates, which is less noisy than its representative.
        is_inlier = labels != OUTLIER_LABEL_ID
        group_indices = torch.from_numpy(np.searchsorted(self.sample_indices, nodes.representatives[is_inlier]))
        coordinates = self.embedding.compute_coordinates(labeled)[torch.from_numpy(is_inlier)]
        sums = torch.zeros_like(self.labeled.coordinates).index_add_(0, group_indices.to(device), coordinates)
        self._group_coordinates = F.normalize(sums)
        outlier_indices = torch.arange(len(node_labels), nodes.pool_offset, device=device)
        self._propagation = LabelPropagation(self.nodes, self.embedding.node_embeddings, outlier_indices, config)

    def embed_samples(self, features: Tensor) -> EmbeddedSamples:
        return self.embedding.embed_samples(features, self.detector)

    def measure_label_similarity(self, samples: EmbeddedSamples) -> Tensor:
        """Return the (n) cosine similarity of each sample's neighborhood to the nearest node that has a class."""
        features = self._propagation.smoothed_features
        similarities, _ = find_top_k(features, features[: len(self._node_samples)], 1)
        return samples.neighbors.aggregate_values(similarities).squeeze(1)

    def fit(self, train_mask: Tensor) -> LinearHead:
        """Fit a head to the labeled samples in ``train_mask`` (n), and treat the others as unlabeled.

        The head's classes are those that occur in the selected samples, in ascending order.
        """
        classes, labels = self.labels[train_mask].unique(return_inverse=True)
        labeled_indices = train_mask[self._node_samples].nonzero().squeeze(1)
        node_labels = torch.searchsorted(classes, self.labels[self._node_samples[labeled_indices]])
        prior = F.normalize(self.prior[classes], p=1, dim=0)
        soft_labels = self._propagation.propagate_labels(labeled_indices, node_labels, prior)
        coordinates = self._group_coordinates[train_mask]
        return fit_linear_head(self.nodes, soft_labels, coordinates, labels, self.config.lda_shrinkage)

    def cross_validate(self) -> HeadOutputs:
        """Return the out-of-fold outputs for the labeled samples, of which there must be at least two.

        The only sample of a class is predicted by a head without that class, whose logit is then negative infinity.
        """
        folds = torch.from_numpy(_assign_folds(self.labels.cpu().numpy(), self.config.fold_count)).to(self.labels)
        logits = self.labeled.coordinates.new_full((len(self.labels), len(self.prior)), -torch.inf)
        ood_features = logits.new_empty(len(self.labels), len(OodFeatures._fields))
        outlier_similarity = logits.new_empty(len(self.labels))
        for fold in folds.unique():
            train_mask = folds != fold
            test_indices = (~train_mask).nonzero().squeeze(1)
            outputs = self.fit(train_mask)(self.labeled.select_samples(test_indices))
            logits[test_indices[:, None], self.labels[train_mask].unique()] = outputs.logits
            ood_features[test_indices] = outputs.ood_features
            outlier_similarity[test_indices] = outputs.outlier_similarity
        return HeadOutputs(logits, ood_features, outlier_similarity)


def _assign_folds(labels: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each sample's stratified fold. The samples of singleton classes share an additional fold.

    A head that lacks a class gives the other classes higher OOD features, which would bias their scores upward.
    """
    folds = np.argsort(sampling.order_by_class(labels)) % fold_count
    is_singleton = np.bincount(labels)[labels] == 1
    return folds if is_singleton.all() else np.where(is_singleton, fold_count, folds)

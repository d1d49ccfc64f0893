"""Label propagation on the k-NN graph, which gives each node soft class memberships and OOD features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.openset import linear
from sdm_fast.openset.config import HeadConfig
from sdm_fast.openset.knn_embedding import EmbeddedSamples
from sdm_fast.openset.knn_graph import Neighbors, build_knn_graph
from sdm_fast.ops.transport import dsa_scores

# A node's smoothed features come mostly from its neighbors, which averages out image-specific variation.
SMOOTHING_ALPHA = 0.75
SMOOTHING_STEPS = 6

KERNEL_BANDWIDTH = 0.5  # in cosine distance; it is large because there are few labels
CLASS_SCORE_TEMPERATURE = 0.2  # The class scores of the kernel ridge regression are approximately in [0, 1].
BALANCE_STEPS = 10

LABEL_DIFFUSION_STEPS = 25
LABEL_DIFFUSION_FLOOR = 0.01  # relative to a uniform distribution; less is noise, which the logarithm would amplify
DSA_TOLERANCE = 1e-3

INLIER_WEIGHT_SLOPE = 2.0  # A node whose combined OOD feature is 1 standard deviation above the mean has weight 0.88.
OUTLIER_SIMILARITY_PENALTY = 2.0  # in standard deviations, at an outlier similarity of 1

CLASS_METRIC_SHRINKAGE = 0.6  # With less shrinkage, the second pass would reproduce the errors of the first.
BETWEEN_CLASS_GAIN = 1.0  # A gain of 1 doubles the differences between the class means.


class SoftLabels(NamedTuple):
    """The result of label propagation."""

    memberships: Tensor  # (nodes, C); a row sums to the node's inlier weight
    log_mass: Tensor  # (nodes) the log of the mass that DSA transports to the labeled nodes
    log_diffusion: Tensor  # (nodes) the log of the largest per-class label mass that diffuses to the node
    outlier_similarity: Tensor  # (nodes) similarity to the labeled outliers, from 0 to about 1


class LabelPropagation:
    """Caches the label-independent state, which all folds of a cross-validation share.

    Args:
        nodes: the graph's nodes.
        node_embeddings: (nodes, graph axes) their L2-normalized embeddings.
        outlier_indices: the indices of the nodes that are labeled as outliers.
        config: the hyperparameters.
    """

    def __init__(
        self, nodes: EmbeddedSamples, node_embeddings: Tensor, outlier_indices: Tensor, config: HeadConfig
    ) -> None:
        self.config = config
        self.outlier_indices = outlier_indices
        self.coordinates = nodes.coordinates
        self.graph = nodes.neighbors
        self.smoothed_features = smooth_features(self.graph, node_embeddings)

    def propagate_labels(self, labeled_indices: Tensor, labels: Tensor, prior: Tensor) -> SoftLabels:
        """Propagate ``labels``, consecutive class indices from 0, from the nodes ``labeled_indices`` to all nodes.

        Each class spreads a mass that is proportional to its ``prior`` (C) and that its labels share equally.
        """
        one_hot = F.one_hot(labels).to(self.smoothed_features)
        label_masses = (prior / one_hot.sum(0))[labels]
        logits = self._predict_logits(self.smoothed_features, labeled_indices, one_hot, prior)
        outlier_similarity = self._compute_outlier_similarity(labeled_indices)
        log_mass = self._compute_log_mass(labeled_indices, label_masses)
        log_diffusion = self._compute_log_diffusion(labeled_indices, one_hot * label_masses[:, None])
        combined = _standardize(log_mass) + _standardize(log_diffusion) + _standardize(logits.amax(1))
        z_scores = _standardize(combined) - OUTLIER_SIMILARITY_PENALTY * outlier_similarity
        inlier_weights = (INLIER_WEIGHT_SLOPE * z_scores).sigmoid()
        inlier_weights = inlier_weights.index_fill(0, labeled_indices, 1).index_fill(0, self.outlier_indices, 0)
        memberships = self._balance_classes(logits, inlier_weights, prior).index_copy(0, labeled_indices, one_hot)
        if len(prior) > 1:
            # The second pass uses a metric that separates the known classes. That metric mixes the outliers into the
            # classes, so the OOD features of the first pass are retained.
            features = smooth_in_class_metric(self.coordinates, memberships, k=self.graph.indices.shape[1])
            logits = self._predict_logits(features, labeled_indices, one_hot, prior)
            memberships = self._balance_classes(logits, inlier_weights, prior).index_copy(0, labeled_indices, one_hot)
        return SoftLabels(memberships, log_mass, log_diffusion, outlier_similarity)

    def _predict_kernel_ridge(self, features: Tensor, labeled_indices: Tensor, one_hot: Tensor) -> Tensor:
        return predict_kernel_ridge(features, labeled_indices, one_hot, self.config.kernel_ridge_penalty)

    def _predict_logits(self, features: Tensor, labeled_indices: Tensor, one_hot: Tensor, prior: Tensor) -> Tensor:
        return self._predict_kernel_ridge(features, labeled_indices, one_hot) / CLASS_SCORE_TEMPERATURE + prior.log()

    def _compute_outlier_similarity(self, labeled_indices: Tensor) -> Tensor:
        """Return each node's kernel ridge score for the labeled outliers against all labeled inliers."""
        features = self.smoothed_features
        if len(self.outlier_indices) == 0:
            return features.new_zeros(len(features))
        groups = (labeled_indices, self.outlier_indices)
        one_hot = torch.block_diag(*(features.new_ones(len(indices), 1) for indices in groups))
        return self._predict_kernel_ridge(features, torch.cat(groups), one_hot)[:, 1].clamp(min=0)

    def _compute_log_mass(self, labeled_indices: Tensor, label_masses: Tensor) -> Tensor:
        """Run DSA from all nodes to the labeled ones."""
        features = self.smoothed_features
        labeled = features[labeled_indices]
        tau, eps = self.config.dsa_tau, self.config.dsa_eps
        return dsa_scores(features, labeled, b=label_masses, tau=tau, eps=eps, tol=DSA_TOLERANCE, log=True)

    def _compute_log_diffusion(self, labeled_indices: Tensor, label_masses: Tensor) -> Tensor:
        """Diffuse ``label_masses`` (labels, C), and return the log of each node's largest per-class density."""
        node_count = len(self.graph.indices)
        initial = label_masses.new_zeros(node_count, label_masses.shape[1])
        initial[labeled_indices] = node_count * label_masses
        density = self.graph.diffuse_values(initial, self.config.diffusion_alpha, LABEL_DIFFUSION_STEPS)
        return (density.amax(1) + LABEL_DIFFUSION_FLOOR).log()

    def _balance_classes(self, logits: Tensor, inlier_weights: Tensor, prior: Tensor) -> Tensor:
        """Return memberships (nodes, C) by unbalanced transport from the nodes to classes of the sizes ``prior``."""
        damping = self.config.balance_weight / (self.config.balance_weight + 1)
        kernel = logits.softmax(1)
        scalings = torch.ones_like(prior)
        for _ in range(BALANCE_STEPS):
            class_sizes = scalings * ((inlier_weights / (kernel @ scalings)) @ kernel)
            scalings = (scalings * prior * class_sizes.sum() / class_sizes) ** damping
        return (inlier_weights / (kernel @ scalings))[:, None] * kernel * scalings


def predict_kernel_ridge(features: Tensor, labeled_indices: Tensor, one_hot: Tensor, penalty: float) -> Tensor:
    """Fit class-balanced kernel ridge regression to the labeled nodes, and return the class scores (nodes, C)."""
    kernel = compute_rbf_kernel(features, features[labeled_indices])
    gram = kernel[labeled_indices]
    gram.diagonal().add_(penalty * linear.compute_relative_class_sizes(one_hot))
    return kernel @ torch.linalg.solve(gram, one_hot)


def smooth_in_class_metric(coordinates: Tensor, memberships: Tensor, k: int) -> Tensor:
    """Whiten the within-class scatter, amplify the span of the class means, and smooth on a new k-NN graph."""
    scatter = linear.compute_within_class_scatter(coordinates, memberships)
    features = F.normalize(coordinates @ linear.compute_whitening_matrix(scatter, CLASS_METRIC_SHRINKAGE))
    basis = torch.linalg.qr(linear.compute_class_means(features, memberships).T).Q
    features = F.normalize(features + BETWEEN_CLASS_GAIN * features @ basis @ basis.T)
    return smooth_features(build_knn_graph(features, k), features)


def smooth_features(graph: Neighbors, features: Tensor) -> Tensor:
    """Diffuse ``features`` (nodes, d) on ``graph``, and L2-normalize the result."""
    return F.normalize(graph.diffuse_values(features, SMOOTHING_ALPHA, SMOOTHING_STEPS))


def compute_rbf_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return the (n, m) RBF kernel, in (0, 1], of the L2-normalized ``first`` (n, d) and ``second`` (m, d)."""
    return torch.addmm(first.new_tensor(-1 / KERNEL_BANDWIDTH), first, second.T, alpha=1 / KERNEL_BANDWIDTH).exp_()


def _standardize(values: Tensor) -> Tensor:
    return F.layer_norm(values, values.shape)

"""The second stage of ``OpenSetHead``: linear models of the labels and soft labels, and their values at the nodes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.openset import linear
from sdm_fast.openset.buffers import BufferModule
from sdm_fast.openset.knn_embedding import EmbeddedSamples
from sdm_fast.openset.label_propagation import SoftLabels

LABELED_WEIGHT = 2.0  # A label is more reliable than a soft label, so its sample adds this weight to that of its node.
NEIGHBOR_LOGIT_WEIGHT = 0.4  # of the neighbors in a sample's class logits; more would blur the class boundaries
DIFFUSION_STEPS = 4
# Ridge regression sees only the labels, so it limits the damage of wrong soft labels. Its scores, which are about in
# [0, 1], are added to the logits with this multiple of their mean top-2 margin.
RIDGE_LOGIT_WEIGHT = 1.2
DENSITY_NEIGHBOR_COUNT = 5


class OodFeatures(NamedTuple):
    """One value per out-of-distribution (OOD) feature, in column order. Each feature is higher for inliers."""

    log_mass: float = 0  # the log of the mass that DSA transports from the sample's neighbors
    log_diffusion: float = 0  # the log of the largest per-class label density that diffuses to its neighbors
    max_ridge_score: float = 0  # its largest class score by ridge regression
    max_logit: float = 0  # its largest class logit by LDA
    centrality: float = 0  # its negative distance to the mean of all nodes
    neighbor_max_logit: float = 0  # the mean of its neighbors' largest class logits
    density: float = 0  # its mean similarity to its nearest nodes
    class_proximity: float = 0  # its negative squared distance to the nearest class mean, in the feature space


class HeadOutputs(NamedTuple):
    """The uncalibrated outputs of a ``LinearHead`` for n samples."""

    logits: Tensor  # (n, C) for a uniform class prior
    ood_features: Tensor  # (n, OOD features)
    outlier_similarity: Tensor  # (n) similarity to the labeled outliers, from 0 to about 1


class LinearHead(BufferModule):
    """Computes the class logits and the OOD features of embedded samples."""

    class_weights: Tensor  # (axes, C) of LDA
    class_biases: Tensor  # (C)
    class_means: Tensor  # (C, axes) of the projections
    ridge_weights: Tensor  # (axes, C)
    ridge_biases: Tensor  # (C)
    ridge_logit_weight: Tensor  # ()
    node_logits: Tensor  # (nodes, C)
    node_ood_features: Tensor  # (nodes, 3) log_mass, log_diffusion and max_logit
    node_outlier_similarity: Tensor  # (nodes, 1)

    def forward(self, samples: EmbeddedSamples) -> HeadOutputs:
        neighbors = samples.neighbors
        lda_logits = samples.coordinates @ self.class_weights + self.class_biases
        ridge_scores = samples.coordinates @ self.ridge_weights + self.ridge_biases
        logits = lda_logits.lerp(neighbors.aggregate_values(self.node_logits), NEIGHBOR_LOGIT_WEIGHT)
        log_mass, log_diffusion, neighbor_max_logit = neighbors.aggregate_values(self.node_ood_features).unbind(1)
        mean_products = (samples.coordinates @ self.class_means.T) * samples.projection_norms[:, None]
        mean_affinities = 2 * mean_products - self.class_means.square().sum(1)
        ood_features = [
            log_mass,
            log_diffusion,
            ridge_scores.amax(1),
            lda_logits.amax(1),
            -samples.projection_norms,
            neighbor_max_logit,
            neighbors.similarities[:, :DENSITY_NEIGHBOR_COUNT].mean(1),
            mean_affinities.amax(1) - samples.distance_to_mean.square(),
        ]
        return HeadOutputs(
            logits=logits + self.ridge_logit_weight * ridge_scores,
            ood_features=torch.stack(ood_features, 1),
            outlier_similarity=neighbors.aggregate_values(self.node_outlier_similarity).squeeze(1),
        )


def compute_margins(logits: Tensor) -> Tensor:
    """Return the positive difference between the two largest of each row of ``logits``, or 1 for a single class."""
    if logits.shape[1] == 1:
        return logits.new_ones(len(logits))
    largest, second_largest = logits.topk(2).values.T
    return (largest - second_largest).clamp(min=torch.finfo(logits.dtype).eps)


def fit_linear_head(
    nodes: EmbeddedSamples, soft_labels: SoftLabels, labeled: Tensor, labels: Tensor, lda_shrinkage: float
) -> LinearHead:
    """Fit a head to the nodes' soft labels and to the coordinates ``labeled`` (N, axes), which need not be nodes."""
    one_hot = F.one_hot(labels).to(labeled)
    memberships = torch.cat([soft_labels.memberships, LABELED_WEIGHT * one_hot])
    class_weights, class_biases = linear.fit_lda(torch.cat([nodes.coordinates, labeled]), memberships, lda_shrinkage)
    lda_logits = nodes.coordinates @ class_weights + class_biases
    ridge_weights, ridge_biases = linear.fit_ridge(labeled, one_hot)
    return LinearHead(
        class_weights=class_weights,
        class_biases=class_biases,
        class_means=linear.compute_class_means(nodes.projections, soft_labels.memberships),
        ridge_weights=ridge_weights,
        ridge_biases=ridge_biases,
        ridge_logit_weight=RIDGE_LOGIT_WEIGHT * compute_margins(lda_logits).mean(),
        node_logits=nodes.neighbors.diffuse_values(lda_logits, NEIGHBOR_LOGIT_WEIGHT, DIFFUSION_STEPS),
        node_ood_features=torch.stack([soft_labels.log_mass, soft_labels.log_diffusion, lda_logits.amax(1)], 1),
        node_outlier_similarity=soft_labels.outlier_similarity[:, None],
    )

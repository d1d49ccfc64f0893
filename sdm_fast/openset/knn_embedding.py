"""The first stage of ``OpenSetHead``: a learned metric, and a k-NN graph on a subset of the samples."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.openset import linear
from sdm_fast.openset.buffers import BufferModule
from sdm_fast.openset.config import HeadConfig
from sdm_fast.openset.deduplication import DuplicateDetector
from sdm_fast.openset.features import BATCH_SIZE
from sdm_fast.openset.knn_graph import Neighbors, build_knn_graph, compute_edge_weights
from sdm_fast.openset.nodes import NodeSet
from sdm_fast.ops.top_k import compute_squared_distances, find_top_k
from sdm_fast.reference.transport import l2_normalize

# The mean is moved toward the origin by this / C² for C classes. The mean of a single class would leave that class
# without a direction of its own.
MEAN_SHRINKAGE = 0.5
LOCAL_SHRINKAGE = 0.2  # of the residual covariance; it is small because every node contributes a residual
LOCAL_MEAN_ALPHA = 0.8  # A node's local mean extends a few hops, which mostly stay within its class.
LOCAL_MEAN_STEPS = 6


class EmbeddedSamples(NamedTuple):
    """The representation of n samples in a ``KnnEmbedding``."""

    coordinates: Tensor  # (n, axes) L2-normalized projections on the principal axes
    projection_norms: Tensor  # (n) the norms of those projections before normalization
    distance_to_mean: Tensor  # (n) in the feature space, which includes the part that the axes do not span
    neighbors: Neighbors

    @property
    def projections(self) -> Tensor:
        """(n, axes) the projections on the principal axes before normalization."""
        return self.coordinates * self.projection_norms[:, None]

    def select_samples(self, indices: Tensor | slice) -> "EmbeddedSamples":
        neighbors = Neighbors(*(field[indices] for field in self.neighbors))
        return EmbeddedSamples(
            self.coordinates[indices], self.projection_norms[indices], self.distance_to_mean[indices], neighbors
        )

    @staticmethod
    def concatenate(batches: Sequence["EmbeddedSamples"]) -> "EmbeddedSamples":
        coordinates, norms, distances, neighbors = zip(*batches)
        all_neighbors = Neighbors(*map(torch.cat, zip(*neighbors)))
        return EmbeddedSamples(torch.cat(coordinates), torch.cat(norms), torch.cat(distances), all_neighbors)


class KnnEmbedding(BufferModule):
    """Projects samples on the principal axes, and finds their nearest graph nodes."""

    mean: Tensor  # (d) of the L2-normalized features
    principal_axes: Tensor  # (d, axes)
    metric: Tensor  # (graph axes, graph axes) the linear map that precedes the neighbor search
    node_embeddings: Tensor  # (nodes, graph axes), L2-normalized after that map
    node_fingerprints: Tensor  # (nodes, fingerprint dim)
    node_squared_radii: Tensor  # (nodes) the squared fingerprint distance within which a sample is a near-duplicate
    node_similarities: Tensor  # (nodes, k) of each node to its neighbors

    def forward(self, normalized: Tensor, fingerprints: Tensor) -> EmbeddedSamples:
        """Embed the samples with the L2-normalized features ``normalized`` (n, d) and these ``fingerprints``."""
        coordinates, projection_norms, distances = _project_features(normalized, self.mean, self.principal_axes)
        node_count, k = self.node_similarities.shape
        embeddings = _apply_metric(coordinates, self.metric)
        candidate_similarities, candidates = find_top_k(embeddings, self.node_embeddings, min(k + 1, node_count))
        # Exclude the node that represents the sample, so that it gets the same prediction whether or not there is one.
        distances_to_nodes = compute_squared_distances(fingerprints, self.node_fingerprints, candidates)
        is_self = distances_to_nodes <= self.node_squared_radii[candidates]
        similarities, order = candidate_similarities.masked_fill(is_self, -1).topk(k)
        indices = candidates.gather(1, order)
        neighbors = compute_edge_weights(indices, similarities, self.node_similarities)
        return EmbeddedSamples(coordinates, projection_norms, distances, neighbors)

    def embed_samples(self, features: Tensor, detector: DuplicateDetector) -> EmbeddedSamples:
        """Apply ``forward`` to ``features`` (n, d), one batch at a time."""
        batches = map(l2_normalize, features.split(BATCH_SIZE))
        return EmbeddedSamples.concatenate([self(batch, detector.project_normalized(batch)) for batch in batches])

    def compute_coordinates(self, features: Tensor) -> Tensor:
        """Return ``EmbeddedSamples.coordinates`` for ``features`` (n, d), without a neighbor search."""
        return _project_features(l2_normalize(features), self.mean, self.principal_axes)[0]

    def embed_coordinates(self, coordinates: Tensor) -> Tensor:
        """Map ``coordinates`` (n, axes) to the space of ``node_embeddings``."""
        return _apply_metric(coordinates, self.metric)

    def embed_features(self, features: Tensor) -> Tensor:
        """Map ``features`` (n, d) to the space of ``node_embeddings``."""
        projections = (l2_normalize(features) - self.mean) @ self.principal_axes[:, : len(self.metric)]
        return _apply_metric(projections, self.metric)


def fit_knn_embedding(
    nodes: NodeSet, weights: Tensor, detector: DuplicateDetector, config: HeadConfig
) -> tuple[KnnEmbedding, EmbeddedSamples]:
    """Fit an embedding to ``nodes``, and return it with their representation.

    The ``weights`` (nodes) sum to 1 and are inversely proportional to the size of a node's class. Without them, a
    dominant class would lie at the mean, and the principal axes would describe only its internal variation.
    """
    normalized = l2_normalize(nodes.features)
    k = config.get_neighbor_count(len(normalized), nodes.class_count)
    mean = (1 - MEAN_SHRINKAGE / nodes.class_count**2) * (weights @ normalized)
    weighted_directions = F.normalize(normalized - mean) * weights.sqrt()[:, None]
    axes = linear.compute_principal_axes(weighted_directions, config.axis_count)
    coordinates, projection_norms, distances = _project_features(normalized, mean, axes)

    # A sample's residual from its local mean reflects pose, lighting and background more than class, so the metric
    # whitens the residuals.
    leading_coordinates = F.normalize(coordinates[:, : config.graph_axis_count])
    initial_graph = build_knn_graph(leading_coordinates, k)
    neighbor_means = initial_graph.aggregate_values(leading_coordinates)
    residuals = leading_coordinates - initial_graph.diffuse_values(neighbor_means, LOCAL_MEAN_ALPHA, LOCAL_MEAN_STEPS)
    metric = linear.compute_whitening_matrix(residuals.T @ residuals, LOCAL_SHRINKAGE)

    node_embeddings = _apply_metric(coordinates, metric)
    graph = build_knn_graph(node_embeddings, k)
    embedding = KnnEmbedding(
        mean=mean,
        principal_axes=axes,
        metric=metric,
        node_embeddings=node_embeddings,
        node_fingerprints=detector.project_normalized(normalized),
        node_squared_radii=nodes.squared_radii,
        node_similarities=graph.similarities,
    )
    return embedding, EmbeddedSamples(coordinates, projection_norms, distances, graph)


def _project_features(normalized: Tensor, mean: Tensor, axes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Center the normalized features, project them on ``axes``, and return the first fields of ``EmbeddedSamples``."""
    centered = normalized - mean
    projections = centered @ axes
    projection_norms = torch.linalg.vector_norm(projections, dim=1)
    coordinates = projections / projection_norms.clamp(min=linear.EPSILON)[:, None]
    return coordinates, projection_norms, torch.linalg.vector_norm(centered, dim=1)


def _apply_metric(coordinates: Tensor, metric: Tensor) -> Tensor:
    return F.normalize(coordinates[:, : len(metric)] @ metric)

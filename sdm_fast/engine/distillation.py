"""Conversion of an open-set head's fit into the plain arrays that initialize a method."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from sdm_fast.methods.frozen_features import DistillationTargets, FrozenFeatures
from sdm_fast.openset.knn_graph import build_knn_graph
from sdm_fast.openset.label_propagation import SMOOTHING_ALPHA, SMOOTHING_STEPS
from sdm_fast.pipeline.fitting import FrozenFeatureFit

_MIN_VARIANCE = 1e-12  # Identical images have none.


@torch.no_grad()
def compute_distillation_targets(fit: FrozenFeatureFit) -> DistillationTargets:
    """Compute each pool image's soft label and its embedding smoothed over the head's k-NN graph."""
    head = fit.fit_result.head
    embedding = head.embedding
    features = torch.from_numpy(np.array(fit.pool_features)).to(embedding.mean.device)
    projection = embedding.principal_axes[:, : len(embedding.metric)] @ embedding.metric
    pool_embeddings = F.normalize((F.normalize(features) - embedding.mean) @ projection)

    graph = build_knn_graph(embedding.node_embeddings, k=embedding.node_similarities.shape[1])
    smoothed_nodes = graph.diffuse_values(embedding.node_embeddings, SMOOTHING_ALPHA, SMOOTHING_STEPS)
    neighbors = embedding(F.normalize(features), head.duplicate_detector.compute_fingerprints(features)).neighbors
    smoothed_embeddings = F.normalize(pool_embeddings.lerp(neighbors.aggregate_values(smoothed_nodes), SMOOTHING_ALPHA))

    probabilities, scores, is_labeled = head.predict_with_label_mask(features)
    inlier_weights = fit.compute_inlier_logits().sigmoid().to(features.device)
    # Training on near-duplicates of labeled images would leak their labels into the cross-validation.
    # Those of labeled outliers have a score of 0 and no class to leak.
    inlier_weights[is_labeled & (scores > 0)] = 0
    return DistillationTargets(
        feature_mean=embedding.mean,
        projection=projection,
        smoothed_embeddings=smoothed_embeddings,
        soft_labels=inlier_weights[:, None] * probabilities,
    )


def build_teacher_features(features: Sequence[np.ndarray], patch_means: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Append the ``patch_means`` of each set of images to its ``features``, scaled to the same total variance."""
    feature_variance, patch_variance = (np.concatenate(sets).var(0).sum() for sets in (features, patch_means))
    scale = math.sqrt(feature_variance / max(patch_variance, _MIN_VARIANCE))
    return [np.hstack([values, scale * means]) for values, means in zip(features, patch_means)]


@torch.no_grad()
def compute_teacher_targets(student_fit: FrozenFeatureFit, teacher_fit: FrozenFeatureFit) -> DistillationTargets:
    """Return the targets of a head that was fitted to other features, in the embedding space of ``student_fit``.

    A rotation preserves the targets' similarities. The one that solves the orthogonal Procrustes problem brings them
    closest to the student's own targets, so training changes the features no more than it must.
    """
    student, teacher = map(compute_distillation_targets, (student_fit, teacher_fit))
    correlation = teacher.smoothed_embeddings.T @ student.smoothed_embeddings
    left, _, right = torch.linalg.svd(correlation.double(), full_matrices=False)
    rotated = teacher.smoothed_embeddings @ (left @ right).float()
    return student._replace(smoothed_embeddings=F.normalize(rotated), soft_labels=teacher.soft_labels)


def build_frozen_features(fit: FrozenFeatureFit, labels: np.ndarray) -> FrozenFeatures:
    """Build the argument of ``Method.initialize_from_features`` from a fit and the labeled images' classes."""
    return FrozenFeatures(
        labeled_features=fit.labeled_features,
        labels=labels,
        pool_features=fit.pool_features,
        pseudo_labels=fit.pool_predictions.labels,
        confidence=fit.pool_predictions.confidence,
        inlier_logits=fit.compute_inlier_logits(),
        compute_distillation_targets=functools.partial(compute_distillation_targets, fit),
    )

"""Tune: self-distillation of an open-set head, fitted to the frozen features, into the pretrained backbone.

    L = SMOOTHING_WEIGHT L_smoothing + L_class

Both terms act on an image's embedding z: its features in the head's metric, L2-normalized. The metric and the targets
are fixed before the first step. After the last step, the engine fits a new head to the fine-tuned features.

Only pool images are trained on. The labeled images stay unseen, so that cross-validation on them remains valid.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.methods.base import Batch, Method, MethodConfig, StepMetrics
from sdm_fast.methods.frozen_features import DistillationTargets, FrozenFeatures
from sdm_fast.models import Backbone
from sdm_fast.models.token_dropping import enable_token_dropping

EMBEDDING_DIM = 128
SMOOTHING_WEIGHT = 5.0
TEMPERATURE = 0.1  # The class logits are cosine similarities divided by this.


class Tune(Method):
    """Trains only the backbone. The open-set head provides the class and the inlier score.

    The first four buffers are those of ``DistillationTargets``.
    """

    views = ("weak",)
    uses_labeled_images = False
    uses_open_set_head = True
    feature_mean: Tensor
    projection: Tensor
    smoothed_embeddings: Tensor
    soft_labels: Tensor
    class_centroids: Tensor  # (K, EMBEDDING_DIM) L2-normalized

    def __init__(self, backbone: Backbone, config: MethodConfig) -> None:
        super().__init__(backbone, config)
        self.classifier.requires_grad_(False)
        enable_token_dropping(backbone.network)
        self.register_buffer("feature_mean", torch.zeros(backbone.feature_dim))
        self.register_buffer("projection", torch.zeros(backbone.feature_dim, EMBEDDING_DIM))
        self.register_buffer("smoothed_embeddings", torch.zeros(config.pool_size, EMBEDDING_DIM))
        self.register_buffer("soft_labels", torch.zeros(config.pool_size, config.class_count))
        self.register_buffer("class_centroids", torch.zeros(config.class_count, EMBEDDING_DIM))

    def initialize_from_features(self, frozen: FrozenFeatures) -> None:
        self.set_targets(frozen.compute_distillation_targets())

    def set_targets(self, targets: DistillationTargets) -> None:
        """Copy the targets into the buffers, zero-padding embeddings of fewer than EMBEDDING_DIM dimensions."""
        padding = (0, EMBEDDING_DIM - targets.projection.shape[1])
        self.feature_mean.copy_(targets.feature_mean)
        self.projection.copy_(F.pad(targets.projection, padding))
        self.smoothed_embeddings.copy_(F.pad(targets.smoothed_embeddings, padding))
        self.soft_labels.copy_(targets.soft_labels)
        self.class_centroids.copy_(F.normalize(self.soft_labels.T @ self.smoothed_embeddings))

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Map (M, feature_dim) features to (M, EMBEDDING_DIM) embeddings z."""
        return F.normalize((F.normalize(features) - self.feature_mean) @ self.projection)

    def compute_smoothing_loss(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """Return L_smoothing = 1/M sum_i (1 - z_i . smoothed_embeddings_i). It also clusters each unknown class."""
        return 1 - (embeddings * self.smoothed_embeddings[batch.pool_indices]).sum(1).mean()

    def compute_loss(self, batch: Batch, labeled: Tensor, *views: Tensor) -> tuple[Tensor, StepMetrics]:
        """Return the weighted sum of the two terms.

        L_class = -1/M sum_i soft_labels_i . log softmax(z_i . class_centroids / TEMPERATURE)
        """
        (weak,) = views
        embeddings = self.compute_embeddings(weak)
        loss_smoothing = self.compute_smoothing_loss(batch, embeddings)
        class_logits = embeddings @ self.class_centroids.T / TEMPERATURE
        loss_class = F.cross_entropy(class_logits, self.soft_labels[batch.pool_indices])
        metrics = {"loss_surroundings": loss_smoothing, "loss_class": loss_class}  # These are public log keys.
        return SMOOTHING_WEIGHT * loss_smoothing + loss_class, metrics

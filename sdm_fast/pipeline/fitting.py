"""Stage 3: fit the open-set head on frozen features, and score the pool with it."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdm_fast.data.datasets import DatasetSplits, ImageDataset
from sdm_fast.models import Backbone
from sdm_fast.models.inference import InferenceBackbone, resolve_inference_dtype
from sdm_fast.openset import FitResult, OpenSetPredictions, fit_open_set_head, predict_batches
from sdm_fast.openset.config import DEFAULT_CONFIG
from sdm_fast.pipeline.features import extract_features
from sdm_fast.runs.settings import Settings
from sdm_fast.utils.labels import OUTLIER_LABEL_ID
from sdm_fast.utils.progress import Progress

logger = logging.getLogger(__name__)

_LOGITS_PER_STD = 3.0  # An OOD statistic one standard deviation above the outliers' gets an inlier probability of 95%.
_DEFAULT_OUTLIER_FRACTION = 0.4  # assumed if the labels are too few for an estimate
_SCORE_EPSILON = 0.01  # the minimum distance of a score from 0 and 1, where the OOD statistic is infinite


class FrozenFeatureFit(NamedTuple):
    """An open-set head, the features that it was fitted on, and its predictions for the pool."""

    labeled_features: np.ndarray  # (N, feature_dim) of the labeled samples that have a class
    pool_features: np.ndarray  # (M, feature_dim)
    fit_result: FitResult
    pool_predictions: OpenSetPredictions

    def compute_inlier_logits(self) -> Tensor:
        """Return (M) logits for the pool samples being inliers. The estimated outlier fraction of them is negative."""
        scores = torch.from_numpy(self.pool_predictions.scores).clamp(_SCORE_EPSILON, 1 - _SCORE_EPSILON)
        statistics = (math.pi * (scores - 0.5)).tan()  # inverts the arctangent of the head's score
        estimate = self.fit_result.outlier_fraction
        outlier_fraction = estimate.value if estimate else _DEFAULT_OUTLIER_FRACTION
        return _LOGITS_PER_STD * (statistics - statistics.quantile(outlier_fraction))


def fit_head(
    labeled_features: np.ndarray,
    labels: np.ndarray,
    pool_features: np.ndarray,
    target_recall: float,
    device: torch.device,
) -> FrozenFeatureFit:
    """Fit an open-set head, and run it on the pool.

    Args:
        labeled_features: (N, feature_dim) features of the labeled samples.
        labels: (N) class indices, or ``OUTLIER_LABEL_ID``.
        pool_features: (M, feature_dim) features of the unlabeled samples; may be memory-mapped.
        target_recall: the fraction of inliers that the threshold should accept.
        device: where to fit and run the head.
    """
    fit_result = fit_open_set_head(labeled_features, labels, pool_features, target_recall, device)
    for warning in fit_result.warnings:
        logger.warning(warning)
    with Progress("scoring", len(pool_features)) as progress:
        predictions = predict_batches(fit_result.head, pool_features, progress.advance)
    is_outlier = labels == OUTLIER_LABEL_ID
    class_features = labeled_features[~is_outlier] if is_outlier.any() else labeled_features
    return FrozenFeatureFit(class_features, pool_features, fit_result, predictions)


def subsample_pool(pool: ImageDataset, class_count: int) -> ImageDataset:
    """Select as many distinct images as the head is fitted on. The choice depends on their content, not on a seed."""
    _, first_indices = np.unique(pool.checksums, return_index=True)
    return pool[np.sort(first_indices[: DEFAULT_CONFIG.get_max_pool_nodes(class_count)])]


def build_inference_backbone(backbone: Backbone, settings: Settings) -> InferenceBackbone:
    """Return ``backbone`` with the numerics that ``load_model`` gives it by default."""
    return InferenceBackbone(backbone, resolve_inference_dtype("auto", backbone.device, settings.arch))


def get_fitted_images(splits: DatasetSplits, pool: ImageDataset) -> tuple[ImageDataset, ImageDataset, ImageDataset]:
    """Return the labeled images, the labeled outliers and ``pool``."""
    return splits.labeled, splits.labeled_outliers, pool


def fit_split_features(
    features: Sequence[np.ndarray], splits: DatasetSplits, settings: Settings, device: torch.device
) -> FrozenFeatureFit:
    """Fit a head to the ``features`` of each result of ``get_fitted_images``.

    The rows of the out-of-fold predictions are ``splits.labeled``, followed by ``splits.labeled_outliers``.
    """
    labeled, outliers, pool = features
    labels = np.concatenate([splits.labeled.labels, splits.labeled_outliers.labels])
    return fit_head(np.concatenate([labeled, outliers]), labels, pool, settings.keep, device)


def fit_on_frozen_features(
    backbone: InferenceBackbone, splits: DatasetSplits, pool: ImageDataset, settings: Settings
) -> FrozenFeatureFit:
    """Extract features with ``backbone``, and fit a head on the labeled images and ``pool``.

    The features are cached, so a second call with the same weights does not run the backbone.
    """
    results, _ = extract_features(backbone, get_fitted_images(splits, pool), settings.decoding)
    return fit_split_features([result.features for result in results], splits, settings, backbone.device)

"""The metrics and the confusion matrix of a model on a test set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdm_fast.data.datasets import UNKNOWN_LABEL_ID, DatasetSplits, ImageDataset
from sdm_fast.methods import Method
from sdm_fast.pipeline.confusion import ConfusionMatrix
from sdm_fast.pipeline.model import Model, ModelOutputs, predict_images
from sdm_fast.runs.metrics import EvaluationMetrics, TestSetMetrics

_MAX_TARGET_LABELED_COUNT = 1024  # labeled images from which `target_auroc` samples its batches


class Evaluation(NamedTuple):
    """The result of ``evaluate_model``."""

    metrics: EvaluationMetrics
    test_outputs: ModelOutputs | None  # None without a test split


def compute_auroc(is_inlier: np.ndarray, scores: np.ndarray) -> float:
    """Compute the probability that a random inlier scores higher than a random outlier."""
    outlier_scores = np.sort(scores[~is_inlier])
    inlier_scores = scores[is_inlier]
    # The mean of the two ranks counts a tie as one half.
    ranks = np.searchsorted(outlier_scores, inlier_scores) + np.searchsorted(outlier_scores, inlier_scores, "right")
    return float(ranks.mean() / (2 * len(outlier_scores)))


def _compute_fraction(mask: np.ndarray) -> float | None:
    return float(mask.mean()) if len(mask) else None


def _compute_top_k_accuracies(logits: Tensor, labels: np.ndarray) -> TestSetMetrics:
    sorted_classes = logits.argsort(dim=1, descending=True, stable=True).numpy()
    label_ranks = (sorted_classes == labels[:, None]).argmax(1)
    return {
        "accuracy": float(np.mean(label_ranks < 1)),
        "top2": float(np.mean(label_ranks < 2)),
        "top3": float(np.mean(label_ranks < 3)),
        "top4": float(np.mean(label_ranks < 4)),
        "top5": float(np.mean(label_ranks < 5)),
    }


def _compute_target_auroc(
    model: Method, labeled: ImageDataset, test_features: Tensor, is_inlier: np.ndarray
) -> float | None:
    """Compute the AUROC of the outlier head's training targets on the test images, at the training batch size.

    Returns None for a method that has no such targets.
    """
    device = model.classifier.weight.device
    probe = test_features[:1].to(device)
    if model.compute_outlier_targets(probe, probe) is None:
        return None
    generator = torch.Generator().manual_seed(0)
    subset = labeled[torch.randperm(len(labeled), generator=generator)[:_MAX_TARGET_LABELED_COUNT].numpy()]
    labeled_features = predict_images(model, subset.iter_batches(), return_features=True).features

    batch_size = model.config.batch_size
    permutation = torch.randperm(len(test_features), generator=generator)
    targets = torch.empty(len(test_features))
    for test_indices in permutation.split(batch_size * model.config.unlabeled_ratio):
        labeled_indices = torch.randint(len(labeled_features), (batch_size,), generator=generator)
        batch_targets = model.compute_outlier_targets(
            test_features[test_indices].to(device), labeled_features[labeled_indices].to(device)
        )
        assert batch_targets is not None
        targets[test_indices] = batch_targets.cpu()
    return compute_auroc(is_inlier, targets.numpy())


def _compute_outlier_flags(outputs: ModelOutputs, threshold: float) -> np.ndarray:
    return outputs.scores.double().numpy() < threshold


def compute_test_metrics(labels: np.ndarray, outputs: ModelOutputs, threshold: float | None) -> TestSetMetrics:
    """Compare a model's ``outputs`` for N test images with their (N) class indices or ``UNKNOWN_LABEL_ID``.

    The fraction that is sorted right and the inlier and outlier recalls need a ``threshold``.
    """
    is_inlier = labels != UNKNOWN_LABEL_ID
    metrics: TestSetMetrics = {"sorted_right": None, "accuracy": None, "auroc": None}
    if is_inlier.any():
        metrics |= _compute_top_k_accuracies(outputs.logits[torch.from_numpy(is_inlier)], labels[is_inlier])
    if is_inlier.all():
        metrics["auroc_reason"] = "the test set has no outliers"
    elif not is_inlier.any():
        metrics["auroc_reason"] = "the test set has no images of the known classes"
    else:
        metrics["auroc"] = compute_auroc(is_inlier, outputs.scores.numpy())
    if threshold is not None:
        is_flagged = _compute_outlier_flags(outputs, threshold)
        decisions = np.where(is_flagged, UNKNOWN_LABEL_ID, outputs.logits.argmax(1).numpy())
        metrics["sorted_right"] = _compute_fraction(decisions == labels)
        metrics["known_kept"] = _compute_fraction(~is_flagged[is_inlier])
        metrics["outliers_flagged"] = _compute_fraction(is_flagged[~is_inlier])
    return metrics


def build_confusion_matrix(
    classes: Sequence[str], labels: np.ndarray, outputs: ModelOutputs, threshold: float | None
) -> ConfusionMatrix:
    """Count the decisions on the test images. The other arguments are those of ``compute_test_metrics``."""
    is_flagged = None if threshold is None else _compute_outlier_flags(outputs, threshold)
    return ConfusionMatrix.from_predictions(classes, labels, outputs.logits.argmax(1).numpy(), is_flagged)


def evaluate_model(model: Model, splits: DatasetSplits, threshold: float | None) -> Evaluation:
    """Evaluate ``model`` on ``splits.test``."""
    metrics: EvaluationMetrics = {"threshold": threshold, "calibration_images": len(splits.calibration)}
    if splits.test is None:
        return Evaluation(metrics, None)
    outputs = predict_images(model, splits.test.iter_batches(), return_features=True)
    metrics = {**compute_test_metrics(splits.test.labels, outputs, threshold), **metrics}
    if metrics["auroc"] is not None and isinstance(model, Method):
        is_inlier = splits.test.labels != UNKNOWN_LABEL_ID
        metrics["target_auroc"] = _compute_target_auroc(model, splits.labeled, outputs.features, is_inlier)
    return Evaluation(metrics, outputs)

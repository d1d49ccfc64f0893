"""Evaluate a model on test files, through the feature cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdm_fast.data.datasets import UNKNOWN_LABEL_ID
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.loading import FileListing
from sdm_fast.data.splitting import check_test_classes
from sdm_fast.errors import InputError
from sdm_fast.pipeline import SINGLE_CLASS_NAME
from sdm_fast.pipeline.confusion import ConfusionMatrix
from sdm_fast.pipeline.dataset import get_user_labels
from sdm_fast.pipeline.evaluation import build_confusion_matrix, compute_test_metrics
from sdm_fast.pipeline.feature_cache import Features
from sdm_fast.pipeline.model import Model, predict_features
from sdm_fast.report.predictions import Predictions
from sdm_fast.runs.metrics import TestSetMetrics


class FileEvaluation(NamedTuple):
    """A model's results on N test files."""

    metrics: TestSetMetrics
    confusion_matrix: ConfusionMatrix
    predictions: Predictions
    labels: np.ndarray  # (N) indices into the model's classes, or UNKNOWN_LABEL_ID


def check_test_listing(listing: FileListing, classes: Sequence[str]) -> None:
    """Raise ``InputError`` if the test images of one of the model's ``classes`` would count as outliers."""
    test_classes = sorted(set(listing.labels_by_path.values()))
    check_test_classes(test_classes, list(classes))
    if list(classes) == [SINGLE_CLASS_NAME] and SINGLE_CLASS_NAME not in test_classes:
        raise InputError(
            f"the labeled images have no classes, so --test needs a class named {SINGLE_CLASS_NAME!r} for its inliers"
        )


def evaluate_files(
    model: Model,
    classes: Sequence[str],
    threshold: float | None,
    listing: FileListing,
    features: Features,
    decoder: ImageDecoder,
) -> FileEvaluation:
    """Evaluate ``model`` on the ``features`` of ``listing``. A test class that is not in ``classes`` is an outlier."""
    test = get_user_labels(listing, features, decoder)
    class_to_index = {name: index for index, name in enumerate(classes)}
    label_ids = {label: class_to_index.get(name, UNKNOWN_LABEL_ID) for label, name in enumerate(test.classes)}
    labels = np.array([label_ids.get(label, UNKNOWN_LABEL_ID) for label in test.labels.tolist()])
    outputs = predict_features(model, features.features)
    return FileEvaluation(
        compute_test_metrics(labels, outputs, threshold),
        build_confusion_matrix(classes, labels, outputs, threshold),
        Predictions.from_logits(test.images, outputs.scores, outputs.logits),
        labels,
    )

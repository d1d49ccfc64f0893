"""Start a session from a saved model. Its knowledge enters each fit as labeled seed examples."""

import contextlib
import zipfile
from pathlib import Path

import numpy as np

from sdm_fast.data import sources
from sdm_fast.models import Backbone
from sdm_fast.pipeline.model import get_inference_backbone, load_float32_model, predict_labels
from sdm_fast.pipeline.predictor import Predictor
from sdm_fast.review.feature_set import SeedExamples
from sdm_fast.review.options import BackboneOptions
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.utils.atomic_io import atomic_write

_EXAMPLES_NAME = "examples.npz"
_MAX_PSEUDO_LABEL_CANDIDATES = 8192
_MAX_PSEUDO_LABELS_PER_CLASS = 20
_MIN_PSEUDO_LABEL_QUANTILE = 0.5  # of confidence times score, among the accepted images of a class


def write_examples(directory: RunDirectory, features: np.ndarray, names: list[str]) -> None:
    """Store the labeled ``features`` that the run's model was fitted on, with the digest of the model file."""
    digest = np.uint64(sources.compute_digest(directory.model))
    with atomic_write(directory.path / _EXAMPLES_NAME) as file:
        np.savez(file, features=features, names=np.array(names), model_digest=digest)


def _read_examples(directory: RunDirectory) -> SeedExamples | None:
    """Return None if the file is missing or damaged, or belongs to a model that has been replaced."""
    errors = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
    with contextlib.suppress(*errors), np.load(directory.path / _EXAMPLES_NAME) as arrays:
        if int(arrays["model_digest"]) == sources.compute_digest(directory.model):
            return SeedExamples(arrays["features"], arrays["names"].tolist())
    return None


class SavedModel:
    """The model in the run directory ``path``."""

    def __init__(self, path: Path, options: BackboneOptions) -> None:
        self._path = path.absolute()
        self._predictor = Predictor(path, options.device, options.precision, options.bit_depth)
        self._examples = _read_examples(RunDirectory(path))
        self.spec = self._predictor.model_spec
        self.decoder = self._predictor.decoder
        self.backbone = get_inference_backbone(self._predictor.model)

    def load_float32(self) -> Backbone:
        model, _ = load_float32_model(self._path, self.backbone.device)
        return model.backbone

    def get_seeds(self, pool_features: np.ndarray, pool_indices: np.ndarray) -> SeedExamples:
        """Return the model's own examples if it has stored them, and otherwise confident pseudo-labels of the pool."""
        if self._examples:
            return self._examples
        rows = np.random.default_rng(0).permutation(len(pool_features))[:_MAX_PSEUDO_LABEL_CANDIDATES]
        features = np.asarray(pool_features[rows])
        scores, labels, confidence = predict_labels(self._predictor.model, features)
        certainty = scores * confidence
        is_accepted = scores.astype(float) >= (self._predictor.threshold or 0)
        selected: list[int] = []
        for label in np.unique(labels[is_accepted]):
            members = np.flatnonzero(is_accepted & (labels == label))
            members = members[certainty[members] >= np.quantile(certainty[members], _MIN_PSEUDO_LABEL_QUANTILE)]
            selected += members[:_MAX_PSEUDO_LABELS_PER_CLASS].tolist()
        names = [self.spec.classes[label] for label in labels[selected]]
        return SeedExamples(features[selected], names, pool_indices[rows[selected]])

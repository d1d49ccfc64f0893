"""Keep a session's features, query selector and model up to date with its labels."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from sdm_fast.openset import QuerySelector
from sdm_fast.openset.bursts import find_bursts
from sdm_fast.review.examples import Examples, collect_examples
from sdm_fast.review.feature_set import FeatureSet
from sdm_fast.review.image_labels import ImageLabels
from sdm_fast.review.label_editor import LabelEditor
from sdm_fast.review.learning.extractor import FeatureExtractor
from sdm_fast.review.learning.feature_loader import FeatureLoader
from sdm_fast.review.learning.history import HistoryRecorder
from sdm_fast.review.learning.pool_model import PoolModel
from sdm_fast.review.suggestions import Suggestion

# While features arrive, the selector and the model are rebuilt when their number has grown by these factors.
_SELECTOR_GROWTH = 1.5
_MODEL_GROWTH = 1.25


def _is_outdated(used: FeatureSet, latest: FeatureSet, growth: float) -> bool:
    return used is not latest and (latest.is_complete or len(latest.pool_indices) >= growth * len(used.pool_indices))


class Learner:
    """The state that depends on features. Its attributes are immutable snapshots, which any thread may read.

    Attributes:
        feature_set: the features so far, or None before the first batch.
        model: the latest fit, or None if no class has an example.
        burst_ids: (N) the catalog index of the first image in each image's burst, or None before ``update_bursts``.
    """

    def __init__(self, editor: LabelEditor, extractor: FeatureExtractor, is_progressive: bool) -> None:
        self.extractor = extractor
        self.feature_set: FeatureSet | None = None
        self.model: PoolModel | None = None
        self.burst_ids: np.ndarray | None = None
        self.loader = FeatureLoader(
            editor.catalog, extractor, lambda: editor.get_labels().example_indices, is_progressive
        )
        self._editor = editor
        self._history = HistoryRecorder(editor.project)
        self._selector: tuple[FeatureSet, QuerySelector] | None = None
        self._model_lock = threading.Lock()
        self._model_inputs: tuple[object, ...] = ()
        if extractor.saved_model:
            editor.saved_classes = extractor.saved_model.spec.classes

    def load_features(self) -> Iterator[None]:
        """Compute all features, and yield after each batch, so that the caller can stop."""
        for feature_set in self.loader.iter_snapshots():
            if feature_set:
                if self._selector is None or _is_outdated(self._selector[0], feature_set, _SELECTOR_GROWTH):
                    self._selector = feature_set, QuerySelector(feature_set.pool_features, self.extractor.device)
                self.feature_set = feature_set
            yield
        with contextlib.suppress(OSError):  # Old paths lose no label, so a full disk must not stop the session.
            self._editor.update_paths()

    def update_bursts(self) -> None:
        """Group the near-duplicates. The features must be complete."""
        assert self.feature_set and self.feature_set.is_complete
        indices = self.feature_set.pool_indices
        burst_ids = np.arange(self.feature_set.catalog_size)
        burst_ids[indices] = indices[find_bursts(self.feature_set.pool_features, self.extractor.device)]
        self.burst_ids = burst_ids

    def _collect_examples(self, labels: ImageLabels, feature_set: FeatureSet) -> Examples:
        return collect_examples(labels, feature_set, self._editor.project.get_state().settings.model_classes)

    def select_queries(self, labels: ImageLabels, count: int, is_excluded: np.ndarray) -> list[Suggestion]:
        """Run the query selector, which is quick and does not wait for a fit. ``is_excluded`` masks the catalog."""
        assert self._selector and self.feature_set
        pool_indices, selector = self._selector[0].pool_indices, self._selector[1]
        examples = self._collect_examples(labels, self.feature_set)
        excluded_rows = np.flatnonzero(is_excluded[pool_indices])
        queries = selector.select_queries(examples.features, examples.labels, count, examples.group_ids, excluded_rows)
        return [
            Suggestion(
                pool_indices[query.indices].tolist(), examples.get_label_name(query.predicted_label), query.confidence
            )
            for query in queries
        ]

    def _get_inputs(self) -> tuple[ImageLabels, FeatureSet | None, float | None]:
        return self._editor.get_labels(), self.feature_set, self._editor.project.get_state().settings.keep

    def is_model_current(self) -> bool:
        """Return whether ``update_model`` has finished for the current labels, features and threshold."""
        labels, feature_set, keep = self._get_inputs()
        used = self._model_inputs
        return bool(used) and used[0] is labels and used[1] is feature_set and used[2] == keep

    def _fit_model(self, labels: ImageLabels, feature_set: FeatureSet) -> PoolModel | None:
        examples = self._collect_examples(labels, feature_set)
        model = self.model
        if not examples.classes:
            return None
        if model and model.examples.has_same_labels(examples):
            is_reusable = not _is_outdated(model.feature_set, feature_set, _MODEL_GROWTH)
            if is_reusable:
                return model
        return PoolModel.fit(feature_set, examples, self.extractor.device)

    def update_model(self) -> PoolModel | None:
        """Refit if the labels or the features have changed, recluster if the threshold has, and return the model."""
        with self._model_lock:
            labels, feature_set, keep = inputs = self._get_inputs()
            if feature_set and not self.is_model_current():
                self.model = self._fit_model(labels, feature_set)
                if self.model:
                    self._history.record_fit(self.model, labels)
                    self.model = self.model.with_keep(keep).review_pool()
                self._model_inputs = inputs
            return self.model

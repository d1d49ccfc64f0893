"""The state of a session, addressed by image index. ``ReviewSession`` and the server are both built on it."""

import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sdm_fast.config.options import check_range
from sdm_fast.data import sources
from sdm_fast.data.labels.project_table import make_absolute
from sdm_fast.errors import InputError
from sdm_fast.report.decisions import Decisions
from sdm_fast.review.catalog import ImageCatalog
from sdm_fast.review.feature_set import FeatureSet
from sdm_fast.review.inputs import PoolListing
from sdm_fast.review.label_editor import LabelEditor
from sdm_fast.review.options import BackboneOptions
from sdm_fast.review.project import Project
from sdm_fast.review.suggestions import Suggestion, select_suggestions
from sdm_fast.review.user_decisions import apply_user_labels, create_empty_decisions

if TYPE_CHECKING:
    from sdm_fast.review.learning.learner import Learner
    from sdm_fast.review.learning.pool_model import PoolModel

_MIN_POOL_ROWS = 100


class Workspace:
    """A pool with its project. The methods are thread-safe, and answer from what has been computed so far.

    Args:
        pool: the images.
        project: the project.
        initial_labels: the labels of the ``labeled`` sources by path, which are copied into the project.
        options: the backbone.
        input_paths: the files and directories that an export must not overwrite.

    Attributes:
        learner: None until ``create_learner``, which imports torch.
    """

    def __init__(
        self,
        pool: PoolListing,
        project: Project,
        initial_labels: dict[str, str],
        options: BackboneOptions,
        input_paths: Sequence[Path] = (),
    ) -> None:
        self.pool = pool
        self.project = project
        self.options = options
        self.input_paths = input_paths
        stored_paths = (make_absolute(row.path, project.directory) for row in project.get_state().records.values())
        self.catalog = ImageCatalog(pool.paths, [*filter(sources.is_file, stored_paths), *initial_labels])
        self.editor = LabelEditor(project, self.catalog)
        self.editor.import_labels(initial_labels)
        self.learner: Learner | None = None
        self._decisions_lock = threading.Lock()
        self._cached: tuple[tuple[object, object, float | None], PoolModel | None, Decisions] | None = None

    def create_learner(self, is_progressive: bool) -> "Learner":
        from sdm_fast.review.learning.extractor import FeatureExtractor
        from sdm_fast.review.learning.learner import Learner

        self.learner = Learner(self.editor, FeatureExtractor(self.options), is_progressive)
        return self.learner

    def get_feature_set(self) -> FeatureSet | None:
        return self.learner.feature_set if self.learner else None

    def has_enough_features(self) -> bool:
        """Return whether the suggestions come from enough images to contain clusters."""
        feature_set = self.get_feature_set()
        return feature_set is not None and (feature_set.is_complete or len(feature_set.pool_indices) >= _MIN_POOL_ROWS)

    def get_predictions(self) -> tuple["PoolModel | None", Decisions]:
        """Return the latest model at the current threshold, and its decisions under the current labels."""
        with self._decisions_lock:
            labels = self.editor.get_labels()
            model = self.learner.model if self.learner else None
            keep = self.project.get_state().settings.keep
            used = self._cached[0] if self._cached else None
            if self._cached is None or not used or used[0] is not labels or used[1] is not model or used[2] != keep:
                adjusted_model = model.with_keep(keep) if model else None
                if adjusted_model:
                    decisions = adjusted_model.build_decisions(labels, self.catalog.pool_count)
                else:
                    decisions = apply_user_labels(create_empty_decisions(labels, self.catalog.pool_count), labels)
                self._cached = (labels, model, keep), adjusted_model, decisions
            return self._cached[1:]

    def get_decisions(self) -> Decisions:
        return self.get_predictions()[1]

    def set_keep(self, keep: float | None) -> None:
        if keep is not None:
            check_range("keep", keep)
        with self.project.edit() as draft:
            draft.update_settings(keep=keep)

    def suggest_queries(self, count: int, skipped_indices: Collection[int] = ()) -> list[Suggestion]:
        labels = self.editor.get_labels()
        return select_suggestions(self.learner, labels, self.catalog.pool_count, count, skipped_indices)

    def rank_by_image(self, index: int) -> np.ndarray:
        """Return the pool's indices by descending similarity to the image at ``index``."""
        feature_set = self.get_feature_set()
        if feature_set is None or feature_set.rows[index] < 0:
            name = self.catalog.get_display_name(index)
            raise InputError(f"{name} has no features: it cannot be read, or has not been processed yet")
        return feature_set.rank_pool(np.array(feature_set.features[feature_set.rows[index]]))

    def rank_by_text(self, text: str) -> np.ndarray:
        """Return the pool's indices by descending similarity to ``text``."""
        feature_set = self.get_feature_set()
        if not text.strip():
            raise InputError("the search text is empty")
        if self.learner is None or feature_set is None:
            raise InputError("text search needs features, and none have been computed yet")
        return feature_set.rank_pool(self.learner.extractor.text_encoder.encode_text(text))

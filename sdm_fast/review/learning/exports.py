"""Write a session's table, report, sorted directories and model, through the pipeline's last stage."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sdm_fast.config import Config
from sdm_fast.data.sources.collection import RowPath
from sdm_fast.errors import InputError
from sdm_fast.pipeline.dataset import UserLabels
from sdm_fast.pipeline.model_saving import SavedModelOutputs
from sdm_fast.pipeline.results import SCORE_COLUMNS, ResultOutputs, Results, build_pool_columns, write_results
from sdm_fast.pipeline.scored_pool import PoolReview, ScoredPool, build_review_data
from sdm_fast.pipeline.sorting.copying import FileMode
from sdm_fast.pipeline.sorting.job import sort_images
from sdm_fast.report.decisions import NO_LABEL_ID
from sdm_fast.report.predictions import ImageFiles, Predictions
from sdm_fast.report.report import Report, render_report
from sdm_fast.review.examples import NO_IMAGE_INDEX
from sdm_fast.review.learning.extractor import FeatureExtractor
from sdm_fast.review.learning.pool_model import PoolModel
from sdm_fast.review.learning.saved_model import write_examples
from sdm_fast.review.workspace import Workspace
from sdm_fast.utils.outputs import REPORT, TABLE, Output

_COMMAND = "review"
_SORTING_TABLE_NAME = "sorted.csv"  # in the project directory


class Exporter:
    """The results of ``model``, which must be fitted on the current labels and the complete features."""

    def __init__(self, workspace: Workspace, extractor: FeatureExtractor, model: PoolModel) -> None:
        self._workspace = workspace
        self._extractor = extractor
        self._model = model
        self._input_paths = [*workspace.input_paths, workspace.project.labels_path]
        self.pool = self._build_scored_pool()

    def _build_scored_pool(self) -> ScoredPool:
        model, catalog, labels = self._model, self._workspace.catalog, self._workspace.editor.get_labels()
        examples, indices = model.examples, model.feature_set.pool_indices
        assert model.items is not None
        decisions = model.build_decisions(labels, catalog.pool_count)
        fitted_ids = {name: index for index, name in enumerate(examples.classes)}
        is_labeled, final_labels = decisions.is_labeled[indices], decisions.labels[indices]
        has_class = is_labeled & (final_labels >= 0)
        class_ids = model.predictions.labels.copy()
        user_names = (labels.classes[label] for label in final_labels[has_class])
        class_ids[has_class] = [fitted_ids.get(name, other) for name, other in zip(user_names, class_ids[has_class])]
        scores = np.where(is_labeled, has_class, model.predictions.scores).astype(np.float32)
        confidence = np.where(has_class, 1, model.predictions.confidence).astype(np.float32)

        decoder = self._extractor.decoder
        paths = np.where(examples.image_indices == NO_IMAGE_INDEX, "", catalog.paths[examples.image_indices])
        is_open = np.isin(examples.image_indices[model.items.label_error_indices], list(decisions.label_errors))
        items = model.items._replace(
            cluster_ids=decisions.cluster_ids[indices],
            label_error_indices=model.items.label_error_indices[is_open],
            label_error_predictions=model.items.label_error_predictions[is_open],
        )
        user_labels = UserLabels(ImageFiles(paths, decoder), paths, examples.labels, examples.classes)
        return ScoredPool(
            Predictions(ImageFiles(catalog.paths[indices], decoder), scores, class_ids, confidence),
            examples.classes,
            model.fit_result.threshold,
            is_certain_outlier=scores == 0,
            review=PoolReview(user_labels, is_labeled, items),
            is_rejected=final_labels == NO_LABEL_ID,
        )

    def build_columns(self) -> dict[str, np.ndarray]:
        return build_pool_columns(self.pool, SCORE_COLUMNS)

    def compute_metrics(self) -> dict[str, object]:
        """Return the keys of the summary that `score` writes."""
        return {
            **self._model.get_estimates(),
            "labelled": len(self._model.examples.labels),
            "unlabelled": len(self.pool),
            "flagged": self.pool.count_flagged(),
            "keep": self._model.keep,
            "threshold": self.pool.threshold,
        }

    def write_table(self, path: Path) -> None:
        table = Output(path, TABLE, _COMMAND, self._input_paths)
        skipped = table.create_sidecar(".skipped.csv", TABLE, self._input_paths)
        outputs = ResultOutputs(table, SCORE_COLUMNS, self._get_pool_sources(), skipped=skipped)
        digests = self._workspace.catalog.digests[self._model.feature_set.pool_indices]
        write_results(outputs, Results(self.pool, self._model.feature_set.skipped, digests=digests))

    def _get_pool_sources(self) -> Sequence[Path]:
        return self._workspace.pool.sources or [Path(self.pool.sample_ids[0])]

    def write_report(self, path: Path) -> None:
        output = Output(path, REPORT, _COMMAND, self._input_paths)
        pool = self.pool
        assert pool.review is not None and pool.is_rejected is not None
        report = Report(
            title=self._workspace.pool.name,
            metrics=self.compute_metrics(),
            classes=pool.classes,
            threshold=pool.threshold,
            pool=pool.predictions._replace(labels=np.where(pool.is_rejected, NO_LABEL_ID, pool.predictions.labels)),
            notes=self._model.format_notes(),
            skipped=self._model.feature_set.skipped,
            review=build_review_data(pool.review),
        )
        output.write(render_report(report))

    def sort_files(self, output_directory: Path, min_confidence: float | None, mode: FileMode) -> None:
        if any(isinstance(path, RowPath) for path in self.pool.sample_ids):
            raise InputError("the pool has in-memory images, which have no files to sort; use get_predictions")
        table_path = self._workspace.project.directory / _SORTING_TABLE_NAME
        self.write_table(table_path)
        sort_images(table_path, output_directory, min_confidence, mode)

    def save_model(self, directory: Path) -> None:
        outputs = SavedModelOutputs(directory, _COMMAND, self._input_paths)
        model, examples = self._model, self._model.examples
        backbone, spec = self._extractor.load_for_saving(examples.classes, model.keep, len(self.pool))
        outputs.save_model(backbone, spec, model.get_reportable_result(), self.compute_metrics(), Config())
        if not model.uses_pseudo_labels:
            names = [str(examples.get_label_name(label)) for label in examples.labels]
            write_examples(outputs.directory, examples.features, names)

"""The ``score`` job: from images or embeddings to a sorted table, a report and, on request, a model."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from sdm_fast.config import Config
from sdm_fast.config.options import check_range, resolve_pretrained_arch
from sdm_fast.data.embeddings import is_npy_file
from sdm_fast.data.labels.names import is_outlier_label
from sdm_fast.data.labels.options import LabelOptions
from sdm_fast.data.listing import check_paths_exist
from sdm_fast.data.loading import SourceListings
from sdm_fast.errors import InputError
from sdm_fast.models import Backbone
from sdm_fast.openset import FitResult
from sdm_fast.pipeline import SINGLE_CLASS_NAME
from sdm_fast.pipeline.dataset import EmbeddingInputs, ImageInputs, get_image_files, get_user_labels, load_dataset
from sdm_fast.pipeline.embedding import create_decoder
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.file_evaluation import FileEvaluation, check_test_listing, evaluate_files
from sdm_fast.pipeline.fitting import fit_head
from sdm_fast.pipeline.lazy_backbone import LazyBackbone
from sdm_fast.pipeline.model_saving import SavedModelOutputs
from sdm_fast.pipeline.open_set_model import OpenSetModel, get_estimates
from sdm_fast.pipeline.results import (
    REPORT_SUFFIX,
    SCORE_COLUMNS,
    ResultOutputs,
    Results,
    create_label_table_output,
    write_results,
)
from sdm_fast.pipeline.scored_pool import ScoredPool, build_review_data, review_pool
from sdm_fast.pipeline.threshold import format_threshold_warnings
from sdm_fast.report.paths import get_pool_name
from sdm_fast.report.predictions import Predictions
from sdm_fast.report.report import Report
from sdm_fast.runs.metrics import format_estimates, format_missing_estimates, format_summary
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.utils.distributed import DistributedContext
from sdm_fast.utils.outputs import METRICS, REPORT, TABLE, Output

logger = logging.getLogger(__name__)

_COMMAND = "score"


@dataclass(frozen=True, kw_only=True)
class ScoreJob:
    """The arguments of ``score_pool``, named like the flags of ``sdm-fast score``, whose help explains them."""

    labeled: Sequence[Path]
    unlabeled: Path
    test: Path | None
    labels: Path | None
    path_column: str | None
    label_column: str | None
    output: Path
    keep: float
    ask: int
    save: Path | None
    arch: str | None
    weights: Path | None
    image_size: int | None
    bit_depth: int | None
    precision: str

    @property
    def input_paths(self) -> list[Path]:
        """The files and directories that the job reads."""
        return [path for path in (*self.labeled, self.unlabeled, self.test, self.labels, self.weights) if path]


def _get_inputs(job: ScoreJob) -> ImageInputs | EmbeddingInputs:
    """Validate the options of ``job``, and return its inputs."""
    check_paths_exist(*job.input_paths)
    check_range("keep", job.keep)
    check_range("ask", job.ask)
    are_embeddings = is_npy_file(job.unlabeled)
    if any(is_npy_file(source) != are_embeddings for source in job.labeled):
        raise InputError("--labeled and --unlabeled must both be images, or both be .npy files")
    if not job.labeled or (are_embeddings and len(job.labeled) > 1):
        raise InputError("--labeled takes one or more directories and tables, or a single .npy file")
    if job.labels and not are_embeddings:
        raise InputError("--labels is for .npy embeddings; images take their classes from directories or a CSV")
    if job.save and are_embeddings:
        raise InputError("--save makes a model for images; for your own embeddings, use sdm_fast.OpenSetClassifier")
    if job.test and are_embeddings:
        raise InputError("--test is for images; for your own embeddings, use sdm_fast.OpenSetClassifier.score")
    if are_embeddings:
        return EmbeddingInputs(job.unlabeled, job.labeled[0], job.labels)
    return ImageInputs(job.unlabeled, job.labeled, job.test, LabelOptions(job.path_column, job.label_column))


def _create_outputs(job: ScoreJob) -> ResultOutputs:
    inputs = job.input_paths
    table = Output(job.output, TABLE, _COMMAND, inputs)
    return ResultOutputs(
        table,
        SCORE_COLUMNS,
        pool_sources=[job.unlabeled],
        suggestions=create_label_table_output(job.output.with_suffix(".next.csv"), table, inputs),
        label_errors=create_label_table_output(job.output.with_suffix(".suspects.csv"), table, inputs),
        skipped=table.create_sidecar(".skipped.csv", TABLE, inputs),
        report=table.create_sidecar(REPORT_SUFFIX, REPORT, inputs),
        summary=table.create_sidecar(".summary.json", METRICS, inputs),
        confusion_matrix=table.create_sidecar(".confusion.csv", TABLE, inputs),
    )


def _check_test_set(dataset: SourceListings) -> None:
    if dataset.test is not None:
        classes = sorted(name for name in set(dataset.labeled.labels_by_path.values()) if not is_outlier_label(name))
        check_test_listing(dataset.test, classes or [SINGLE_CLASS_NAME])


def _log_metrics(job: ScoreJob, fit_result: FitResult, evaluation: FileEvaluation | None) -> list[str]:
    """Log the estimates and the test metrics, and return the notes for the report."""
    estimates = get_estimates(fit_result)
    for line in format_estimates(estimates):
        logger.info(line)
    threshold_warnings = format_threshold_warnings(fit_result.threshold, job.keep, estimates, has_open_set_head=True)
    for warning in threshold_warnings:
        logger.warning(warning)
    notes = [*fit_result.warnings, *format_missing_estimates(estimates), *threshold_warnings]
    if evaluation:
        logger.info("test set: %s", format_summary({**evaluation.metrics}))
        if "auroc_reason" in evaluation.metrics:
            notes.append(f"No AUROC: {evaluation.metrics['auroc_reason']}.")
    return notes


def _compute_metrics(
    job: ScoreJob, fit_result: FitResult, pool: ScoredPool, labeled_count: int, evaluation: FileEvaluation | None
) -> dict[str, object]:
    return {
        **get_estimates(fit_result),
        **(evaluation.metrics if evaluation else {}),
        "labelled": labeled_count,
        "unlabelled": len(pool),
        "flagged": pool.count_flagged(),
        "keep": job.keep,
        "threshold": fit_result.threshold,
    }


def _build_results(
    job: ScoreJob,
    pool: ScoredPool,
    evaluation: FileEvaluation | None,
    metrics: Mapping[str, object],
    notes: Sequence[str],
    skipped: Mapping[str, str],
) -> Results:
    assert pool.review is not None
    report = Report(
        title=get_pool_name(job.unlabeled),
        metrics=metrics,
        classes=pool.classes,
        threshold=pool.threshold,
        pool=pool.predictions,
        test=evaluation.predictions if evaluation else None,
        test_labels=evaluation.labels if evaluation else None,
        review=build_review_data(pool.review),
        notes=notes,
        skipped=skipped,
    )
    base_directory = pool.get_shareable_base_directory(job.output)
    summary = {**metrics, "base_folder": base_directory} if base_directory else metrics
    confusion_matrix = evaluation.confusion_matrix if evaluation else None
    return Results(pool, skipped, summary, report, confusion_matrix=confusion_matrix)


def score_pool(job: ScoreJob, distributed: DistributedContext) -> None:
    """Score the pool on frozen features, and write the results.

    Args:
        job: the inputs, outputs and options.
        distributed: the processes that share the feature extraction. Rank 0 runs the later stages, which are quick.
    """
    inputs = _get_inputs(job)
    device = distributed.device
    if distributed.is_main_process:
        outputs = _create_outputs(job)
        model_outputs = SavedModelOutputs(job.save, _COMMAND, job.input_paths) if job.save else None
    elif isinstance(inputs, EmbeddingInputs):
        return
    arch = resolve_pretrained_arch(job.arch, job.weights)
    decoder = create_decoder(arch, job.image_size, job.bit_depth) if isinstance(inputs, ImageInputs) else None
    dataset = load_dataset(inputs, None, distributed, require_classes=False)
    _check_test_set(dataset)

    # The backbone may need a download, so the user sees the dataset's summary and errors first.
    backbone = LazyBackbone(arch, decoder.size, job.weights, device, job.precision) if decoder else None
    sample_sets = [samples for samples in (dataset.labeled, dataset.unlabeled, dataset.test) if samples is not None]
    feature_sets, decoder = extract_features(backbone, sample_sets, decoder, distributed)
    if not distributed.is_main_process:
        return
    labeled, unlabeled, *test_sets = feature_sets
    user_labels = get_user_labels(dataset.labeled, labeled, decoder)
    pool_files = get_image_files(dataset.unlabeled, unlabeled, decoder)

    fit = fit_head(labeled.features, user_labels.labels, unlabeled.features, job.keep, device)
    fit_result = fit.fit_result
    predicted = fit.pool_predictions
    predictions = Predictions(pool_files, predicted.scores, predicted.labels, predicted.confidence)
    # The head returns a score of exactly 0 for a labeled outlier and for an all-zero feature vector.
    pool = ScoredPool(predictions, user_labels.classes, fit_result.threshold, predicted.scores == 0)
    pool = review_pool(
        pool, unlabeled.features, predicted.is_labeled, user_labels, labeled.features, job.ask, device, fit_result
    )
    model_classes = pool.classes or [SINGLE_CLASS_NAME]
    evaluation = None
    if test_sets and decoder:
        model = OpenSetModel(Backbone(nn.Identity(), labeled.features.shape[1], (), ()), fit_result.head)
        evaluation = evaluate_files(model, model_classes, pool.threshold, dataset.test, test_sets[0], decoder)

    notes = _log_metrics(job, fit_result, evaluation)
    metrics = _compute_metrics(job, fit_result, pool, len(labeled.features), evaluation)
    skipped = {path: reason for features in feature_sets for path, reason in features.skipped.items()}
    results = _build_results(job, pool, evaluation, metrics, notes, skipped)
    write_results(outputs, dataclasses.replace(results, digests=unlabeled.digests))
    if model_outputs and backbone and decoder:
        spec = ModelSpec.from_score_job(arch, decoder, job.keep, model_classes, len(pool))
        saved_inputs = Config(
            unlabeled=job.unlabeled, test=job.test, path_column=job.path_column, label_column=job.label_column
        )
        model_outputs.save_model(backbone.load_float32(), spec, fit_result, metrics, saved_inputs)

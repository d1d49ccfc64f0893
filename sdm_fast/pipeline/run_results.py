"""The stages after training: evaluate the run's model, score the pool with it, and write the results."""

import dataclasses
import hashlib
import logging

import numpy as np
import torch

from sdm_fast.config.options import DEFAULT_ASK, Config
from sdm_fast.data.datasets import UNKNOWN_LABEL_ID, DatasetSplits, ImageDataset, compute_fingerprint
from sdm_fast.pipeline.dataset import UserLabels
from sdm_fast.pipeline.evaluation import build_confusion_matrix, evaluate_model
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.model import Model, get_inference_backbone, load_model, predict_labels
from sdm_fast.pipeline.results import ResultOutputs, Results, create_label_table_output, write_results
from sdm_fast.pipeline.scored_pool import ScoredPool, build_review_data, review_pool
from sdm_fast.pipeline.threshold import format_threshold_warnings
from sdm_fast.report.paths import get_pool_name
from sdm_fast.report.predictions import Predictions
from sdm_fast.report.report import Report
from sdm_fast.runs.checkpoint import Header
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.runs.logs import LogWriter, read_log
from sdm_fast.runs.metrics import (
    EvaluationMetrics,
    Metrics,
    fill_missing_estimates,
    format_estimates,
    format_missing_estimates,
)
from sdm_fast.runs.migrations import compute_legacy_results_fingerprint
from sdm_fast.utils.labels import OUTLIER_LABEL_ID
from sdm_fast.utils.outputs import REPORT, TABLE, Output

logger = logging.getLogger(__name__)

_COMMAND = "train"
_COLUMNS = ("path", "label", "confidence", "inlier_score", "is_outlier", "group")


def _compute_paths_fingerprint(splits: DatasetSplits) -> str:
    paths = splits.full_pool.paths.tolist() if splits.full_pool else []
    return hashlib.sha256(ascii(paths).encode()).hexdigest()


def are_results_current(directory: RunDirectory, metrics: Metrics, splits: DatasetSplits, config: Config) -> bool:
    """Return whether the results exist, and match the test set, the pool's paths and the ``ask`` option."""
    if not directory.report.exists() or (splits.full_pool and not directory.predictions.exists()):
        return False
    if splits.full_pool and config.ask is not None and config.ask != metrics.get("ask", DEFAULT_ASK):
        return False
    if "inputs" in metrics:
        return metrics["inputs"] == compute_legacy_results_fingerprint(splits)
    if splits.test is not None and metrics.get("test_images") != compute_fingerprint(splits.classes, splits.test):
        return False
    return metrics.get("pool_paths") == _compute_paths_fingerprint(splits)


def create_run_outputs(directory: RunDirectory, config: Config) -> ResultOutputs:
    """Create the outputs of a run. Call this before training: it raises if a path is not writable."""
    inputs = config.get_input_paths()
    table = Output(directory.predictions, TABLE, _COMMAND, inputs)
    return ResultOutputs(
        table,
        _COLUMNS,
        pool_sources=config.get_input_paths("unlabeled"),
        suggestions=create_label_table_output(directory.suggestions, table, inputs),
        label_errors=create_label_table_output(directory.label_errors, table, inputs),
        report=Output(directory.report, REPORT, _COMMAND, inputs),
        confusion_matrix=Output(directory.path / "confusion.csv", TABLE, _COMMAND, inputs),
    )


def _look_up_user_labels(pool: ImageDataset, labeled: ImageDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the (M) mask of the pool images whose pixels equal a labeled image's, and their (M) labels."""
    labels_by_checksum = dict(zip(labeled.checksums.tolist(), labeled.labels.tolist()))
    is_labeled = np.isin(pool.checksums, labeled.checksums)
    labels = np.full(len(pool), UNKNOWN_LABEL_ID)
    labels[is_labeled] = [labels_by_checksum[checksum] for checksum in pool.checksums[is_labeled].tolist()]
    return is_labeled, labels


def _score_pool(
    model: Model, header: Header, images: ImageDataset, labeled_images: ImageDataset, suggestion_count: int
) -> ScoredPool:
    """Run the model on the pool. The user's labels override its predictions."""
    backbone = get_inference_backbone(model)
    spec = header.model_spec
    # Fitting an open-set head during training has left these features in the cache.
    (unlabeled, labeled), _ = extract_features(backbone, [images, labeled_images], spec.settings.decoding)
    scores, predicted_labels, confidence = predict_labels(model, unlabeled.features)

    is_labeled, labels = _look_up_user_labels(images, labeled_images)
    has_class = labels >= 0
    predictions = Predictions(
        images,
        scores=np.where(is_labeled, has_class, scores),
        labels=np.where(has_class, labels, predicted_labels),
        confidence=np.where(has_class, 1, confidence),
    )
    pool = ScoredPool(predictions, spec.classes, header.threshold, is_certain_outlier=labels == OUTLIER_LABEL_ID)
    user_labels = UserLabels(labeled_images, labeled_images.paths, labeled_images.labels, spec.classes)
    return review_pool(
        pool, unlabeled.features, is_labeled, user_labels, labeled.features, suggestion_count, backbone.device
    )


def _merge_metrics(
    evaluation: EvaluationMetrics, header: Header, splits: DatasetSplits, previous: Metrics | None
) -> Metrics:
    estimates = fill_missing_estimates(header.estimates) if header.estimates else {}
    metrics: Metrics = {**estimates, **evaluation, "steps": header.step, "train_seconds": header.train_seconds}
    metrics["pool_paths"] = _compute_paths_fingerprint(splits)
    if header.fall_back:
        metrics["fall_back"] = header.fall_back
    if previous:
        metrics["train_seconds"] = previous.get("train_seconds", header.train_seconds)
    if splits.test:
        metrics["test_images"] = compute_fingerprint(splits.classes, splits.test)
    elif previous:
        metrics = {**previous, **metrics}
        metrics.pop("inputs", None)
        metrics.pop("base_folder", None)
    return metrics


def _format_threshold_warnings(header: Header) -> list[str]:
    target_recall = header.model_spec.settings.keep
    return format_threshold_warnings(header.threshold, target_recall, header.estimates, header.has_open_set_head)


def _collect_notes(header: Header, metrics: Metrics) -> list[str]:
    notes = [*metrics.get("warnings", []), *format_missing_estimates(metrics), *_format_threshold_warnings(header)]
    if header.fall_back:
        notes.append(header.fall_back)
    if "auroc_reason" in metrics:
        notes.append(f"No AUROC: {metrics['auroc_reason']}.")
    return notes


def finalize_run(
    directory: RunDirectory,
    outputs: ResultOutputs,
    splits: DatasetSplits,
    config: Config,
    device: torch.device,
    previous_metrics: Metrics | None,
) -> Metrics:
    """Evaluate the model in ``directory``, score the pool, write the results, and return the metrics.

    Without a test split, the test metrics in ``previous_metrics``, which are of the same model, are kept.
    metrics.json is written last, so its presence marks a finished run.
    """
    model, header = load_model(directory.path, device)
    settings = header.model_spec.settings
    evaluation = evaluate_model(model, splits, header.threshold)
    LogWriter(directory, header.step, splits.classes).write_record(header.step, "eval", evaluation.metrics)
    metrics = _merge_metrics(evaluation.metrics, header, splits, previous_metrics)

    if splits.test:  # Without a test set, the command prints the estimates as its result.
        for line in format_estimates(metrics):
            logger.info(line)
    if header.has_open_set_head:  # The other methods warn before training.
        for warning in _format_threshold_warnings(header):
            logger.warning(warning)

    test_predictions = confusion_matrix = None
    if splits.test and evaluation.test_outputs:
        _, logits, scores = evaluation.test_outputs
        test_predictions = Predictions.from_logits(splits.test, scores, logits)
        confusion_matrix = build_confusion_matrix(
            splits.classes, splits.test.labels, evaluation.test_outputs, header.threshold
        )
    elif previous_metrics:  # The earlier test metrics are kept, and so is their confusion matrix.
        outputs = dataclasses.replace(outputs, confusion_matrix=None)
    pool = None
    if splits.full_pool and splits.user_labeled:
        if config.ask is not None:
            metrics["ask"] = config.ask
        pool = _score_pool(model, header, splits.full_pool, splits.user_labeled, metrics.get("ask", DEFAULT_ASK))
        base_directory = pool.get_shareable_base_directory(directory.predictions)
        if base_directory:
            metrics["base_folder"] = base_directory

    report = Report(
        title=get_pool_name(config.unlabeled) if config.unlabeled else get_pool_name(directory.path),
        subtitle=f"{settings.method} with {settings.arch}",
        metrics={**metrics, "labelled": len(splits.labeled), "unlabelled": len(splits.full_pool or splits.pool)},
        classes=splits.classes,
        threshold=header.threshold,
        pool=None if pool is None else pool.predictions,
        review=build_review_data(pool.review) if pool and pool.review else None,
        test=test_predictions,
        test_labels=splits.test.labels if splits.test else None,
        log=read_log(directory.log),
        notes=_collect_notes(header, metrics),
        skipped=splits.skipped,
    )
    digests = splits.full_pool.digests if splits.full_pool else None
    write_results(outputs, Results(pool, report=report, digests=digests, confusion_matrix=confusion_matrix))
    directory.write_metrics(metrics)
    return metrics

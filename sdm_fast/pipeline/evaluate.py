"""The ``evaluate`` job: from a run and a test set to metrics and a confusion matrix."""

import logging
from pathlib import Path

from sdm_fast.config import Config, format_flag
from sdm_fast.data import sources, summary
from sdm_fast.data.labels.options import LabelOptions
from sdm_fast.data.loading import FileListing, list_labeled_files
from sdm_fast.errors import InputError
from sdm_fast.pipeline.confusion import ConfusionMatrix, report_confusion_matrix
from sdm_fast.pipeline.evaluation import build_confusion_matrix, evaluate_model
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.file_evaluation import check_test_listing, evaluate_files
from sdm_fast.pipeline.model import get_inference_backbone, load_model
from sdm_fast.pipeline.saved_inputs import read_saved_inputs
from sdm_fast.pipeline.splits import load_splits
from sdm_fast.report.skipped_files import report_skipped_files
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.runs.manifest import RunManifest
from sdm_fast.runs.metrics import EvaluationMetrics
from sdm_fast.utils.devices import select_device
from sdm_fast.utils.outputs import TABLE, Output

logger = logging.getLogger(__name__)

_Result = tuple[EvaluationMetrics, ConfusionMatrix | None]


def _apply_overrides(config: Config, overrides: Config, path_options: tuple[str, ...]) -> Config:
    """Return ``config`` with ``overrides``, whose paths must be among ``path_options``. Check that those exist."""
    for name in overrides.get_input_options():
        if name not in path_options:
            allowed_flags = ", ".join(map(format_flag, path_options))
            raise InputError(f"{format_flag(name)} does not apply to this run, which takes {allowed_flags}")
    config = config.replace_options(**overrides.get_explicit_options())
    for name in path_options:
        for path in config.get_input_paths(name):
            if not sources.path_exists(path):
                raise InputError(f"{path} does not exist; pass its new location as {format_flag(name)}")
    return config


def _evaluate_trained_run(directory: RunDirectory, overrides: Config, device: str) -> _Result:
    manifest = RunManifest.read_file(directory.manifest)
    path_options = ("data_dir",) if manifest.settings.split else ("labeled", "unlabeled", "test")
    splits = load_splits(_apply_overrides(manifest.explicit_options, overrides, path_options), manifest.settings)
    model, header = load_model(directory.path, select_device(device))
    classes = header.model_spec.classes
    if splits.classes != classes:
        raise InputError(f"the data now has the classes {splits.classes}, but the run was trained on {classes}")
    metrics, outputs = evaluate_model(model, splits, header.threshold)
    if splits.test is None or outputs is None:
        return metrics, None
    return metrics, build_confusion_matrix(classes, splits.test.labels, outputs, header.threshold)


def _list_test_files(source: Path, config: Config) -> FileListing:
    """List the test images, and log their summary. A table may refer to the pool, if that still exists."""
    pool = config.unlabeled if config.unlabeled and sources.path_exists(config.unlabeled) else None
    listing = list_labeled_files(source, pool, LabelOptions(config.path_column, config.label_column))
    logger.info(summary.format_labels("test", listing.labels_by_path.values()))
    for line in (*summary.format_ignored_files(listing.ignored), *summary.limit_findings(listing.findings)):
        logger.info(line)
    return listing


def _evaluate_saved_model(directory: RunDirectory, overrides: Config, device: str) -> _Result:
    """Evaluate a run without a manifest, as ``score --save`` writes it."""
    if not directory.model.is_file():
        raise InputError(f"{directory.path} contains no trained model: {directory.model.name} is missing")
    config = _apply_overrides(read_saved_inputs(directory), overrides, ("test",))
    if config.test is None:
        raise InputError(f"{directory.path} has no test set; pass one as --test")
    listing = _list_test_files(config.test, config)
    model, header = load_model(directory.path, select_device(device))
    classes = header.model_spec.classes
    check_test_listing(listing, classes)
    (features,), decoder = extract_features(
        get_inference_backbone(model), [listing], header.model_spec.settings.decoding
    )
    assert decoder is not None
    report_skipped_files(features.skipped, None)
    evaluation = evaluate_files(model, classes, header.threshold, listing, features, decoder)
    return {**evaluation.metrics, "threshold": header.threshold}, evaluation.confusion_matrix


def evaluate_run(
    run_directory: Path, overrides: Config, device: str, confusion_path: Path | None = None
) -> EvaluationMetrics:
    """Evaluate the model of a run from ``train`` or ``score --save``, and log its confusion matrix.

    Args:
        run_directory: the directory of the run. It is not modified.
        overrides: the input paths and column names that replace the run's.
        device: "auto", "cpu" or "cuda".
        confusion_path: the table to write the confusion matrix to.
    """
    directory = RunDirectory(run_directory)
    output = Output(confusion_path, TABLE, "evaluate", overrides.get_input_paths()) if confusion_path else None
    evaluate = _evaluate_trained_run if directory.manifest.exists() else _evaluate_saved_model
    metrics, confusion_matrix = evaluate(directory, overrides, device)
    if confusion_matrix:
        report_confusion_matrix(confusion_matrix, output)
    elif output:
        raise InputError(f"{run_directory} has no test set, so there is no confusion matrix; pass one as --test")
    return metrics

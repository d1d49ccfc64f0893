"""Stage 4: write the tables, the summary and the report of a job."""

import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sdm_fast.data.labels.table_format import escape_path
from sdm_fast.pipeline.confusion import ConfusionMatrix, report_confusion_matrix
from sdm_fast.pipeline.provenance import write_provenance
from sdm_fast.pipeline.scored_pool import PoolReview, ScoredPool
from sdm_fast.report.report import Report, render_report
from sdm_fast.report.skipped_files import report_skipped_files
from sdm_fast.utils.formatting import format_count
from sdm_fast.utils.labels import OUTLIER_LABEL, OUTLIER_LABEL_ID
from sdm_fast.utils.outputs import TABLE, Output
from sdm_fast.utils.tables import write_table

logger = logging.getLogger(__name__)

SCORE_COLUMNS = ("path", "inlier_score", "label", "confidence", "is_outlier", "group")  # of scores.csv
REPORT_SUFFIX = ".report.html"
_ROWS_PER_CHUNK = 4096  # converted to Python objects at a time


@dataclass(frozen=True)
class ResultOutputs:
    """Where the results of a job go. An output that is None is not written.

    Creating an ``Output`` raises if its path is not writable, so create these before the work starts.
    """

    table: Output
    # The table's columns before `predicted_label`. `label` and `confidence` are omitted without classes.
    columns: Sequence[str]
    pool_sources: Sequence[Path] = ()  # the files, directories and containers that the table's images are listed from
    sort_by_score: bool = True  # False keeps the order of the inputs
    suggestions: Output | None = None
    label_errors: Output | None = None
    skipped: Output | None = None  # If None, the skipped files are logged.
    summary: Output | None = None
    report: Output | None = None
    confusion_matrix: Output | None = None


@dataclass(frozen=True)
class Results:
    """What a job computed."""

    pool: ScoredPool | None
    skipped: Mapping[str, str] = field(default_factory=dict)  # path -> reason
    summary: Mapping[str, object] | None = None
    report: Report | None = None
    digests: np.ndarray | None = None  # (M) of the contents of the pool's files
    confusion_matrix: ConfusionMatrix | None = None


def create_label_table_output(path: Path, table: Output, inputs: Sequence[Path]) -> Output | None:
    """Create the output for a table that users fill in and pass back as labels.

    If ``path`` is one of ``inputs``, the new table gets a numbered name. Returns None if ``table`` is a stream.
    """
    if table.is_stream:
        return None
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    input_paths = {source.resolve() for source in inputs}
    candidates = itertools.chain([path], numbered_paths)
    output_path = next(candidate for candidate in candidates if candidate.resolve() not in input_paths)
    return Output(output_path, TABLE, table.command, inputs)


def _iter_rows(columns: Sequence[np.ndarray], order: np.ndarray) -> Iterator[tuple[object, ...]]:
    for start in range(0, len(order), _ROWS_PER_CHUNK):
        indices = order[start : start + _ROWS_PER_CHUNK]
        yield from zip(*(column[indices].tolist() for column in columns))


def build_pool_columns(pool: ScoredPool, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return those of the columns ``names`` that ``pool`` has, and ``predicted_label``, in the pool's order."""
    predictions = pool.predictions
    columns = {"path": pool.sample_ids, "inlier_score": predictions.scores, "is_outlier": pool.compute_outlier_flags()}
    # Users edit `label` and leave this copy, so a reader of the table can tell their labels from the predictions.
    columns["predicted_label"] = np.full(len(pool), "", object)
    if pool.classes:
        labels = columns["predicted_label"] = np.array(pool.classes, object)[predictions.labels]
        columns["label"] = labels.copy() if pool.is_rejected is None else np.where(pool.is_rejected, "", labels)
        columns["confidence"] = predictions.confidence
    if pool.review:
        cluster_ids = pool.review.items.cluster_ids
        columns["group"] = np.where(cluster_ids > 0, cluster_ids, np.array(None))
    return {name: columns[name] for name in (*names, "predicted_label") if name in columns}


def _write_pool_table(outputs: ResultOutputs, pool: ScoredPool) -> None:
    columns = build_pool_columns(pool, outputs.columns)
    if pool.predictions.images is not None:
        columns["path"] = np.fromiter(map(escape_path, pool.sample_ids), object, len(pool))
    order = np.argsort(-pool.predictions.scores, kind="stable") if outputs.sort_by_score else np.arange(len(pool))
    write_table(outputs.table, list(columns), _iter_rows(list(columns.values()), order))


def _write_suggestions(output: Output, sample_ids: np.ndarray) -> None:
    if len(sample_ids) == 0:
        output.remove_stale_output()
        return
    write_table(output, ("path", "label"), ((escape_path(str(sample_id)), "") for sample_id in sample_ids.tolist()))
    logger.info("%s lists %s to label next", output.path, format_count(len(sample_ids), "image"))


def _write_label_errors(output: Output, review: PoolReview) -> None:
    user_labels = review.user_labels
    indices = review.items.label_error_indices
    if len(indices) == 0 or not user_labels.classes:
        output.remove_stale_output()
        return
    class_names = {**dict(enumerate(user_labels.classes)), OUTLIER_LABEL_ID: OUTLIER_LABEL}
    label_errors = zip(
        user_labels.sample_ids[indices].tolist(), user_labels.labels[indices], review.items.label_error_predictions
    )
    rows = (
        (escape_path(str(sample_id)), class_names[given_label], class_names[predicted_label])
        for sample_id, given_label, predicted_label in label_errors
    )
    write_table(output, ("path", "label", "seems_like"), rows)
    logger.info("%s lists %s", output.path, format_count(len(indices), "likely label error"))


def _format_pool_counts(pool: ScoredPool) -> str:
    counts = format_count(len(pool), "row" if pool.predictions.images is None else "image")
    flagged_count = pool.count_flagged()
    return counts if flagged_count is None else f"{counts}, {flagged_count:,} flagged as outliers"


def write_results(outputs: ResultOutputs, results: Results) -> None:
    """Write each part of ``results`` that has an output, and log what was written."""
    pool = results.pool
    written_paths = []
    if results.confusion_matrix:
        report_confusion_matrix(results.confusion_matrix, outputs.confusion_matrix)
    elif outputs.confusion_matrix:
        outputs.confusion_matrix.remove_stale_output()
    report_skipped_files(results.skipped, outputs.skipped)
    if pool is not None:
        _write_pool_table(outputs, pool)
        written_paths.append(outputs.table.path)
        if results.digests is not None and outputs.pool_sources and not outputs.table.is_stream:
            write_provenance(outputs.table.path, outputs.pool_sources, pool.sample_ids, results.digests)
        if pool.review and outputs.suggestions:
            _write_suggestions(outputs.suggestions, pool.sample_ids[pool.review.items.suggested_indices])
        if pool.review and outputs.label_errors:
            _write_label_errors(outputs.label_errors, pool.review)
    if results.summary and outputs.summary:
        outputs.summary.write(json.dumps(results.summary, indent=1))
    if results.report and outputs.report:
        outputs.report.write(render_report(results.report))
        written_paths.append(outputs.report.path)
    if written_paths:
        counts = "" if pool is None else f": {_format_pool_counts(pool)}"
        logger.info("wrote %s%s", " and ".join(map(str, written_paths)), counts)

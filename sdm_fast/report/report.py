"""Render the read-only, self-contained HTML report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sdm_fast.data.datasets import ImageDataset
from sdm_fast.report import overview
from sdm_fast.report.decisions import Decisions
from sdm_fast.report.page import render_static_page
from sdm_fast.report.paths import shorten_path
from sdm_fast.report.predictions import ImageFiles, Predictions
from sdm_fast.report.review_data import LabelErrors, ReviewData
from sdm_fast.report.sampling import compute_budget_scale, sample_views
from sdm_fast.report.score_charts import plot_histogram
from sdm_fast.report.thumbnails import create_thumbnails, encode_data_url
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

_MAX_LABEL_ERRORS = 200
_NO_INDICES = np.empty(0, int)


@dataclass(frozen=True)
class Report:
    """The contents of a report. Its views show ``pool``, or ``test`` if ``pool`` is None; one must be set."""

    title: str
    metrics: Mapping[str, object]  # `overview.describe_metrics` selects the keys that are displayed.
    classes: Sequence[str]
    threshold: float | None = None
    pool: Predictions | None = None
    test: Predictions | None = None
    test_labels: np.ndarray | None = None  # the true class index of each image of `test`, negative for an outlier
    log: Sequence[Mapping[str, float]] = ()  # the records of the training log
    notes: Sequence[str] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)  # path -> reason
    review: ReviewData | None = None  # for `pool`
    subtitle: str = ""


def _build_decisions(report: Report, predictions: Predictions, errors: LabelErrors | None) -> Decisions:
    """Apply the threshold to ``predictions``, and append the images of ``errors``."""
    review = report.review
    count = len(predictions.scores)
    is_labeled = review.is_labeled if review else np.zeros(count, bool)
    cluster_ids = review.cluster_ids if review else np.zeros(count, int)
    is_outlier = (cluster_ids > 0) | (is_labeled & (predictions.scores == 0))
    if report.threshold is not None:
        is_outlier |= ~is_labeled & (predictions.scores.astype(float) < report.threshold)
    labels = np.where(is_outlier, OUTLIER_LABEL_ID, predictions.labels if report.classes else 0)
    given_labels = errors.given_labels[:_MAX_LABEL_ERRORS] if errors else _NO_INDICES
    predicted_labels = errors.predicted_labels[:_MAX_LABEL_ERRORS] if errors else _NO_INDICES

    def pad(values: np.ndarray, fill_value: float) -> np.ndarray:
        return np.pad(values, (0, len(given_labels)), constant_values=fill_value)

    return Decisions(
        classes=report.classes or ["known"],
        pool_count=count,
        labels=np.concatenate([labels, given_labels]),
        confidence=pad(predictions.confidence.astype(np.float32), np.nan),
        scores=pad(predictions.scores.astype(np.float32), np.nan),
        is_labeled=pad(is_labeled, True),
        cluster_ids=pad(cluster_ids, 0),
        centrality=pad(review.centrality if review else np.zeros(count), 0),
        label_errors=dict(enumerate(predicted_labels.tolist(), count)),
    )


def _load_images(
    images: ImageDataset | ImageFiles | None, indices: list[int], total_count: int
) -> list[tuple[str, str | None]]:
    """Return the display name and the thumbnail's data URL for each of ``indices``."""
    names = [f"row {index}" if images is None else shorten_path(images.paths[index]) for index in indices]
    return list(zip(names, create_thumbnails(images, indices, total_count)))


def _describe_overview(report: Report) -> dict[str, object]:
    svgs = {}
    test_results = []
    if report.pool:
        svgs["Scores"] = plot_histogram(report.pool.scores, None, report.threshold)
    if report.test and report.test_labels is not None:
        svgs |= overview.plot_test_charts(report.test.scores, report.test_labels >= 0, report.threshold)
        test_results = overview.describe_test_results(report.test, report.test_labels, report.classes, report.threshold)
    svgs |= overview.plot_training_charts(report.log)
    return {
        "metrics": overview.describe_metrics(report.metrics),
        "notes": list(report.notes),
        "charts": [{"title": title, "url": encode_data_url("svg+xml", svg)} for title, svg in svgs.items()],
        "testResults": test_results,
        "skipped": overview.describe_skipped_files(report.skipped),
    }


def build_report_data(report: Report) -> dict[str, object]:
    """Return the JSON data that ``report_source.js`` reads: the state, the views, and the tile of each image."""
    predictions = report.pool or report.test
    assert predictions
    errors = report.review.label_errors if report.review else None
    decisions = _build_decisions(report, predictions, errors)
    suggested_indices = report.review.suggested_indices if report.review else _NO_INDICES
    images = predictions.images
    scale = compute_budget_scale(images.paths) if isinstance(images, ImageFiles) else 1.0
    views = sample_views(decisions, suggested_indices, scale)

    pool_indices = views["all"].indices.tolist()
    indices = pool_indices + list(decisions.label_errors)
    loaded = _load_images(images, pool_indices, len(indices))
    if errors:
        loaded += _load_images(errors.images, errors.indices[:_MAX_LABEL_ERRORS].tolist(), len(indices))
    state = {
        "title": report.title,
        "subtitle": report.subtitle if report.pool else f"{report.subtitle} test set".strip(),
        "overview": _describe_overview(report),
        "suggestionCount": len(suggested_indices),
    }
    return {
        "state": state | decisions.describe_counts(),
        "views": {key: {"images": view.indices.tolist(), "total": view.total_count} for key, view in views.items()},
        "tiles": {index: decisions.describe_image(index, name) for index, (name, _) in zip(indices, loaded)},
        "thumbnails": {index: url for index, (_, url) in zip(indices, loaded) if url},
    }


def render_report(report: Report) -> str:
    """Return ``report`` as one HTML document with inline images, script and style."""
    return render_static_page(report.title, build_report_data(report))

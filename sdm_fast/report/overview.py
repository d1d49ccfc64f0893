"""The JSON data of the front end's overview page: metrics, charts and the per-class test results."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sdm_fast.report.paths import shorten_path
from sdm_fast.report.score_charts import plot_histogram, plot_roc_curve

if TYPE_CHECKING:
    from sdm_fast.report.predictions import Predictions

_MAX_SKIPPED_FILES = 100
# In display order: key in metrics.json -> (caption, format, description).
_METRIC_FORMATS = {
    "estimated_sorted_right": ("Sorted right, estimated", "{:.0%}", "are in their class, or are true outliers"),
    "sorted_right": ("Sorted right", "{:.1%}", "of the test images are in their class, or are true outliers"),
    "accuracy": ("Accuracy", "{:.1%}", "of the test images of your classes get the right class"),
    "auroc": ("AUROC", "{:.3f}", "how well the score separates outliers; 1 is perfect"),
    "known_kept": ("Known images kept", "{:.1%}", "of the test images of your classes are not called outliers"),
    "outliers_flagged": ("Outliers found", "{:.1%}", "of the test images of other classes are called outliers"),
    "estimated_accuracy": ("Accuracy, estimated", "{:.0%}", "of the images of your classes get the right class"),
    "estimated_outlier_share": ("Outliers, estimated", "{:.0%}", "of the images belong to none of your classes"),
    "threshold": ("Threshold", "{:.3f}", "an image with a lower score is an outlier"),
    "labelled": ("Labels", "{:,}", "images to learn from"),
    "steps": ("Steps", "{:,}", "of training"),
}


def _format_interval(bounds: object) -> str:
    """Format the confidence interval ``[low, high]``, or return an empty string if there is none."""
    if not isinstance(bounds, list):
        return ""
    low, high = bounds
    return f"very likely {low:.0%} to {high:.0%}"


def describe_metrics(metrics: Mapping[str, object]) -> list[dict[str, str]]:
    """Return the caption, value, description and confidence interval of each displayed metric that is set."""
    return [
        {
            "caption": caption,
            "value": value_format.format(metrics[key]),
            "description": description,
            "interval": _format_interval(metrics.get(f"{key}_interval")),
        }
        for key, (caption, value_format, description) in _METRIC_FORMATS.items()
        if metrics.get(key) is not None
    ]


def describe_skipped_files(skipped: Mapping[str, str]) -> dict[str, object]:
    """Return the number of entries in ``skipped``, which maps paths to reasons, and the first of them as text."""
    first_items = itertools.islice(skipped.items(), _MAX_SKIPPED_FILES)
    return {"count": len(skipped), "lines": [f"{shorten_path(path)}: {reason}" for path, reason in first_items]}


def describe_test_results(
    test: "Predictions", test_labels: np.ndarray, classes: Sequence[str], threshold: float | None
) -> list[dict[str, object]]:
    """Return the accuracy and the inlier recall of each class that has test images."""
    rows: list[dict[str, object]] = []
    for label in np.unique(test_labels[(test_labels >= 0) & (test_labels < len(classes))]).tolist():
        is_member = test_labels == label
        accuracy = float(np.mean(test.labels[is_member] == label))
        recall = None if threshold is None else float(np.mean(test.scores[is_member].astype(float) >= threshold))
        rows.append({"name": classes[label], "count": int(is_member.sum()), "accuracy": accuracy, "recall": recall})
    return rows


def plot_test_charts(scores: np.ndarray, is_inlier: np.ndarray, threshold: float | None) -> dict[str, bytes]:
    """Return SVG charts of the test images' ``scores``, by title."""
    svgs = {"Scores of the test images": plot_histogram(scores, is_inlier, threshold)}
    if is_inlier.any() and not is_inlier.all():
        svgs["ROC on the test images"] = plot_roc_curve(scores, is_inlier)
    return svgs


def plot_training_charts(log: Sequence[Mapping[str, float]]) -> dict[str, bytes]:
    """Return SVG charts of the records of the training ``log``, by title."""
    svgs = {}
    loss_names = sorted({name for record in log for name in record if name.startswith("loss_")})
    for title, names in {"Losses": loss_names, "Learning curves": ["accuracy", "auroc", "mask_rate"]}.items():
        curves = {name: [(row["step"], row[name]) for row in log if row.get(name) is not None] for name in names}
        curves = {name: points for name, points in curves.items() if points}
        if curves:
            from sdm_fast.report import charts  # Matplotlib is slow to import.

            svgs[title] = charts.plot_curves(curves, "step")
    return svgs

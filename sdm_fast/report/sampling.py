"""Select the images of each view of the report. Their number is bounded for any pool size."""

import contextlib
import statistics
from typing import NamedTuple

import numpy as np

from sdm_fast.data import sources
from sdm_fast.report import views
from sdm_fast.report.decisions import Decisions

_MAX_SUGGESTIONS = 500
_MAX_CLUSTERS = 60
_MAX_CLASSES = 1000  # that get images; the sidebar lists all
_MAX_COMPLETE_POOL_SIZE = 350  # A pool up to this size is included completely.
_STANDALONE_VIEW_SIZE = 24

# Full-resolution photos are slow to decode, so the thumbnail budget is scaled down for larger files.
_REFERENCE_FILE_BYTES = 500_000
_MIN_BUDGET_SCALE = 1 / 3
_FILE_SIZE_SAMPLE_COUNT = 32


class _ThumbnailBudget(NamedTuple):
    """The number of thumbnails for all views of one kind."""

    total: int
    min_per_view: int
    max_per_view: int

    def get_quota(self, view_count: int, scale: float) -> int:
        """Return the number of thumbnails per view, after multiplying ``total`` by ``scale``."""
        return int(np.clip(scale * self.total // max(1, view_count), self.min_per_view, self.max_per_view))


_CLUSTER_BUDGET = _ThumbnailBudget(total=100, min_per_view=4, max_per_view=24)
_CLASS_BUDGET = _ThumbnailBudget(total=160, min_per_view=1, max_per_view=48)


class SampledView(NamedTuple):
    """The images of a view that the report includes."""

    indices: np.ndarray
    total_count: int  # of the complete view


def compute_budget_scale(paths: np.ndarray) -> float:
    """Return the factor, at most 1, on the thumbnail counts that bounds the time to decode the files ``paths``."""
    sizes = []
    for path in paths[:: max(1, len(paths) // _FILE_SIZE_SAMPLE_COUNT)]:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(sources.get_file_status(path).size or 0)
    mean_size = statistics.fmean(sizes or [0])
    return max(_MIN_BUDGET_SCALE, _REFERENCE_FILE_BYTES / max(mean_size, _REFERENCE_FILE_BYTES))


def sample_views(decisions: Decisions, suggested_indices: np.ndarray, scale: float) -> dict[str, SampledView]:
    """Return the views by their key in the front end, which is ``kind`` or ``kind:value``.

    Args:
        decisions: the state of the images.
        suggested_indices: the images to label next.
        scale: the factor on the thumbnail counts, from ``compute_budget_scale``.
    """
    is_complete = decisions.pool_count <= scale * _MAX_COMPLETE_POOL_SIZE
    standalone_size = int(scale * _STANDALONE_VIEW_SIZE)

    def take_first(indices: np.ndarray, quota: int) -> SampledView:
        return SampledView(indices if is_complete else indices[:quota], len(indices))

    def take_evenly(indices: np.ndarray, quota: int) -> SampledView:
        indices = views.sort_images(decisions, indices, "confident")
        if is_complete or len(indices) <= quota:
            return SampledView(indices, len(indices))
        return SampledView(indices[np.linspace(0, len(indices) - 1, quota).round().astype(int)], len(indices))

    clusters = views.split_clusters(decisions)
    included_clusters = clusters if is_complete else clusters[: int(scale * _MAX_CLUSTERS)]
    least_certain = views.sort_images(decisions, views.select_predicted_inliers(decisions), "uncertain")
    sampled = {
        "next": take_first(suggested_indices, _MAX_SUGGESTIONS),
        "uncertain": take_first(least_certain, standalone_size),
        "outliers": take_evenly(views.select_outliers(decisions), standalone_size),
        "groups": SampledView(np.array([members[0] for members in included_clusters], int), len(clusters)),
        "errors": SampledView(np.array(list(decisions.label_errors), int), len(decisions.label_errors)),
    }
    for members in included_clusters:
        sampled[f"group:{members[0]}"] = take_first(members, _CLUSTER_BUDGET.get_quota(len(included_clusters), scale))
    class_quota = _CLASS_BUDGET.get_quota(len(decisions.classes), scale)
    for label, name in enumerate(decisions.classes[: int(scale * _MAX_CLASSES)]):
        sampled[f"class:{name}"] = take_evenly(views.select_by_label(decisions, label), class_quota)
    pool_indices = np.unique(np.concatenate([view.indices for view in sampled.values()]).astype(int))
    pool_indices = np.arange(decisions.pool_count) if is_complete else pool_indices[pool_indices < decisions.pool_count]
    sampled["all"] = SampledView(pool_indices, decisions.pool_count)
    return sampled

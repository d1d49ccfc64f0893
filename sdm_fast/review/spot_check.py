"""The spot check: estimate the accuracy on the predicted inliers from the user's verdicts on a random sample."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sdm_fast.data.labels.project_table import LabelRecord
from sdm_fast.report import views
from sdm_fast.report.decisions import Decisions
from sdm_fast.review.label_editor import RIGHT

_TAIL_PROBABILITY = 0.025  # on each side of the confidence interval


class SpotCheckResult(NamedTuple):
    judged_count: int
    right_count: int
    low: float  # the bounds of the 95% Clopper–Pearson interval
    high: float


def summarize_verdicts(records: Mapping[int, LabelRecord]) -> SpotCheckResult:
    verdicts = [record.spot_check for record in records.values() if record.spot_check]
    right_count = verdicts.count(RIGHT)
    wrong_count = len(verdicts) - right_count
    if not verdicts:
        return SpotCheckResult(0, 0, 0.0, 1.0)
    from scipy.special import betaincinv

    low = betaincinv(right_count, wrong_count + 1, _TAIL_PROBABILITY) if right_count else 0
    high = betaincinv(right_count + 1, wrong_count, 1 - _TAIL_PROBABILITY) if wrong_count else 1
    return SpotCheckResult(len(verdicts), right_count, float(low), float(high))


def draw_image(decisions: Decisions, digests: np.ndarray, judged_count: int) -> int | None:
    """Return a uniformly random predicted inlier that the user has not judged, or None if there is none.

    The draw is the minimum of a hash of the content and ``judged_count``. So reloading the page cannot skip a hard
    image, which would bias the estimate, and a refit rarely changes the draw.
    """
    candidates = views.select_predicted_inliers(decisions)
    candidates = candidates[~np.isin(candidates, list(decisions.rejected_classes))]
    if len(candidates) == 0:
        return None
    offset, multiplier = np.random.default_rng(judged_count).integers(2**64, size=2, dtype=np.uint64)
    # The index term gives each copy of a duplicated file its own chance.
    keys = (digests[candidates] + candidates.astype(np.uint64)) ^ offset
    return int(candidates[np.argmin(keys * (multiplier | np.uint64(1)))])

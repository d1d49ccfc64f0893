"""Decide from the history of a labeling session whether more labels still help."""

from collections.abc import Sequence
from typing import NamedTuple

MIN_ANSWER_COUNT = 40
WINDOW_FRACTION = 0.25  # of all answers, the most recent of which are examined
MIN_WINDOW = 15  # answers
# Refitting moves some borderline samples back and forth, so the changes do not reach 0.
MAX_CHANGED_FRACTION = 0.02  # of the pool, in any one fit of the window
MAX_ACCURACY_GAIN = 0.02


class LearningPoint(NamedTuple):
    """The state after one fit."""

    answer_count: int
    accuracy: float | None  # the estimated fraction of the pool that is sorted right, if there is an estimate
    changed_fraction: float  # of the pool, whose class or outlier flag differs from that at the previous point


def has_plateaued(points: Sequence[LearningPoint]) -> bool:
    """Return whether the recent answers have neither changed many predictions nor raised the estimate.

    Example:
        >>> has_plateaued([LearningPoint(count, 0.95, 0.005) for count in range(10, 70, 10)])
        True
    """
    if not points or points[-1].answer_count < MIN_ANSWER_COUNT:
        return False
    last = points[-1]
    window_start = last.answer_count - max(MIN_WINDOW, WINDOW_FRACTION * last.answer_count)
    earlier_indices = [index for index, point in enumerate(points) if point.answer_count <= window_start]
    if not earlier_indices:
        return False
    first, *recent = points[earlier_indices[-1] :]
    has_gain = None not in (first.accuracy, last.accuracy) and (
        (last.accuracy or 0) - (first.accuracy or 0) > MAX_ACCURACY_GAIN
    )
    return not has_gain and max(point.changed_fraction for point in recent) <= MAX_CHANGED_FRACTION

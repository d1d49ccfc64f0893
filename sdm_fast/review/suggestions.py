"""Select the next questions for the user."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sdm_fast.report.decisions import NO_LABEL_ID
from sdm_fast.review.image_labels import ImageLabels

if TYPE_CHECKING:
    from sdm_fast.review.learning.learner import Learner


class Suggestion(NamedTuple):
    """One image, or a cluster of images that probably share a class."""

    indices: list[int]  # into the catalog, the most central first
    predicted_label: str | None = None
    confidence: float | None = None


def select_suggestions(
    learner: "Learner | None", labels: ImageLabels, pool_count: int, count: int, skipped_indices: Collection[int]
) -> list[Suggestion]:
    """Return up to ``count`` disjoint suggestions, none of which is labeled or in ``skipped_indices``.

    Images whose prediction the user has rejected come first. Random images follow if ``learner`` has too few
    candidates, as when it has no features yet.
    """
    is_excluded = labels.labels != NO_LABEL_ID
    is_excluded[list(skipped_indices)] = True
    suggestions = [Suggestion([index]) for index in labels.rejected_classes if not is_excluded[index]][:count]
    is_excluded[list(labels.rejected_classes)] = True
    feature_set = learner.feature_set if learner else None
    if learner and feature_set and len(suggestions) < count:
        suggestions += learner.select_queries(labels, count - len(suggestions), is_excluded)
    if len(suggestions) < count:
        is_excluded[[index for suggestion in suggestions for index in suggestion.indices]] = True
        if feature_set and feature_set.is_complete:
            is_excluded |= feature_set.rows < 0  # the unreadable files
        order = np.random.default_rng(0).permutation(pool_count)
        suggestions += [
            Suggestion([index]) for index in order[~is_excluded[order]][: count - len(suggestions)].tolist()
        ]
    return suggestions

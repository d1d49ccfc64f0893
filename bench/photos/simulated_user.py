"""Simulates a user of `review`, who starts without labels and answers each query from the true classes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bench.photos.methods import CPU
from sdm_fast.openset import FitResult, QuerySelector, fit_open_set_head, predict_batches
from sdm_fast.openset.label_groups import NO_GROUP
from sdm_fast.utils.labels import OUTLIER_LABEL_ID

UNLABELED = -1
ANSWERS_PER_REFRESH = 5
THRESHOLD_COUNT = 201


class Answers(NamedTuple):
    """The labels of a pool, in which junk has the class index ``OUTLIER_LABEL_ID``."""

    count: int
    labels: np.ndarray  # (M) class indices, or UNLABELED
    group_ids: np.ndarray  # (M) NO_GROUP unless the image was labeled as a member of a cluster


class Outcome(NamedTuple):
    fit_result: FitResult  # with the threshold that `review` selects
    open_set_accuracy: float  # with that threshold, on the images that were not labeled one by one
    best_accuracy: float  # the same with the best of all thresholds


def simulate_answers(features: np.ndarray, class_indices: np.ndarray) -> Iterator[Answers]:
    """Yield the labels after each refresh of the suggestions.

    The user is careless: a cluster gets its most frequent class, and members of other classes keep that wrong label.
    """
    selector = QuerySelector(features, CPU)
    labels = np.full(len(features), UNLABELED)
    group_ids = np.full(len(features), NO_GROUP)
    answer_count = 0
    while True:
        labeled = np.flatnonzero(labels != UNLABELED)
        queries = selector.select_queries(
            features[labeled], labels[labeled], ANSWERS_PER_REFRESH, group_ids[labeled], labeled
        )
        if not queries:
            return
        for query in queries:
            members = class_indices[query.indices].tolist()
            labels[query.indices] = max(members, key=members.count)
            group_ids[query.indices] = answer_count if len(members) > 1 else NO_GROUP
            answer_count += 1
        yield Answers(answer_count, labels.copy(), group_ids.copy())


def label_randomly(class_indices: np.ndarray, count: int, generator: np.random.Generator) -> Answers:
    labels = np.full(len(class_indices), UNLABELED)
    indices = generator.choice(len(labels), count, replace=False)
    labels[indices] = class_indices[indices]
    return Answers(count, labels, np.full(len(labels), NO_GROUP))


def evaluate_answers(features: np.ndarray, class_indices: np.ndarray, answers: Answers) -> Outcome:
    """Fit the head as `review` does. An image of a class without a label is wrong, even if it is flagged."""
    labeled = np.flatnonzero(answers.labels != UNLABELED)
    labels = answers.labels[labeled]
    classes = np.setdiff1d(labels, [OUTLIER_LABEL_ID])
    labels = np.where(labels == OUTLIER_LABEL_ID, labels, np.searchsorted(classes, labels))
    fit_result = fit_open_set_head(features[labeled], labels, features, 1, CPU, group_ids=answers.group_ids[labeled])
    predictions = predict_batches(fit_result.head, features)
    is_evaluated = (answers.labels == UNLABELED) | (answers.group_ids != NO_GROUP)

    def compute_accuracy(threshold: float) -> float:
        is_flagged = (predictions.scores < threshold) | (predictions.scores == 0)
        predicted = np.where(is_flagged, OUTLIER_LABEL_ID, classes[predictions.labels])
        return float(np.mean((predicted == class_indices)[is_evaluated]))

    fit_result = fit_result.with_recall(fit_result.find_best_recall())
    best_accuracy = max(map(compute_accuracy, np.quantile(predictions.scores, np.linspace(0, 1, THRESHOLD_COUNT))))
    return Outcome(fit_result, compute_accuracy(fit_result.threshold or 0), best_accuracy)

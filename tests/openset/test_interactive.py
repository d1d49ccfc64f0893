"""What a live session uses: queries from no labels, label groups, the movable threshold, bursts and the plateau."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.photos.simulated_user import evaluate_answers, simulate_answers
from sdm_fast.errors import InputError
from sdm_fast.openset import QuerySelector, fit_open_set_head, predict_batches, query_selection
from sdm_fast.openset.bursts import find_bursts
from sdm_fast.openset.label_errors import find_label_errors
from sdm_fast.openset.learning_curve import LearningPoint, has_plateaued
from sdm_fast.utils.labels import OUTLIER_LABEL_ID
from tests.openset.support import CPU, fit_task, make_blob_task, make_blobs
from tests.support import require_shared_file

POOL, CLASSES = make_blobs((60,) * 6, seed=0, feature_dim=64)
NO_LABELS = np.zeros(0, np.int64)


def answer_queries(features, classes, count):
    return next(answers for answers in simulate_answers(features, classes) if answers.count >= count)


def test_select_queries_offers_one_pure_cluster_of_each_class_without_labels():
    queries = QuerySelector(POOL, CPU).select_queries(POOL[:0], NO_LABELS, 6)
    assert sorted(set(CLASSES[query.indices]).pop() for query in queries) == list(range(6))
    assert all(len(set(CLASSES[query.indices])) == 1 < len(query.indices) for query in queries)
    assert {query.predicted_label for query in queries} == {-1}


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 40), st.lists(st.sampled_from([0, 1, 2, OUTLIER_LABEL_ID]), max_size=8), st.integers(0, 50))
def test_select_queries_returns_disjoint_unlabeled_samples(pool_size, labels, count):
    pool = POOL[::9][:pool_size]
    labels = np.array(labels[:pool_size], np.int64)
    excluded = np.arange(pool_size)[::5]
    queries = QuerySelector(pool, CPU).select_queries(pool[: len(labels)], labels, count, None, excluded)
    indices = [index for query in queries for index in query.indices]
    available = set(range(len(labels), pool_size)) - set(excluded)
    assert len(set(indices)) == len(indices) and set(indices) <= available
    assert min(count, len(available), 1) <= len(queries) <= count


def test_select_queries_predicts_known_classes_and_outliers():
    labeled = np.flatnonzero(CLASSES < 4)[::20]
    queries = QuerySelector(POOL, CPU).select_queries(POOL[labeled], CLASSES[labeled], 200)
    assert [query.predicted_label for query in queries[:2]] == [OUTLIER_LABEL_ID] * 2
    known = [query for query in queries if CLASSES[query.indices[0]] < 4]
    assert known and all(query.predicted_label == CLASSES[query.indices[0]] for query in known)


def test_select_queries_refills_a_depleted_reservoir(monkeypatch):
    monkeypatch.setattr(query_selection, "RESERVOIR_SIZE", 40)
    selector = QuerySelector(POOL, CPU)
    offered = NO_LABELS
    for _ in range(4):
        queries = selector.select_queries(POOL[:0], NO_LABELS, 40, None, offered)
        offered = np.concatenate([offered, *(query.indices for query in queries)])
    assert len(np.unique(offered)) == len(offered) > 120


@pytest.mark.parametrize("answer_count", [15, 30])
@pytest.mark.parametrize("majority_class", [0, 3, 6, 9])
def test_session_keeps_the_images_of_a_dominant_class(majority_class, answer_count):
    archive = np.load(require_shared_file("cifar10-resnet18.npz"))
    members = [np.flatnonzero(archive["labels"] == (majority_class + offset) % 10) for offset in (0, 2, 4, 7)]
    indices = np.concatenate([members[0][:250], *(rare[:10] for rare in members[1:])])
    pool, classes = archive["features"][indices], archive["labels"][indices].astype(np.int64)
    assert evaluate_answers(pool, classes, answer_queries(pool, classes, answer_count)).open_set_accuracy > 0.85


@pytest.mark.parametrize(
    ("class_sizes", "junk_count", "is_skewed"),
    [((250, 10, 10, 10), 0, True), ((70, 50, 40), 0, False), ((30, 30), 300, False)],
)
def test_session_prior_is_skewed_only_if_the_known_classes_are(class_sizes, junk_count, is_skewed):
    pool, classes = make_blobs((*class_sizes, junk_count), seed=0, feature_dim=64)
    classes[classes == len(class_sizes)] = OUTLIER_LABEL_ID
    head = evaluate_answers(pool, classes, answer_queries(pool, classes, 15)).fit_result.head
    prior = head.calibrator.log_prior.exp()
    assert prior[0] > 3 * prior[1:].max() if is_skewed else prior.max() == prior.min()


def test_named_clusters_keep_the_skewed_prior_of_sampled_labels():
    task = make_blob_task(pool_counts=(300, 3, 3, 3))
    group_ids = np.where(np.arange(len(task.labels)) % 10 == 0, task.labels, -1)
    results = [fit_open_set_head(*task[:3], 0.95, CPU, group_ids=ids) for ids in (None, group_ids)]
    np.testing.assert_allclose(*(result.head.calibrator.log_prior for result in results))


@pytest.mark.parametrize("junk_classes", [(), (4, 5)])
def test_session_sorts_the_pool_and_estimates_its_accuracy(junk_classes):
    classes = np.where(np.isin(CLASSES, junk_classes), OUTLIER_LABEL_ID, CLASSES)
    answers = answer_queries(POOL, classes, 30)
    outcome = evaluate_answers(POOL, classes, answers)
    result = outcome.fit_result
    assert outcome.open_set_accuracy > 0.97
    assert result.open_set_accuracy.low <= outcome.open_set_accuracy <= result.open_set_accuracy.high
    outlier_fraction = np.mean(classes[answers.labels == -1] == OUTLIER_LABEL_ID)
    assert result.outlier_fraction.value == pytest.approx(outlier_fraction, abs=0.05)
    assert (result.expected_recall == 1) == (not junk_classes)


def test_find_best_recall_flags_classes_that_the_user_skipped():
    answers = answer_queries(POOL, CLASSES, 30)
    answers.labels[CLASSES >= 4] = -1
    outcome = evaluate_answers(POOL, np.where(CLASSES >= 4, OUTLIER_LABEL_ID, CLASSES), answers)
    assert outcome.open_set_accuracy > 0.88


def test_fit_keeps_and_suspects_the_wrong_member_of_a_group():
    labeled = np.r_[np.arange(0, 360, 10), 1, 2, 3, 61]
    labels = np.r_[CLASSES[:360:10], 0, 0, 0, 0]
    group_ids = np.r_[np.full(36, -1), 7, 7, 7, 7]
    result = fit_open_set_head(POOL[labeled], labels, POOL, 0.95, CPU, group_ids=group_ids)
    assert predict_batches(result.head, POOL[labeled]).labels.tolist() == labels.tolist()
    assert len(result.validation.scores) == 37
    assert [values.tolist() for values in find_label_errors(result.out_of_fold, labels)] == [[39], [1]]


def test_fit_rejects_group_ids_of_another_length():
    with pytest.raises(InputError, match="group_ids must be 2 integers"):
        fit_open_set_head(POOL[:2], np.zeros(2, int), POOL, 0.95, CPU, group_ids=np.zeros(3, int))


def test_with_recall_equals_a_new_fit():
    task = make_blob_task()
    moved, fitted = fit_task(task, 0.95).with_recall(0.8), fit_task(task, 0.8)
    assert (moved.threshold, moved.open_set_accuracy) == (fitted.threshold, fitted.open_set_accuracy)
    assert moved.threshold > fit_task(task, 0.95).threshold


def test_find_bursts_groups_adjacent_frames_and_distant_copies():
    generator = np.random.default_rng(0)
    sources = np.repeat(np.arange(len(POOL)), generator.integers(1, 4, len(POOL)))
    frames = POOL[sources] + generator.normal(scale=0.1, size=(len(sources), POOL.shape[1])).astype(np.float32)
    expected = np.searchsorted(sources, sources)
    assert find_bursts(np.vstack([frames, frames[:5]]), CPU).tolist() == [*expected, *expected[:5]]


@pytest.mark.parametrize("count", [0, 1, 2, 5, 360])
def test_find_bursts_keeps_distinct_samples_apart(count):
    assert find_bursts(POOL[:count], CPU).tolist() == list(range(count))


@pytest.mark.parametrize(
    ("last_count", "accuracy_slope", "changed_fraction", "expected"),
    [(80, 0, 0.005, True), (30, 0, 0.005, False), (80, 0.003, 0.005, False), (80, 0, 0.05, False)],
)
def test_has_plateaued_requires_many_answers_without_gain(last_count, accuracy_slope, changed_fraction, expected):
    points = [LearningPoint(count, 0.6 + accuracy_slope * count, changed_fraction) for count in range(last_count + 1)]
    assert has_plateaued(points) is expected

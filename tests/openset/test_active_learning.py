"""Query selection, outlier clustering and label error detection."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import adjusted_rand_score

from bench.photos.rounds import simulate_rounds
from sdm_fast.errors import InputError
from sdm_fast.openset import (
    OpenSetPredictions,
    build_review,
    coverage,
    fit_open_set_head,
    outlier_clusters,
    predict_batches,
)
from sdm_fast.utils.labels import OUTLIER_LABEL_ID
from tests.openset.support import CPU, add_rounding_noise, append_labels, fit_task, make_blob_task, make_blobs

FEATURE_DIM = 96  # The class centers then have similar norms, so the normalized classes have similar variances.
TASK = make_blob_task(pool_counts=(40, 40, 40, 40, 60, 40, 20), feature_dim=FEATURE_DIM)


def review_task(task, suggestion_count=0, is_flagged=None):
    """Build the review. With `is_flagged`, simulate another model that flags exactly those samples."""
    result = fit_task(task)
    predictions = predict_batches(result.head, task.pool)
    threshold = result.threshold
    if is_flagged is not None:
        predictions = predictions._replace(scores=np.where(is_flagged, -7.0, 3.0))
        threshold = 0.0
    return build_review(task.labeled, task.labels, task.pool, predictions, threshold, suggestion_count, CPU, result)


def test_select_queries_finds_unknown_classes_first():
    assert set(TASK.true_labels[review_task(TASK, suggestion_count=3).suggested_indices]) == {4, 5, 6}


def test_select_queries_skips_duplicates_and_labeled_samples():
    distinct = TASK.pool[::10]
    task = append_labels(TASK, distinct[-2:], OUTLIER_LABEL_ID)
    pool = np.vstack(
        [
            distinct,
            add_rounding_noise(distinct),
            TASK.labeled,
            add_rounding_noise(TASK.labeled),
            np.zeros((1, FEATURE_DIM)),
        ]
    )
    indices = review_task(task._replace(pool=pool), suggestion_count=1000).suggested_indices
    assert indices.max() < 2 * len(distinct)
    assert sorted(indices % len(distinct)) == list(range(len(distinct) - 2))


def test_maximize_coverage_matches_naive_greedy_search():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(40, 3, generator=generator, dtype=torch.float64)
    similarities = (-torch.cdist(points, points)).exp()
    weights = torch.rand(40, generator=generator, dtype=torch.float64)
    expected = [0]
    for _ in range(15):
        expected.append(max(range(40), key=lambda index: weights @ similarities[:, [*expected, index]].amax(1)))
    assert coverage.maximize_coverage(similarities, similarities[0], weights, 15) == expected[1:]


def test_estimates_stay_calibrated_over_active_learning_rounds():
    history = []
    for seed in range(4):
        features, classes = make_blobs((60,) * 8, seed, noise=1.6)
        initial_indices = np.flatnonzero((np.arange(len(classes)) % 60 < 10) & (classes < 5))
        rounds = simulate_rounds(features, classes, initial_indices, suggestion_count=10)
        history.append([result.evaluate_unlabeled() for result in rounds][1:])
    # Known limitation: the first queries in isotropic classes are their centers, so round 1 has only about 90% recall.
    for round_metrics in list(zip(*history))[1:]:
        assert 0.92 <= np.mean([metrics.inlier_recall for metrics in round_metrics]) <= 0.98
    for round_metrics in zip(*history):
        assert np.mean([metrics.calibration_error for metrics in round_metrics]) < 0.05
        assert np.mean([metrics.accuracy_error for metrics in round_metrics]) < 0.05


@pytest.mark.parametrize("subset_size", [outlier_clusters.MAX_SUBSET_SIZE, 60])
def test_cluster_outliers_recovers_unknown_classes_by_descending_size(monkeypatch, subset_size):
    monkeypatch.setattr(outlier_clusters, "MAX_SUBSET_SIZE", subset_size)
    review = review_task(TASK, is_flagged=~TASK.is_inlier)
    assert (review.cluster_ids[TASK.is_inlier] == 0).all()
    assert (review.cluster_ids == TASK.true_labels - 3)[~TASK.is_inlier].mean() > 0.97


def test_cluster_outliers_ranks_noise_after_classes():
    noise = np.random.default_rng(0).normal(size=(200, FEATURE_DIM)) + 0.5
    task = TASK._replace(pool=np.vstack([TASK.pool, noise]))
    review = review_task(task, is_flagged=np.r_[~TASK.is_inlier, [True] * len(noise)])
    pool_clusters, noise_clusters = np.split(review.cluster_ids, [len(TASK.pool)])
    assert adjusted_rand_score(pool_clusters[~TASK.is_inlier], TASK.true_labels[~TASK.is_inlier]) > 0.9
    assert (pool_clusters[~TASK.is_inlier] <= 3).mean() > 0.95
    assert (noise_clusters > 3).mean() > 0.85


def test_cluster_outliers_ranks_cluster_of_labeled_outliers_last():
    review = review_task(
        append_labels(TASK, TASK.pool[TASK.true_labels == 4][:3], OUTLIER_LABEL_ID), is_flagged=~TASK.is_inlier
    )
    assert np.median(review.cluster_ids[TASK.true_labels == 4]) == 3


def test_cluster_outliers_gives_misassigned_sample_lowest_centrality():
    is_flagged = TASK.true_labels == 4
    is_flagged[0] = True
    review = review_task(TASK, is_flagged=is_flagged)
    assert review.centrality[0] < review.centrality[TASK.true_labels == 4].min()


def test_find_label_errors_detects_flipped_labels():
    labels = TASK.labels.copy()
    error_indices = [1, 12, 25, 38]
    labels[error_indices] = (labels[error_indices] + 1) % 4
    review = review_task(TASK._replace(labels=labels))
    assert sorted(review.label_error_indices) == error_indices
    np.testing.assert_array_equal(review.label_error_predictions, TASK.labels[review.label_error_indices])


def test_find_label_errors_ignores_corrections_outliers_and_singletons():
    task = append_labels(TASK, TASK.pool[:1], 1)
    task = append_labels(task, TASK.pool[:1], 0)
    task = append_labels(task, TASK.pool[1:2], OUTLIER_LABEL_ID)
    task = append_labels(task, TASK.pool[2:3], -1)
    task = append_labels(task, TASK.pool[TASK.true_labels == 4][[0, 0]], 4)
    assert len(review_task(task).label_error_indices) == 0


def test_build_review_fits_head_and_reads_memory_mapped_pool(tmp_path):
    np.save(tmp_path / "pool.npy", TASK.pool)
    pool = np.load(tmp_path / "pool.npy", mmap_mode="r")
    result = fit_task(TASK)
    review = build_review(TASK.labeled, TASK.labels, pool, predict_batches(result.head, pool), result.threshold, 5, CPU)
    for actual, expected in zip(review, review_task(TASK, suggestion_count=5)):
        np.testing.assert_array_equal(actual, expected)


def test_build_review_without_classes_or_threshold():
    predictions = OpenSetPredictions(*np.zeros((4, len(TASK.pool))))
    review = build_review(TASK.labeled, None, TASK.pool, predictions, None, 5, CPU)
    assert len(review.suggested_indices) == 5
    assert not review.cluster_ids.any()
    assert len(review.label_error_indices) == 0


@settings(max_examples=40)
@given(data=st.data(), feature_dim=st.integers(1, 5), class_count=st.integers(1, 3), pool_size=st.integers(0, 12))
def test_build_review_is_valid_for_any_small_input(data, feature_dim, class_count, pool_size):
    values = st.sampled_from([0, 1, -1, 0.5, 1e-20, 1e20]).map(np.float32)
    extra_labels = data.draw(st.lists(st.integers(OUTLIER_LABEL_ID, class_count - 1), max_size=5))
    labels = np.array([*range(class_count), *extra_labels])
    labeled = data.draw(arrays(np.float32, (len(labels), feature_dim), elements=values, fill=st.nothing()))
    pool = data.draw(arrays(np.float32, (pool_size, feature_dim), elements=values, fill=st.nothing()))
    result = fit_open_set_head(labeled, labels, pool, 0.5, CPU)
    predictions = predict_batches(result.head, pool)
    review = build_review(labeled, labels, pool, predictions, 0.7, 3, CPU, result)
    assert np.isfinite(predictions.scores).all()
    assert len(set(review.suggested_indices)) == len(review.suggested_indices) <= 3
    np.testing.assert_array_equal(review.cluster_ids > 0, predictions.scores < 0.7)
    assert set(review.cluster_ids) - {0} == set(range(1, review.cluster_ids.max(initial=0) + 1))
    assert np.isfinite(review.centrality).all()
    assert (labels[review.label_error_indices] >= 0).all()
    assert (labels[review.label_error_indices] != review.label_error_predictions).all()


@pytest.mark.parametrize(
    ("sample_count", "suggestion_count", "message"),
    [(3, 1, "predictions has 3 samples"), (len(TASK.pool), -1, "suggestion_count")],
)
def test_build_review_rejects_invalid_arguments(sample_count, suggestion_count, message):
    predictions = OpenSetPredictions(*np.zeros((4, sample_count)))
    with pytest.raises(InputError, match=message):
        build_review(TASK.labeled, TASK.labels, TASK.pool, predictions, None, suggestion_count, CPU)

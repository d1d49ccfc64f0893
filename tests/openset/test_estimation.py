"""The threshold, the confidence and the estimates, against the ground truth and against NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from sdm_fast.openset import estimation, predict_batches
from sdm_fast.openset.threshold import compute_threshold
from sdm_fast.openset.validation import build_validation_data, compute_weighted_quantile
from tests.openset.support import compute_accuracy, fit_task, make_blob_task


def fit_and_predict(task):
    result = fit_task(task)
    return task, result, predict_batches(result.head, task.pool)


def compute_mean_recall(trials):
    return np.mean(
        [(predictions.scores[task.is_inlier] >= result.threshold).mean() for task, result, predictions in trials]
    )


@pytest.fixture(scope="module")
def trials():
    tasks = [make_blob_task(seed=seed, noise=1.7) for seed in range(16)]
    return [fit_and_predict(task) for task in tasks]


def test_threshold_reaches_target_recall(trials):
    assert 0.92 <= compute_mean_recall(trials) <= 0.98


def test_confidence_is_calibrated(trials):
    confidence = np.concatenate([predictions.confidence[task.is_inlier] for task, _, predictions in trials])
    is_correct = np.concatenate(
        [(predictions.labels == task.true_labels)[task.is_inlier] for task, _, predictions in trials]
    )
    for indices in np.array_split(np.argsort(confidence), 4):
        assert confidence[indices].mean() == pytest.approx(is_correct[indices].mean(), abs=0.07)


def test_estimate_accuracy_matches_true_accuracy(trials):
    expected = np.array([compute_accuracy(predictions.labels, task) for task, _, predictions in trials])
    values, lows, highs = np.array([result.accuracy for _, result, _ in trials]).T
    assert np.abs(values - expected).mean() < 0.05
    assert ((lows <= expected) & (expected <= highs)).mean() > 0.85


def test_estimate_outlier_fraction_matches_true_fraction(trials):
    values, lows, highs = np.array([result.outlier_fraction for _, result, _ in trials]).T
    assert np.abs(values - 1 / 3).mean() < 0.12
    assert ((lows <= 1 / 3) & (highs >= 1 / 3)).mean() > 0.85


def test_estimate_open_set_accuracy_matches_true_value(trials):
    expected = []
    for task, result, predictions in trials:
        is_accepted = predictions.scores >= result.threshold
        is_correct = np.where(task.is_inlier, is_accepted & (predictions.labels == task.true_labels), ~is_accepted)
        expected.append(is_correct.mean())
    values, lows, highs = np.array([result.open_set_accuracy for _, result, _ in trials]).T
    assert np.abs(values - expected).mean() < 0.1
    assert ((lows <= expected) & (expected <= highs)).mean() >= 0.9


def test_threshold_reaches_target_recall_without_outliers():
    tasks = [make_blob_task(pool_counts=(60,) * 4, seed=seed, noise=1.7) for seed in range(10)]
    assert 0.92 <= compute_mean_recall(map(fit_and_predict, tasks)) <= 0.98


def make_hard_validation_data(outlier_count):
    """Simulate calibrated out-of-fold samples that are harder than the pool's inliers, as queried samples are."""
    generator = np.random.default_rng(0)
    confidence = np.linspace(0.5, 0.9, 400)
    labels = (generator.random(400) > confidence).astype(int)
    pool_scores = np.r_[generator.normal(0.6, 0.05, 2000), np.full(outlier_count, 0.01)]
    probabilities = np.r_[np.c_[confidence, 1 - confidence], np.c_[1 - confidence, confidence]]
    return build_validation_data(
        labels=np.r_[labels, 1 - labels],
        out_of_fold=(probabilities, generator.normal(0.5, 0.08, 800)),
        pool=(np.resize([[0.9, 0.1], [0.1, 0.9]], (len(pool_scores), 2)), pool_scores),
        typicality=0,
    )._replace(frequent_outlier_weight=min(outlier_count, 1))


@pytest.mark.parametrize("outlier_count", [0, 500])
def test_threshold_and_accuracy_are_unbiased_with_hard_labels(outlier_count):
    validation = make_hard_validation_data(outlier_count)
    is_accepted = validation.pool_scores[:2000] >= compute_threshold(validation, 0.95).z_score
    assert is_accepted.mean() == pytest.approx(0.95, abs=0.01)
    assert estimation.estimate_accuracy(validation).value == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("outlier_count", [0, 100, 250, 1000])
def test_estimate_outlier_fraction_detects_far_outliers_with_hard_labels(outlier_count):
    estimate = estimation.estimate_outlier_fraction(make_hard_validation_data(outlier_count))
    assert estimate.value == pytest.approx(outlier_count / (2000 + outlier_count), abs=0.02)
    assert estimate.low <= estimate.value <= estimate.high


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40), st.floats(0.01, 0.99))
def test_weighted_quantile_matches_weibull_method_with_equal_weights(scores, probability):
    actual = compute_weighted_quantile(np.array(scores), np.full(len(scores), 3.0), probability)
    assert actual == pytest.approx(np.quantile(scores, probability, method="weibull"), abs=1e-9)


def test_weighted_quantile_applies_weights():
    scores = np.linspace(0, 1, 2001)
    assert compute_weighted_quantile(scores, weights=scores, probability=0.25) == pytest.approx(0.5, abs=1e-3)


@given(st.integers(0, 50), st.integers(1, 50))
def test_wilson_interval_matches_scipy(successes, failures):
    count = successes + failures
    expected = binomtest(successes, count).proportion_ci(method="wilson")
    assert estimation.compute_wilson_interval(successes / count, count)[1:] == pytest.approx(tuple(expected), abs=1e-4)

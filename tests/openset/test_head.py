"""``OpenSetHead`` as a torch module: its outputs, its state and its input validation."""

import warnings

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import roc_auc_score

from sdm_fast.errors import InputError
from sdm_fast.openset import OpenSetHead, fit_open_set_head, predict_batches
from sdm_fast.utils.labels import OUTLIER_LABEL_ID
from tests.openset.support import (
    CPU,
    add_rounding_noise,
    append_labels,
    compute_accuracy,
    fit_task,
    load_real_task,
    make_blob_task,
    make_blobs,
)

SMALL_NODE_LIMITS = {"pool_node_count": 200, "labeled_node_count": 40}


@pytest.fixture(scope="module")
def task():
    return make_blob_task(pool_counts=(100,) * 6, noise=1.3)


@pytest.fixture(scope="module")
def result(task):
    return fit_task(task)


def test_head_classifies_and_scores_blobs(task, result):
    predictions = predict_batches(result.head, task.pool)
    assert compute_accuracy(predictions.labels, task) > 0.97
    assert roc_auc_score(task.is_inlier, predictions.scores) > 0.97


def test_head_classifies_and_scores_real_features():
    task = load_real_task((50,) * 6, seed=0)
    predictions = predict_batches(fit_task(task).head, task.pool)
    assert compute_accuracy(predictions.labels, task) > 0.75
    assert roc_auc_score(task.is_inlier, predictions.scores) > 0.87


def test_fit_without_class_labels(task):
    result = fit_open_set_head(task.labeled, None, task.pool, 0.95, CPU)
    predictions = predict_batches(result.head, task.pool)
    assert roc_auc_score(task.is_inlier, predictions.scores) > 0.95
    assert result.head.class_count == 1
    assert result.accuracy is None
    assert result.threshold is not None


@pytest.mark.parametrize("label_counts", [(10, 10, 10, 1), (1, 1, 1, 1)])
def test_fit_with_singleton_class(label_counts):
    task = make_blob_task(label_counts)
    result = fit_task(task)
    assert (predict_batches(result.head, task.pool[task.true_labels == 3]).labels == 3).mean() > 0.9
    assert result.out_of_fold.probabilities[-1, 3] == 0
    assert (result.accuracy is None) == (max(label_counts) == 1)


def test_out_of_fold_predictions_do_not_leak_labels(task):
    labels = np.random.default_rng(0).permutation(task.labels)
    out_of_fold = fit_task(task._replace(labels=labels)).out_of_fold
    assert (out_of_fold.probabilities.argmax(1) == labels).mean() < 0.45


def test_head_output_is_independent_of_batch(task, result):
    samples = torch.from_numpy(task.pool[::40])
    unbatched = [torch.cat(outputs) for outputs in zip(*(result.head(sample[None]) for sample in samples))]
    torch.testing.assert_close(tuple(unbatched), result.head(samples), atol=1e-4, rtol=0)


def test_head_is_robust_to_rounding_noise(task, result):
    baseline = predict_batches(result.head, task.pool)
    noisy = predict_batches(result.head, add_rounding_noise(task.pool))
    assert (baseline.labels == noisy.labels).mean() >= 0.99
    assert ((baseline.scores < result.threshold) == (noisy.scores < result.threshold)).mean() >= 0.99


def test_head_scores_new_samples_like_pool_samples(task, result):
    new_samples, _ = make_blobs((100,) * 4, seed=99, noise=1.3)
    scores = np.r_[
        predict_batches(result.head, task.pool[task.is_inlier]).scores, predict_batches(result.head, new_samples).scores
    ]
    assert roc_auc_score(np.arange(800) < 400, scores) == pytest.approx(0.5, abs=0.07)


def test_predict_batches_masks_only_duplicates_of_labeled_samples(task):
    labeled_outliers = task.pool[~task.is_inlier][:3]
    head = fit_task(append_labels(task, labeled_outliers, OUTLIER_LABEL_ID)).head
    duplicates = np.vstack([task.labeled, labeled_outliers])
    assert predict_batches(head, duplicates).is_labeled.all()
    assert not predict_batches(head, add_rounding_noise(duplicates)).is_labeled.any()
    assert not predict_batches(head, np.vstack([task.pool[task.is_inlier], np.zeros((1, 32))])).is_labeled.any()


def test_head_state_dict_round_trips(task, result):
    state = safetensors.torch.load(safetensors.torch.save(result.head.state_dict()))
    samples = torch.from_numpy(task.pool)
    torch.testing.assert_close(OpenSetHead.from_state_dict(state)(samples), result.head(samples), atol=0, rtol=0)
    assert not list(result.head.parameters())


@pytest.mark.slow
def test_head_onnx_export_matches_at_any_batch_size(task, result):
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            result.head, (torch.ones(2, 32),), input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False
        )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    samples = np.vstack([task.pool[::10], add_rounding_noise(task.labeled), np.zeros((1, 32), np.float32)])
    for batch in (samples, samples[:1]):
        for exported, expected in zip(session.run(None, {"x": batch}), result.head(torch.from_numpy(batch))):
            np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_head_size_is_bounded_for_large_pools():
    max_node_count = sum(SMALL_NODE_LIMITS.values())
    for count in (100, 1000):
        task = make_blob_task(pool_counts=(count,) * 6)
        head = fit_task(task, **SMALL_NODE_LIMITS).head
        assert max(max(buffer.shape, default=0) for buffer in head.buffers()) <= max_node_count
        assert roc_auc_score(task.is_inlier, predict_batches(head, task.pool).scores) > 0.97


def test_fit_with_more_labels_than_nodes():
    task = make_blob_task((300, 200, 100, 5))
    result = fit_task(task, **SMALL_NODE_LIMITS)
    predictions = predict_batches(result.head, task.pool)
    assert compute_accuracy(predictions.labels, task) > 0.97
    assert (predictions.scores[task.is_inlier] >= result.threshold).mean() > 0.88
    np.testing.assert_array_equal(predict_batches(result.head, task.labeled).labels, task.labels)


def test_predict_batches_on_threads_keeps_order_and_reports_bad_row(two_threads, monkeypatch, task, result):
    expected = predict_batches(result.head, task.pool)
    monkeypatch.setattr("sdm_fast.openset.head.BATCH_SIZE", 64)
    with torch.autocast("cpu", torch.bfloat16):
        predictions = predict_batches(result.head, task.pool)
    np.testing.assert_array_equal(predictions.labels, expected.labels)
    np.testing.assert_allclose(predictions.scores, expected.scores, atol=1e-5)
    assert torch.get_num_threads() == 2
    pool = task.pool.copy()
    pool[333, 1] = np.inf
    with pytest.raises(InputError, match="row 333 "):
        predict_batches(result.head, pool)


def test_predict_batches_reads_memory_mapped_pool(tmp_path, monkeypatch, task, result):
    monkeypatch.setattr("sdm_fast.openset.head.BATCH_SIZE", 256)
    np.save(tmp_path / "pool.npy", task.pool)
    pool = np.load(tmp_path / "pool.npy", mmap_mode="r")
    counts = []
    predictions = predict_batches(fit_task(task._replace(pool=pool)).head, pool, counts.append)
    np.testing.assert_array_equal(predictions.scores, predict_batches(result.head, task.pool).scores)
    assert len(counts) > 1
    assert sum(counts) == len(pool)


def test_fit_is_silent_and_preserves_rng_state(task, capfd):
    rng_state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        predict_batches(fit_task(task).head, task.pool)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert capfd.readouterr() == ("", "")


@given(data=st.data(), feature_dim=st.integers(1, 5), class_count=st.integers(1, 3), pool_size=st.integers(0, 8))
def test_fit_is_valid_for_any_small_input(data, feature_dim, class_count, pool_size):
    values = st.sampled_from([0, 1, -1, 0.5, 1e-20, 1e20])
    labels = np.arange(data.draw(st.integers(class_count, 8))) % class_count
    labeled = data.draw(arrays(np.float32, (len(labels), feature_dim), elements=values.map(np.float32)))
    pool = data.draw(arrays(np.float32, (pool_size, feature_dim), elements=values.map(np.float32)))
    result = fit_open_set_head(labeled, labels, pool, 0.5, CPU)
    probabilities, scores = result.head(torch.from_numpy(np.vstack([pool, labeled, np.ones((1, feature_dim))])))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(scores)))
    assert ((scores >= 0) & (scores <= 1)).all()
    assert np.isfinite(result.out_of_fold.scores).all()
    for estimate in filter(None, (result.accuracy, result.outlier_fraction)):
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pool": np.ones((5, 3))}, "3 features per sample"),
        ({"pool": np.ones(32)}, "shape"),
        ({"pool": np.vstack([np.ones((2, 32)), np.full((1, 32), np.nan)])}, "row 2 of the pool"),
        ({"labeled": np.full((40, 32), 1e300)}, "overflows float32"),
        ({"labels": np.arange(40) % 2 * 2}, "consecutive"),
        ({"labels": np.full(40, -1)}, "no sample is labeled"),
        ({"labels": np.zeros(39, int)}, "40 integers"),
        ({"target_recall": 95}, "keep"),
    ],
)
def test_fit_rejects_invalid_arguments(task, overrides, message):
    arguments = {
        "labeled": task.labeled,
        "labels": task.labels,
        "pool": task.pool,
        "target_recall": 0.95,
        "device": CPU,
    }
    with pytest.raises(InputError, match=message):
        fit_open_set_head(**arguments | overrides)

"""Autotuning. The candidates run, but their timings are scripted, so that the expected choice is known."""

import itertools

import pytest
import torch

from sdm_fast import dsa_scores
from sdm_fast.models.networks import BatchNormActivation
from tests.engine.support import make_step
from tests.ops.support import compute_dsa_oracle, compute_l1_error, needs_ampere

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


@pytest.fixture
def autotune(monkeypatch, tmp_path):
    """Returns the module, with an empty cache. Each candidate that is timed seems faster than the previous ones."""
    from triton.runtime.cache import FileCacheManager

    from sdm_fast.kernels import autotune

    def get_cache_manager(key):
        with monkeypatch.context() as patch:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path))
            return FileCacheManager(key)

    def time_replays(call):
        assert original_time_replays(call) > 0
        return 0.5 ** next(exponents)

    original_time_replays = autotune._time_replays
    exponents = itertools.count()
    monkeypatch.setenv("SDM_FAST_AUTOTUNE", "1")
    monkeypatch.setattr(autotune, "_selections", {})
    monkeypatch.setattr(autotune, "_CALLS_PER_REPLAY", 1)
    monkeypatch.setattr(autotune, "_REPLAY_COUNT", 1)
    monkeypatch.setattr(autotune, "get_cache_manager", get_cache_manager)
    monkeypatch.setattr(autotune, "_time_replays", time_replays)
    return autotune


def test_select_fastest_skips_faulty_candidates_and_caches_on_disk(autotune, monkeypatch):
    x = torch.ones(8, device=GPU)
    functions = {"default": torch.clone, "fast": torch.abs, "wrong": torch.neg, "raises": torch.trace}
    created = []

    def create_trial(name):
        created.append(name)
        return lambda: functions[name](x).cpu

    def select_fastest():
        return autotune.select_fastest(("test",), list(functions), create_trial, GPU, tolerance=1e-6)

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.abs()
        assert select_fastest() == "default"
    assert select_fastest() == "fast"
    autotune._selections.clear()
    assert select_fastest() == "fast"
    assert created == list(functions)
    monkeypatch.setenv("SDM_FAST_AUTOTUNE", "0")
    assert select_fastest() == "default"


@pytest.mark.parametrize("min_cached_feature_dim", [0, 1024])
def test_dsa_scores_is_accurate_with_tuned_tiles(autotune, monkeypatch, min_cached_feature_dim):
    from sdm_fast.kernels.sinkhorn import config, tuning

    overrides = {"min_fp16_work": 0, "min_cached_feature_dim": min_cached_feature_dim}
    launch_config = config.get_launch_config(GPU)._replace(**overrides)
    monkeypatch.setattr(config, "get_launch_config", lambda device: launch_config)
    monkeypatch.setattr(tuning, "MIN_TUNED_PAIRS", 0)
    x = torch.randn(70, 16)
    y = torch.randn(9, 16)
    scores = dsa_scores(x.to(GPU), y.to(GPU), tau=0.1, eps=0.1, backend="triton")
    assert len(autotune._selections) == 3  # the correction, the rows and the columns
    assert all(autotune._selections.values())
    assert compute_l1_error(scores.cpu(), compute_dsa_oracle(x, y, tau=0.1, eps=0.1)) < 1e-4


@needs_ampere
def test_train_step_uses_stock_batch_norm_if_faster(autotune):
    step = make_step(GPU, method="fixmatch", batch_size=1, compile=False)
    layers = [layer for layer in step.model.modules() if isinstance(layer, BatchNormActivation)]
    assert {layer.backend for layer in layers} == {"reference"}
    assert all(layer[0].training and not layer[0].running_mean.any() for layer in layers)

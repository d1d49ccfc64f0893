"""The step's requirements for CUDA graph capture, checked on the CPU, and the optimizer against torch.optim."""

import copy
import functools
import math

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from sdm_fast.engine.loader import PrefetchLoader
from sdm_fast.methods import METHODS
from sdm_fast.ops import feature_maps
from tests.engine.support import make_model, make_small_dataset, make_step, run_steps
from tests.support import mark_slow_except


@pytest.fixture
def stock_layers(monkeypatch):
    """A traced or compiled step uses torch's layers, so its eager twin must too: the CPU kernels round differently."""
    monkeypatch.setattr(feature_maps, "is_supported", lambda _: False)


class NoHostReads(TorchDispatchMode):
    """Fails on an op that reads a value on the host, has a data-dependent shape, or uploads a constant."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_mask_index = op is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        has_dynamic_shape = torch.Tag.dynamic_output_shape in op.tags and (
            op is not torch.ops.aten.index.Tensor or is_mask_index
        )
        assert not (
            has_dynamic_shape or torch.Tag.data_dependent_output in op.tags or op is torch.ops.aten.lift_fresh.default
        ), op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "operation", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero, lambda x: torch.tensor([1.0, 2.0])]
)
def test_no_host_reads_mode_detects_uncapturable_ops(operation):
    x = torch.ones(3)
    with pytest.raises(AssertionError), NoHostReads():
        operation(x)


@pytest.mark.parametrize("method", mark_slow_except(METHODS, "sdm-bank", "tune"))
def test_train_step_traced_once_replays_like_eager_mode(stock_layers, method):
    eager = run_steps(make_step(method=method), 1)
    traced = run_steps(make_step(method=method), 1)
    for step in (eager, traced):
        if hasattr(step.model, "selected"):
            step.model.selected[::2] = 1
    with NoHostReads():
        eager.run_step()
    graph = make_fx(lambda: traced.run_step())()
    for _ in range(20):
        eager.run_step()
        graph()
    assert eager.optimizer.step_count == 22
    torch.testing.assert_close(
        (traced.state_dict(), traced.metric_sums), (eager.state_dict(), eager.metric_sums), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("method", "backend"),
    [
        ("sdm-bank", "aot_eager"),
        ("sdm", "eager"),
        *(pytest.param(method, "aot_eager", marks=pytest.mark.slow) for method in METHODS if method != "sdm-bank"),
        pytest.param("sdm-bank", "inductor", marks=pytest.mark.slow),
    ],
)
def test_train_step_compiles_once_without_graph_breaks(stock_layers, monkeypatch, method, backend):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    counters.clear()
    compiled = run_steps(make_step(method=method, compile=True), 3)
    eager = run_steps(make_step(method=method), 3)
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]
    torch.testing.assert_close(
        compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=2e-3 if backend == "inductor" else 1e-5
    )


def test_traced_train_step_records_the_layers_that_have_cpu_kernels():
    eager, traced = (run_steps(make_step(method="fixmatch"), 1) for _ in range(2))
    graph = make_fx(lambda: traced.run_step())()
    graph()
    for _ in range(2):
        eager.run_step()
    torch.testing.assert_close(traced.state_dict(), eager.state_dict(), rtol=1e-2, atol=1e-3)


def test_train_step_instances_do_not_share_recompile_limit(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with torch._dynamo.config.patch(recompile_limit=1):
        for batch_size in (2, 3):
            step = run_steps(make_step(method="fixmatch", compile=True, batch_size=batch_size), 1)
            assert step.optimizer.step_count == 1


@pytest.mark.parametrize(
    ("method", "options", "optimizer"),
    [
        ("sdm", {}, functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        ("mtcf", {}, torch.optim.Adam),
        ("sdm", {"optimizer": "adamw", "lr": 0.002, "warm_up_share": 3 / 24}, torch.optim.AdamW),
    ],
)
def test_optimizer_and_ema_match_torch_optim(method, options, optimizer):
    step = make_step(method=method, weight_decay=0.1, **options)
    model = make_model(method=method)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == is_decayed], "weight_decay": 0.1 * is_decayed}
        for is_decayed in (True, False)
    ]
    torch_optimizer = optimizer(groups)
    ema_model = copy.deepcopy(model)
    for step_index in range(5):
        for actual, expected in zip(step.model.parameters(), model.parameters()):
            actual.grad = expected.grad = torch.randn_like(expected)
        warm_up_factor = min(1, (step_index + 1) / 3) if "warm_up_share" in options else 1
        for group in torch_optimizer.param_groups:
            group["lr"] = warm_up_factor * step.optimizer.settings.lr * math.cos(7 * math.pi * step_index / (16 * 24))
        step.fill_flat_buffers()
        step.apply_update(step.flat_gradient, step.flat_statistics)
        torch_optimizer.step()
        for averaged, expected in zip(ema_model.parameters(), model.parameters()):
            averaged.data.lerp_(expected.data, 1 - min(0.999, (1 + step_index) / (10 + step_index)))
    torch.testing.assert_close(
        [*step.model.parameters(), *step.ema.model.parameters()], [*model.parameters(), *ema_model.parameters()]
    )


def test_ema_averages_method_buffers():
    step = make_step(method="sdm-bank")
    expected = 0
    step.model.gate_shift_range = -100, 100
    for step_index in range(4):
        step(step_index)
        expected += (step.model.gate.item() - expected) * 9 / (10 + step_index)
    assert expected > 0.4 and step.ema.model.gate.item() == pytest.approx(expected)


def test_loss_scaler_skips_update_and_halves_scale_on_overflow():
    step = make_step(precision="fp16")
    step.loss_scaler.scale.fill_(2.0**100)
    weights = [group.flat_weights for group in step.optimizer.groups]
    before = [flat_weights.clone() for flat_weights in weights]
    step(0)
    assert step.loss_scaler.scale == 2.0**99 and all(map(torch.equal, before, weights))
    step.loss_scaler.scale.fill_(128)
    step(1)
    assert step.loss_scaler.scale == 128 and not any(map(torch.equal, before, weights))


@pytest.mark.parametrize("on_host", [False, True])
def test_prefetch_loader_matches_memory_mapped_loader(on_host):
    resident = make_step()
    streamed = PrefetchLoader(
        make_small_dataset(), resident.model, flip=True, device=torch.device("cpu"), augment_on_host=on_host
    )
    for step_index in (0, 1, 2, 17, 18):
        streamed.prefetch_batch(step_index)
        torch.testing.assert_close(streamed(torch.tensor(step_index)), resident.loader(torch.tensor(step_index)))


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stream", [False, True])
def test_train_step_in_cuda_graph_matches_eager_mode_without_sync(method, stream):
    options = {"method": method, "compile": False, "precision": "fp32", "lr": 1e-3, "stream": stream}
    captured = run_steps(make_step("cuda:0", **options), 5)
    eager = run_steps(make_step("cuda:0", cuda_graph=False, **options), 10)
    torch.cuda.set_sync_debug_mode("default" if stream else "error")
    try:
        for step_index in range(5, 10):
            captured(step_index)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert captured.graph and captured.optimizer.step_count == 10
    assert captured.pop_mean_metrics(10)["loss"] == pytest.approx(eager.pop_mean_metrics(10)["loss"], rel=1e-2)

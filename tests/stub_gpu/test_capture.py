"""Each method's step is captured as one graph, with the kernels expected for the architecture."""

import pytest
import torch

from sdm_fast.config import Config
from sdm_fast.methods import METHODS
from sdm_fast.ops import augment, matrix, transport
from sdm_fast.ops.transport import reference
from sdm_fast.runs.defaults import resolve_runtime_config, resolve_settings
from sdm_fast.utils.distributed import DistributedContext
from tests.stub_gpu.support import GPU, IS_T4, capture_step, count_nodes, pop_checked_events

TRANSPORT_METHODS = {"sdm", "sdm-bank", "dsa", "pot"}
MCR_METHODS = {"sdm", "sdm-bank"}
CONVERSION_KERNEL = "copy_kernel_cuda"  # substring of the name of torch's dtype conversion kernels

# Every method's step is captured on the T4 by test_replay.py too. These are the ones whose kernels differ there.
CAPTURED_METHODS = ["sdm", "sdm-bank", "pot"] if IS_T4 else METHODS


@pytest.mark.parametrize(("method", "stream"), [*((method, False) for method in CAPTURED_METHODS), ("sdm", True)])
def test_train_step_is_captured_as_one_graph_of_fused_kernels(monkeypatch, method, stream):
    monkeypatch.setattr(reference, "solve", lambda problem: pytest.fail("transport used the reference backend"))
    # The transport problem has the papers' size, 128 x 64, which selects its kernel.
    batch_size = 64 if method in ("dsa", "pot") else 4
    step, nodes = capture_step(method=method, stream=stream, batch_size=batch_size, precision="auto")

    assert count_nodes(nodes, "cuda", "sdm", "augment") == 1
    assert count_nodes(nodes, "cuda", "sdm", "sinkhorn") == (method in TRANSPORT_METHODS)
    # The memory bank's problem is too large for one thread block, so Triton solves it. A T4 runs no other Triton op.
    assert (count_nodes(nodes, "triton", "bfgs_step_kernel") > 0) == (method == "sdm-bank")
    assert (count_nodes(nodes, "triton", "matmul_kernel") > 0) == (method in MCR_METHODS and not IS_T4)
    # `tune` uses a pretrained backbone, whose layers are not fused.
    assert (count_nodes(nodes, "triton", "normalize_activate_kernel") > 0) == (method != "tune" and not IS_T4)

    step(4)
    assert stream or pop_checked_events() == []  # A replay does not synchronize.


@pytest.mark.skipif(not IS_T4, reason="the conversions are the same on the T4, which compiles no batch norm kernels")
def test_train_step_conversion_count_is_independent_of_network_depth():
    counts = {}
    for arch in ("small", "wrn-28-2"):
        _, nodes = capture_step(method="fixmatch", arch=arch, batch_size=1)
        counts[arch] = count_nodes(nodes, "cuda", CONVERSION_KERNEL)
    assert 0 < counts["wrn-28-2"] <= counts["small"]


def test_device_without_index_resolves_to_current_device():
    device = torch.device("cuda")
    assert transport.select_backend("auto", device, torch.float32, 16, 8, 4) == "cuda"
    assert augment.select_backend("auto", device) == "cuda"
    assert matrix.select_backend("auto", device, torch.float32) == ("reference" if IS_T4 else "triton")
    with torch.cuda.device(1):
        assert DistributedContext(device).device == torch.device("cuda", 1)
    _, nodes = capture_step(device, method="dsa")
    assert count_nodes(nodes, "cuda", "sdm") == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dataset": "cifar10"}, not IS_T4),
        ({"dataset": "cifar10", "compile": False}, False),
        ({"dataset": "cifar10", "steps": 1000}, False),
        ({"dataset": "cifar10", "arch": "timm/test_vit"}, False),
        ({"dataset": "digits"}, False),
        ({"dataset": "digits", "compile": True}, True),
    ],
)
def test_runtime_config_compiles_only_long_runs_by_default(options, expected):
    config = Config(**options)
    assert resolve_runtime_config(config, resolve_settings(config), GPU).compile == expected

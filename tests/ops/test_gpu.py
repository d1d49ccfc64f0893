"""Tests that need a real GPU: streams, CUDA graphs, device guards and the absence of host synchronization."""

import pytest
import torch

from sdm_fast import dsa_scores, matrix_log, mcr_loss, pot_scores
from sdm_fast.ops.augment import augment
from tests.ops.support import compute_dsa_oracle, compute_l1_error, needs_nvcc

pytestmark = pytest.mark.gpu


def make_gradient_function(function):
    def compute_gradient(x, y):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, y).square().sum(), x)[0]

    return compute_gradient


CALLS = {
    "dsa": dsa_scores,
    "dsa streamed": lambda x, y: dsa_scores(x.repeat(9, 1), y.repeat(9, 1)),
    "pot": pot_scores,
    "dsa gradient": make_gradient_function(dsa_scores),
    "dsa streamed gradient": make_gradient_function(lambda x, y: dsa_scores(x.repeat(9, 1), y.repeat(9, 1))),
    "mcr gradient": make_gradient_function(lambda x, y: mcr_loss(x[:64], y)),
    "log gradient": make_gradient_function(lambda x, y: matrix_log(x[:64] / 50, order=4)),
}
all_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def make_inputs(device="cuda"):
    return torch.randn(128, 64, device=device), torch.randn(64, 64, device=device)


def assert_matches_cpu_float64(result, call, x, y):
    expected = call(x.cpu().double(), y.cpu().double())
    assert compute_l1_error(result.cpu(), expected) < 1e-3


@all_calls
def test_op_runs_on_side_stream_and_replays_on_new_inputs(call):
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # While this stream sleeps, a kernel launched on any other stream would run before its inputs exist.
        torch.cuda._sleep(10**7)
        x, y = make_inputs()
        assert_matches_cpu_float64(call(x, y), call, x, y)
    with torch.cuda.graph(graph, stream=stream):
        result = call(x, y)
    for _ in range(2):
        x.normal_()
        y.normal_()
        graph.replay()
        assert_matches_cpu_float64(result, call, x, y)


@all_calls
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_op_runs_on_non_current_device(call):
    x, y = make_inputs("cuda:1")
    assert_matches_cpu_float64(call(x, y), call, x, y)
    assert torch.cuda.current_device() == 0


@needs_nvcc
def test_ops_do_not_synchronize_at_training_size():
    x, y = make_inputs()
    images = torch.zeros(4, 8, 8, 3, dtype=torch.uint8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")  # The first-use checks are exempt.
    try:
        masses = dsa_scores(x, y)
        mcr_loss(x, x)
        views = augment(images, strong=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert masses.sum().item() == pytest.approx(1, abs=1e-5)
    assert not views.any()


@pytest.mark.parametrize("shape", [(9001, 8001, 100), (5001, 4001, 500), (600_001, 70, 256), (70, 600_001, 256)])
def test_dsa_large_problem_converges_eagerly_and_in_cuda_graph(shape):
    m, n, d = shape
    x = torch.randn(m, d, device="cuda")
    y = torch.randn(n, d, device="cuda")
    eager = dsa_scores(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, info = dsa_scores(x, y, return_info=True)
    graph.replay()

    expected = dsa_scores(x.double(), y.double(), tol=1e-7)
    assert info.converged
    assert compute_l1_error(eager, expected) < 1e-4
    assert compute_l1_error(replayed, expected) < 1e-4


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-4), ("high", 5e-3)])
def test_dsa_large_problem_respects_matmul_precision(precision, tolerance):
    x = torch.randn(3001, 130)
    y = torch.randn(1500, 130)
    torch.set_float32_matmul_precision(precision)
    try:
        assert compute_l1_error(dsa_scores(x.cuda(), y.cuda()).cpu(), compute_dsa_oracle(x, y)) < tolerance
    finally:
        torch.set_float32_matmul_precision("highest")

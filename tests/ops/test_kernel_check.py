"""A kernel that fails its check is replaced by the reference, with a warning, and the result is still right."""

import math
import operator

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sdm_fast import dsa_scores, mcr_loss
from sdm_fast.engine.self_check import check_ops
from sdm_fast.ops import augment, kernel_check, native, registration
from sdm_fast.ops.batch_norm import add_norm_activate
from sdm_fast.ops.matrix import dispatch as matrix_dispatch
from sdm_fast.ops.transport import dispatch, gradient
from tests.ops.support import needs_ampere, needs_nvcc
from tests.support import override_fp32_precision

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def forget_checks(monkeypatch):
    monkeypatch.setattr(kernel_check, "_verified", set())
    monkeypatch.setattr(kernel_check, "_rejected", set())


def compute_loss_and_gradient(function, x, y, **options):
    x = x.detach().requires_grad_()
    result = function(x, y, **options)
    return result, *torch.autograd.grad(result.square().sum(), x)


def scale_argument(monkeypatch, module, name, index, factor):
    """Makes the function ``module.name`` compute a wrong result."""
    original = getattr(module, name)

    def call_with_wrong_argument(*args, **kwargs):
        return original(*args[:index], factor * args[index], *args[index + 1 :], **kwargs)

    monkeypatch.setattr(module, name, call_with_wrong_argument)


@pytest.mark.parametrize(
    ("measure_error", "message"),
    [(lambda: 0.5, "error 0.5"), (lambda: math.nan, "error nan"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_verify_kernel_rejects_every_variant_and_warns_once(caplog, measure_error, message):
    assert kernel_check.verify_kernel("test", CPU, lambda: 0.0, variant=1)
    assert kernel_check.verify_kernel("test", CPU, pytest.fail, variant=1)
    assert not kernel_check.verify_kernel("test", CPU, measure_error, variant=2)
    assert not kernel_check.verify_kernel("test", CPU, pytest.fail, variant=1)
    (record,) = caplog.records
    assert message in record.message


@pytest.mark.parametrize(
    "run_in_mode",
    [
        lambda function, x: torch.inference_mode()(function)(x),
        lambda function, x: torch.autocast("cpu")(function)(x),
        lambda function, x: checkpoint(function, x.requires_grad_(), use_reentrant=False).backward(),
        lambda function, x: torch.func.grad(function)(x),
        lambda function, x: torch.compile(function, backend="eager", fullgraph=True)(x),
    ],
    ids=["inference", "autocast", "checkpoint", "transform", "compile"],
)
def test_verify_kernel_is_independent_of_caller_modes(run_in_mode):
    @registration.assume_constant_result
    def verify_kernels():
        return matrix_dispatch.verify_kernels("cpu", CPU)

    def check_and_compute(x):
        assert verify_kernels()
        return x.sin().sum()

    rng_state = torch.get_rng_state()
    run_in_mode(check_and_compute, torch.ones(3))
    assert torch.equal(torch.get_rng_state(), rng_state)


# For each kernel: the index of its tau or k, its mu or its problem count, and a factor that corrupts the value.
@pytest.mark.parametrize(
    ("kernel", "index", "factor", "function"),
    [
        ("sinkhorn_forward", 13, 1.1, dsa_scores),
        ("compute_sinkhorn_scores", 7, 1.1, dsa_scores),
        ("mcr_forward", 11, 1.1, mcr_loss),
        ("mcr_backward", 8, 0, mcr_loss),
    ],
)
def test_check_ops_replaces_incorrect_cpu_kernel(monkeypatch, caplog, kernel, index, factor, function):
    scale_argument(monkeypatch, native.module.f32, kernel, index, factor)
    check_ops(CPU)
    assert caplog.text.count("failed its check") == 1
    x, y = torch.randn(2, 20, 8)
    assert torch.equal(function(x, y), function(x, y, backend="reference"))
    expected = compute_loss_and_gradient(function, x, y, backend="reference")
    torch.testing.assert_close(compute_loss_and_gradient(function, x, y), expected, rtol=0, atol=0)


@pytest.mark.parametrize("setting", ["cuda.matmul", "cudnn.conv", "mkldnn.matmul"])
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_check_ops_accepts_fp32_precision_settings(caplog, setting, precision):
    with override_fp32_precision(operator.attrgetter(setting)(torch.backends), precision):
        check_ops(CPU)
        assert kernel_check.is_matmul_precision_reduced(GPU) == ((setting, precision) == ("cuda.matmul", "tf32"))
    assert not caplog.records


def solve_transport(x, y, backend):
    return compute_loss_and_gradient(dsa_scores, x, y, tau=0.1, eps=0.1, backend=backend)


def run_mcr(x, y, backend):
    return compute_loss_and_gradient(mcr_loss, x, y, backend=backend)


def run_batch_norm(x, y, backend):
    norm = torch.nn.BatchNorm2d(4, device=GPU)
    return add_norm_activate(x.view(2, 4, 5, 4), y.view(2, 4, 5, 4), norm, 0.1, backend)


def run_augmentation(x, y, backend):
    images = (x.view(2, 10, 8, 1) * 50).to(torch.uint8)
    return augment.augment(images, strong=False, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("run_op", "module_name", "function_name", "index", "factor"),
    [
        pytest.param(solve_transport, "_native", "f32.sinkhorn_forward", 13, 1.5, marks=needs_nvcc),
        (solve_transport, "kernels.sinkhorn.logsumexp", "get_logit_scale", 0, 1.5),
        (solve_transport, "kernels.sinkhorn.backward", "get_logit_scale", 0, 1.5),
        pytest.param(run_mcr, "kernels.mcr", "matmul", 1, 1.5, marks=needs_ampere),
        pytest.param(run_batch_norm, "kernels.batch_norm", "batch_norm_backward", 0, 1.5, marks=needs_ampere),
        pytest.param(run_augmentation, "_native", "augment_images", 7, 0, marks=needs_nvcc),
    ],
)
def test_gpu_op_replaces_incorrect_kernel_at_first_use(
    monkeypatch, caplog, run_op, module_name, function_name, index, factor
):
    module = pytest.importorskip(f"sdm_fast.{module_name}")
    *submodule_names, name = function_name.split(".")
    scale_argument(monkeypatch, getattr(module, *submodule_names) if submodule_names else module, name, index, factor)
    if "sinkhorn." in module_name:
        monkeypatch.setattr(dispatch, "_select_supported_backend", select_triton_for_auto)
        monkeypatch.setattr(gradient, "MAX_DIRECT_COLUMNS", 0)
    x, y = torch.randn(2, 20, 8).to(GPU)
    torch.testing.assert_close(run_op(x, y, "auto"), run_op(x, y, "reference"), rtol=1e-2, atol=1e-4)
    assert caplog.text.count("failed its check") == 1


def select_triton_for_auto(backend, *_):
    return "triton" if backend == "auto" else backend

"""Tests the CPU's Winograd convolution and fused batch norm against torch's layers in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from sdm_fast.models import build_backbone, convert_to_channels_last
from sdm_fast.models.networks import BatchNormActivation
from sdm_fast.ops import cpu_batch_norm, kernel_check, native, winograd
from tests.ops.support import compute_l1_error
from tests.ops.test_batch_norm import NEGATIVE_SLOPE, assert_matches_float64

quick_examples = settings(
    max_examples=15, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
needs_avx2 = pytest.mark.skipif("avx2" not in native.module.get_instruction_sets(), reason="no AVX2")


def run_fused_norm(input, residual, norm):
    return cpu_batch_norm.add_norm_activate(input, residual, norm, NEGATIVE_SLOPE)


@quick_examples
@given(
    shape=st.tuples(st.integers(1, 7), st.sampled_from([16, 32, 48, 128]), st.integers(1, 13), st.integers(1, 13)),
    out_channels=st.sampled_from([32, 64, 96, 128]),
    memory_format=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_convolve_matches_float64_for_any_shape(instruction_set, two_threads, shape, out_channels, memory_format):
    torch.manual_seed(0)
    input = (1 + torch.randn(shape)).contiguous(memory_format=memory_format).requires_grad_()
    weight = torch.randn(out_channels, shape[1], 3, 3).contiguous(memory_format=memory_format).requires_grad_()
    output = winograd.convolve(input, weight)
    expected = F.conv2d(input.double(), weight.double(), padding=1)
    grad_output = torch.randn(output.shape)
    results = (output, *torch.autograd.grad(output, (input, weight), grad_output))
    expected_results = (expected, *torch.autograd.grad(expected, (input, weight), grad_output.double()))
    for result, expected_result in zip(results, expected_results, strict=True):
        assert compute_l1_error(result.detach(), expected_result.detach()) < 1e-5


@pytest.mark.parametrize("shape", [(32, 16, 1, 1), (32, 32, 3, 3), (48, 16, 3, 3), (256, 16, 3, 3)])
def test_convolve_rejects_unsupported_weight(shape):
    with pytest.raises(ValueError, match="there is no kernel"):
        winograd.convolve(torch.zeros(1, 16, 4, 4), torch.zeros(shape))


@quick_examples
@given(
    shape=st.tuples(st.integers(2, 9), st.sampled_from([16, 48, 128]), st.integers(2, 17), st.integers(2, 17)),
    term_count=st.integers(1, 2),
    output_count=st.integers(1, 2),
)
def test_cpu_batch_norm_matches_float64_for_any_shape(instruction_set, two_threads, shape, term_count, output_count):
    torch.manual_seed(0)
    assert_matches_float64(run_fused_norm, "cpu", torch.randn(term_count, *shape), torch.randn(output_count, *shape))


def test_cpu_batch_norm_variance_is_accurate_for_large_mean(instruction_set):
    input = 1e4 + torch.randn(8, 16, 32, 32)
    norm = nn.BatchNorm2d(16, momentum=1)
    norm.num_batches_tracked = None  # as in the trainer
    run_fused_norm(input, None, norm)
    torch.testing.assert_close(norm.running_var, input.double().var((0, 2, 3)).float(), rtol=1e-5, atol=0)


def test_cpu_batch_norm_confines_nan_to_its_channel():
    input = torch.randn(2, 16, 4, 4)
    input[1, 3, 2, 2] = torch.nan
    output, _ = run_fused_norm(input, None, nn.BatchNorm2d(16))
    assert output.isnan().sum((0, 2, 3)).tolist() == [32 * (channel == 3) for channel in range(16)]


def compute_network_results(backbone, images, backend):
    """Return the features, the gradient and the state after one training pass, and the names of its graph's nodes."""
    backbone = copy.deepcopy(backbone).to(images.dtype)
    convert_to_channels_last(backbone)
    for layer in backbone.modules():
        if isinstance(layer, BatchNormActivation):
            layer.backend = backend
    features = backbone(images)
    nodes = [features.grad_fn]
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child is not None and child not in nodes]
    gradients = torch.autograd.grad(features.square().sum(), list(backbone.parameters()))
    results = [torch.cat([part.flatten() for part in parts]) for parts in ([features], gradients, backbone.buffers())]
    return [result.detach() for result in results], [type(node).__name__ for node in nodes]


@needs_avx2
@pytest.mark.parametrize(("arch", "batch_size", "layer_counts"), [("wrn-28-2", 4, (8, 25)), ("small", 192, (2, 3))])
def test_network_with_cpu_kernels_matches_float64_reproducibly(arch, batch_size, layer_counts, two_threads):
    torch.manual_seed(0)
    backbone = build_backbone(arch, 3, 32)
    images = torch.randn(batch_size, 3, 32, 32)
    expected, reference_nodes = compute_network_results(backbone, images.double(), "reference")
    results, nodes = compute_network_results(backbone, images, "auto")
    kernel_nodes = ("_WinogradConvolutionBackward", "_AddNormActivateBackward")
    assert tuple(map(nodes.count, kernel_nodes)) == layer_counts
    assert not set(kernel_nodes) & set(reference_nodes)
    # Rounding can move an activation across zero, which changes its gradient tenfold.
    for result, expected_result, tolerance in zip(results, expected, (1e-5, 3e-3, 1e-5)):
        assert compute_l1_error(result, expected_result) < tolerance
    assert all(map(torch.equal, results, compute_network_results(backbone, images, "auto")[0]))


@needs_avx2
def test_should_replace_is_false_for_failed_kernels_and_autocast(monkeypatch, caplog, two_threads):
    input = torch.randn(4, 32, 32, 32)
    convolution = nn.Conv2d(32, 32, 3, padding=1, bias=False)

    def get_decisions():
        return winograd.should_replace(convolution, input), cpu_batch_norm.should_replace(nn.BatchNorm2d(32), input)

    assert get_decisions() == (True, True)
    with torch.autocast("cpu"):
        assert get_decisions() == (False, False)
    monkeypatch.setattr(kernel_check, "_verified", set())
    monkeypatch.setattr(kernel_check, "_rejected", set())
    monkeypatch.setattr(native.module, "accumulate_winograd_weight_gradient", lambda *_: None)
    monkeypatch.setattr(native.module, "batch_norm_backward", lambda *_: None)
    monkeypatch.setattr(cpu_batch_norm, "allocate_maps", lambda *shape: winograd.allocate_maps(*shape).zero_())
    assert get_decisions() == (False, False)
    assert caplog.text.count("failed its check") == 2

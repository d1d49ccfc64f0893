"""Tests the int8 transformer block against timm in float64, with each instruction set that this CPU supports."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.vision_transformer import Block

from sdm_fast.ops import int8_transformer, native
from sdm_fast.ops.int8_transformer import HEAD_DIM, Int8Block, Tokens

pytestmark = pytest.mark.parametrize("int8_instruction_set", native.module.get_int8_instruction_sets())
TOLERANCE = 0.05  # relative, of a token's update


def make_block(head_count=2, mlp_ratio=2.5, **options):
    torch.manual_seed(0)
    block = Block(head_count * HEAD_DIM, head_count, mlp_ratio, qkv_bias=True, **options).requires_grad_(False)
    for parameter in block.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return block


def run_block(block, instruction_set, values, output_count=None, sizes=None):
    tokens = Tokens(values.clone(), torch.ones(values.shape[:2]) if sizes is None else sizes)
    return Int8Block(block.state_dict(), block.norm1.eps, instruction_set)(tokens, output_count or values.shape[1])


def assert_matches_float64(actual, block, values, indices=slice(None)):
    expected = copy.deepcopy(block).double()(values.double())[:, indices]
    assert ((actual - expected).norm(dim=2) / (expected - values[:, indices]).norm(dim=2)).max() < TOLERANCE


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    image_count=st.integers(1, 3),
    token_count=st.integers(1, 70),
    head_count=st.integers(1, 5),
    mlp_ratio=st.integers(1, 3),
    layer_scale=st.sampled_from([None, 0.3]),
)
def test_int8_block_matches_float64_for_any_shape(
    int8_instruction_set, image_count, token_count, head_count, mlp_ratio, layer_scale
):
    block = make_block(head_count, mlp_ratio, init_values=layer_scale)
    values = 3 + torch.randn(image_count, token_count, head_count * HEAD_DIM)
    output = run_block(block, int8_instruction_set, values).values
    assert_matches_float64(output, block, values)
    assert torch.equal(run_block(block, int8_instruction_set, values, output_count=1).values, output[:, :1])


@pytest.mark.parametrize("nonzero_count", [1, 2, 4, 8, 16, 64])
@pytest.mark.parametrize("sign", [1, -1])
def test_int8_block_sums_do_not_overflow_for_parallel_rows(int8_instruction_set, nonzero_count, sign):
    """Equal entries in parallel rows reach the limits on single products and on the int16 sums."""
    block = make_block(head_count=1, mlp_ratio=1)
    pattern = (torch.arange(HEAD_DIM) < nonzero_count).float()
    for layer in (block.attn.proj, block.norm2):
        layer.weight.zero_()
    block.attn.proj.bias.zero_()
    block.norm2.bias.copy_(sign * pattern)
    block.mlp.fc1.weight.copy_(pattern * torch.tensor([1, -1]).repeat(HEAD_DIM // 2)[:, None])
    values = torch.randn(1, 3, HEAD_DIM)
    assert_matches_float64(run_block(block, int8_instruction_set, values).values, block, values)


def test_int8_block_counts_merged_token_as_its_copies(int8_instruction_set):
    block = make_block()
    distinct = torch.randn(2, 9, 2 * HEAD_DIM)
    sizes = torch.tensor([1, 1, 5, 1, 2, 1, 1, 9, 1])
    values = distinct.repeat_interleave(sizes, 1)
    first_indices = sizes.cumsum(0) - sizes
    weighted = run_block(block, int8_instruction_set, distinct, sizes=sizes.float().repeat(2, 1))
    assert_matches_float64(weighted.values, block, values, first_indices)

    merged = run_block(block, int8_instruction_set, values, output_count=len(sizes))
    assert merged.sizes.tolist() == [sizes.tolist()] * 2
    assert_matches_float64(merged.values, block, values, first_indices)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(output_count=st.integers(3, 39))
def test_int8_block_merging_preserves_class_token_and_weighted_sum(int8_instruction_set, output_count):
    block = make_block()
    for layer in (block.attn.proj, block.mlp.fc2):
        layer.weight.zero_()
        layer.bias.zero_()
    values = torch.randn(2, 40, 2 * HEAD_DIM)
    sizes = torch.randint(1, 4, (2, 40)).float()
    merged = run_block(block, int8_instruction_set, values, output_count, sizes)
    assert torch.equal(merged.values[:, 0], values[:, 0])
    assert torch.equal(merged.sizes.sum(1), sizes.sum(1))
    torch.testing.assert_close(merged.sizes[:, None] @ merged.values, sizes[:, None] @ values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("output_count", [1, 20, 37])
def test_int8_block_is_independent_of_batch_and_threads(int8_instruction_set, output_count, two_threads):
    block = make_block()
    values = torch.randn(4, 37, 2 * HEAD_DIM)
    values[1, 5, 7] = torch.nan
    values[3] = 0
    output = run_block(block, int8_instruction_set, values, output_count).values
    assert output[1].isnan().all()
    torch.set_num_threads(1)
    for index in (0, 2, 3):
        assert torch.equal(
            run_block(block, int8_instruction_set, values[[index]], output_count).values[0], output[index]
        )


@pytest.mark.parametrize("name", ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_block_propagates_non_finite_weights(int8_instruction_set, name, value):
    block = make_block()
    block.get_submodule(name).weight[2, 3] = value
    output = run_block(block, int8_instruction_set, torch.randn(1, 5, 2 * HEAD_DIM)).values
    assert output.isnan().any(2).all()


def test_int8_block_rejects_wrong_shapes(int8_instruction_set):
    values = torch.randn(1, 5, 2 * HEAD_DIM)
    with pytest.raises(ValueError, match="multiples of 64"):
        run_block(make_block(mlp_ratio=1.25), int8_instruction_set, values)
    with pytest.raises(ValueError, match=r"expected \(B, N, 64\) values"):
        run_block(make_block(1, 1), int8_instruction_set, values)
    for output_count in (2, 6):
        with pytest.raises(ValueError, match="output_count must be"):
            run_block(make_block(), int8_instruction_set, values, output_count)


def test_select_instruction_set_skips_kernels_that_fail_self_check(int8_instruction_set, monkeypatch, caplog):
    select_instruction_set = int8_transformer.select_instruction_set.__wrapped__
    assert int8_transformer._measure_self_check_error(int8_instruction_set) < TOLERANCE
    monkeypatch.setattr(native.module, "add_int8_mlp", lambda *_: None)
    assert select_instruction_set() is None
    assert f"the {int8_instruction_set} int8 kernels failed their self-check" in caplog.text

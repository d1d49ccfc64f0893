"""Tests the gradients of the transport scores on every backend."""

import pytest
import torch

from sdm_fast import dsa_scores, pot_scores, reference
from tests.ops.support import CPU, REFERENCE, all_transport_backends, compute_l1_error, make_clusters


def make_leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("backend", [CPU, REFERENCE])
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("scores", "options"),
    [(dsa_scores, {}), (dsa_scores, {"tau": 0.5, "eps": 0.1}), (pot_scores, {"eps": 0.2, "k": 1.5})],
)
def test_scores_pass_gradcheck_for_features_and_weights(backend, scores, options, log):
    def compute_scores(x, y, a, b):
        return backend(scores, x, y, a=a.sigmoid() + 0.5, b=b.sigmoid(), log=log, **options)

    # The fast mode checks a random projection of the Jacobian, instead of solving once for each input entry.
    leaves = make_leaves((2, 6, 5), (4, 5), (6,), (2, 4))
    assert torch.autograd.gradcheck(compute_scores, leaves, fast_mode=backend is REFERENCE)


@all_transport_backends
@pytest.mark.parametrize(("scores", "iterations"), [(dsa_scores, 60), (pot_scores, 1500)])
def test_score_gradients_match_unrolled_loop_for_strided_grad_output(backend, scores, iterations):
    x, y = (side.requires_grad_() for side in make_clusters([14, 30, 21], [16, 5, 12], spread=0.6))
    grad_output = torch.randn(130)[::2]
    unrolled = getattr(reference, scores.__name__)(x.double(), y.double(), max_iter=iterations)
    expected = torch.autograd.grad(unrolled, (x, y), grad_output.double())
    with torch.autocast(backend.device, torch.bfloat16):
        result = torch.autograd.grad(backend(scores, x, y), (x, y), grad_output)
    for grad, expected_grad in zip(result, expected):
        assert compute_l1_error(grad, expected_grad) < 1e-3


@all_transport_backends
@pytest.mark.parametrize("scores", [dsa_scores, pot_scores])
@pytest.mark.parametrize("case", ["single", "identical", "zero row", "zero weights", "tight"])
def test_score_gradients_are_finite_in_edge_cases(backend, scores, case):
    x, y = make_clusters([4, 9], [5, 2]) if case == "tight" else (torch.randn(6, 32), torch.randn(9, 32))
    options = {}
    if case == "single":
        x = x[:1]
        y = y[:1]
    elif case == "identical":
        y = x[:1].repeat(9, 1)
        x = x[:1].repeat(6, 1)
    elif case == "zero row":
        x[0] = 0
        y[0] = 0
    elif case == "zero weights":
        options = {"a": torch.arange(6.0), "b": torch.arange(9.0) / 9, "log": True}
    result = backend(scores, x.requires_grad_(), y.requires_grad_(), **options)
    grads = torch.autograd.grad(result, (x, y), torch.randn_like(result))
    assert all(grad.isfinite().all() for grad in grads)
    if case != "tight":
        # In each of the other cases, the scores do not depend on the first row of x or y.
        assert all(grad[0].abs().max() < 1e-3 for grad in grads)


def test_dsa_saved_tensor_size_is_independent_of_iterations():
    def count_iterations_and_saved_elements(tau):
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            _, info = dsa_scores(*make_leaves((50, 4), (30, 4)), tau=tau, return_info=True)
        return int(info.iterations), sum(sizes)

    low_iterations, saved_at_low = count_iterations_and_saved_elements(0.001)
    high_iterations, saved_at_high = count_iterations_and_saved_elements(1.0)
    assert high_iterations > 5 * low_iterations
    # Each row's four features are saved, and its score or its potential.
    assert saved_at_low == saved_at_high == (50 + 30) * (4 + 1)

"""Greedy facility location: select the samples that best cover all others."""

import torch
from torch import Tensor


def maximize_coverage(similarities: Tensor, coverage: Tensor, weights: Tensor, count: int) -> list[int]:
    """Greedily select ``count`` samples to maximize the weighted sum of each sample's similarity to its nearest one.

    Args:
        similarities: (n, n) symmetric similarities.
        coverage: (n) each sample's largest similarity to a sample that is already labeled.
        weights: (n) the samples' weights in the objective.
        count: the number of indices to return.
    """
    coverage = coverage.clone()
    gains = weights @ (similarities - coverage[:, None]).clamp_(min=0)
    selected = []
    for _ in range(count):
        index = int(gains.argmax())
        selected.append(index)
        # Only the samples whose coverage increases change the marginal gains.
        improved = (similarities[index] > coverage).nonzero().squeeze(1)
        old_coverage = coverage[improved, None]
        new_coverage = similarities[index, improved, None]
        gains -= weights[improved] @ (similarities[improved].clamp_(old_coverage, new_coverage) - old_coverage)
        gains[index] = -torch.inf
        coverage[improved] = new_coverage.squeeze(1)
    return selected

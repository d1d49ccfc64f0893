"""Weighted k-nearest-neighbor (k-NN) graphs, and diffusion on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.ops.top_k import find_top_k

TEMPERATURE = 0.1  # of the softmax over a sample's cosine similarities to its neighbors
NON_MUTUAL_WEIGHT = 0.1  # relative weight of a neighbor whose own k nearest neighbors would not include the sample
MUTUAL_TEMPERATURE = 0.02  # of the sigmoid that tests mutuality; a hard test would be sensitive to rounding error


class Neighbors(NamedTuple):
    """The k nearest nodes of n samples. If the samples are the nodes themselves, this is a k-NN graph."""

    indices: Tensor  # (n, k)
    weights: Tensor  # (n, k); each row sums to 1
    similarities: Tensor  # (n, k) in descending order

    def aggregate_values(self, values: Tensor) -> Tensor:
        """Return the weighted mean (n, d) of the node ``values`` (nodes, d) over each sample's neighbors."""
        if torch.compiler.is_exporting():  # ONNX export lowers `embedding_bag` to a loop over the samples.
            return (self.weights[:, None] @ values[self.indices]).squeeze(1)
        return F.embedding_bag(self.indices, values.contiguous(), mode="sum", per_sample_weights=self.weights)

    def diffuse_values(self, values: Tensor, alpha: float, steps: int) -> Tensor:
        """Run ``steps`` iterations of x = alpha * W x + (1 - alpha) * values, where W is the weight matrix.

        This is the iteration of Zhou et al., "Learning with Local and Global Consistency" (NeurIPS 2003), with a
        row-normalized W.
        """
        result = values
        for _ in range(steps):
            result = values.lerp(self.aggregate_values(result), alpha)
        return result


def compute_edge_weights(indices: Tensor, similarities: Tensor, node_similarities: Tensor) -> Neighbors:
    """Weight the edges to the nodes ``indices`` (n, k), which have the cosine ``similarities`` (n, k).

    ``node_similarities`` (nodes, k) holds each node's similarities to its own neighbors, in descending order. A node
    in a dense region (a hub) is close to many samples, so its weight is reduced. A non-mutual edge is reduced further.
    """
    highest, lowest = (
        node_similarities[:, rank].index_select(0, indices.flatten()).view_as(indices) for rank in (0, -1)
    )
    affinities = ((similarities - highest / 2) / TEMPERATURE).softmax(1)
    mutuality = ((similarities - lowest) / MUTUAL_TEMPERATURE).sigmoid()
    weights = affinities * (NON_MUTUAL_WEIGHT + mutuality)
    return Neighbors(indices, weights / weights.sum(1, keepdim=True), similarities)


def build_knn_graph(nodes: Tensor, k: int) -> Neighbors:
    """Connect each of the L2-normalized ``nodes`` (n, d) to its ``k`` nearest other nodes."""
    candidate_similarities, candidates = find_top_k(nodes, nodes, min(k + 1, len(nodes)))
    is_self = candidates == torch.arange(len(nodes), device=nodes.device)[:, None]
    similarities, order = candidate_similarities.masked_fill(is_self, -1).topk(k)
    return compute_edge_weights(candidates.gather(1, order), similarities, similarities)

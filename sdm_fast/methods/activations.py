"""The frozen activations of a joined backbone from which ``AttentionTune`` trains, as one flat row for each image."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.models import Backbone
from sdm_fast.models.joined import get_component_networks


def get_tuned_network(backbone: Backbone) -> Any:
    """Return the vision transformer of the first tower, which pools its class token."""
    return get_component_networks(backbone.network)[0]


class Activations(NamedTuple):
    """The activations of B images."""

    features: Tensor  # (B, feature_dim) the pretrained backbone's output
    tokens: Tensor  # (B, N, width) the input of the tuned network's last block; the class token is first
    token_sizes: Tensor  # (B, N) the number of original tokens that each one represents after token merging

    @classmethod
    def from_rows(cls, rows: Tensor, feature_dim: int, width: int) -> Self:
        """Return views of the result of ``to_rows``."""
        sized_tokens = rows[:, feature_dim:].unflatten(1, (-1, width + 1))
        return cls(rows[:, :feature_dim], sized_tokens[..., :-1], sized_tokens[..., -1])

    def to_rows(self) -> Tensor:
        """Return (B, feature_dim + N * (width + 1)) rows."""
        sized_tokens = torch.cat([self.tokens, self.token_sizes[..., None]], 2)
        return torch.cat([self.features, sized_tokens.flatten(1)], 1)

    def compute_patch_means(self) -> Tensor:
        """Return the (B, width) L2-normalized mean of the layer-normalized patch tokens, weighted by their sizes."""
        patches = F.layer_norm(self.tokens[:, 1:], self.tokens.shape[2:])
        return F.normalize((patches * self.token_sizes[:, 1:, None]).sum(1))

    def join_features(self, backbone: Backbone, network_outputs: Tensor) -> Tensor:
        """Return ``features`` with the first tower's part computed from other (B, dim) outputs of its network."""
        tower_features = F.normalize(network_outputs.float()) * backbone.get_buffer("network.towers.0.output_scale")
        return torch.cat([tower_features, self.features[:, tower_features.shape[1] :]], 1)

"""Join several pretrained networks into one module, which is saved, fine-tuned and exported as a whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class InputFormat(NamedTuple):
    """Square images, normalized as (pixel / 255 - mean) / std."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]


def build_resize_matrix(input_size: int, output_size: int) -> Tensor:
    """Return the (output_size, input_size) matrix of antialiased bicubic resampling along one axis.

    As two matmuls, resizing has a deterministic gradient and gives the same result in every ONNX runtime.
    """
    identity = torch.eye(input_size)[None, None]
    return F.interpolate(identity, (output_size, input_size), mode="bicubic", antialias=True)[0, 0]


class Tower(nn.Module):
    """Converts the shared input to the format of one network, and scales that network's L2-normalized features.

    The scales are persistent buffers, so a saved run keeps the values that it was fitted with.

    Args:
        network: Maps (B, C, H, W) images in ``network_format`` to (B, feature_dim) features.
        input_format: The format of the shared input.
        network_format: The format that ``network`` expects.
        weight: The squared L2 norm of each output row.
    """

    resize_matrix: Tensor | None
    input_scale: Tensor
    input_shift: Tensor
    output_scale: Tensor

    def __init__(
        self, network: nn.Module, input_format: InputFormat, network_format: InputFormat, weight: float
    ) -> None:
        super().__init__()
        self.network = network
        is_resized = network_format.size != input_format.size
        resize_matrix = build_resize_matrix(input_format.size, network_format.size) if is_resized else None
        self.register_buffer("resize_matrix", resize_matrix, persistent=False)
        input_mean, input_std = torch.tensor([input_format.mean, input_format.std])[..., None, None]
        network_mean, network_std = torch.tensor([network_format.mean, network_format.std])[..., None, None]
        self.register_buffer("input_scale", input_std / network_std)
        self.register_buffer("input_shift", (input_mean - network_mean) / network_std)
        self.register_buffer("output_scale", torch.tensor([math.sqrt(weight)]))

    def resize_images(self, images: Tensor, resize_matrix: Tensor) -> Tensor:
        return resize_matrix @ images @ resize_matrix.T

    def forward(self, images: Tensor) -> Tensor:
        inputs = images if self.resize_matrix is None else self.resize_images(images, self.resize_matrix)
        features = self.network(inputs * self.input_scale + self.input_shift)
        # Under autocast the features have half precision, which would round their norm.
        return F.normalize(features.to(self.output_scale.dtype)) * self.output_scale


class JoinedNetwork(nn.Module):
    """Concatenates the features of towers, so that a dot product is the weighted sum of their cosine similarities."""

    def __init__(self, towers: Sequence[Tower]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(towers)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([tower(images) for tower in self.towers], 1)


def get_component_networks(network: nn.Module) -> list[nn.Module]:
    """Return the network of each tower of a ``JoinedNetwork``, or any other ``network`` as a list of one."""
    if isinstance(network, JoinedNetwork):
        return [tower.get_submodule("network") for tower in network.towers]
    return [network]

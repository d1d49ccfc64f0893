"""Build a network by name, together with its feature dimension and input normalization."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sdm_fast.errors import InputError
from sdm_fast.models import catalog, networks, timm_networks
from sdm_fast.models.joined import InputFormat, JoinedNetwork, Tower
from sdm_fast.models.timm_networks import TimmNetwork
from sdm_fast.ops.augment import normalize_images

TIMM_PREFIX = "timm/"
# Each builder maps (channels, image_size) to (network, feature_dim).
ARCHITECTURES: dict[str, Callable[[int, int], tuple[nn.Module, int]]] = {
    "small": networks.build_small_cnn,
    "wrn-28-2": lambda channels, _: networks.build_wide_resnet_28(channels, 2),
    "wrn-28-8": lambda channels, _: networks.build_wide_resnet_28(channels, 8),
    "resnet18": lambda channels, _: networks.build_resnet18(channels),
}
_SCRATCH_MEAN = 0.5  # approximate pixel statistics of photographs, for networks that are trained from scratch
_SCRATCH_STD = 0.25
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # RGB to grayscale (ITU-R BT.601)


@dataclass(frozen=True)
class BackboneSignature:
    """What a run saves besides the weights, so that a later version of timm cannot change its backbone unnoticed."""

    mean: list[float]
    std: list[float]
    probe_features: list[float]  # the features of a fixed test image
    tag: str | None = None  # timm's pretrained tag, whose default for an architecture may change


class Backbone(nn.Module):
    """Maps (B, C, H, W) images, normalized as (pixel / 255 - mean) / std, to (B, feature_dim) features.

    Args:
        network: The module that computes the features.
        feature_dim: The output dimension of ``network``.
        mean: The mean of each of the C channels, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
    """

    is_thread_safe = False  # whether several threads may call ``forward`` at the same time

    def __init__(self, network: nn.Module, feature_dim: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.feature_dim = feature_dim
        self.mean = tuple(mean)
        self.std = tuple(std)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def preprocess_pixels(self, pixels: np.ndarray) -> Tensor:
        """Convert (B, H, W, C) uint8 pixels to the normalized (B, C, H, W) input of ``forward``, on ``device``.

        RGB pixels are converted to grayscale for a single-channel network.
        """
        if pixels.shape[-1] == 3 and len(self.mean) == 1:
            pixels = (pixels @ _LUMA_WEIGHTS + 0.5).astype(np.uint8)
        host_pixels = torch.from_numpy(pixels)
        if self.device.type == "cuda":
            host_pixels = host_pixels.pin_memory()  # makes the host-to-device copy asynchronous
        return normalize_images(host_pixels.to(self.device, non_blocking=True), self.mean, self.std)


def convert_to_channels_last(module: nn.Module) -> None:
    """Convert the 4-D parameters and buffers in place. ``Module.to`` would raise on a 5-D weight."""
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)


def is_pretrained(arch: str) -> bool:
    return arch in catalog.NAMED_BACKBONES or arch.startswith(TIMM_PREFIX)


def get_fixed_image_size(arch: str) -> int | None:
    """Return the only input size that ``arch`` is known to accept, or None if it has no such restriction."""
    return timm_networks.get_fixed_image_size(arch.removeprefix(TIMM_PREFIX)) if arch.startswith(TIMM_PREFIX) else None


def _round_to_multiple(size: float, patch_size: int) -> int:
    return patch_size * max(1, round(size / patch_size))


def round_to_patch_size(arch: str, image_size: int) -> int:
    """Round ``image_size`` to the nearest multiple of the patch size, if ``arch`` is named or its name has one.

    At any other size, a vision transformer would ignore the right and bottom edges of each image.

    Example:
        >>> round_to_patch_size("timm/vit_small_patch14_dinov2", 150), round_to_patch_size("clip-dinov2", 150)
        (154, 160)
    """
    if arch in catalog.NAMED_BACKBONES:
        return _round_to_multiple(image_size, catalog.NAMED_BACKBONES[arch][0].network.patch_size)
    patch = re.search(r"_patch(\d+)", arch)
    return _round_to_multiple(image_size, int(patch[1])) if patch else image_size


def check_architecture(arch: str) -> None:
    """Raise ``InputError`` unless ``arch`` is one of our names, or is ``timm/<name>`` for a registered model."""
    names = [*catalog.NAMED_BACKBONES, *ARCHITECTURES]
    if arch in names:
        return
    if not arch.startswith(TIMM_PREFIX):
        raise InputError(f"--arch must be one of {', '.join(names)} or timm/<name>, not {arch!r}")
    name = arch.removeprefix(TIMM_PREFIX)
    if not timm_networks.is_registered(name):
        raise InputError(f"--arch: timm has no model {name!r}")


def build_named_network(arch: str, image_size: int, build_part: Callable[[int, int], TimmNetwork]) -> TimmNetwork:
    """Build the networks of ``arch``, and join them if there are several. The first one's normalization is shared.

    ``build_part`` maps the index of a network in the catalog's entry, and its input size, to that network.
    """
    specs = catalog.NAMED_BACKBONES[arch]
    if len(specs) == 1:
        return build_part(0, image_size)
    sizes = [_round_to_multiple(spec.size_ratio * image_size, spec.network.patch_size) for spec in specs]
    parts = [build_part(index, size) for index, size in enumerate(sizes)]
    input_format = InputFormat(image_size, parts[0].mean, parts[0].std)
    towers = [
        Tower(part.network, input_format, InputFormat(size, part.mean, part.std), spec.weight)
        for spec, size, part in zip(specs, sizes, parts)
    ]
    feature_dim = sum(part.feature_dim for part in parts)
    return TimmNetwork(JoinedNetwork(towers).eval(), feature_dim, input_format.mean, input_format.std)


def _build_pretrained_network(
    arch: str,
    channels: int,
    image_size: int,
    pretrained: bool,
    weights: Path | None,
    signature: BackboneSignature | None,
) -> TimmNetwork:
    if arch in catalog.NAMED_BACKBONES:
        specs = catalog.NAMED_BACKBONES[arch]
        files = catalog.locate_weights(arch, weights) if pretrained else [None] * len(specs)

        def build_part(index: int, size: int) -> TimmNetwork:
            return timm_networks.build_pinned_network(
                specs[index].network, channels, size, files[index], initialize=not pretrained and not signature
            )

        return build_named_network(arch, image_size, build_part)
    name = arch.removeprefix(TIMM_PREFIX)
    if pretrained and weights is None and name == catalog.DINOV2.timm_name:
        weights = catalog.fetch_weights(catalog.DINOV2)
    if signature:
        name = timm_networks.apply_tag(name, signature.tag)
    return timm_networks.build_timm_network(name, channels, image_size, pretrained=pretrained, weights=weights)


def build_backbone(
    arch: str,
    channels: int,
    image_size: int,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    signature: BackboneSignature | None = None,
) -> Backbone:
    """Build one of ``ARCHITECTURES`` with random weights, or a named or ``timm/<name>`` backbone with pretrained ones.

    Args:
        arch: The name of the architecture.
        channels: The number of input channels.
        image_size: The side length of the input in pixels.
        pretrained: If False, load no pretrained weights.
        weights: Local weights to load instead of downloading them: a file, or a directory for a named backbone.
        signature: That of the run whose weights the caller restores. It fixes the tag and the input normalization.

    Returns:
        The backbone, on the CPU.

    Example:
        >>> backbone = build_backbone("small", channels=3, image_size=32)
        >>> backbone(backbone.preprocess_pixels(np.zeros((2, 32, 32, 3), np.uint8))).shape
        torch.Size([2, 128])
    """
    check_architecture(arch)
    if not is_pretrained(arch):
        network, feature_dim = ARCHITECTURES[arch](channels, image_size)
        return Backbone(network, feature_dim, [_SCRATCH_MEAN] * channels, [_SCRATCH_STD] * channels)
    built = _build_pretrained_network(arch, channels, image_size, pretrained, weights, signature)
    normalization = signature or built
    return Backbone(built.network, built.feature_dim, normalization.mean, normalization.std)

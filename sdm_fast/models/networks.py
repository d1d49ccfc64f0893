"""Define the networks that are trained from scratch.

Each builder returns (network, feature_dim). The network maps (B, channels, H, W) images to (B, feature_dim) features.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdm_fast.ops import cpu_batch_norm, winograd
from sdm_fast.ops.backends import BackendRequest
from sdm_fast.ops.batch_norm import add_norm_activate

LEAKY_SLOPE = 0.1  # the negative slope of the wide residual networks in the semi-supervised learning papers
RGB_CHANNELS = 3

# These constants define the fixed whitening layer of ``build_small_cnn``. Photographs have less energy at high
# frequencies and in chrominance, so those filters have larger gains.
FILTER_SIZE = 4
FREQUENCY_GAINS = (1.0, 3.0, 7.0, 14.0)  # per axis, from the DC component to the highest frequency
OVERALL_GAIN = 0.17
MAX_FILTER_NORM = 6  # The highest frequencies are mostly noise, so their gain is capped.
DC_FILTER_GAIN = 2.5  # The DC component is amplified, because mean color helps to detect outliers.
COLOR_OPPONENTS = ((2.5, 0.0, -2.5), (3.0, -6.0, 3.0))  # red-blue and magenta-green
COLOR_FREQUENCIES = 2  # Chrominance varies slowly, so only its lowest frequencies on each axis are used.
LAYER_NORM_EPS = 0.01  # limits the amplification of noise in a nearly constant image
MIN_WHITENING_IMAGE_SIZE = 16  # The layer has stride 2, which leaves too little resolution for smaller images.

# A larger feature scale makes the heads converge faster, which short runs with the published loss weights need.
SMALL_FEATURE_SCALE = 2

# WRN-28 follows Zagoruyko and Komodakis, "Wide Residual Networks", BMVC 2016.
WRN_BASE_WIDTH = 16
WRN_STAGES = 3
WRN_BLOCKS_PER_STAGE = 4


def _build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    """Return a convolution with "same" padding at stride 1. It has no bias, because batch normalization adds one."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


class BatchNormActivation(nn.Sequential):
    """Batch normalization followed by a leaky ReLU. The trainer sets ``backend`` to select the fused kernels."""

    backend: BackendRequest = "reference"

    def __init__(self, channels: int, initial_scale: float = 1) -> None:
        norm = nn.BatchNorm2d(channels)
        nn.init.constant_(norm.weight, initial_scale)
        super().__init__(norm)

    def forward_residual(self, x: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the activation of ``x + addend``, and that sum. An ``addend`` of None counts as zero."""
        (norm,) = self
        assert isinstance(norm, nn.BatchNorm2d)
        if self.backend == "auto" and cpu_batch_norm.should_replace(norm, x):
            return cpu_batch_norm.add_norm_activate(x, addend, norm, LEAKY_SLOPE)
        return add_norm_activate(x, addend, norm, LEAKY_SLOPE, self.backend)

    def forward(self, x: Tensor) -> Tensor:
        activated, _ = self.forward_residual(x, None)
        return activated


def _run_layers(layers: Iterable[nn.Module], x: Tensor, backend: BackendRequest) -> Tensor:
    """Apply ``layers`` in order. With the backend "auto", training uses Winograd convolutions where they are faster."""
    for layer in layers:
        if backend == "auto" and layer.training and isinstance(layer, nn.Conv2d) and winograd.should_replace(layer, x):
            x = winograd.convolve(x, layer.weight)
        else:
            x = layer(x)
    return x


class _GlobalAveragePool(nn.Module):
    """Global average pooling, from (B, C, H, W) to (B, C)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def _build_dct_basis() -> Tensor:
    """Return the basis of the 2D discrete cosine transform (DCT-II), scaled by the whitening gains.

    The shape is (4, 4, 1, 4, 4): the vertical frequency, the horizontal frequency, and then a one-channel filter.
    """
    frequencies = torch.arange(float(FILTER_SIZE))
    pixel_centers = torch.arange(float(FILTER_SIZE)) + 0.5
    cosines = torch.cos(frequencies[:, None] * pixel_centers * torch.pi / FILTER_SIZE)
    cosines = F.normalize(cosines, dim=1) * torch.tensor(FREQUENCY_GAINS)[:, None]

    basis = OVERALL_GAIN * torch.einsum("uy,vx->uvyx", cosines, cosines)[:, :, None]
    norm_ratio = basis.norm(dim=(3, 4), keepdim=True) / MAX_FILTER_NORM
    basis = basis / norm_ratio.clamp(min=1)
    basis[0, 0] *= DC_FILTER_GAIN
    return basis


def _build_whitening_filters(channels: int) -> Tensor:
    """Return (filter_count, channels, 4, 4) weights: all frequencies for luminance, the low ones for chrominance."""
    basis = _build_dct_basis()
    luminance_filters = basis.flatten(0, 1).expand(-1, channels, -1, -1) / channels**0.5
    groups = [luminance_filters]
    if channels == RGB_CHANNELS:
        low_frequency_basis = basis[:COLOR_FREQUENCIES, :COLOR_FREQUENCIES].flatten(0, 1)
        for opponent in COLOR_OPPONENTS:
            groups.append(low_frequency_basis * torch.tensor(opponent)[:, None, None])
    filters = torch.cat(groups)
    # With both signs of each filter, the following ReLU discards no information.
    return torch.cat([filters, -filters])


class _Whitening(nn.Module):
    """Standardizes each image, then applies fixed DCT filters that are scaled to whiten photographs.

    With a few hundred labels, this generalizes better than a learned first layer, and it needs no backward pass.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", _build_whitening_filters(channels))

    def forward(self, images: Tensor) -> Tensor:
        # Images are channels-last in memory, so in this order layer norm needs no copy.
        pixels = images.permute(0, 2, 3, 1)
        pixels = F.layer_norm(pixels, pixels.shape[1:], eps=LAYER_NORM_EPS)
        padded = F.pad(pixels.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
        return F.conv2d(padded, self.filters, stride=2).relu_()


class _SmallCnn(nn.Sequential):
    """A sequence of layers that ends in an activation and global average pooling."""

    def forward(self, images: Tensor) -> Tensor:
        activation = self[-2]
        assert isinstance(activation, BatchNormActivation)
        return _run_layers(self, images, activation.backend)


def build_small_cnn(channels: int, image_size: int) -> tuple[nn.Module, int]:
    """Build a network for training on CPUs: a fixed whitening layer and three convolutions.

    If ``image_size`` is below ``MIN_WHITENING_IMAGE_SIZE``, a learned convolution replaces the whitening layer.
    """
    stem: nn.Module
    if image_size >= MIN_WHITENING_IMAGE_SIZE:
        stem = _Whitening(channels)
        stem_width = len(stem.filters)
    else:
        stem_width = 32
        stem = nn.Sequential(_build_conv(channels, stem_width, kernel_size=3), BatchNormActivation(stem_width))

    width = 128
    network = _SmallCnn(
        stem,
        _build_conv(stem_width, 48, kernel_size=3, stride=2),
        BatchNormActivation(48),
        _build_conv(48, 64, kernel_size=3),
        nn.MaxPool2d(2, ceil_mode=True),
        BatchNormActivation(64),
        _build_conv(64, width, kernel_size=3),
        BatchNormActivation(width, initial_scale=SMALL_FEATURE_SCALE),
        _GlobalAveragePool(),
    )
    return network, width


class _WideBlock(nn.Module):
    """A pre-activation residual block. Where the width changes, its shortcut is a 1 x 1 convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activation = BatchNormActivation(in_channels)
        self.branch = nn.Sequential(
            _build_conv(in_channels, out_channels, kernel_size=3, stride=stride),
            BatchNormActivation(out_channels),
            _build_conv(out_channels, out_channels, kernel_size=3),
        )
        self.shortcut = (
            _build_conv(in_channels, out_channels, kernel_size=1, stride=stride)
            if in_channels != out_channels
            else None
        )

    def forward(self, x: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take and return a pair of summands, so that the residual addition is fused into the next activation."""
        activated, total = self.activation.forward_residual(x, addend)
        residual = _run_layers(self.branch, activated, self.activation.backend)
        if self.shortcut is None:
            return residual, total
        return residual, self.shortcut(activated)


class _WideResNet(nn.Sequential):
    """A sequence of a stem convolution, residual blocks, a final activation and global average pooling."""

    def forward(self, images: Tensor) -> Tensor:
        stem, *blocks, activation, pool = self
        assert isinstance(activation, BatchNormActivation)
        summands = (stem(images), None)
        for block in blocks:
            summands = block(*summands)
        activated, _ = activation.forward_residual(*summands)
        return pool(activated)


def build_wide_resnet_28(channels: int, widen_factor: int) -> tuple[nn.Module, int]:
    """Build WRN-28-``widen_factor``. Each stage after the first halves the resolution and doubles the channels."""
    width = WRN_BASE_WIDTH
    layers: list[nn.Module] = [_build_conv(channels, width, kernel_size=3)]
    for stage in range(WRN_STAGES):
        out_channels = WRN_BASE_WIDTH * widen_factor * 2**stage
        for block in range(WRN_BLOCKS_PER_STAGE):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(_WideBlock(width, out_channels, stride))
            width = out_channels

    network = _WideResNet(*layers, BatchNormActivation(width), _GlobalAveragePool())
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, a=LEAKY_SLOPE, mode="fan_out")
    return network, width


def build_resnet18(channels: int) -> tuple[nn.Module, int]:
    """Build torchvision's ResNet-18 with random weights and without its classifier."""
    import torchvision

    network = torchvision.models.resnet18()
    if channels != RGB_CHANNELS:
        network.conv1 = _build_conv(channels, network.conv1.out_channels, kernel_size=7, stride=2)
    feature_dim = network.fc.in_features
    network.fc = nn.Identity()
    return network, feature_dim

"""``embed``: extract the features of images with a pretrained backbone."""

import functools
import os
from pathlib import Path

import numpy as np
import torch

from sdm_fast.config.options import check_range, resolve_pretrained_arch
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.data.streaming import ImageSources
from sdm_fast.errors import InputError
from sdm_fast.models import Backbone, check_architecture, is_pretrained
from sdm_fast.models.catalog import NAMED_BACKBONES
from sdm_fast.pipeline.dataset import ImageInputs, load_dataset
from sdm_fast.pipeline.features import extract_features
from sdm_fast.pipeline.lazy_backbone import LazyBackbone, get_weight_digests, load_backbone
from sdm_fast.report.skipped_files import report_skipped_files
from sdm_fast.runs.defaults import resolve_image_size
from sdm_fast.utils.devices import select_device


def create_decoder(arch: str, image_size: int | None, bit_depth: int | None = None) -> ImageDecoder:
    """Validate the options of a new job on the pretrained backbone ``arch``, and return its whole-frame decoder."""
    if not is_pretrained(arch):
        raise InputError(f"--arch must be a pretrained timm/<name>, {' or '.join(NAMED_BACKBONES)}, not {arch!r}")
    check_architecture(arch)
    for name, value in (("image_size", image_size), ("bit_depth", bit_depth)):
        if value is not None:
            check_range(name, value)
    return ImageDecoder(resolve_image_size(arch, image_size), bit_depth, resize_mode="whole_frame")


def load_pretrained_backbone(
    arch: str, image_size: int | None, weights: Path | None, device: torch.device, bit_depth: int | None = None
) -> tuple[Backbone, ImageDecoder]:
    """Return the pretrained backbone ``arch`` on ``device``, and the decoder of its input images."""
    decoder = create_decoder(arch, image_size, bit_depth)
    return load_backbone(arch, decoder.size, weights, device), decoder


@functools.lru_cache(maxsize=1)
def _get_shared_backbone(
    arch: str, image_size: int, weights: Path | None, device: torch.device, precision: str, _weight_digests: object
) -> LazyBackbone:
    return LazyBackbone(arch, image_size, weights, device, precision)


def clear_backbone_cache() -> None:
    """Release the backbone that ``embed`` retains in memory for its next call."""
    _get_shared_backbone.cache_clear()


def embed(
    images: ImageSources,
    *,
    arch: str | None = None,
    image_size: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    bit_depth: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    skip_unreadable: bool = False,
    return_paths: bool = False,
) -> np.ndarray | tuple[np.ndarray, list[str]]:
    """Extract the features that ``sdm-fast score`` uses. The features of files are cached by file content.

    The most recently used backbone stays loaded, until ``sdm_fast.pipeline.embedding.clear_backbone_cache()``.

    Args:
        images: a path, a directory, a Pillow image, a file's bytes or a uint8 array; or a list or a ``Dataset`` of
            those. An array is (H, W) or (H, W, C), or a stack of those; a tensor may also be (C, H, W).
        arch: a pretrained backbone: "clip-dinov2", "siglip2" or "timm/<name>". The default is "clip-dinov2", or
            DINOv2-S if ``weights`` is given.
        image_size: the side of the square that each whole image is resized to. The default depends on ``arch``.
        weights: a local file with the backbone's weights, instead of a download; a directory for "clip-dinov2".
        bit_depth: the bit depth of images that store more than 8 bits per channel without declaring how many are
            used. By default it is inferred from their maximum pixel value.
        device: "auto", "cpu" or "cuda".
        precision: "fp32", "bf16", "fp16", or "auto" for the fastest that the device supports.
        skip_unreadable: skip and log a file that cannot be read, instead of raising. With ``return_paths``,
            unreadable files inside a directory are always skipped, because the paths identify the rows.
        return_paths: also return the path of each row, which is empty for an in-memory image.

    Returns:
        (image_count, feature_dim) float32 features in input order, and the paths if ``return_paths`` is set.

    Example:
        ``embed("unsorted/")`` downloads the default backbone. This example uses a tiny one from a local file.

        >>> import tempfile, timm
        >>> images = np.zeros((5, 32, 32, 3), np.uint8)
        >>> with tempfile.NamedTemporaryFile(suffix=".pth") as file:
        ...     torch.save(timm.create_model("test_resnet").state_dict(), file.name)
        ...     embed(images, arch="timm/test_resnet", weights=file.name, image_size=32).shape
        (5, 96)
    """
    torch_device = select_device(device)
    weights_path = Path(weights) if weights else None
    arch = resolve_pretrained_arch(arch, weights)
    decoder = create_decoder(arch, image_size, bit_depth)
    dataset = load_dataset(ImageInputs(images), decoder, skip_unreadable=skip_unreadable, returns_paths=return_paths)
    weight_digests = get_weight_digests(arch, weights_path)
    backbone = _get_shared_backbone(arch, decoder.size, weights_path, torch_device, precision, weight_digests)
    (extracted,), _ = extract_features(backbone, [dataset.unlabeled], decoder)
    report_skipped_files(extracted.skipped, None)
    return (extracted.features, extracted.paths) if return_paths else extracted.features

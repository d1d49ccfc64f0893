"""The pretrained backbones that have a name of their own, and the pinned weight files that they load."""

import logging
from pathlib import Path
from typing import NamedTuple

from sdm_fast.errors import InputError

logger = logging.getLogger(__name__)

DINOV2_WEIGHT = 0.33  # DINOv2's fraction of the cosine similarity of two clip-dinov2 feature vectors
_DINOV2_SIZE_RATIO = 154 / 224


class PinnedNetwork(NamedTuple):
    """A timm vision transformer whose weights are one file at a fixed revision on the Hugging Face Hub."""

    timm_name: str
    patch_size: int
    repository: str
    revision: str
    file_name: str
    megabytes: int
    license: str
    has_projection: bool = False  # If true, timm's classifier layer is an embedding projection, and is kept.


class TowerSpec(NamedTuple):
    """One network of a named backbone."""

    network: PinnedNetwork
    size_ratio: float = 1.0  # its input size, relative to that of the backbone
    weight: float = 1.0  # the squared L2 norm of its part of a joined feature vector


CLIP = PinnedNetwork(
    timm_name="vit_base_patch32_clip_224.laion2b",
    patch_size=32,
    repository="laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
    revision="1a25a446712ba5ee05982a381eed697ef9b435cf",
    file_name="open_clip_model.safetensors",
    megabytes=605,
    license="MIT",
    has_projection=True,
)
DINOV2 = PinnedNetwork(
    timm_name="vit_small_patch14_dinov2.lvd142m",
    patch_size=14,
    repository="timm/vit_small_patch14_dinov2.lvd142m",
    revision="4610ca143709d58a633b6397a74412c2c3842454",
    file_name="model.safetensors",
    megabytes=88,
    license="Apache 2.0",
)
SIGLIP2 = PinnedNetwork(
    timm_name="vit_base_patch16_siglip_224.v2_webli",
    patch_size=16,
    repository="timm/ViT-B-16-SigLIP2",
    revision="eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    file_name="open_clip_model.safetensors",
    megabytes=1501,
    license="Apache 2.0",
)

# Runs store these names, so the networks and size ratios of an entry must never change.
NAMED_BACKBONES: dict[str, tuple[TowerSpec, ...]] = {
    "clip-dinov2": (TowerSpec(CLIP, weight=1 - DINOV2_WEIGHT), TowerSpec(DINOV2, _DINOV2_SIZE_RATIO, DINOV2_WEIGHT)),
    "siglip2": (TowerSpec(SIGLIP2),),
}


def has_pinned_weights(arch: str) -> bool:
    """Return whether ``arch`` always downloads the same weights. Other timm models follow their latest revision."""
    return arch in NAMED_BACKBONES or arch == f"timm/{DINOV2.timm_name}"


def fetch_weights(network: PinnedNetwork) -> Path:
    """Return the weight file of ``network`` in the Hugging Face cache. No request is sent if it is already there."""
    import huggingface_hub

    cached_path = huggingface_hub.try_to_load_from_cache(
        network.repository, network.file_name, revision=network.revision
    )
    if isinstance(cached_path, str):
        return Path(cached_path)
    logger.info("downloading %s (%d MB, %s license)", network.repository, network.megabytes, network.license)
    try:
        return Path(huggingface_hub.hf_hub_download(network.repository, network.file_name, revision=network.revision))
    except Exception as error:  # The hub client and its HTTP library each raise their own exception types.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"could not download {network.repository}: {cause} On a machine with internet access, run `hf download "
            f"{network.repository} {network.file_name} --revision {network.revision} --local-dir weights` for each "
            "network of the backbone, then pass --weights together with --arch"
        ) from None


def locate_weights(arch: str, weights: Path | None) -> list[Path]:
    """Return the weight file of each network of the named backbone ``arch``.

    Args:
        arch: A key of ``NAMED_BACKBONES``.
        weights: A directory that contains the files under their names on the hub, or the file itself if there is only
            one network. With None, the files are fetched.
    """
    networks = [tower.network for tower in NAMED_BACKBONES[arch]]
    if weights is None:
        return [fetch_weights(network) for network in networks]
    if len(networks) == 1 and weights.is_file():
        return [weights]
    paths = [weights / network.file_name for network in networks]
    if not all(path.is_file() for path in paths):
        file_names = " and ".join(path.name for path in paths)
        raise InputError(f"--weights {weights} must be a directory that contains {file_names}, for --arch {arch}")
    return paths

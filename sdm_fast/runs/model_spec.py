"""The specification from which a run's model is rebuilt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from sdm_fast.config import Config
from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.data.decoding import ImageDecoder
from sdm_fast.errors import InputError
from sdm_fast.methods import METHODS, Method
from sdm_fast.methods.attention_tune import AttentionTune
from sdm_fast.models import BackboneSignature, build_backbone, convert_to_channels_last
from sdm_fast.models.joined import get_component_networks
from sdm_fast.models.seeding import fork_seeded_rng
from sdm_fast.runs.defaults import resolve_settings
from sdm_fast.runs.settings import Settings

_RGB_CHANNELS = 3


@dataclass(frozen=True)
class ModelSpec:
    """The settings and dataset dimensions that define a model. It is stored in the header of each tensor file."""

    settings: Settings
    classes: list[str]
    channels: int
    image_size: int
    pool_size: int

    @classmethod
    def from_dataset(cls, settings: Settings, splits: DatasetSplits) -> Self:
        return cls(settings, splits.classes, splits.pool.channels, splits.pool.image_size, len(splits.pool))

    @classmethod
    def from_score_job(cls, arch: str, decoder: ImageDecoder, keep: float, classes: list[str], pool_size: int) -> Self:
        """Describe the model that ``score --save`` writes. Its training options have their defaults, and are unused."""
        config = Config(arch=arch, image_size=decoder.size, bit_depth=decoder.bit_depth, keep=keep)
        settings = resolve_settings(config, own_images=True)
        return cls(settings, classes, _RGB_CHANNELS, settings.image_size, pool_size)

    def build_model(
        self,
        device: torch.device,
        *,
        pretrained: bool = False,
        weights: Path | None = None,
        signature: BackboneSignature | None = None,
    ) -> Method:
        """Build the model, initialized from the run's seed.

        Args:
            device: the device of the model.
            pretrained: whether to load pretrained weights into the backbone.
            weights: a local path to load them from instead of downloading them.
            signature: the backbone's signature in the file that the caller restores the weights from.
        """
        settings = self.settings
        if settings.method not in METHODS:
            raise InputError(f"this version of sdm_fast has no method {settings.method!r}")
        with fork_seeded_rng(settings.seed):
            backbone = build_backbone(
                settings.arch,
                self.channels,
                self.image_size,
                pretrained=pretrained,
                weights=weights,
                signature=signature,
            )
            method_class = AttentionTune if settings.caches_activations else METHODS[settings.method]
            model = method_class(backbone, settings.build_method_config(len(self.classes), self.pool_size))

        for network in get_component_networks(backbone.network):
            parameters = list(network.parameters())
            frozen_count = round(settings.frozen_share * len(parameters))
            for parameter in parameters[:frozen_count]:
                parameter.requires_grad_(False)
        convert_to_channels_last(model)
        return model.to(device)

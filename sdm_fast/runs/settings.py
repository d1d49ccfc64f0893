"""The options of a run after all defaults are resolved. ``sdm_fast.config.options`` documents each option."""

import dataclasses
from dataclasses import dataclass

from sdm_fast.config.options import OptimizerName, Precision
from sdm_fast.data.decoding import DECODER_VERSION, ImageDecoder, ResizeMode, create_decoder
from sdm_fast.data.presets import PresetSplitConfig
from sdm_fast.methods import METHODS, Hyperparameters, MethodConfig

_LAST_FORMAT_WITH_LEGACY_LABELS = 3


@dataclass(frozen=True, kw_only=True)
class Settings(Hyperparameters):
    """Everything except the images that determines a run's result.

    A run stores its settings, so later changes of the defaults do not affect it. They contain no paths, so a run can be
    moved and shared.
    """

    split: PresetSplitConfig | None = None  # None for the user's own images
    image_size: int
    bit_depth: int | None = None  # None if no image of the run needs one
    resize_mode: ResizeMode
    decoder_version: int = DECODER_VERSION  # the run format in which the run was started; 2 also stands for 1
    flip: bool
    keep: float

    method: str
    arch: str
    frozen_share: float
    freeze_batch_norm: bool
    # Whether precision "auto" means bf16 on a CPU that supports it, for a network that is trained from scratch.
    prefers_bf16: bool = False  # Runs stored without this field use float32.
    caches_activations: bool = False  # If true, the method "tune" is `AttentionTune`.

    optimizer: OptimizerName
    lr: float
    warm_up_share: float = 0.0  # Runs stored without this field had no warm-up.
    backbone_lr_scale: float
    momentum: float
    weight_decay: float
    ema: float

    @property
    def decoding(self) -> ImageDecoder:
        """The decoder that reproduces the pixels that the run was trained on."""
        return create_decoder(self.decoder_version, self.image_size, self.bit_depth, self.resize_mode)

    @property
    def legacy_labels(self) -> bool:
        """Whether labels are read as 0.3.0 read them, which the dataset fingerprint of an older run depends on."""
        return self.decoder_version <= _LAST_FORMAT_WITH_LEGACY_LABELS

    @property
    def uses_open_set_head(self) -> bool:
        """Whether the model is a backbone with an ``OpenSetHead``, whose threshold comes from cross-validation."""
        return self.method in METHODS and METHODS[self.method].uses_open_set_head

    @property
    def calibration_keep(self) -> float | None:
        """The target inlier recall that determines the calibration split, or None if no split is needed."""
        return None if self.uses_open_set_head or self.keep == 1 else self.keep

    def build_method_config(self, class_count: int, pool_size: int) -> MethodConfig:
        """Combine the hyperparameters with the dataset's sizes."""
        hyperparameters = {field.name: getattr(self, field.name) for field in dataclasses.fields(Hyperparameters)}
        return MethodConfig(class_count=class_count, pool_size=pool_size, **hyperparameters)

    def to_flat_dict(self) -> dict[str, object]:
        """Return the settings that are not None by name, with the fields of ``split`` inlined."""
        values = (vars(self.split) if self.split else {}) | vars(self)
        return {name: value for name, value in values.items() if name != "split" and value is not None}


@dataclass(frozen=True)
class RuntimeConfig:
    """The execution options. They affect results by rounding error at most, so a resumed run may change them."""

    precision: Precision
    compile: bool
    cuda_graph: bool
    stream: bool | None  # None selects by the size of the dataset
    log_every: int
    eval_every: int
    checkpoint_every: float

"""Resolve the options that are unset, and check that the options are compatible."""

import dataclasses
from typing import Any

import torch

from sdm_fast.config import Config, format_flag
from sdm_fast.config.options import (
    DEFAULT_BACKBONE,
    DEFAULT_CHECKPOINT_SECONDS,
    DEFAULT_IMAGE_SIZE,
    DEFAULT_KEEP,
    DINOV2_BACKBONE,
    DINOV2_IMAGE_SIZE,
    OTHER_IMAGE_SIZE,
    resolve_pretrained_arch,
)
from sdm_fast.data.presets import PresetSplitConfig
from sdm_fast.errors import InputError
from sdm_fast.methods import METHODS
from sdm_fast.models import check_architecture, get_fixed_image_size, is_pretrained, round_to_patch_size
from sdm_fast.models.catalog import NAMED_BACKBONES
from sdm_fast.models.inference import get_fastest_dtype
from sdm_fast.runs.settings import RuntimeConfig, Settings
from sdm_fast.utils.devices import supports_gpu_compile

Values = dict[str, Any]  # a subset of the fields of `Settings` and `PresetSplitConfig`

# In order of precedence: the explicit options, ATTENTION_TUNE_DEFAULTS, TUNE_DEFAULTS, PRETRAINED_DEFAULTS, the
# method's defaults, the dataset's defaults, PAPER_DEFAULTS.
PAPER_DEFAULTS: Values = {
    "labels_per_class": 50,
    "resize_mode": "center_crop",
    "flip": True,
    "keep": DEFAULT_KEEP,
    "method": "sdm",
    "arch": "wrn-28-2",
    "frozen_share": 0.0,
    "freeze_batch_norm": False,
    "steps": 2**19,
    "batch_size": 64,
    "unlabeled_ratio": 2,
    "lr": 0.03,
    "warm_up_share": 0.0,
    "backbone_lr_scale": 1.0,
    "momentum": 0.9,
    "weight_decay": 5e-4,
    "ema": 0.999,
    "seed": 0,
    "threshold": 0.95,
    "ood_weight": 0.01,
    "mcr_weight": 0.01,
    "k": 2.0,
    "consistency_weight": 0.5,
    "head_weight": 0.01,
}
PRESET_DEFAULTS: dict[str, Values] = {
    "digits": {
        "image_size": 8,
        "arch": "small",
        "labels_per_class": 10,
        "steps": 400,
        "flip": False,
        "ood_weight": 1.0,
        "head_weight": 1.0,
    },
    "fashion-mnist": {"image_size": 28},
    "cifar10": {"image_size": 32},
    "cifar100": {"image_size": 32, "arch": "wrn-28-8", "consistency_weight": 1.0},
    "imagenet30": {"image_size": 224, "arch": "resnet18", "labels_per_class": 130},
}
OWN_DATA_DEFAULTS: Values = {"resize_mode": "whole_frame", "steps": 10_000}
# An SGD learning rate that trains a convolutional network makes a transformer diverge. AdamW works for both.
PRETRAINED_DEFAULTS: Values = {
    "steps": 100,
    "batch_size": 16,
    "optimizer": "adamw",
    "lr": 1e-4,
    "warm_up_share": 0.1,
    "backbone_lr_scale": 0.3,
    "frozen_share": 2 / 3,  # all but the last 4 of a transformer's 12 blocks
    "freeze_batch_norm": True,
}
TUNE_DEFAULTS: Values = {
    "steps": 128,
    "unlabeled_ratio": 1,
    "backbone_lr_scale": 1.0,  # The backbone has the only trainable parameters.
    "lr": 5e-5,
}
ATTENTION_TUNE_DEFAULTS: Values = {"caches_activations": True, "steps": 64, "batch_size": 32, "lr": 2e-4}
TUNE_IMAGE_SIZE = 224  # Most backbones were pretrained at this size; `score` may use a smaller one for speed.
BF16_ARCHITECTURES = ("wrn-28-2",)  # trained from scratch, and measured to be faster in bf16 on a CPU

_MIN_POSITIVE_EPS = 1e-4  # The transport ops reject a smaller one for float32 features.
_LOG_RECORDS_PER_RUN = 50
_MAX_LOG_INTERVAL = {"cpu": 32, "cuda": 1024}  # Each log record synchronizes the host with the GPU.
_EVALUATIONS_PER_RUN = 5
_MIN_EVALUATION_INTERVAL = 100
_MAX_EVALUATION_INTERVAL = 8192
# Compilation takes 30 s or more, and saves only a fraction of a step that takes a few milliseconds.
_MIN_STEPS_TO_COMPILE = 10_000


def _select_fields(dataclass_type: type, values: Values) -> Values:
    return {field.name: values[field.name] for field in dataclasses.fields(dataclass_type) if field.name in values}


def _get_dataset_defaults(config: Config, own_images: bool) -> Values:
    """Return the defaults for the user's own images or for the preset. Only a preset's have the key "dataset"."""
    if own_images or config.labeled or config.unlabeled or config.test:
        if not (own_images or (config.labeled and config.unlabeled)):
            raise InputError("training on your own images needs both --labeled and --unlabeled")
        for name in ("data_dir", *_select_fields(PresetSplitConfig, config.get_explicit_options())):
            if getattr(config, name):
                raise InputError(f"{format_flag(name)} is for the presets, and cannot be combined with --labeled")
        return OWN_DATA_DEFAULTS | {"arch": resolve_pretrained_arch(None, config.weights)}
    dataset = config.dataset or "digits"
    if dataset not in PRESET_DEFAULTS:
        raise InputError(f"--dataset must be one of {', '.join(PRESET_DEFAULTS)}, not {dataset!r}")
    if config.data_dir and dataset == "digits":
        raise InputError("--data-dir needs --dataset to identify its content; for your own images use --labeled")
    return {"dataset": dataset} | PRESET_DEFAULTS[dataset]


def _get_default_image_size(arch: str, is_tuning: bool) -> int:
    if arch in NAMED_BACKBONES:
        return DEFAULT_IMAGE_SIZE
    scoring_size = DINOV2_IMAGE_SIZE if arch == DINOV2_BACKBONE else OTHER_IMAGE_SIZE
    return get_fixed_image_size(arch) or (TUNE_IMAGE_SIZE if is_tuning else scoring_size)


def resolve_image_size(arch: str, image_size: int | None, *, is_tuning: bool = False) -> int:
    """Return the input size for the user's own images: ``image_size`` or its default, rounded to the patch size."""
    return round_to_patch_size(arch, image_size or _get_default_image_size(arch, is_tuning))


def _resolve_method_name(config: Config, arch: str, is_preset: bool) -> str:
    default_name = "tune" if is_pretrained(arch) and not is_preset else PAPER_DEFAULTS["method"]
    name = config.method or default_name
    if name not in METHODS:
        raise InputError(f"--method must be one of {', '.join(METHODS)}, not {name!r}")
    if name == "pot" and config.eps == 0:
        raise InputError("--eps must be above 0 for --method pot: only DSA can be solved exactly")
    if config.eps and config.eps < _MIN_POSITIVE_EPS:
        raise InputError(
            f"--eps must be 0 or at least {_MIN_POSITIVE_EPS:g}, not {config.eps:g}: rounding would dominate"
        )
    if METHODS[name].uses_open_set_head and not is_pretrained(arch):
        raise InputError(f"--method {name} needs a pretrained backbone, which --arch {arch} is not")
    return name


def resolve_settings(config: Config, *, own_images: bool = False) -> Settings:
    """Return the settings of a new run.

    Args:
        config: the explicit options.
        own_images: use the defaults for the user's own images even if ``config`` has no image paths.

    Raises:
        InputError: if the options are incompatible.

    Example:
        >>> settings = resolve_settings(Config(dataset="cifar10", lr=0.1))
        >>> settings.method, settings.arch, settings.lr
        ('sdm', 'wrn-28-2', 0.1)
    """
    dataset_defaults = _get_dataset_defaults(config, own_images)
    arch = config.arch or (PAPER_DEFAULTS | dataset_defaults)["arch"]
    check_architecture(arch)
    if config.weights and not is_pretrained(arch):
        raise InputError(f"--weights is for a pretrained backbone, which --arch {arch} is not")

    is_preset = "dataset" in dataset_defaults
    method_name = _resolve_method_name(config, arch, is_preset)
    method = METHODS[method_name]

    values = PAPER_DEFAULTS | dataset_defaults | method.default_options | {"optimizer": method.default_optimizer}
    if is_pretrained(arch):
        values |= PRETRAINED_DEFAULTS
    if method.uses_open_set_head:
        values |= TUNE_DEFAULTS
        if arch == DEFAULT_BACKBONE and config.frozen_share is None:
            values |= ATTENTION_TUNE_DEFAULTS
    values |= config.get_explicit_options() | {"method": method_name}
    values["prefers_bf16"] = arch in BF16_ARCHITECTURES
    if config.known:
        values["known"] = tuple(map(str, config.known))
    if is_preset:
        values["split"] = PresetSplitConfig(**_select_fields(PresetSplitConfig, values))
    else:
        values["image_size"] = resolve_image_size(arch, config.image_size, is_tuning=method.uses_open_set_head)
    return Settings(**_select_fields(Settings, values))


def resolve_runtime_config(config: Config, settings: Settings, device: torch.device) -> RuntimeConfig:
    """Return the execution options in ``config``, with defaults that depend on the run's length and on ``device``."""
    evaluation_interval = min(settings.steps // _EVALUATIONS_PER_RUN, _MAX_EVALUATION_INTERVAL)
    if settings.uses_open_set_head:  # An evaluation embeds the whole pool, which can take as long as all the steps.
        evaluation_interval = settings.steps
    defaults = RuntimeConfig(
        precision="auto",
        compile=settings.steps >= _MIN_STEPS_TO_COMPILE and supports_gpu_compile(device),
        cuda_graph=True,
        stream=None,
        log_every=max(1, min(settings.steps // _LOG_RECORDS_PER_RUN, _MAX_LOG_INTERVAL[device.type])),
        eval_every=max(_MIN_EVALUATION_INTERVAL, evaluation_interval),
        checkpoint_every=DEFAULT_CHECKPOINT_SECONDS,
    )
    runtime_config = dataclasses.replace(defaults, **_select_fields(RuntimeConfig, config.get_explicit_options()))
    if settings.caches_activations:  # Its step is too small to gain from half precision.
        return dataclasses.replace(runtime_config, precision="fp32")
    if runtime_config.precision == "auto" and settings.prefers_bf16 and get_fastest_dtype(device) == torch.bfloat16:
        return dataclasses.replace(runtime_config, precision="bf16")
    return runtime_config

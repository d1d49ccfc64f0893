"""Every option's type, help text and valid range, for command-line flags, TOML files and Python alike.

Each option is a field of one group, and ``Config`` inherits all groups. ``sdm_fast.runs.defaults`` resolves the options
that are left unset.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from sdm_fast.config.declaration import Range, check_field_range, declare_option
from sdm_fast.utils.paths import get_relative_path

DatasetName = Literal["digits", "fashion-mnist", "cifar10", "cifar100", "imagenet30"]
DeviceName = Literal["auto", "cpu", "cuda"]
OptimizerName = Literal["sgd", "adam", "adamw"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

DEFAULT_BACKBONE = "clip-dinov2"
DEFAULT_IMAGE_SIZE = 224  # for DEFAULT_BACKBONE and siglip2
DINOV2_BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"  # the architecture of --weights without --arch
DINOV2_IMAGE_SIZE = 154
OTHER_IMAGE_SIZE = 128  # for any other architecture
DEFAULT_KEEP = 0.95
DEFAULT_ASK = 50
DEFAULT_RUNS_DIRECTORY = Path("runs")
DEFAULT_CHECKPOINT_SECONDS = 120.0
INPUT_OPTIONS = ("data_dir", "labeled", "unlabeled", "test", "weights")  # the options that are input paths
LABEL_COLUMN_OPTIONS = ("path_column", "label_column")

_AT_LEAST_ONE = Range(1)
_NONNEGATIVE = Range(0)
_POSITIVE = Range(0, exclude_minimum=True)
_UNIT_INTERVAL = Range(0, 1)
_BELOW_ONE = Range(0, 1, exclude_maximum=True)


@dataclass(frozen=True)
class PresetOptions:
    """Train on a benchmark dataset, split as in the papers."""

    dataset: DatasetName | None = declare_option("The preset. The default is digits, unless --labeled is given.")
    data_dir: Path | None = declare_option(
        "The preset's files, in torchvision's layout or as train/ and test/ class directories. "
        "By default they are downloaded."
    )
    labels_per_class: int | None = declare_option(
        "The number of labeled training images per known class.", _AT_LEAST_ONE
    )
    known: tuple[str, ...] | None = declare_option("The known classes, by name or index.")
    known_count: int | None = declare_option(
        "The number of known classes, taken in the preset's class order. The papers use 55 and 80 on cifar100.",
        Range(2),
    )
    outlier_share: float | None = declare_option(
        "Subsample the unlabeled pool so that this fraction of it belongs to unknown classes.", _BELOW_ONE
    )
    validation: int | None = declare_option(
        "Hold out this many training images, and evaluate on them instead of the test set.", _NONNEGATIVE
    )


@dataclass(frozen=True)
class ImageOptions:
    """Train on your own images, and control how images are preprocessed."""

    labeled: Path | tuple[Path, ...] | None = declare_option(
        "The labeled images: directories with one subdirectory per class, or CSV files with the columns path and "
        "label. Later sources override earlier ones."
    )
    unlabeled: Path | None = declare_option("The unlabeled pool: a directory, which is searched recursively.")
    test: Path | None = declare_option(
        "Test images, in the same formats as --labeled. Classes that do not occur in --labeled count as outliers."
    )
    path_column: str | None = declare_option(
        "The column of a label table that holds the image paths. By default it is detected from the header."
    )
    label_column: str | None = declare_option(
        "The column of a label table that holds the classes. By default it is detected from the header. For nested "
        "class directories, level1, level2 and so on select the directory level."
    )
    image_size: int | None = declare_option(
        "Resize each whole image to a square with this side length in pixels. A preset's files are center-cropped.",
        Range(8, 2048),
    )
    bit_depth: int | None = declare_option(
        "The bit depth of images that store more than 8 bits per channel without declaring how many are used. "
        "By default it is inferred from their maximum pixel value.",
        Range(8, 32),
    )
    flip: bool | None = declare_option("Augment with horizontal flips. Disable it if mirroring changes the class.")


@dataclass(frozen=True)
class ModelOptions:
    """Select the method and the network."""

    method: str | None = declare_option(
        "tune, sdm, sdm-bank, dsa, pot, fixmatch, openmatch, mtcf or t2t. The default is tune for a pretrained "
        "backbone on your own images, and sdm otherwise."
    )
    arch: str | None = declare_option(
        f"A pretrained backbone: {DEFAULT_BACKBONE} (the default for your own images), siglip2 or timm/<name>. "
        "Or a network to train from scratch: small, wrn-28-2, wrn-28-8 or resnet18."
    )
    weights: Path | None = declare_option(
        "A local file with the backbone's weights, instead of a download. Without --arch, they are those of "
        f"DINOv2-S. For --arch {DEFAULT_BACKBONE}, a directory with the files of both networks."
    )
    frozen_share: float | None = declare_option(
        "The fraction of the parameter tensors to freeze in each network of the backbone, counted from the input. "
        f"By default, tune trains only CLIP's last attention layer and projection in {DEFAULT_BACKBONE}, which is far "
        "faster.",
        _UNIT_INTERVAL,
    )
    freeze_batch_norm: bool | None = declare_option("Freeze the running statistics of the backbone's batch norms.")


@dataclass(frozen=True)
class OptimizationOptions:
    """Control the batches, the optimizer and the learning rate schedule."""

    steps: int | None = declare_option("The number of training steps.", _AT_LEAST_ONE)
    batch_size: int | None = declare_option(
        "The number of labeled images per step, summed over all processes. tune uses unlabeled images only.",
        _AT_LEAST_ONE,
    )
    unlabeled_ratio: int | None = declare_option(
        "The number of unlabeled images per step, as a multiple of --batch-size.", _AT_LEAST_ONE
    )
    optimizer: OptimizerName | None = declare_option(
        "sgd uses Nesterov momentum, as in the papers. The default for a pretrained backbone is adamw."
    )
    lr: float | None = declare_option("The base learning rate of the cosine schedule.", _POSITIVE)
    warm_up_share: float | None = declare_option(
        "The fraction of the steps over which the learning rate warms up from 0.", _UNIT_INTERVAL
    )
    backbone_lr_scale: float | None = declare_option(
        "The backbone's learning rate, as a multiple of --lr.", _NONNEGATIVE
    )
    momentum: float | None = declare_option("The momentum of SGD, or beta_1 of Adam and AdamW.", _BELOW_ONE)
    weight_decay: float | None = declare_option(
        "The weight decay of weight matrices. Biases and normalization parameters have none.", _NONNEGATIVE
    )
    ema: float | None = declare_option(
        "The decay of the exponential moving average of the weights and batch-norm statistics. "
        "Evaluation uses the averaged model.",
        _BELOW_ONE,
    )
    seed: int | None = declare_option(
        "The random seed of the split, the initial weights and every batch. The default is 0.",
        Range(0, 2**64, exclude_maximum=True),
    )


@dataclass(frozen=True)
class LossOptions:
    """Set the hyperparameters of the papers' losses. A method ignores those that it does not use."""

    threshold: float | None = declare_option("The minimum confidence of a pseudo-label.", _UNIT_INTERVAL)
    ood_weight: float | None = declare_option("The weight of the outlier loss (gamma_1).", _NONNEGATIVE)
    mcr_weight: float | None = declare_option("The weight of the contrastive MCR loss (gamma_2).", _NONNEGATIVE)
    tau: float | None = declare_option(
        "The weight of DSA's KL penalty, which pulls the mass of the unlabeled images toward uniform.", _POSITIVE
    )
    eps: float | None = declare_option(
        "The entropic regularization of optimal transport. 0 solves DSA exactly.", _NONNEGATIVE
    )
    k: float | None = declare_option(
        "The maximum mass of an unlabeled image in partial optimal transport, as a multiple of the uniform mass.",
        _AT_LEAST_ONE,
    )


@dataclass(frozen=True)
class OutputOptions:
    """Control what is written, and where."""

    out: Path | None = declare_option(
        "The run directory, by default under runs/. Repeating a command with the same directory resumes the run."
    )
    keep: float | None = declare_option(
        "The target inlier recall (TPR): the fraction of known-class images that the outlier threshold accepts. "
        f"The default is {DEFAULT_KEEP}. 1 flags only images labeled _outlier.",
        Range(0, 1, exclude_minimum=True),
    )
    ask: int | None = declare_option(
        "The number of images to suggest for labeling (the query budget), in next.csv and in the report. "
        f"The default is {DEFAULT_ASK}.",
        _NONNEGATIVE,
    )


@dataclass(frozen=True)
class RuntimeOptions:
    """Control how the run is executed."""

    config: Path | None = declare_option("A TOML file of these options. Flags override it.")
    device: DeviceName | None = declare_option("auto, the default, selects a GPU if one is available.")
    precision: Precision | None = declare_option(
        "auto, the default, is bf16 on a GPU (fp16 before Ampere). On a CPU it is fp32, except that wrn-28-2 and "
        "pretrained backbones use bf16 if the CPU supports it."
    )
    compile: bool | None = declare_option(
        "Use torch.compile. It is enabled by default for 10,000 or more steps on an Ampere or later GPU."
    )
    cuda_graph: bool | None = declare_option("Replay each step as one CUDA graph. It is enabled by default on a GPU.")
    stream: bool | None = declare_option(
        "Prefetch batches from disk instead of keeping the images in device memory. "
        "It is enabled by default if they do not fit."
    )
    log_every: int | None = declare_option("The logging interval, in steps.", _AT_LEAST_ONE)
    eval_every: int | None = declare_option("The evaluation interval, in steps.", _AT_LEAST_ONE)
    checkpoint_every: float | None = declare_option(
        f"The checkpoint interval, in seconds. The default is {DEFAULT_CHECKPOINT_SECONDS:g}.", _NONNEGATIVE
    )


# Dataclasses collect fields from the last base class to the first, so the fields start with those of PresetOptions.
@dataclass(frozen=True)
class Config(
    RuntimeOptions, OutputOptions, LossOptions, OptimizationOptions, ModelOptions, ImageOptions, PresetOptions
):
    """The options of a training run, as keyword arguments named like the flags of ``sdm-fast train``.

    An option that is None gets a default, which may depend on the dataset, the architecture and the method. The run's
    config.toml lists the resolved values.

    Raises:
        InputError: if a numeric option is outside its valid range.

    Example:
        >>> Config(dataset="digits", steps=100).get_explicit_options()
        {'dataset': 'digits', 'steps': 100}
        >>> Config(tau=0)
        Traceback (most recent call last):
        sdm_fast.errors.InputError: --tau must be above 0, not 0
    """

    def __post_init__(self) -> None:
        for name, value in self.get_explicit_options().items():
            if isinstance(value, int | float):
                check_range(name, value)

    def get_explicit_options(self) -> dict[str, object]:
        """Return the options that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def replace_options(self, **options: Any) -> Self:
        """Return a copy with ``options`` replaced. A value of None unsets the option."""
        return dataclasses.replace(self, **options)

    def map_paths(self, transform: Callable[[Path], Path]) -> Self:
        """Return a copy with ``transform`` applied to each input path and to ``out``."""
        transformed: dict[str, object] = {}
        for name in (*INPUT_OPTIONS, "out"):
            paths = tuple(map(transform, self._get_paths(name)))
            if paths:
                transformed[name] = paths[0] if len(paths) == 1 else paths
        return self.replace_options(**transformed)

    def make_paths_relative(self, directory: Path) -> Self:
        """Return a copy whose paths are relative to ``directory``."""
        return self.map_paths(lambda path: Path(get_relative_path(path.resolve(), directory.resolve())))

    def get_input_options(self) -> dict[str, object]:
        """Return the ``INPUT_OPTIONS`` that are set, by name."""
        return {name: getattr(self, name) for name in INPUT_OPTIONS if getattr(self, name)}

    def get_input_paths(self, *names: str) -> list[Path]:
        """Return the paths in the options ``names``, by default in all ``INPUT_OPTIONS``."""
        return [path for name in names or INPUT_OPTIONS for path in self._get_paths(name)]

    def _get_paths(self, name: str) -> tuple[Path, ...]:
        value = getattr(self, name)
        if value is None:
            return ()
        return tuple(map(Path, value)) if isinstance(value, tuple | list) else (Path(value),)


@dataclass(frozen=True)
class GroupedOptions:
    """The options of ``Config`` nested by group, so that a command-line parser can group its help."""

    image: ImageOptions
    preset: PresetOptions
    output: OutputOptions
    model: ModelOptions
    optimization: OptimizationOptions
    loss: LossOptions
    runtime: RuntimeOptions

    def to_config(self) -> Config:
        """Flatten the groups and validate the options."""
        return Config(**{name: value for group in vars(self).values() for name, value in vars(group).items()})


OPTION_FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def resolve_pretrained_arch(arch: str | None, weights: object = None) -> str:
    """Return ``arch``, or the default backbone if it is None. A ``weights`` file alone selects DINOv2-S."""
    return arch or (DINOV2_BACKBONE if weights else DEFAULT_BACKBONE)


def check_range(name: str, value: float) -> None:
    """Raise ``InputError`` if ``value`` is outside the range declared for the option ``name``."""
    check_field_range(OPTION_FIELDS[name], value)


def reuse_option(name: str, default: object, *, help: str | None = None) -> Any:
    """Return a dataclass field that gives another command the option ``name`` of ``Config``.

    Args:
        name: the option.
        default: its default in that command.
        help: a replacement for the declared help text, if the option behaves differently in that command.
    """
    metadata = dict(OPTION_FIELDS[name].metadata)
    if help:
        metadata = dict(declare_option(help, metadata["range"]).metadata)
    return dataclasses.field(default=default, metadata=metadata)

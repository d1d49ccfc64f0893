"""A whole training run: resume from what its directory contains, train, and write the results."""

import dataclasses
import logging
from pathlib import Path

from sdm_fast.config import Config
from sdm_fast.config.options import DEFAULT_RUNS_DIRECTORY, LABEL_COLUMN_OPTIONS
from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.engine.self_check import check_ops
from sdm_fast.engine.trainer import Trainer
from sdm_fast.errors import InputError
from sdm_fast.ops import native
from sdm_fast.pipeline.dataset import ImageInputs
from sdm_fast.pipeline.run_results import are_results_current, create_run_outputs, finalize_run
from sdm_fast.pipeline.splits import load_splits
from sdm_fast.pipeline.threshold import format_no_threshold_warning
from sdm_fast.report.skipped_files import report_skipped_files
from sdm_fast.runs.defaults import resolve_runtime_config, resolve_settings
from sdm_fast.runs.directory import RunDirectory, get_default_directory, merge_config_file
from sdm_fast.runs.manifest import RunManifest
from sdm_fast.runs.metrics import Metrics
from sdm_fast.runs.migrations import FORMAT_VERSION
from sdm_fast.runs.settings import Settings
from sdm_fast.utils.conformal import get_min_calibration_size
from sdm_fast.utils.devices import select_device
from sdm_fast.utils.distributed import DistributedContext
from sdm_fast.utils.outputs import TABLE, Output, back_up_file

logger = logging.getLogger(__name__)


def _open_run(config: Config, inputs: ImageInputs | None) -> tuple[RunDirectory, RunManifest, DatasetSplits]:
    """Return the run's directory, manifest and images. Raise ``InputError`` if the directory holds another run."""
    resolved = resolve_settings(config, own_images=inputs is not None)
    if config.out:
        directory = RunDirectory(config.out)
    else:
        directory = get_default_directory(DEFAULT_RUNS_DIRECTORY, config, resolved)
    previous = directory.find_resumable_run(config, resolved)
    settings = previous.settings if previous else resolved
    splits = load_splits(config, settings, inputs)
    if previous:
        label_columns = {name: getattr(config, name) for name in LABEL_COLUMN_OPTIONS}
        explicit_options = previous.explicit_options.replace_options(**config.get_input_options(), **label_columns)
        if config.ask is not None:
            explicit_options = explicit_options.replace_options(ask=config.ask)
    else:
        explicit_options = config
        settings = dataclasses.replace(settings, bit_depth=splits.bit_depth or settings.bit_depth)
    manifest = RunManifest(FORMAT_VERSION, explicit_options, settings, splits.fingerprint)
    directory.check_run_matches(manifest, splits)
    return directory, manifest, splits


def _read_model_step(directory: RunDirectory, settings: Settings) -> int:
    """Return the step at which the run's model was saved, or 0 if there is no model."""
    try:
        saved = directory.read_tensors(directory.model, settings)
    except InputError as error:
        if not directory.checkpoint.exists():
            raise
        raise InputError(f"{error}. If you delete it, this command recreates it from the checkpoint") from None
    return saved.header.step if saved else 0


def _build_trainer(
    config: Config, directory: RunDirectory, settings: Settings, splits: DatasetSplits, distributed: DistributedContext
) -> Trainer:
    if distributed.is_main_process:
        native.warn_if_missing()
    check_ops(distributed.device)
    logger.info(
        f"{settings.method} with {settings.arch} on {distributed.device}: {len(splits.classes)} classes, "
        f"{len(splits.labeled)} labeled and {len(splits.pool)} unlabeled images, {settings.steps} steps, "
        f"in {directory.path}"
    )
    calibration_keep = settings.calibration_keep
    if calibration_keep is not None and len(splits.calibration) < get_min_calibration_size(calibration_keep):
        logger.warning(format_no_threshold_warning(calibration_keep, has_open_set_head=False))
    runtime_config = resolve_runtime_config(config, settings, distributed.device)
    return Trainer(directory, splits, settings, runtime_config, distributed, config.weights)


def _back_up_stale_outputs(directory: RunDirectory) -> None:
    """Back up the model and the metrics of a run that has no checkpoint, and therefore restarts from step 0."""
    for path in (directory.model, directory.metrics):
        if path.exists():
            back_up_file(path, "has no checkpoint to resume from")


def train(
    config: Config, distributed: DistributedContext | None = None, *, inputs: ImageInputs | None = None
) -> Metrics:
    """Start or resume the run that ``config`` describes. A finished run is at most evaluated again.

    SIGINT and SIGTERM are deferred until a checkpoint is saved, and then handled as usual.

    Args:
        config: the options. An option that is None takes its default, or the value that the run started with.
        distributed: the processes that share the work, from ``init_distributed``. The default is this process alone.
        inputs: images to use instead of the paths in ``config``, as ``sdm_fast.fit`` passes them.

    Returns:
        The final metrics, as in the run's metrics.json. Ranks other than 0 get only ``steps``.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     metrics = train(Config(dataset="digits", steps=2, out=Path(directory)))
        >>> metrics["steps"], 0 <= metrics["accuracy"] <= 1
        (2, True)
    """
    config = merge_config_file(config).map_paths(Path.expanduser)
    distributed = distributed or DistributedContext(select_device(config.device or "auto"))
    directory, manifest, splits = _open_run(config, inputs)
    settings = manifest.settings
    config = config.replace_options(ask=manifest.explicit_options.ask)
    metrics = directory.read_metrics()
    is_trained = _read_model_step(directory, settings) == settings.steps
    if not distributed.is_equal_across_ranks(is_trained):
        raise InputError(f"{directory.model} is not the same on all ranks; --out must be on a shared file system")
    if is_trained and metrics and are_results_current(directory, metrics, splits, config):
        logger.info("the run in %s is finished", directory.path)
        return metrics

    trainer = None if is_trained else _build_trainer(config, directory, settings, splits, distributed)
    if not distributed.is_main_process:
        if trainer:
            trainer.train()
        return {"steps": settings.steps}

    with directory.acquire_lock():
        directory.check_run_matches(manifest, splits)  # Another process may have trained here in the meantime.
        outputs = create_run_outputs(directory, config)
        skipped_output = Output(directory.skipped, TABLE, "train", config.get_input_paths())
        directory.write_manifest(manifest, config.config)
        report_skipped_files(splits.skipped, skipped_output)  # before training, so that the user can still stop it
        if trainer:
            if trainer.global_step == 0:
                _back_up_stale_outputs(directory)
                metrics = None
            trainer.train()
        if metrics and are_results_current(directory, metrics, splits, config):
            return metrics
        return finalize_run(directory, outputs, splits, config, distributed.device, metrics)

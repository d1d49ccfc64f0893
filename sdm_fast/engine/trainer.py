"""The training loop, with logging, evaluation and checkpointing."""

import logging
import math
import time
from pathlib import Path

from torch import Tensor

from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.engine.finalizer import create_finalizer, select_training_splits
from sdm_fast.engine.frozen_weights import list_frozen_parameters
from sdm_fast.engine.signals import defer_signals
from sdm_fast.engine.step import TrainStep
from sdm_fast.errors import InputError
from sdm_fast.models import is_pretrained
from sdm_fast.models.catalog import NAMED_BACKBONES
from sdm_fast.models.signature import check_signature, compute_signature
from sdm_fast.pipeline.evaluation import evaluate_model
from sdm_fast.pipeline.model import NonFiniteOutputError, predict_images
from sdm_fast.pipeline.stale_exports import remove_stale_export
from sdm_fast.runs.checkpoint import Header, save_tensor_file
from sdm_fast.runs.directory import RunDirectory
from sdm_fast.runs.logs import LogRecord, LogWriter
from sdm_fast.runs.metrics import format_summary
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.runs.settings import RuntimeConfig, Settings
from sdm_fast.utils.distributed import DistributedContext
from sdm_fast.utils.formatting import format_duration
from sdm_fast.utils.progress import Progress

logger = logging.getLogger(__name__)

# Pseudo-labels count as collapsed if the mask rate and the largest class's fraction both exceed these limits.
_COLLAPSE_CLASS_FRACTION = 0.95
_COLLAPSE_MASK_RATE = 0.2
_COLLAPSE_CHECK_START_STEP = 20  # An untrained network often predicts one class for all images.
_MAX_RESIDUAL_RATIO = 1.001  # The limit of residual / tolerance. Rounding can lift a ratio just below 1 above 1.


class DivergedError(InputError):
    """The loss or the weights became NaN or infinite."""


class UnconvergedError(InputError):
    """A transport solve in the CUDA graph needed more Sinkhorn iterations than were captured."""


def _get_next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


class Trainer:
    """Trains a run from its checkpoint, or from step 0, to its last step. The constructor writes no run files.

    Everything specific to a method is behind the hooks of ``Method`` and ``ModelFinalizer``.

    Args:
        run_directory: where the checkpoint is read from, and the log, checkpoint and model are written to.
        splits: the labeled, unlabeled, calibration and test images.
        settings: the resolved options that determine the result.
        runtime_config: the precision, the compilation mode and the logging intervals.
        distributed: this process's device and rank.
        weights: the path of pretrained backbone weights to use instead of the published ones.

    Attributes:
        global_step: the number of completed steps, including those before the checkpoint.
        train_seconds: the time that those steps took.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        splits: DatasetSplits,
        settings: Settings,
        runtime_config: RuntimeConfig,
        distributed: DistributedContext,
        weights: Path | None,
    ) -> None:
        self.run_directory = run_directory
        self.splits = select_training_splits(splits, settings)
        self.settings = settings
        self.runtime_config = runtime_config
        self.distributed = distributed
        self.model_spec = ModelSpec.from_dataset(settings, self.splits)

        checkpoint = run_directory.read_tensors(run_directory.checkpoint, settings)
        if not distributed.is_equal_across_ranks(checkpoint is None):
            raise InputError(
                f"{run_directory.checkpoint} is not visible to all ranks; --out must be on a shared file system"
            )
        signature = checkpoint.header.backbone_signature if checkpoint else None
        is_pinned = settings.arch in NAMED_BACKBONES and weights is None
        self._omits_pretrained_weights = checkpoint.header.omits_pretrained_weights if checkpoint else is_pinned
        model = self.model_spec.build_model(
            distributed.device,
            pretrained=checkpoint is None or self._omits_pretrained_weights,
            weights=weights,
            signature=signature,
        )
        self.finalizer = create_finalizer(model, self.model_spec, self.splits)
        if checkpoint is None and is_pretrained(settings.arch):
            model.initialize_from_features(self.finalizer.compute_frozen_features(model))
        if checkpoint and not self._omits_pretrained_weights:  # The loader may run the pretrained backbone.
            checkpoint.restore_state(self.finalizer.state_dict())
        create_loader = self.finalizer.get_loader_factory()
        self.train_step = TrainStep(model, self.splits, settings, runtime_config, distributed, create_loader)

        self.global_step = 0
        self.train_seconds = 0.0
        if checkpoint:
            checkpoint.restore_state(self.state_dict())
            check_signature(self.train_step.ema.model.backbone, self.model_spec.image_size, signature, checkpoint.path)
            self.global_step = checkpoint.header.step
            self.train_seconds = checkpoint.header.train_seconds
            logger.info("resuming from step %d", self.global_step)
        self._checkpoint_step = self.global_step
        self._checkpoint_time = time.monotonic()
        self._has_warned_of_collapse = False

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors of a checkpoint, by reference.

        The trained, the EMA and the pretrained backbone share their frozen parameters, so those occur at most once.
        """
        state = self.train_step.state_dict()
        if not self._omits_pretrained_weights:
            state |= self.finalizer.state_dict()
        for name in list_frozen_parameters(self.train_step.model.backbone):
            del state[f"ema.backbone.{name}"]
            if self._omits_pretrained_weights:
                del state[f"model.backbone.{name}"]
        return state

    def train(self) -> None:
        """Run the remaining steps and save the final model.

        SIGINT and SIGTERM are deferred until a checkpoint is saved, and then go to the previous handlers.

        Raises:
            DivergedError: if the loss, the weights or the model's outputs become NaN or infinite.
            UnconvergedError: if a transport solve in the CUDA graph misses its tolerance.
        """
        try:
            self._run_training_loop()
            if self.distributed.is_main_process:
                self._save_model()
        except NonFiniteOutputError:
            raise self._create_diverged_error() from None

    def _run_training_loop(self) -> None:
        log_writer = None
        if self.distributed.is_main_process:
            log_writer = LogWriter(self.run_directory, self.global_step, self.splits.classes)
        progress = Progress("training", self.settings.steps, self.global_step)
        with progress, defer_signals() as received_signals:
            is_interrupted = False
            while self.global_step < self.settings.steps and not is_interrupted:
                metrics = self._run_steps(received_signals, progress)
                is_interrupted = self.distributed.all_reduce_any(bool(received_signals))
                if log_writer:
                    progress.description = f"training, loss {metrics['loss']:.3f}"
                    self._finish_interval(log_writer, metrics, is_interrupted)
                # While rank 0 evaluates or saves, another rank must neither time out in a device collective nor exit,
                # after which torchrun would kill all ranks.
                self.distributed.barrier()
            if is_interrupted:
                logger.info("stopped and saved at step %d; the same command resumes the run", self.global_step)
        if is_interrupted:  # Another rank received the signal, or the previous handler did not raise.
            raise KeyboardInterrupt

    def _run_steps(self, received_signals: list[int], progress: Progress) -> LogRecord:
        """Run until the next log record or a signal, and return the mean metrics of those steps.

        Only ``Method.on_epoch_end`` synchronizes with the device between two steps.
        """
        model = self.train_step.model
        start_step = self.global_step
        end_step = min(
            self.settings.steps,
            _get_next_multiple(start_step, self.runtime_config.log_every),
            _get_next_multiple(start_step, self.runtime_config.eval_every),
        )
        start_time = time.perf_counter()
        while self.global_step < end_step:
            if self.global_step > 0 and self.global_step % model.steps_per_epoch == 0:
                model.on_epoch_end(self.global_step, self._score_pool)
            self.train_step(self.global_step)
            self.global_step += 1
            progress.advance()
            if self.distributed.all_reduce_any(bool(received_signals)):
                break
        step_count = self.global_step - start_step
        metrics = self.train_step.pop_mean_metrics(step_count)
        elapsed_seconds = time.perf_counter() - start_time
        self.train_seconds += elapsed_seconds
        if not math.isfinite(metrics["loss"]):
            raise self._create_diverged_error()
        self._check_convergence()
        metrics["lr"] = float(self.train_step.optimizer.compute_learning_rate())
        metrics["ms_per_step"] = 1e3 * elapsed_seconds / step_count
        return metrics

    def _score_pool(self) -> Tensor:
        """Return the EMA model's (pool size) inlier scores."""
        # Batch statistics differ between the ranks, but all ranks must select the same images.
        ema = self.train_step.ema
        self.distributed.broadcast(ema.flat_statistics)
        scores = predict_images(ema.model, self.splits.pool.iter_batches()).scores.to(self.distributed.device)
        self.distributed.broadcast(scores)
        return scores

    def _finish_interval(self, log_writer: LogWriter, metrics: LogRecord, is_interrupted: bool) -> None:
        """Log the metrics, then evaluate and save a checkpoint if either is due. Only the main process calls this."""
        log_writer.write_record(self.global_step, "train", metrics)
        self._warn_if_collapsed(metrics)
        is_last_step = self.global_step == self.settings.steps
        if self.global_step % self.runtime_config.eval_every == 0 and not is_last_step and not is_interrupted:
            self._evaluate_model(log_writer, metrics["loss"])
        is_checkpoint_due = time.monotonic() - self._checkpoint_time >= self.runtime_config.checkpoint_every
        if is_checkpoint_due or is_last_step or is_interrupted:
            self._save_checkpoint()

    def _warn_if_collapsed(self, metrics: LogRecord) -> None:
        counts = metrics.get("pseudo_labels")
        if not counts or self._has_warned_of_collapse or self.global_step < _COLLAPSE_CHECK_START_STEP:
            return
        if metrics["mask_rate"] > _COLLAPSE_MASK_RATE and max(counts) > _COLLAPSE_CLASS_FRACTION * sum(counts):
            self._has_warned_of_collapse = True
            class_name = self.splits.classes[counts.index(max(counts))]
            logger.warning(
                f"warning: pseudo-labels have collapsed at step {self.global_step}: {max(counts) / sum(counts):.0%} "
                f"are {class_name!r}, at a mask rate of {metrics['mask_rate']:.2f}. "
                "Unless that class dominates the pool, add labels or lower --lr."
            )

    def _evaluate_model(self, log_writer: LogWriter, loss: float) -> None:
        threshold = self._save_model()
        model = self.finalizer.get_evaluation_model(self.train_step.ema.model, self.run_directory)
        metrics = evaluate_model(model, self.splits, threshold).metrics
        log_writer.write_record(self.global_step, "eval", metrics)
        summary = format_summary(metrics) if self.splits.test else f"loss {loss:.3f}"
        remaining_seconds = self.train_seconds / self.global_step * (self.settings.steps - self.global_step)
        remaining_time = format_duration(remaining_seconds)
        logger.info("step %d/%d  %s  %s left", self.global_step, self.settings.steps, summary, remaining_time)

    def _save_model(self) -> float | None:
        """Finalize and save the EMA model, and return its outlier threshold."""
        self._check_finite_weights()
        tensors, header = self.finalizer.finalize_model(self.train_step.ema.model, self.global_step, self.train_seconds)
        remove_stale_export(self.run_directory)
        save_tensor_file(self.run_directory.model, tensors, header)
        return header.threshold

    def _save_checkpoint(self) -> None:
        self._check_finite_weights()
        signature = compute_signature(self.train_step.ema.model.backbone, self.model_spec.image_size)
        header = Header(
            self.model_spec,
            self.global_step,
            self.train_seconds,
            backbone_signature=signature,
            omits_pretrained_weights=self._omits_pretrained_weights,
        )
        save_tensor_file(self.run_directory.checkpoint, self.state_dict(), header)
        self._checkpoint_step = self.global_step
        self._checkpoint_time = time.monotonic()

    def _check_finite_weights(self) -> None:
        if not self.train_step.ema.is_finite():
            raise self._create_diverged_error()

    def _check_convergence(self) -> None:
        residual_ratio = float(self.train_step.max_residual)
        if self.distributed.all_reduce_any(residual_ratio > _MAX_RESIDUAL_RATIO):
            raise UnconvergedError(
                f"the residual of a transport solve in the CUDA graph reached {residual_ratio:.3g} times its "
                f"tolerance by step {self.global_step}; {self._format_checkpoint_status()}. "
                "With --no-cuda-graph, each solve iterates until it converges"
            )

    def _format_checkpoint_status(self) -> str:
        if self._checkpoint_step == 0:
            return "there is no checkpoint yet"
        return f"the checkpoint of step {self._checkpoint_step} is kept"

    def _create_diverged_error(self) -> DivergedError:
        status = self._format_checkpoint_status()
        return DivergedError(f"the loss became NaN or infinite by step {self.global_step}; {status}. Try a lower --lr")

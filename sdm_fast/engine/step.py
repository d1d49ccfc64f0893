"""One training step. The same function runs on every device; on a GPU it is compiled and replayed as a CUDA graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sdm_fast.data.datasets import DatasetSplits
from sdm_fast.engine.batch_norm_tuning import select_batch_norm_backend
from sdm_fast.engine.ema import ModelEma, find_batch_norms
from sdm_fast.engine.flat_buffers import allocate_flat_buffer, copy_tensors
from sdm_fast.engine.loader import BatchLoader, build_loader
from sdm_fast.engine.mixed_precision import HalfPrecisionWeights, LossScaler, select_step_dtype
from sdm_fast.engine.optimizer import Optimizer
from sdm_fast.engine.training_backbone import TrainingBackbone
from sdm_fast.errors import InputError
from sdm_fast.methods import Method
from sdm_fast.methods.base import StepMetrics
from sdm_fast.methods.shard import BatchShard
from sdm_fast.ops import matrix
from sdm_fast.ops.transport.residual_tracking import track_max_residual
from sdm_fast.runs.logs import LogRecord
from sdm_fast.runs.settings import RuntimeConfig, Settings
from sdm_fast.utils.distributed import DistributedContext

_WARM_UP_STEPS = 3  # Compilation, cuDNN autotuning and NCCL initialization must precede the graph capture.


def _compile_function[**Arguments, Result](
    function: Callable[Arguments, Result], **inductor_options: Any
) -> Callable[Arguments, Result]:
    """Compile ``function`` through a new code object, because torch.compile limits the recompilations of each one."""

    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    wrapper.__code__ = wrapper.__code__.replace()
    return torch.compile(wrapper, fullgraph=True, dynamic=False, options=inductor_options or None)


def _apply_update(
    optimizer: Optimizer, loss_scaler: LossScaler, ema: ModelEma, flat_gradient: Tensor, flat_statistics: Tensor
) -> None:
    """Unscale the gradient, step the optimizer and update the EMA, in one function so that they compile together."""
    flat_gradient, lr = loss_scaler.unscale_gradient(flat_gradient, optimizer.compute_learning_rate())
    optimizer.step(flat_gradient, lr)
    ema.update_averages(flat_statistics, optimizer.step_count)


class TrainStep:
    """Runs one training step per call.

    The constructor modifies ``model``: it wraps the backbone and moves the weights into flat buffers.

    Attributes:
        metric_sums: the sum of each metric since the last ``pop_mean_metrics``.
        graph: the CUDA graph of ``run_step``, once it is captured.
        max_residual: () the largest residual / tolerance of any transport solve in the graph so far.
    """

    def __init__(
        self,
        model: Method,
        splits: DatasetSplits,
        settings: Settings,
        runtime_config: RuntimeConfig,
        distributed: DistributedContext,
        create_loader: Callable[..., BatchLoader] = build_loader,
    ) -> None:
        if settings.batch_size % distributed.world_size:
            raise InputError(
                f"--batch-size {settings.batch_size} must be a multiple of the {distributed.world_size} processes"
            )
        device = distributed.device
        dtype = select_step_dtype(runtime_config.precision, settings.arch, device)
        model.shard = BatchShard(distributed.rank, distributed.world_size)
        model.backbone = TrainingBackbone(model.backbone, model.shard, dtype)
        model.train()
        if settings.freeze_batch_norm:
            for norm in find_batch_norms(model.backbone):
                norm.eval()
        self.model = model
        self.distributed = distributed
        self.loader = create_loader(splits, model, settings.flip, device, runtime_config.stream)
        view_count = len(self.loader.sampler.source_indices)  # of this rank
        select_batch_norm_backend(model.backbone, view_count, splits.pool.image_size, dtype, runtime_config.compile)

        self.optimizer = Optimizer(model, settings, device)
        for group in self.optimizer.groups:  # Heads that each rank fitted separately may differ by rounding.
            distributed.broadcast(group.flat_weights)
        self.ema = ModelEma(model, self.optimizer.groups, decay=settings.ema)
        self.loss_scaler = LossScaler(device, enabled=dtype == torch.float16)
        self.flat_gradient, gradient_views = allocate_flat_buffer(self.optimizer.parameters, device)
        self.flat_statistics, statistics_views = allocate_flat_buffer(self.ema.source_statistics, device)
        self._flat_views = gradient_views + statistics_views
        # The copies only save kernel launches, which a CPU does not have.
        uses_half_weights = device.type == "cuda" and dtype != torch.float32
        self.half_weights = HalfPrecisionWeights(model.backbone, dtype) if uses_half_weights else None
        self.metric_sums: StepMetrics = {}

        # Transport with eps=0 is solved on the host, which a graph cannot capture.
        uses_graph = device.type == "cuda" and runtime_config.cuda_graph and settings.eps != 0
        self._capture_stream = torch.cuda.Stream(device) if uses_graph else None
        self._remaining_warm_up_steps = _WARM_UP_STEPS
        self.graph: torch.cuda.CUDAGraph | None = None
        self.max_residual = torch.zeros((), device=device)

        # None of these may refer to `self`: a reference cycle would keep the graph alive, and NCCL blocks at exit
        # while a graph holds its collectives.
        self.load_batch = self.loader.__call__
        self.compute_loss = model.forward
        self.apply_update: Callable[[Tensor, Tensor], None] = functools.partial(
            _apply_update, self.optimizer, self.loss_scaler, self.ema
        )
        if runtime_config.compile:
            matrix.select_backend("auto", device, torch.float32)  # This checks the MCR kernels outside of tracing.
            # Without force_pointwise_cat, each column of the augmentation parameters would get a separate kernel.
            self.load_batch = _compile_function(self.load_batch, force_pointwise_cat=True)
            self.compute_loss = _compile_function(self.compute_loss)
            self.apply_update = _compile_function(self.apply_update)

    def __call__(self, step: int) -> None:
        """Run the step with index ``step``, which must equal ``optimizer.step_count``."""
        self.loader.prefetch_batch(step)
        if self.graph is None and self._capture_stream is not None and self._remaining_warm_up_steps <= 0:
            self.graph = self._capture_graph()
        if self.graph is not None:
            self.graph.replay()
            return
        self._remaining_warm_up_steps -= 1
        with self._use_capture_stream():
            self.run_step()

    def run_step(self) -> None:
        """Run the device part of a step. It reads no value on the host and has no data-dependent shapes."""
        if self.half_weights:
            self.half_weights.refresh_copies()
        batch = self.load_batch(self.optimizer.step_count)
        loss, metrics = self.compute_loss(batch)
        self.loss_scaler.scale_loss(loss).backward()
        self.fill_flat_buffers()
        self.distributed.all_reduce_mean(self.flat_gradient)
        self.apply_update(self.flat_gradient, self.flat_statistics)
        self._accumulate_metrics({"loss": loss} | metrics)

    def fill_flat_buffers(self) -> None:
        """Move the gradients into ``flat_gradient``, and copy the batch statistics into ``flat_statistics``."""
        copy_tensors(self._flat_views, self.optimizer.pop_gradients() + self.ema.source_statistics)

    def pop_mean_metrics(self, step_count: int) -> LogRecord:
        """Return the mean metrics of the ``step_count`` steps since the last call. This synchronizes the device."""
        means = {name: (total / step_count).tolist() for name, total in self.metric_sums.items()}
        torch._foreach_zero_(list(self.metric_sums.values()))
        return means

    def state_dict(self) -> dict[str, Tensor]:
        """Return every tensor that later steps depend on, by reference, so that copying into them restores a run."""
        half_weights = self.half_weights
        states = {
            "model": half_weights.get_master_state_dict(self.model) if half_weights else self.model.state_dict(),
            "ema": self.ema.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "loss_scaler": self.loss_scaler.state_dict(),
        }
        return {f"{prefix}.{key}": tensor for prefix, state in states.items() for key, tensor in state.items()}

    def _accumulate_metrics(self, metrics: StepMetrics) -> None:
        if not self.metric_sums:
            self.metric_sums = {name: torch.zeros_like(value) for name, value in metrics.items()}
        torch._foreach_add_(list(self.metric_sums.values()), [value.detach() for value in metrics.values()])

    @contextlib.contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Switch to the capture stream, if any: the warm-up must run on the stream that later captures the graph."""
        if self._capture_stream is None:
            yield
            return
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            yield
        torch.cuda.current_stream().wait_stream(self._capture_stream)

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The mode is thread_local because the prefetch thread and NCCL's watchdog make concurrent CUDA calls.
        capture = torch.cuda.graph(graph, stream=self._capture_stream, capture_error_mode="thread_local")
        with capture, track_max_residual(self.max_residual):
            self.run_step()
        return graph

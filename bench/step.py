"""Times the SDM step and its parts against the baseline trainer: `python -m bench.step [ARCH ...]`."""

import gc
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bench.baseline_trainer import BaselineTrainer
from bench.environment import DEVICE, RUNS_COMPILED, RUNS_EAGER, TINY
from bench.kernel_profile import profile_kernels
from bench.result_table import SDM_FAST, ResultTable, Row
from bench.timing import Call, capture_cuda_graph, compile_full_graph, time_call, time_interleaved
from sdm_fast import process
from sdm_fast.config import Config
from sdm_fast.data.datasets import DatasetSplits, ImageDataset
from sdm_fast.engine.step import TrainStep
from sdm_fast.models.inference import get_fastest_dtype
from sdm_fast.runs.defaults import resolve_runtime_config, resolve_settings
from sdm_fast.runs.model_spec import ModelSpec
from sdm_fast.utils.distributed import DistributedContext
from sdm_fast.utils.parallel import get_cpu_count

IMAGE_SIZES = {"small": 16 if TINY else 32, "wrn-28-2": 32, "wrn-28-8": 32, "resnet18": 224}
PROFILED_ARCH = "small" if TINY else "wrn-28-2"
BATCH_SIZE = 2 if TINY else 64
ON_GPU = DEVICE.type == "cuda"
FASTEST_DTYPE = get_fastest_dtype(DEVICE)  # float32 on a CPU that has nothing faster
STEADY_STATE_SECONDS = 2 if ON_GPU else 8  # the timing duration per trainer
WARM_UP_STEPS = 4 if ON_GPU else 1  # These include the CUDA graph capture.
LOSS_TOLERANCE = 0.05  # relative, between the compiled and the eager warm-up, which round differently
BANK_FILLING_STEPS = 20  # A step of sdm-bank costs more once its bank is full.


def generate_splits(image_size: int) -> DatasetSplits:
    image_count = 64 if TINY else 2**24 // image_size**2
    pixels = np.random.default_rng(0).integers(256, size=(image_count, image_size, image_size, 3), dtype=np.uint8)
    images = ImageDataset.from_array(pixels, np.arange(image_count) % 6)
    return DatasetSplits(list("abcdef"), labeled=images[:300], pool=images, calibration=images[:0], test=None)


def build_step(
    splits: DatasetSplits, arch: str, warm_up_steps: int = WARM_UP_STEPS, **options: Any
) -> tuple[TrainStep, Call]:
    """Return a warmed-up step with the ``Config`` fields in ``options``, and a function that runs it once."""
    config = Config(dataset="cifar10", arch=arch, batch_size=BATCH_SIZE, **options)
    settings = resolve_settings(config)
    model = ModelSpec.from_dataset(settings, splits).build_model(DEVICE)
    runtime_config = resolve_runtime_config(config, settings, DEVICE)
    step = TrainStep(model, splits, settings, runtime_config, DistributedContext(DEVICE))
    step_indices = itertools.count()
    for _ in range(warm_up_steps):
        step(next(step_indices))
    return step, lambda: step(next(step_indices))


def create_part_calls(step: TrainStep) -> dict[str, Call]:
    """Return a call per part, each in its own CUDA graph on a GPU. The network is the backbone and the heads."""
    model = step.model
    batch = step.loader(step.optimizer.step_count)

    def run_network(images: torch.Tensor) -> torch.Tensor:
        labeled, weak, strong, second_strong = model.split_views(batch, model.backbone(images))
        logits = model.classifier(torch.cat([labeled, weak, strong]))
        scores = model.head(torch.cat([strong, labeled]))
        projections = model.mcr.projector(torch.cat([strong, second_strong]))
        return logits.mean() + scores.mean() + projections.mean()

    forward = compile_full_graph(run_network) if ON_GPU else run_network
    parameters = list(model.parameters())
    gradient = torch.zeros_like(step.flat_gradient)
    statistics = step.ema.flat_statistics.clone()
    parts = {
        "network": lambda: torch.autograd.grad(forward(batch.images), parameters),
        "augmentation": lambda: step.load_batch(step.optimizer.step_count),
        "optimizer": lambda: step.apply_update(gradient, statistics),
    }
    return {name: capture_cuda_graph(call) for name, call in parts.items()}


def time_steady_state(call: Call, warm_up_steps: int) -> float:
    """Return the seconds per call. The warm-up drains the loader's queue, so prefetched batches do not count."""
    if TINY:
        return time_call(call)
    warm_up_seconds = time_call(call, warm_up_steps)
    repeat_count = max(3, min(200, int(STEADY_STATE_SECONDS / warm_up_seconds)))
    return time_call(call, repeat_count)


def time_baseline(splits: DatasetSplits, arch: str, dtype: torch.dtype, compile: bool = False) -> float:
    workers = 1 if TINY else get_cpu_count()
    baseline = BaselineTrainer(splits, arch, BATCH_SIZE, DEVICE, workers=workers, dtype=dtype, compile=compile)
    baseline()
    is_loader_bound = ON_GPU or arch == "small"
    return time_steady_state(baseline, warm_up_steps=2 * workers if is_loader_bound else 1)


def measure_on_cpu(splits: DatasetSplits, arch: str) -> Iterator[Row]:
    step, run_step = build_step(splits, arch)
    yield {SDM_FAST: time_steady_state(run_step, warm_up_steps=2)}
    yield {"baseline": time_baseline(splits, arch, torch.float32)}
    if torch.bfloat16 == FASTEST_DTYPE:
        yield {"baseline, bf16": time_baseline(splits, arch, FASTEST_DTYPE)}
    if arch == "small":
        _, run_bank_step = build_step(splits, arch, 1 if TINY else BANK_FILLING_STEPS, method="sdm-bank")
        calls = {SDM_FAST: run_step, **create_part_calls(step), "sdm-bank": run_bank_step}
        yield time_interleaved(calls, round_count=40)


def save_profile(run_step: Call, title: str) -> None:
    """Save the step's GPU time by kernel. The profile of the compiled step replaces that of the eager one."""
    table = ResultTable("step-profile")
    for row in profile_kernels(run_step):
        table.add_row({"step": title} | row)


def measure_uncompiled_step(splits: DatasetSplits, arch: str) -> Row:
    """Time the step without torch.compile. Its memory is released on return."""
    step, run_step = build_step(splits, arch, compile=False)
    loss = step.pop_mean_metrics(WARM_UP_STEPS)["loss"]
    assert math.isfinite(loss)
    seconds = time_steady_state(run_step, warm_up_steps=2)
    if arch == PROFILED_ARCH:
        save_profile(run_step, f"{arch}, not compiled")
    return {f"{SDM_FAST}, not compiled": seconds, "loss": loss}


def measure_compiled_step(splits: DatasetSplits, arch: str, expected_loss: float | None) -> Iterator[Row]:
    step, run_step = build_step(splits, arch, compile=True)
    loss = step.pop_mean_metrics(WARM_UP_STEPS)["loss"]
    assert expected_loss is None or math.isclose(loss, expected_loss, rel_tol=LOSS_TOLERANCE), (loss, expected_loss)
    yield {SDM_FAST: time_steady_state(run_step, warm_up_steps=2)}
    if arch == PROFILED_ARCH:
        save_profile(run_step, f"{arch}, compiled")
    yield {"baseline, compiled": time_baseline(splits, arch, FASTEST_DTYPE, compile=True)}
    yield time_interleaved({SDM_FAST: run_step, **create_part_calls(step)}, round_count=40)


def measure_on_gpu(splits: DatasetSplits, arch: str, row: Row) -> Iterator[Row]:
    """Yield the metrics of the current pass. ``row`` contains those of the previous pass."""
    if RUNS_EAGER:
        row = measure_uncompiled_step(splits, arch)
        yield row
        yield {"baseline": time_baseline(splits, arch, FASTEST_DTYPE)}
    if RUNS_COMPILED:
        yield from measure_compiled_step(splits, arch, row.get("loss"))


def measure_architecture(table: ResultTable, arch: str) -> None:
    """Save the row after each measurement, so that a timeout loses only the remaining ones."""
    splits = generate_splits(IMAGE_SIZES[arch])
    key = {"arch": arch, "image_size": IMAGE_SIZES[arch]}
    measurements = measure_on_gpu(splits, arch, table.find_row(key) or {}) if ON_GPU else measure_on_cpu(splits, arch)
    try:
        for metrics in measurements:
            table.update_row(key, metrics)
            gc.collect()  # A trainer has a reference cycle, which would keep its memory allocated.
            torch.cuda.empty_cache()
    except torch.OutOfMemoryError:
        print(f"{arch}: out of memory; the remaining measurements are skipped")


def list_default_architectures() -> list[str]:
    if TINY:
        return ["small"]
    if not ON_GPU:
        return ["small", "wrn-28-2"]
    # Each takes minutes to compile, so the torch.compile pass is limited to the papers' main network.
    return ["wrn-28-2", "wrn-28-8", "resnet18"] if RUNS_EAGER else ["wrn-28-2"]


def main() -> None:
    process.tune_for_speed()  # for the baseline trainer too
    table = ResultTable("step", has_two_passes=True)
    for arch in sys.argv[1:] or list_default_architectures():
        measure_architecture(table, arch)


if __name__ == "__main__":
    main()

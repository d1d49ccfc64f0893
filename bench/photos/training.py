"""Compares `train` with `score`, and optionally with supervised fine-tuning, on tasks from each dataset."""

import argparse
import csv
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.photos.datasets import DATASET_DIRECTORIES, MAX_IMAGES_PER_CLASS, Dataset, load_dataset
from bench.photos.labels_only import run_labels_only
from bench.photos.methods import Predictions, run_sdm_fast
from bench.photos.metrics import Metrics, compute_metrics
from bench.photos.tables import METRIC_TITLES
from bench.photos.tasks import REPORT_SEEDS, TIDY_REGIMES, Regime, sample_split
from sdm_fast import embed, process
from sdm_fast.config import Config
from sdm_fast.engine.training import train
from sdm_fast.openset import Estimate
from sdm_fast.runs.defaults import PRETRAINED_DEFAULTS, resolve_settings
from sdm_fast.utils.logging import log_to_stderr

# Supervised fine-tuning does not use the pool, so a subset estimates the same metrics, with more variance.
BASELINE_POOL_SIZE = 1000
BASELINE_SETTINGS = resolve_settings(Config(frozen_share=PRETRAINED_DEFAULTS["frozen_share"]), own_images=True)
SCORE, TRAIN, SUPERVISED = "`score`", "`train`", "supervised fine-tuning"
SECONDARY_METRICS = (
    "open_set_accuracy",
    "inlier_recall",
    "calibration_error",
    "accuracy_error",
    "outlier_fraction_error",
    "open_set_accuracy_error",
)


class FileTask(NamedTuple):
    labeled: list[Path]  # (N)
    labels: np.ndarray  # (N)
    pool: list[Path]  # (M)
    true_labels: np.ndarray  # (M)


def select_subset(dataset: Dataset, class_count: int | None, images_per_class: int) -> Dataset:
    """Keep the first ``class_count`` classes, and evenly spaced images of each."""
    class_names = dataset.class_names[:class_count]
    indices_by_class = []
    for class_index in range(len(class_names)):
        members = np.flatnonzero(dataset.class_indices == class_index)
        positions = np.linspace(0, len(members) - 1, min(images_per_class, len(members))).astype(int)
        indices_by_class.append(members[positions])
    indices = np.concatenate(indices_by_class)
    return Dataset([dataset.files[index] for index in indices], dataset.class_indices[indices], class_names)


def sample_file_task(dataset: Dataset, regime: Regime, seed: int) -> FileTask:
    split = sample_split(dataset.class_indices, regime, seed)
    labeled = [dataset.files[index] for index in split.labeled_indices]
    pool = [dataset.files[index] for index in split.pool_indices]
    return FileTask(labeled, split.labels, pool, split.true_labels)


def _create_symlink(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(file.resolve())


def _parse_estimate(metrics: Mapping[str, Any], name: str) -> Estimate | None:
    return None if metrics[name] is None else Estimate(metrics[name], *metrics[f"{name}_interval"])


def run_train(task: FileTask, output_directory: Path) -> Metrics:
    """Train with the default options in the empty ``output_directory``, and evaluate the run's predictions.csv."""
    for index, (file, label) in enumerate(zip(task.labeled, task.labels)):
        _create_symlink(file, output_directory / "labeled" / f"{label:03}" / f"{index}{file.suffix}")
    for index, file in enumerate(task.pool):
        _create_symlink(file, output_directory / "pool" / f"{index}{file.suffix}")
    run_directory = output_directory / "run"
    config = Config(labeled=output_directory / "labeled", unlabeled=output_directory / "pool", out=run_directory)
    start_time = time.process_time()
    metrics = train(config)
    print(f"a pool of {len(task.pool)} took {time.process_time() - start_time:.0f} s of CPU time", file=sys.stderr)

    with (run_directory / "predictions.csv").open(encoding="utf-8") as table:
        rows = sorted(csv.DictReader(table), key=lambda row: int(Path(row["path"]).stem))
    predictions = Predictions(
        labels=np.array([int(row["label"]) for row in rows]),
        confidence=np.array([float(row["confidence"]) for row in rows]),
        scores=np.array([float(row["inlier_score"]) for row in rows]),
        threshold=metrics["threshold"],
        accuracy=_parse_estimate(metrics, "estimated_accuracy"),
        outlier_fraction=_parse_estimate(metrics, "estimated_outlier_share"),
        open_set_accuracy=_parse_estimate(metrics, "estimated_sorted_right"),
    )
    return compute_metrics(predictions, task.true_labels)


def run_score(task: FileTask) -> Metrics:
    labeled, pool = np.asarray(embed(task.labeled)), np.asarray(embed(task.pool))
    return compute_metrics(run_sdm_fast(labeled, task.labels, pool), task.true_labels)


def run_baseline(task: FileTask) -> Metrics:
    """Evaluate supervised fine-tuning with whichever of its inlier scores has the highest test AUROC."""
    all_predictions = run_labels_only(task.labeled, task.labels, task.pool[:BASELINE_POOL_SIZE], BASELINE_SETTINGS)
    candidates = [
        compute_metrics(predictions, task.true_labels[:BASELINE_POOL_SIZE]) for predictions in all_predictions
    ]
    return max(candidates, key=lambda candidate: candidate.auroc)


def run_methods(task: FileTask, includes_baseline: bool) -> dict[str, Metrics]:
    # `train` runs first, so that with a cold cache its time includes the backbone's forward passes.
    with tempfile.TemporaryDirectory() as directory:
        train_metrics = run_train(task, Path(directory))
    results = {SCORE: run_score(task), TRAIN: train_metrics}
    if includes_baseline:
        results[SUPERVISED] = run_baseline(task)
    return results


def average_metrics(metrics: list[Metrics]) -> Metrics:
    """Return the mean of each metric over the tasks for which it is defined."""
    return Metrics(*np.ma.masked_invalid(metrics).mean(0).filled(np.nan))


def format_accuracy_and_auroc(metrics: Metrics) -> str:
    return f"{100 * metrics.accuracy:.1f} / {100 * metrics.auroc:.1f}"


def format_comparison(results: dict[str, list[Metrics]], dataset_names: list[str]) -> str:
    """Format accuracy / AUROC for each dataset, and then the means of the secondary metrics, all in percent."""
    means = {method: average_metrics(metrics) for method, metrics in results.items()}
    lines = [
        ["", *dataset_names, "mean", "Error relative to `score`", *(METRIC_TITLES[name] for name in SECONDARY_METRICS)]
    ]
    lines.append(["---"] * len(lines[0]))
    for method, metrics in results.items():
        mean = means[method]
        pairs = [format_accuracy_and_auroc(row) for row in (*metrics, mean)]
        accuracy_ratio = (1 - mean.accuracy) / (1 - means[SCORE].accuracy)
        auroc_ratio = (1 - mean.auroc) / (1 - means[SCORE].auroc)
        secondary_cells = [f"{100 * getattr(mean, name):.1f}".replace("nan", "") for name in SECONDARY_METRICS]
        lines.append([method, *pairs, f"{accuracy_ratio:.2f} / {auroc_ratio:.2f}", *secondary_cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.photos.training", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="contains photos/ and cifar10/; fashion-mnist/ is written there"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=REPORT_SEEDS)
    parser.add_argument("--sets", nargs="+", choices=list(DATASET_DIRECTORIES), default=list(DATASET_DIRECTORIES))
    parser.add_argument("--regime", choices=list(TIDY_REGIMES), default="base")
    parser.add_argument("--classes", type=int, help="use only the first classes of each set")
    parser.add_argument(
        "--images-per-class", nargs="+", type=int, default=[MAX_IMAGES_PER_CLASS], help="one limit, or one for each set"
    )
    parser.add_argument("--supervised", action="store_true", help="also fine-tune on the labels alone, which is slow")
    options = parser.parse_args()
    if len(options.images_per_class) == 1:
        options.images_per_class *= len(options.sets)
    if len(options.images_per_class) != len(options.sets):
        parser.error(f"--images-per-class needs 1 or {len(options.sets)} values, not {len(options.images_per_class)}")
    return options


@log_to_stderr()
def main() -> None:
    options = parse_arguments()
    process.tune_for_speed()
    results: dict[str, list[Metrics]] = {}
    for name, images_per_class in zip(options.sets, options.images_per_class):
        dataset = select_subset(load_dataset(options.data_directory, name), options.classes, images_per_class)
        metrics_by_method: dict[str, list[Metrics]] = {}
        for seed in options.seeds:
            task = sample_file_task(dataset, TIDY_REGIMES[options.regime], seed)
            for method, metrics in run_methods(task, options.supervised).items():
                print(f"{name}, seed {seed}, {method}: {format_accuracy_and_auroc(metrics)}", file=sys.stderr)
                metrics_by_method.setdefault(method, []).append(metrics)
        for method, task_metrics in metrics_by_method.items():
            results.setdefault(method, []).append(average_metrics(task_metrics))
    print(format_comparison(results, options.sets))


if __name__ == "__main__":
    main()

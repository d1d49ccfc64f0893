"""Times every command and Python call on a small and a large input: `python -m bench.commands PHOTOS...`.

Each PHOTOS directory has one subdirectory per class. Together they need at least 3,000 images. A command's time
includes the start of its process, and is also given as a multiple of that of `python -c "import torch"`.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sdm_fast
from bench.result_table import ResultTable

POOL_SIZES = {"small": 30, "large": 3000}
LABELED_CLASS_COUNTS = {"small": 2, "large": 10}
LABELS_PER_CLASS = 5
RATIO_ROUND_COUNT = 3
PARTS = ("score", "predict", "train", "python")
IMPORT_TORCH = ("-c", "import torch")
# A few steps of a small network, so that the time is that of everything around the steps.
TRAINING_OPTIONS = {"arch": "small", "image_size": 32, "batch_size": 8, "steps": 10}


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def _get_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_call(call: Callable[[], object]) -> Timing:
    start = Timing(time.perf_counter(), _get_cpu_seconds())
    call()
    return Timing(time.perf_counter() - start.seconds, _get_cpu_seconds() - start.cpu_seconds)


def measure_python(arguments: Sequence[object]) -> Timing:
    """Time a new interpreter. Its output is shown only if it fails."""

    def run_python() -> None:
        process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)
        if process.returncode != 0:
            sys.exit(process.stderr.decode(errors="replace"))

    return measure_call(run_python)


def link_inputs(photo_directories: Sequence[Path], directory: Path, size: str) -> None:
    """Create ``labeled`` and ``pool`` in ``directory``. They hold links, since a new file is hashed each time."""
    files = [file.resolve() for photos in photo_directories for file in sorted(photos.glob("*/*"))]
    if len(files) < POOL_SIZES[size]:
        sys.exit(f"the directories hold {len(files)} files, but the {size} pool needs {POOL_SIZES[size]}")
    pool = files[: POOL_SIZES["large"]][:: POOL_SIZES["large"] // POOL_SIZES[size]]
    links = {directory / "pool" / f"{index:04}{file.suffix}": file for index, file in enumerate(pool)}
    for class_directory in list(dict.fromkeys(file.parent for file in pool))[: LABELED_CLASS_COUNTS[size]]:
        for file in sorted(class_directory.iterdir())[:LABELS_PER_CLASS]:
            links[directory / "labeled" / class_directory.name / file.name] = file
    for link, file in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)


class Benchmark:
    """Runs the parts on one input, each of which adds rows to ``table``."""

    def __init__(self, table: ResultTable, directory: Path, size: str, import_torch_seconds: float) -> None:
        self.table = table
        self.directory = directory
        self.size = size
        self.is_cache_cold = not Path(os.environ["SDM_FAST_CACHE"]).exists()
        self.import_torch_seconds = import_torch_seconds
        self.labeled = directory / "labeled"
        self.pool = directory / "pool"
        self.inputs = ("--labeled", self.labeled, "--unlabeled", self.pool)
        self.score = ("score", *self.inputs, "--output", directory / "scores.csv")
        self.model = directory / "model"

    def add_row(self, name: str, timing: Timing, ratio: float | None = None) -> None:
        row = {"workload": name, "file_count": POOL_SIZES[self.size], **timing._asdict(), "import_torch_ratio": ratio}
        self.table.add_row(row)

    def time_command(self, name: str, *arguments: object) -> None:
        timing = measure_python(("-m", "sdm_fast", *arguments))
        self.add_row(name, timing, timing.seconds / self.import_torch_seconds)

    def time_call(self, name: str, call: Callable[[], object]) -> None:
        self.add_row(name, measure_call(call))

    def time_cached_score(self) -> None:
        """Alternate with the baseline, so that a change in the machine's load affects both."""
        rounds = [
            (measure_python(IMPORT_TORCH), measure_python(("-m", "sdm_fast", *self.score)))
            for _ in range(RATIO_ROUND_COUNT if self.size == "large" else 1)
        ]
        baseline, ours = (Timing(*map(statistics.median, zip(*timings))) for timings in zip(*rounds))
        self.add_row("`score`, cached", ours, ours.seconds / baseline.seconds)

    def run_score(self) -> None:
        if self.is_cache_cold:
            self.time_command("`score`, first run", *self.score)
        else:
            measure_python(("-m", "sdm_fast", *self.score))
        self.time_cached_score()
        self.time_command("`sort`", "sort", self.directory / "scores.csv", self.directory / "sorted")
        self.time_command("`cache`", "cache")
        if self.size == "small":
            self.time_command("`--help`", "--help")
            self.time_command("`train --help`", "train", "--help")
            self.time_command("`info`", "info")

    def run_predict(self) -> None:
        self.time_command("`score --save`, cached", *self.score, "--save", self.model)
        self.time_command("`predict`, cached", "predict", self.model, self.pool, "--output", self.directory / "new.csv")
        if self.size == "small":
            self.time_command("`evaluate`, cached", "evaluate", self.model, "--test", self.labeled)

    def run_train(self) -> None:
        run = self.directory / "run"
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in TRAINING_OPTIONS.items()]
        self.time_command("`train --arch small`, 10 steps", "train", *self.inputs, *flags, "--out", run)
        if self.size == "small":
            self.time_command("`export` of that run", "export", run)

    def run_python(self) -> None:
        self.time_call("`embed`, cached", lambda: sdm_fast.embed(self.pool))
        labeled_files = sorted(self.labeled.glob("*/*"))
        features = np.concatenate([sdm_fast.embed(labeled_files), sdm_fast.embed(self.pool)])
        labels = [file.parent.name for file in labeled_files] + [None] * POOL_SIZES[self.size]
        self.time_call("`OpenSetClassifier.fit`", lambda: sdm_fast.OpenSetClassifier().fit(features, labels))
        if self.model.exists():
            self.time_call(
                "`Predictor(run).predict`, cached", lambda: sdm_fast.Predictor(self.model).predict(self.pool)
            )
        fit_directory = self.directory / "fit"
        self.time_call(
            '`fit(arch="small")`, 10 steps',
            lambda: sdm_fast.fit(self.labeled, self.pool, fit_directory, **TRAINING_OPTIONS),
        )
        if self.size == "small":
            pixels = np.zeros((480, 640, 3), np.uint8)
            self.time_call("`embed` of one array, first call", lambda: sdm_fast.embed(pixels))
            self.time_call("`embed` of one array, second call", lambda: sdm_fast.embed(pixels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", nargs="+", choices=POOL_SIZES, default=list(POOL_SIZES))
    parser.add_argument("--cache", type=Path, help="keeps the large pool's features, which take minutes to compute")
    options = parser.parse_args()
    table = ResultTable("commands")
    import_torch = measure_python(IMPORT_TORCH)
    table.add_row({"workload": '`python -c "import torch"`', **import_torch._asdict()})
    with tempfile.TemporaryDirectory() as root:
        for size in options.sizes:
            kept_cache = options.cache if size == "large" else None
            os.environ["SDM_FAST_CACHE"] = str(kept_cache or Path(root, size, "cache"))
            link_inputs(options.photos, Path(root, size), size)
            benchmark = Benchmark(table, Path(root, size), size, import_torch.seconds)
            for part in options.only:
                getattr(benchmark, f"run_{part}")()


if __name__ == "__main__":
    main()

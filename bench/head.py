"""Times the open-set head against one matrix product: `python -m bench.head [SAMPLE_COUNT]`."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from sdm_fast import process
from sdm_fast.openset import fit_open_set_head, predict_batches

DEFAULT_SAMPLE_COUNT = 200_000
FEATURE_DIM = 512
LABEL_COUNT = 1000
CLASS_COUNT = 10
KNOWN_CLASS_COUNT = 6
NOISE_STD = 2.0
PRODUCT_BATCH_SIZES = (1024, 4096)
REPEAT_COUNT = 7


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def main(sample_count: int) -> None:
    process.tune_for_speed()
    generator = np.random.default_rng(0)
    classes = generator.integers(CLASS_COUNT, size=sample_count)
    pool = NOISE_STD * generator.standard_normal((sample_count, FEATURE_DIM), np.float32)
    pool += generator.standard_normal((CLASS_COUNT, FEATURE_DIM), np.float32)[classes]
    labeled_indices = np.flatnonzero(classes < KNOWN_CLASS_COUNT)[:LABEL_COUNT]
    labeled = pool[labeled_indices]

    def multiply_pool(batch_size: int) -> None:
        out = torch.empty(batch_size, len(labeled))
        for batch in torch.from_numpy(pool).split(batch_size):
            torch.mm(batch, torch.from_numpy(labeled).T, out=out[: len(batch)])

    def fit_and_score() -> None:
        predict_batches(
            fit_open_set_head(labeled, classes[labeled_indices], pool, 0.95, torch.device("cpu")).head, pool
        )

    rounds = []
    for _ in range(REPEAT_COUNT):
        product_seconds = min(measure_seconds(lambda size=size: multiply_pool(size)) for size in PRODUCT_BATCH_SIZES)
        seconds = measure_seconds(fit_and_score)
        print(f"fit and score: {seconds:.2f} s; one product: {product_seconds:.2f} s; {seconds / product_seconds:.1f}x")
        rounds.append((seconds, seconds / product_seconds))
    median_seconds, median_ratio = map(statistics.median, zip(*rounds))
    print(f"median: {median_seconds:.2f} s; {median_ratio:.1f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_SAMPLE_COUNT)

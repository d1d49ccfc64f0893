"""Measures what the dispatcher bypass and the buffer pool gain on the CPU: `python -m bench.dispatch`.

Each op of bench/test_ops.py runs as implemented, through plain ``torch.library`` dispatch, and with ``torch.empty`` in
place of the buffer pool. The result is the median CPU time of one thread, over rounds that interleave the variants.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast import dsa_scores, mcr_loss
from sdm_fast.ops import buffer_pool, registration
from sdm_fast.ops.augment import augment

Call = Callable[[], object]

ROUND_COUNT = 25
MIN_ROUND_SECONDS = 0.01
VARIANTS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "sdm_fast": contextlib.nullcontext,
    # Every call goes through torch.ops and register_autograd while a tracer appears to be active.
    "plain torch.library": lambda: mock.patch.object(registration, "is_traced", lambda: True),
    "no buffer pool": lambda: mock.patch.object(buffer_pool, "MIN_POOLED_BYTES", float("inf")),
}


def generate_features(row_count: int, feature_dim: int) -> Tensor:
    """Returns non-negative features around ten class centers, which are the same in every call."""
    centers = torch.randn(10, feature_dim, generator=torch.Generator().manual_seed(0))
    return F.softplus(centers[torch.randint(10, (row_count,))] + torch.randn(row_count, feature_dim), beta=4)


def create_dsa_call(m: int, n: int, d: int) -> Call:
    """Returns the forward pass of DSA on M unlabeled and N labeled samples."""
    unlabeled = generate_features(m, d)
    labeled = generate_features(n, d)
    return lambda: dsa_scores(unlabeled, labeled)


def create_mcr_call(batch_size: int, d: int) -> Call:
    """Returns the forward and backward pass of MCR."""
    views = [generate_features(batch_size, d).requires_grad_() for _ in range(2)]
    return lambda: torch.autograd.grad(mcr_loss(*views), views)


def create_augment_call(batch_size: int, side: int) -> Call:
    """Returns the strong augmentation and normalization of square images."""
    images = torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8)
    return lambda: augment(images, strong=True, mean=[0.5] * 3, std=[0.25] * 3)


def measure_seconds(call: Call, call_count: int) -> float:
    """Returns the mean CPU time of ``call_count`` calls, after one warm-up call."""
    call()
    start = time.thread_time()
    for _ in range(call_count):
        call()
    return (time.thread_time() - start) / call_count


def measure_variants(call: Call) -> dict[str, float]:
    """Returns the median time per call of each variant, in seconds."""
    call_count = max(1, round(MIN_ROUND_SECONDS / measure_seconds(call, 3)))
    samples: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for _ in range(ROUND_COUNT):
        for name, enable_variant in VARIANTS.items():
            with enable_variant():
                samples[name].append(measure_seconds(call, call_count))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def main() -> None:
    """Prints a Markdown table of the time per call, with each variant's ratio to the implementation."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    calls = {
        "DSA 128 × 64 × 128": create_dsa_call(128, 64, 128),
        "DSA 4096 × 1024 × 128": create_dsa_call(4096, 1024, 128),
        **{f"MCR 128 × {d}": create_mcr_call(128, d) for d in (128, 512, 2048)},
        "augmentation 448 × 32": create_augment_call(448, 32),
        "augmentation 64 × 224": create_augment_call(64, 224),
    }
    print(f"| op | {' | '.join(VARIANTS)} |\n|{' --- |' * (1 + len(VARIANTS))}")
    for title, call in calls.items():
        medians = measure_variants(call)
        cells = [f"{seconds * 1e6:,.0f} µs ({seconds / medians['sdm_fast']:.2f}×)" for seconds in medians.values()]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Times the Triton solver's launch configuration against alternatives: `python -m bench.launch_settings`.

A row whose `speedup` is well above 1 is a better default for this GPU, and belongs in kernels/sinkhorn/config.py. Each
alternative costs a compilation, so the trials are in priority order and each row is saved immediately. The
tilings of the forward reductions are autotuned, so they have no trial.
"""

import argparse
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

# Without a GPU the kernels run in Triton's interpreter. This must be set before anything imports Triton.
if os.environ.get("BENCH_DEVICE") == "cpu" or not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from triton.runtime import OutOfResources

from bench.environment import DEVICE, TINY
from bench.op_baselines import compute_relative_error
from bench.op_comparisons import GPU_TOLERANCE, generate_features
from bench.result_table import ResultTable, Row
from bench.timing import time_interleaved
from sdm_fast import dsa_scores
from sdm_fast.kernels.sinkhorn import config as launch_config
from sdm_fast.kernels.sinkhorn.config import LaunchConfig

# Maximum relative L1 error against the default configuration's result. These are the tolerances of the GPU tests.
SCORES_TOLERANCE = GPU_TOLERANCE
GRADIENT_TOLERANCE = 1e-3
ROUND_COUNT = 3


class Workload(NamedTuple):
    m: int
    n: int
    d: int
    with_backward: bool = False


class Trial(NamedTuple):
    """A ``LaunchConfig`` field, a workload that it affects, and values to try. A dict overrides tile fields."""

    field_name: str
    workload: Workload
    alternatives: list[Any]


NARROW = Workload(16384, 16384, 128)
WIDE = Workload(16384, 16384, 512)
TRIALS = [
    Trial("min_cached_feature_dim", NARROW, [0]),
    Trial("min_cached_feature_dim", WIDE, [math.inf]),
    Trial("sync_interval", NARROW, [1, 12]),
    Trial("min_fp16_work", Workload(8192, 8192, 128), [math.inf]),
    Trial("min_fp16_work", Workload(4096, 4096, 128), [0]),
    Trial("bfgs_block_size", NARROW, [1024]),
    Trial(
        "gradient_tile", NARROW._replace(with_backward=True), [{"block_m": 64, "num_warps": 4, "programs_per_sm": 2}]
    ),
]
# With N = 1 the solver converges immediately. min_fp16_work=0 ensures that the kernels under test still run.
TINY_WORKLOAD = Workload(8, 1, 16)
TINY_OVERRIDES = {"min_fp16_work": 0}


def override_field(default_config: LaunchConfig, field_name: str, alternative: Any) -> LaunchConfig:
    """Returns ``default_config`` with the field ``field_name`` overridden by ``alternative``."""
    if isinstance(alternative, dict):
        alternative = getattr(default_config, field_name)._replace(**alternative)
    return default_config._replace(**{field_name: alternative})


@functools.cache
def get_inputs(workload: Workload) -> tuple[Tensor, Tensor]:
    x, y = generate_features(workload.m, workload.n, workload.d)
    return x.requires_grad_(workload.with_backward), y


def make_solver_call(workload: Workload, config: LaunchConfig) -> Callable[[], Tensor]:
    """Returns a function that runs ``workload`` with ``config``, and returns the scores or the gradient of x."""
    x, y = get_inputs(workload)

    def run_solver() -> Tensor:
        with mock.patch.object(launch_config, "get_launch_config", lambda device: config):
            scores = dsa_scores(x, y, backend="triton")
            return torch.autograd.grad(scores.square().sum(), x)[0] if workload.with_backward else scores

    return run_solver


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="smoke test at tiny sizes; also runs on a CPU")
    tiny = parser.parse_args().tiny or TINY
    if DEVICE.type != "cuda" and not tiny:
        parser.error("there is no GPU to time; --tiny runs in Triton's interpreter")

    default_config = launch_config.get_launch_config(DEVICE)
    if tiny:
        default_config = default_config._replace(**TINY_OVERRIDES)
    get_default_result = functools.cache(lambda workload: make_solver_call(workload, default_config)())
    table = ResultTable("launch-settings")
    for trial in TRIALS:
        workload = TINY_WORKLOAD._replace(with_backward=trial.workload.with_backward) if tiny else trial.workload
        for alternative in trial.alternatives[: 1 if tiny else None]:
            row: Row = {"setting": trial.field_name, "value": str(alternative), "workload": str(workload)}
            call = make_solver_call(workload, override_field(default_config, trial.field_name, alternative))
            try:
                row["error"] = compute_relative_error(call(), get_default_result(workload))
            except OutOfResources:
                table.add_row(row | {"outcome": "exceeds this GPU's resources"})
                continue
            if not tiny:
                seconds = time_interleaved(
                    {"default_seconds": make_solver_call(workload, default_config), "seconds": call}, ROUND_COUNT
                )
                row |= seconds | {"speedup": seconds["default_seconds"] / seconds["seconds"]}
            table.add_row(row)
            assert row["error"] <= (GRADIENT_TOLERANCE if workload.with_backward else SCORES_TOLERANCE), row


if __name__ == "__main__":
    main()

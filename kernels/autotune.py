"""Selects the fastest of several equivalent implementations by timing them on the user's GPU.

``triton.autotune`` times one launch with fixed buffers. Here a tiling also determines the split-K partition, and so the
grid and the shapes of the buffers, and a candidate may be a torch op. The timings are stored in Triton's disk cache.
"""

import functools
import hashlib
import json
import logging
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

logger = logging.getLogger(__name__)

# Runs a candidate, and returns a function that computes its result in a form that all candidates share.
Trial = Callable[[], Callable[[], Tensor]]

_FILE_NAME = "sdm_fast.autotune.json"
_CALLS_PER_REPLAY = 4
_REPLAY_COUNT = 5
_MIN_SPEEDUP = 1.02  # over the default; a smaller difference may be noise

_lock = threading.RLock()
_selections: dict[Hashable, int] = {}


def is_enabled(device: torch.device) -> bool:
    """Returns False in the interpreter, with SDM_FAST_AUTOTUNE=0, and if torch must be deterministic."""
    is_requested = os.environ.get("SDM_FAST_AUTOTUNE") != "0" and not torch.are_deterministic_algorithms_enabled()
    return is_requested and device.type == "cuda"


@functools.cache
def _get_source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _time_replays(call: Callable[[], object]) -> float:
    """Returns the GPU's milliseconds per call. A CUDA graph excludes the host's launch overhead."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(_CALLS_PER_REPLAY):
                call()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAY_COUNT + 1)]
        for event in events:
            graph.replay()
            event.record()
        stream.synchronize()
    return min(start.elapsed_time(end) for start, end in zip(events, events[1:])) / _CALLS_PER_REPLAY


def _time_candidates[Candidate](
    candidates: Sequence[Candidate], create_trial: Callable[[Candidate], Trial], tolerance: float
) -> list[float]:
    """Returns the milliseconds of each candidate; infinity if it cannot run, or disagrees with the first one."""
    default_trial = create_trial(candidates[0])
    expected = default_trial()().double()
    timings = [_time_replays(default_trial)]
    for candidate in candidates[1:]:
        try:
            trial = create_trial(candidate)
            error = float((trial()() - expected).abs().sum() / expected.abs().sum())
        except torch.OutOfMemoryError:
            raise
        except Exception as exception:  # Triton, ptxas and inductor each have their own types for a failed compilation.
            logger.debug("%s cannot run: %s", candidate, exception)
            error = math.inf
        timings.append(_time_replays(trial) if error <= tolerance else math.inf)
    return timings


def select_fastest[Candidate: Hashable](
    key: tuple[Hashable, ...],
    candidates: Sequence[Candidate],
    create_trial: Callable[[Candidate], Trial],
    device: torch.device,
    tolerance: float,
) -> Candidate:
    """Returns the fastest of ``candidates``. They are timed once for each GPU model and version of the kernels.

    Args:
        key: A name, followed by all that the timings depend on. Its ``repr`` must be the same in every process.
        candidates: The first is the default. It is used if tuning is disabled, and if no timings are stored and none
            can be taken: during graph capture, or after an error such as out-of-memory.
        create_trial: Allocates a candidate's buffers, and returns its call, which must be capturable.
        device: The device of the calls.
        tolerance: The largest relative L1 difference between a candidate's result and that of the default.
    """
    if len(candidates) == 1 or not is_enabled(device):
        return candidates[0]
    memory_key = device, key, tuple(candidates)
    if memory_key not in _selections:
        versions = torch.cuda.get_device_name(device), torch.__version__, triton.__version__, _get_source_digest()
        cache = get_cache_manager(hashlib.sha256(repr((versions, key, tuple(candidates))).encode()).hexdigest())
        with _lock, torch.cuda.device(device):
            if path := cache.get_file(_FILE_NAME):
                timings = json.loads(Path(path).read_bytes())["milliseconds"]
            elif torch.cuda.is_current_stream_capturing():
                return candidates[0]
            else:
                logger.info("tuning %s for this GPU; the result is cached", key[0])
                try:
                    timings = _time_candidates(candidates, create_trial, tolerance)
                except Exception as error:  # Tuning is optional, and needs more memory than the job itself.
                    logger.info("using the default for %s, because tuning failed: %r", key[0], error)
                    _selections[memory_key] = 0
                    return candidates[0]
                record = {"key": repr(key), "candidates": list(map(repr, candidates)), "milliseconds": timings}
                cache.put(json.dumps(record), _FILE_NAME, binary=False)
        fastest_index = timings.index(min(timings))
        _selections[memory_key] = fastest_index if timings[0] > _MIN_SPEEDUP * timings[fastest_index] else 0
    return candidates[_selections[memory_key]]

"""The GPU time of a call by kernel, from torch's profiler."""

import collections
import re

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from bench.environment import TINY
from bench.result_table import Row
from bench.timing import Call

_CALL_COUNT = 1 if TINY else 10
_LISTED_KERNEL_COUNT = 20
_MAX_NAME_LENGTH = 70
# The smoke test profiles the host's ops instead, because CUPTI crashes on the stub GPU.
_ACTIVITY, _DEVICE_TYPE = (ProfilerActivity.CPU, DeviceType.CPU) if TINY else (ProfilerActivity.CUDA, DeviceType.CUDA)


def shorten_kernel_name(name: str) -> str:
    """Return the function name of a demangled signature, without its namespaces and arguments."""
    function_name = re.split(r"[<(]", name.replace("(anonymous namespace)::", "").removeprefix("void "))[0]
    return function_name.rpartition("::")[2].strip()[:_MAX_NAME_LENGTH]


def profile_kernels(call: Call) -> list[Row]:
    """Return the launches and seconds per call of the slowest kernels, and then the totals of all others."""
    with profile(activities=[_ACTIVITY]) as profiler:
        for _ in range(_CALL_COUNT):
            call()
        torch.cuda.synchronize()
    durations = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == _DEVICE_TYPE:
            durations[shorten_kernel_name(event.name)].append(event.time_range.elapsed_us() * 1e-6)
    ranked = sorted(durations.items(), key=lambda item: sum(item[1]), reverse=True)
    if others := ranked[_LISTED_KERNEL_COUNT:]:
        other_seconds = [seconds for _, kernel_seconds in others for seconds in kernel_seconds]
        ranked[_LISTED_KERNEL_COUNT:] = [(f"{len(others)} others", other_seconds)]
    return [
        {"kernel": name, "launches": len(seconds) / _CALL_COUNT, "seconds": sum(seconds) / _CALL_COUNT}
        for name, seconds in ranked
    ]

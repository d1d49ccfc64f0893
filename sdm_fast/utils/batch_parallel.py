"""Run torch code on independent batches, with one CPU thread for each."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import threadpoolctl
import torch

from sdm_fast.utils.parallel import map_in_threads


@functools.cache
def _get_openmp_controller() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def _limit_to_one_thread() -> None:
    """Disable intra-op parallelism in the calling thread only; ``torch.set_num_threads`` would affect other threads."""
    torch.get_num_threads()  # Force torch's lazy per-thread initialization, which would otherwise reset the limit.
    _get_openmp_controller().limit(limits=1)


def map_batches[Batch, Result](
    function: Callable[[Batch], Result], batches: Iterable[Batch], device: torch.device
) -> Iterator[Result]:
    """Yield ``function(batch)`` for each of ``batches``. ``function`` must be thread-safe, and computes on ``device``.

    On a CPU, each of torch's threads processes whole batches. That is faster than intra-op parallelism, which has a
    barrier for each op and runs small ops on one thread. With fewer batches than threads, the calls are sequential.
    Gradient mode and autocast are thread-local, so ``function`` must set them itself.

    Example:
        >>> [int(total) for total in map_batches(torch.sum, torch.arange(4).split(2), torch.device("cpu"))]
        [1, 5]
    """
    remaining = iter(batches)
    thread_count = torch.get_num_threads()
    if device.type == "cpu" and thread_count > 1:
        first_batches = list(itertools.islice(remaining, thread_count))
        remaining = itertools.chain(first_batches, remaining)
        if len(first_batches) == thread_count:
            return map_in_threads(function, remaining, thread_count, _limit_to_one_thread)
    return map(function, remaining)

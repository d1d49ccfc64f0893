"""Map a function over items in a thread or process pool, with bounded prefetching and results in input order."""

import collections
import functools
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from sdm_fast.errors import InputError

_PREFETCH_FACTOR = 2  # pending tasks per CPU; bounds the memory of unconsumed results
_MIN_CHUNKS_PER_CPU = 8  # for load balancing
_MIN_ITEMS_FOR_PROCESSES = 512
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")  # In a container, this is the container's own cgroup.
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # of cgroup v2 and v1

_worker_function: Callable[[Any], Any]  # assigned only in worker processes


@functools.cache
def _read_cpu_quota(cgroup_directory: Path) -> int:
    """Return the CPU quota that ``docker --cpus`` or Kubernetes sets, rounded up, or 0 if there is none."""
    for names in _CPU_QUOTA_FILES:
        if (cgroup_directory / names[0]).exists():
            quota, period = " ".join((cgroup_directory / name).read_text("ascii") for name in names).split()
            return 0 if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
    return 0


def get_local_world_size() -> int:
    """Return the number of processes that torchrun has started on this machine, or 1."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask and quota. Under torchrun, local ranks divide them."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    available = min(available, _read_cpu_quota(_CGROUP_DIRECTORY) or available)
    return max(1, available // get_local_world_size())


def _iter_results[Item, Result](submit: Callable[[Item], Future[Result]], items: Iterable[Item]) -> Iterator[Result]:
    pending: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        pending.append(submit(item))
        if len(pending) > _PREFETCH_FACTOR * get_cpu_count():
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int | None = None,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Yield ``function(item)`` for each of ``items``, computed in a thread pool.

    Args:
        function: Called concurrently from several threads.
        items: Consumed lazily.
        thread_count: The pool size; ``get_cpu_count()`` by default.
        initializer: Called once in each thread.

    Example:
        >>> list(map_in_threads(abs, [-1, 2, -3]))
        [1, 2, 3]
    """
    with ThreadPoolExecutor(thread_count or get_cpu_count(), initializer=initializer) as executor:
        yield from _iter_results(lambda item: executor.submit(function, item), items)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _init_worker(function: Callable[[Any], Any]) -> None:
    """Set up a forked worker, which inherits ``function`` and its closure without pickling."""
    global _worker_function
    _worker_function = function
    if torch := sys.modules.get("torch"):  # `sort` does not import it.
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _call_worker_function(item: object) -> Any:
    return _worker_function(item)


def map_in_processes[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield ``function(item)`` from forked processes. On many small files, the GIL makes threads slower than these."""
    context = multiprocessing.get_context("fork")
    try:
        with ProcessPoolExecutor(get_cpu_count(), context, _init_worker, (function,)) as executor:
            yield from _iter_results(lambda item: executor.submit(_call_worker_function, item), items)
    except BrokenProcessPool:
        raise InputError(
            "a worker process died while reading images, possibly out of memory; run the same command to resume"
        ) from None


def get_chunk_size(item_count: int, max_chunk_size: int) -> int:
    """Return a chunk size of at most ``max_chunk_size`` that balances ``item_count`` items over the CPUs."""
    return max(1, min(max_chunk_size, item_count // (_MIN_CHUNKS_PER_CPU * get_cpu_count())))


def _can_fork() -> bool:
    """Return whether the caller is the main thread of a Linux process that may fork and has not chosen spawn.

    A background thread, such as a server's, would copy the locks that other threads hold.
    """
    return (
        sys.platform == "linux"
        and threading.current_thread() is threading.main_thread()
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
        and not multiprocessing.current_process().daemon
    )


def map_in_workers[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Iterable[Chunk], item_count: int
) -> Iterator[Result]:
    """Yield ``function(chunk)`` for each of ``chunks``, in processes if that is faster for ``item_count`` items.

    The calling thread consumes ``chunks`` lazily.
    """
    if _can_fork() and get_cpu_count() > 1 and item_count >= _MIN_ITEMS_FOR_PROCESSES:
        return map_in_processes(function, chunks)
    return map_in_threads(function, chunks)

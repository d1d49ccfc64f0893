"""A pool of processes that read image files, for a job on a GPU, which threads cannot keep busy under the GIL.

A worker is a new interpreter that imports neither torch nor the user's script. So it starts in a fraction of a second,
needs no ``fork``, and is safe in a script without a ``__main__`` guard, unlike a worker of ``multiprocessing``.
"""

import atexit
import contextlib
import logging
import mmap
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, cast

from PIL import Image, ImageFile

from sdm_fast.errors import InputError

SHARED_BUFFER_BYTES = 16 << 20  # for each worker
MIN_FILE_COUNT = 512  # Fewer files do not amortize the start of the workers.
_MAX_WORKER_COUNT = 48  # More would exceed the rate of one GPU, and of the process that feeds it.
_IDLE_TIMEOUT_SECONDS = 30  # The workers outlive a job for this long, because jobs come in series.
_SHM_DIRECTORY = "/dev/shm"
_MIN_FREE_SHM_BYTES = 2 * _MAX_WORKER_COUNT * SHARED_BUFFER_BYTES

# The parent process handles Ctrl-C. Its sys.path arrives first, because it may differ from a new interpreter's.
_WORKER_SCRIPT = f"""
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import serve_requests
serve_requests(sys.argv[1])
"""

_shared_buffer: mmap.mmap  # assigned only in worker processes


class _ProcessState(NamedTuple):
    """The process-wide settings that determine how a file is read."""

    working_directory: str
    max_image_pixels: int | None
    loads_truncated_images: bool

    @classmethod
    def capture(cls) -> Self:
        return cls(str(Path.cwd()), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)

    def apply(self) -> None:
        os.chdir(self.working_directory)
        Image.MAX_IMAGE_PIXELS = self.max_image_pixels
        ImageFile.LOAD_TRUNCATED_IMAGES = self.loads_truncated_images


def is_worthwhile(file_count: int) -> bool:
    """Return whether ``file_count`` files justify workers, and this process has an interpreter to start them with."""
    return file_count >= MIN_FILE_COUNT and bool(sys.executable) and not getattr(sys, "frozen", False)


def _open_memory_file() -> BinaryIO:
    """Open a file without a name. A container's /dev/shm may have only 64 MB, and exceeding it would raise SIGBUS."""
    if hasattr(os, "memfd_create"):  # Some builds of Python for Linux lack it.
        return os.fdopen(os.memfd_create("sdm_fast"), "r+b")
    is_usable = os.access(_SHM_DIRECTORY, os.W_OK) and shutil.disk_usage(_SHM_DIRECTORY).free >= _MIN_FREE_SHM_BYTES
    return cast(BinaryIO, tempfile.TemporaryFile(dir=_SHM_DIRECTORY if is_usable else None))


def _map_shared_buffer(handle: str) -> mmap.mmap:
    """Map the memory with a tag name on Windows, or a file descriptor elsewhere. It is freed with its last user."""
    if sys.platform == "win32":
        return mmap.mmap(-1, SHARED_BUFFER_BYTES, tagname=handle)
    return mmap.mmap(int(handle), SHARED_BUFFER_BYTES)


def get_shared_buffer() -> mmap.mmap:
    """In a worker, return the memory that the parent process sees as ``Worker.shared_buffer``."""
    return _shared_buffer


def serve_requests(buffer_handle: str) -> None:
    """Run a worker: answer each pickled call on standard input, until the parent process closes it or exits."""
    global _shared_buffer
    _shared_buffer = _map_shared_buffer(buffer_handle)
    logging.disable()  # The decoders log about corrupt files, which the caller reports itself.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # A library's output would corrupt the responses.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            state, function, arguments = pickle.load(sys.stdin.buffer)
            response: tuple[object, Exception | None]
            try:
                state.apply()
                response = function(*arguments), None
            except Exception as error:
                response = None, error
            pickle.dump(response, responses, pickle.HIGHEST_PROTOCOL)
            responses.flush()
    os._exit(0)  # A normal exit would flush `responses` into the broken pipe again.


class Worker:
    """One process, which runs one call at a time.

    Attributes:
        shared_buffer: ``SHARED_BUFFER_BYTES`` of memory that the process sees as ``get_shared_buffer()``.
    """

    def __init__(self) -> None:
        # PYTHONPATH is part of sys.path already. The workers occupy all cores, so each needs only one thread.
        environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            descriptors = []
            if sys.platform == "win32":
                handle = f"sdm_fast-{os.urandom(16).hex()}"
            else:
                file = stack.enter_context(_open_memory_file())
                file.truncate(SHARED_BUFFER_BYTES)
                descriptors.append(file.fileno())
                handle = str(file.fileno())
            self.shared_buffer = _map_shared_buffer(handle)
            command = [sys.executable, "-P", "-Wignore", f"-Xutf8={sys.flags.utf8_mode}", "-c", _WORKER_SCRIPT, handle]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, pass_fds=descriptors
            )
        self._send([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Reading the response reports the exit of the process.
            pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return ``function(*arguments)``, or raise its exception. The function's module must not import torch."""
        assert self._process.stdout
        self._send((_ProcessState.capture(), function, arguments))
        try:
            result, error = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._process.kill()
            raise InputError(
                f"a worker process died while reading images (exit status {self._process.wait()}), possibly out of "
                "memory; run the same command to resume"
            ) from None
        if error:
            raise error
        return result

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Kill the process, and close its pipes."""
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


class ReaderPool:
    """``worker_count`` workers, for as many threads. The constructor does not wait for them to start."""

    def __init__(self, worker_count: int) -> None:
        self.workers = [Worker() for _ in range(worker_count)]
        self.owner_pid = os.getpid()
        self._free_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.workers:
            self._free_workers.put(worker)

    @contextlib.contextmanager
    def acquire_worker(self) -> Generator[Worker]:
        """Reserve a worker for the calling thread."""
        worker = self._free_workers.get()
        try:
            yield worker
        finally:
            self._free_workers.put(worker)

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run ``Worker.call`` on a free worker."""
        with self.acquire_worker() as worker:
            return worker.call(function, *arguments)

    def stop(self) -> None:
        """Kill the workers, unless this process is a fork of the one that started them."""
        if self.owner_pid == os.getpid():
            for worker in self.workers:
                worker.stop()


_idle_pools: dict[ReaderPool, threading.Timer] = {}  # Whoever pops a pool owns it; `dict.pop` is atomic.


def _stop_if_idle(pool: ReaderPool) -> None:
    if timer := _idle_pools.pop(pool, None):
        timer.cancel()
        pool.stop()


@atexit.register
def stop_idle_pools() -> None:
    """Kill the workers that are waiting for another job."""
    for pool in list(_idle_pools):
        _stop_if_idle(pool)


def _take_idle_pool(worker_count: int) -> ReaderPool | None:
    for pool in list(_idle_pools):
        if timer := _idle_pools.pop(pool, None):
            timer.cancel()
            is_reusable = pool.owner_pid == os.getpid() and len(pool.workers) == worker_count
            if is_reusable and all(worker.is_alive() for worker in pool.workers):
                return pool
            pool.stop()
    return None


@contextlib.contextmanager
def acquire_pool(cpu_count: int) -> Generator[ReaderPool]:
    """Reserve a pool with a worker for each CPU. The pool of a recent job is reused, unless that job raised."""
    worker_count = min(cpu_count, _MAX_WORKER_COUNT)
    pool = _take_idle_pool(worker_count) or ReaderPool(worker_count)
    try:
        yield pool
    except BaseException:
        pool.stop()
        raise
    timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, _stop_if_idle, (pool,))
    timer.daemon = True
    _idle_pools[pool] = timer
    timer.start()

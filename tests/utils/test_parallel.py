"""Test the failure handling of the process pool."""

import os
import signal
import subprocess
import sys

import pytest

from sdm_fast import InputError
from sdm_fast.utils import parallel

SLEEPING_WORKERS_SCRIPT = """
import os, time
from sdm_fast.utils import parallel

parallel.get_cpu_count = lambda: 2
list(parallel.map_in_processes(lambda _: (print(os.getpid(), flush=True), time.sleep(600)), range(4)))
"""


def test_map_in_processes_raises_input_error_if_a_worker_dies():
    with pytest.raises(InputError, match="died"):
        list(parallel.map_in_processes(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(4)))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_map_in_processes_workers_exit_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", SLEEPING_WORKERS_SCRIPT], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        # The pipe reaches end of file only after every worker has exited.
        parent.communicate(timeout=30)
    assert parent.returncode == -signal.SIGKILL


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_map_in_workers_forks_only_from_main_thread_and_unless_spawn_is_chosen(monkeypatch):
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)

    def uses_this_process(_=None):
        return list(parallel.map_in_workers(lambda _: os.getpid(), [0], item_count=10**6)) == [os.getpid()]

    assert not uses_this_process()
    assert list(parallel.map_in_threads(uses_this_process, [0])) == [True]
    monkeypatch.setattr(parallel.multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert uses_this_process()

"""A Python executable that starts in milliseconds, with torch and timm already imported.

The executable is a proxy for a process that a server forks. It forwards its arguments, environment, working directory,
standard streams and signals, and exits with that process's status. So ``subprocess`` and torchrun can use it unchanged.
A test of imports, or of anything else that happens at start-up, needs ``sys.executable`` instead.
"""

import atexit
import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_DIRECTORY = Path(__file__).parent


def _stop_server(server, directory):
    server.communicate()
    shutil.rmtree(directory)


@functools.cache
def get_python():
    """Return the path of the executable. The first call starts the server, which exits with this process."""
    directory = Path(tempfile.mkdtemp())
    socket_path = str(directory / "socket")
    with socket.create_server(socket_path, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", _DIRECTORY / "server.py", str(listener.fileno())],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    atexit.register(_stop_server, server, directory)
    executable = directory / "python"
    proxy_command = shlex.join([sys.executable, "-I", "-S", str(_DIRECTORY / "proxy.py"), socket_path])
    executable.write_text(f'#!/bin/sh\nexec {proxy_command} "$@"\n')
    executable.chmod(0o700)
    return str(executable)


def get_real_pid(proxy_pid):
    """Return the id of the process that does the work of a running proxy."""
    return int(Path(get_python()).with_name(f"{proxy_pid}.pid").read_text())

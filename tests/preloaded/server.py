"""The server: it imports the slow libraries once, and then forks a supervisor and a process for each proxy."""

import atexit
import contextlib
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
import types
from pathlib import Path

PRELOADED_MODULES = ("torch", "torch.distributed.launcher.api", "timm", "sdm_fast.engine.training")


def accept_connection(listener):
    """Return a connection in each forked supervisor. The server itself exits when its standard input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the supervisors.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def forward_signals(connection, pid):
    with contextlib.suppress(OSError):
        while message := connection.recv(1):
            os.kill(pid, message[0])
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # The proxy has been killed.


def supervise_process(pid, connection):
    """Forward the proxy's signals to the process ``pid``, and its exit status to the proxy."""
    threading.Thread(target=forward_signals, args=(connection, pid)).start()
    try:
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def run_arguments(arguments):
    """Interpret ``[-u] -m MODULE ...`` or ``[-u] -c CODE ...`` as Python does."""
    if arguments[0] == "-u" or os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(write_through=True)
    mode, target, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    sys.argv = [mode, *rest]
    sys.path.insert(0, str(Path.cwd()))
    if mode == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        assert mode == "-c", arguments
        sys.modules["__main__"] = main_module = types.ModuleType("__main__")
        exec(target, vars(main_module))


def exit_quickly(status):
    """Exit like ``sys.exit(status)``, but without the second that it takes to destroy the modules."""
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    directory = Path(listener.getsockname()).parent
    gc.disable()
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()

    connection = accept_connection(listener)
    _, stream_fds, _, _ = socket.recv_fds(connection, 1, 3)
    request_size = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
    request = connection.recv(request_size, socket.MSG_WAITALL)
    arguments, environment, working_directory, proxy_pid = marshal.loads(request)
    pid = os.fork()
    for standard_fd, stream_fd in enumerate(stream_fds):
        if pid == 0:
            os.dup2(stream_fd, standard_fd)
        os.close(stream_fd)
    if pid != 0:
        supervise_process(pid, connection)

    connection.close()
    (directory / f"{proxy_pid}.pid").write_text(str(os.getpid()))
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].default_generator.seed()
    status = 0
    try:
        run_arguments(arguments)
    except SystemExit as system_exit:
        status = system_exit.code or 0
    except BaseException as error:
        traceback.print_exception(error)
        status = 1
    exit_quickly(status)


if __name__ == "__main__":
    main()

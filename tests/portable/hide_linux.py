"""Hide from sdm_fast what Windows lacks. A .pth file imports this in each process of the wheel's environment.

Only the package's own imports are restricted, because its dependencies are Linux builds.
"""

import builtins
import contextlib
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from pathlib import Path

HIDDEN_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
HIDDEN_ATTRIBUTES = {
    "mmap": r"MADV_.*|MAP_.*|PROT_.*",
    "os": r"fork.*|register_at_fork|p(read|write)v?|(read|write)v|sched_.*|posix_.*"
    r"|(get|set)(e?[ug]id|pgid|sid|priority)"
    r"|[fl]?chown|killpg|nice|uname|f?statvfs|sysconf|f?pathconf|fdatasync|sync|sendfile|copy_file_range|mkfifo|pipe2"
    r"|memfd_create|eventfd|pidfd_open|.*xattr|getloadavg|lockf|wait[34]|WNOHANG"
    r"|O_(NOFOLLOW|DIRECTORY|NONBLOCK|CLOEXEC|TMPFILE|NOATIME|PATH|DIRECT|D?SYNC)",
    "signal": r"SIG(PIPE|KILL|HUP|QUIT|USR[12]|ALRM|CHLD|STOP|CONT|WINCH)|alarm|pause|setitimer|pthread_.*",
    "socket": r"AF_UNIX|SO_REUSEPORT|send_fds|recv_fds",
}
# These libraries delete their own open files only where that is possible.
PORTABLE_LIBRARIES = ("filelock", "tempfile")

_import_module = builtins.__import__


class RestrictedModule:
    """A view of a module without its Linux-only attributes."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if self._module is sys:
            return "win32" if name == "platform" else getattr(sys, name)
        if re.fullmatch(HIDDEN_ATTRIBUTES[self._module.__name__], name):
            raise AttributeError(f"{self._module.__name__}.{name} does not exist on Windows")
        return getattr(self._module, name)


def import_restricted(name, globals=None, locals=None, fromlist=(), level=0):
    is_package_code = str((globals or {}).get("__name__")).startswith("sdm_fast")
    if is_package_code and name in HIDDEN_MODULES:
        raise ModuleNotFoundError(f"{name} does not exist on Windows", name=name)
    module = _import_module(name, globals, locals, fromlist, level)
    return RestrictedModule(module) if is_package_code and name in (*HIDDEN_ATTRIBUTES, "sys") else module


def is_called_by_package():
    """Return whether the audited call comes from sdm_fast, directly or through the standard library."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in PORTABLE_LIBRARIES or package not in sys.stdlib_module_names:
            return package == "sdm_fast"
    return False


def list_open_files():
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines()}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.add(str(link.readlink()))
    return paths


def exit_with_violation(description):
    """Exit instead of raising an exception, which the package might handle."""
    print(f"not portable: {description}", *traceback.format_stack(), sep="\n", file=sys.stderr, flush=True)
    os._exit(1)


def check_event(event, arguments):
    if event == "os.fork":
        exit_with_violation("fork")
    elif event == "open" and str(arguments[0]).startswith("/proc/") and is_called_by_package():
        exit_with_violation(f"reading {arguments[0]}")
    elif event in ("os.rename", "os.remove") and is_called_by_package():
        paths = arguments[:2] if event == "os.rename" else arguments[:1]
        for path in list_open_files().intersection(map(os.path.realpath, paths)):
            exit_with_violation(f"{event} of the open file {path}")


def install():
    builtins.__import__ = import_restricted
    sys.addaudithook(check_event)
    multiprocessing.set_start_method("spawn", force=True)
    warnings.filterwarnings("ignore", category=EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="sdm_fast")
    sys.modules.update(dict.fromkeys(os.environ["HIDDEN_PACKAGES"].split()))

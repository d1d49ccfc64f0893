"""What the commands share: flag parsing, logging setup, and one-line messages for user errors."""

import contextlib
import signal
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import tyro

from sdm_fast import process
from sdm_fast.cli.input_paths import check_input_paths
from sdm_fast.errors import InputError
from sdm_fast.utils.logging import log_to_stderr

if TYPE_CHECKING:
    from sdm_fast.utils.distributed import DistributedContext

USAGE_ERROR = 2  # the exit status for a user error
_SIGNAL_EXIT_BASE = 128  # A shell reports termination by signal n as status 128 + n.
_SIGPIPE = 13  # `signal` has no SIGPIPE on Windows.
_MAX_MESSAGE_LENGTH = 1600  # 20 lines of 80 columns


def parse_flags[Options](options_type: type[Options], command: str, arguments: list[str] | None) -> Options:
    """Parse the flags that the dataclass ``options_type`` declares. ``arguments`` defaults to ``sys.argv[1:]``."""
    markers = tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes
    return tyro.cli(options_type, prog=f"sdm-fast {command}", args=arguments, config=markers)


def parse_options[Options](options_type: type[Options], command: str, arguments: list[str] | None) -> Options:
    """Apply ``parse_flags``, and raise ``InputError`` if an input path does not exist."""
    options = parse_flags(options_type, command, arguments)
    check_input_paths(options)
    return options


def _report_error(message: str) -> SystemExit:
    line = " ".join(message.split())
    if len(line) > _MAX_MESSAGE_LENGTH:  # The start names the input, and the end has the cause or the fix.
        line = f"{line[: _MAX_MESSAGE_LENGTH // 2]} ... {line[-_MAX_MESSAGE_LENGTH // 2 :]}"
    print(f"error: {line}", file=sys.stderr)
    return SystemExit(USAGE_ERROR)


@contextlib.contextmanager
def handle_user_errors() -> Generator[None]:
    """Exit with a one-line message on an ``InputError`` or an ``OSError``. Other exceptions keep their traceback."""
    try:
        yield
    except InputError as error:
        raise _report_error(str(error)) from None
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        raise SystemExit(_SIGNAL_EXIT_BASE + _SIGPIPE) from None
    except OSError as error:
        if error.errno is None:
            raise
        raise _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(_SIGNAL_EXIT_BASE + signal.SIGINT) from None


@contextlib.contextmanager
def run_as_command() -> Generator[None]:
    """Decorate a command's ``main``: log to standard error, and handle user errors."""
    with handle_user_errors(), log_to_stderr():
        yield


@contextlib.contextmanager
def exit_on_sigterm() -> Generator[None]:
    """Convert SIGTERM to ``SystemExit``, so that locks are released and temporary files are removed."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNAL_EXIT_BASE + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def configure_process() -> None:
    """Apply the process-wide settings of the commands that run a network."""
    process.configure_pillow()
    process.tune_for_speed()


@contextlib.contextmanager
def run_distributed_job(device: str) -> Generator["DistributedContext"]:
    """Join the process group that torchrun started, if any. Only rank 0 logs, and evicts expired cache entries."""
    from sdm_fast.data.cache.eviction import evict_expired_daily
    from sdm_fast.utils.distributed import init_distributed

    configure_process()
    with exit_on_sigterm(), init_distributed(device) as distributed, log_to_stderr(distributed.is_main_process):
        yield distributed
        if distributed.is_main_process:
            evict_expired_daily()

"""``sdm-fast review``: label and sort a pool in the browser."""

import contextlib
import logging
import os
import sys
import threading
import time
import webbrowser
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from sdm_fast import process
from sdm_fast.cli.common import configure_process, exit_on_sigterm, parse_options, run_as_command
from sdm_fast.config import reuse_option
from sdm_fast.config.options import DEFAULT_BACKBONE, DeviceName, Precision
from sdm_fast.utils.logging import log_to_stderr

if TYPE_CHECKING:
    from sdm_fast.review.server.runner import ReviewServer
    from sdm_fast.review.session import ReviewSession

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.1
_STOP_TIMEOUT_SECONDS = 0.5


@dataclass(frozen=True)
class Options:
    """Label a pool in the browser, starting from no labels, and sort it into directories. Ctrl-C stops the server.

    Example: sdm-fast review unsorted/
    """

    pool: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="POOL")]
    """A directory, which is searched recursively, a zip or tar archive, or a Parquet file with images."""
    labeled: tuple[Path, ...] = ()
    """Initial labels, which are copied into the project: directories or archives with one subdirectory per class, and
    tables of paths and labels. Later sources override earlier ones."""
    project: Path | None = None
    """The directory of labels.csv. The default is POOL.review, beside the pool."""
    model: Path | None = None
    """A saved model or a run to start from. It supplies the backbone and the initial classes."""
    port: int = 0
    """The port on 127.0.0.1. 0 selects a free one."""
    browser: bool = True
    """Open the page in the default browser."""
    path_column: str | None = reuse_option("path_column", None)
    label_column: str | None = reuse_option("label_column", None)
    arch: str | None = reuse_option(
        "arch", None, help=f"The pretrained backbone: {DEFAULT_BACKBONE} (the default), siglip2 or timm/<name>."
    )
    weights: Path | None = reuse_option("weights", None)
    image_size: int | None = reuse_option(
        "image_size", None, help="The height and width of the backbone's input. The default depends on the backbone."
    )
    bit_depth: int | None = reuse_option("bit_depth", None)
    device: DeviceName = reuse_option("device", "auto")
    precision: Precision = reuse_option(
        "precision", "auto", help="The backbone's precision. auto is the fastest that the device supports."
    )


@contextlib.contextmanager
def _log_without_progress_bars() -> Generator[None]:
    """The page shows the overall progress. A bar in the terminal would restart with every batch."""
    with log_to_stderr(enabled=False):  # It restores the handlers on exit.
        logging.getLogger("sdm_fast").addHandler(logging.StreamHandler())
        yield


def _open_browser(url: str) -> None:
    """Without a display, `webbrowser` would start a text browser in this terminal."""
    has_display = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if has_display or sys.platform in ("darwin", "win32"):
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


def _serve_until_stopped(session: "ReviewSession", server: "ReviewServer") -> None:
    """Block until a signal arrives. Raise the loader's error if it has produced no features."""
    assert session.worker
    is_configured = False
    while server.is_serving():
        if session.worker.loading_error and session.workspace.get_feature_set() is None:
            raise session.worker.loading_error
        if session.workspace.learner and not is_configured:  # Two threads must not import torch at the same time.
            configure_process()
            is_configured = True
        time.sleep(_POLL_INTERVAL_SECONDS)


def _exit_if_busy(session: "ReviewSession") -> None:
    """End the process at once if a thread is inside torch, where the interpreter's shutdown would abort it."""
    assert session.worker
    if not session.worker.stop_threads(_STOP_TIMEOUT_SECONDS):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # Labels and cached features are written atomically, so nothing is lost.


@run_as_command()
def main(arguments: list[str] | None = None) -> None:
    """Run the command with ``arguments``, by default ``sys.argv[1:]``."""
    options = parse_options(Options, "review", arguments)
    from sdm_fast.review.server.runner import ReviewServer, open_listener
    from sdm_fast.review.session import ReviewSession

    process.configure_pillow()
    server_options = ("pool", "labeled", "project", "port", "browser")
    session_options = {name: value for name, value in vars(options).items() if name not in server_options}
    with open_listener(options.port) as listener, exit_on_sigterm():
        session = ReviewSession(options.pool, options.labeled, options.project, **session_options, background=True)
        server = ReviewServer(session, listener)
        logger.info("labels are saved in %s; press Ctrl-C to stop", session.workspace.project.labels_path)
        print(server.url, flush=True)
        if options.browser:
            _open_browser(server.url)
        try:
            with _log_without_progress_bars():
                _serve_until_stopped(session, server)
        except (KeyboardInterrupt, SystemExit):
            server.stop_serving()
            _exit_if_busy(session)
        finally:
            server.stop_serving()
            session.close()

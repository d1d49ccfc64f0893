"""Run the review server in a thread, on the loopback address."""

import secrets
import socket
import threading

import uvicorn

from sdm_fast.errors import InputError
from sdm_fast.review.server.app import create_app
from sdm_fast.review.session import ReviewSession

_HOST = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS = 2


def open_listener(port: int) -> socket.socket:
    """Listen on ``port`` of the loopback address, or on a free port for 0."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on --port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgment of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class ReviewServer:
    """Serves ``session`` on ``listener`` from a daemon thread, until ``stop_serving``.

    Attributes:
        url: the address of the page, which contains the random token.
    """

    def __init__(self, session: ReviewSession, listener: socket.socket) -> None:
        token = secrets.token_urlsafe(24)
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}/{token}/"
        config = uvicorn.Config(
            create_app(session, token),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="review-server", daemon=True)
        self._thread.start()

    def is_serving(self) -> bool:
        return self._thread.is_alive()

    def stop_serving(self) -> None:
        self._server.should_exit = True
        self._thread.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)

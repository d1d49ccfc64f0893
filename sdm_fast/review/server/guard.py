"""Reject every request that lacks the token, or that comes from another origin or host name."""

import hmac
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdm_fast.report.page import BASE_POLICY

# Any port is accepted, because `ssh -L` may forward another one. The host name is what defeats DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
_SOURCES = "script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_SECURITY_HEADERS = {
    "Content-Security-Policy": f"{BASE_POLICY}; {_SOURCES}",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # The URL contains the token.
    "X-Content-Type-Options": "nosniff",
}


class RequestGuard:
    """ASGI middleware that passes on only the requests whose path starts with ``/<token>/``.

    The token is in the path and not in a cookie, because a browser sends a cookie to every port of a host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    def _is_allowed(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        first_segment = scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        # A link from another page, such as a notebook, may open the page. Its opener cannot read the response.
        is_navigation = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        return (
            hmac.compare_digest(first_segment, self._token)
            and _LOOPBACK_HOST.fullmatch(host) is not None
            and headers.get("origin", f"http://{host}") == f"http://{host}"
            and (is_navigation or headers.get("sec-fetch-site", "none") in ("same-origin", "none"))
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        app = self._app if self._is_allowed(scope) else Response(status_code=403)
        await app(scope, receive, send_with_headers)

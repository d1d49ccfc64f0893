"""The routes of the review server. All are below ``/<token>/``."""

import inspect
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from sdm_fast.errors import InputError
from sdm_fast.report.page import ASSET_DIRECTORY, render_server_page
from sdm_fast.review.server.api import Api
from sdm_fast.review.server.browsing import ViewExpiredError
from sdm_fast.review.server.guard import RequestGuard
from sdm_fast.review.server.images import ImageEncoder
from sdm_fast.review.session import ReviewSession
from sdm_fast.utils.serialization import parse_json

# `mimetypes` reads the Windows registry, where .js is often text/plain, which a browser rejects for a module.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_IMAGE_HEADERS = {"Cache-Control": "private, max-age=3600"}  # Each server has its own token, and so its own URLs.


def _create_json_response(content: object, status_code: int = 200) -> Response:
    """Encode as ASCII, which also represents the file names that are not valid UTF-8."""
    return Response(json.dumps(content, separators=(",", ":")), status_code, media_type="application/json")


def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ViewExpiredError):
        return _create_json_response({"error": "the view has expired"}, 410)
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
        return _create_json_response({"error": message}, 507)
    return _create_json_response({"error": str(error)}, 400)


def _create_api_route(name: str, method: Callable[[Any], object]) -> Route:
    (parameter,) = inspect.signature(method).parameters.values()

    def call_method(body: bytes) -> Response:
        return _create_json_response(method(parse_json(parameter.annotation, body, Path("the request"))))

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(call_method, await request.body())

    return Route(f"/api/{name}", handle_request, methods=["POST"])


def create_app(session: ReviewSession, token: str) -> ASGIApp:
    """Return the ASGI application that serves ``session`` to the holders of ``token``."""
    catalog = session.workspace.catalog
    encoder = ImageEncoder(session.workspace)
    if catalog.is_sequential():
        threading.Thread(target=encoder.prefetch_thumbnails, name="review-thumbnails", daemon=True).start()
    assets = {path.name: path for path in ASSET_DIRECTORY.iterdir() if path.suffix in _MEDIA_TYPES}

    def get_page(_: Request) -> Response:
        return HTMLResponse(render_server_page(session.workspace.pool.name))

    async def get_asset(request: Request) -> Response:
        path = assets.get(request.path_params["name"])
        if path is None:
            raise HTTPException(404)
        return Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix])

    def get_index(request: Request) -> int:
        if request.path_params["index"] >= len(catalog):
            raise HTTPException(404)
        return request.path_params["index"]

    def get_thumbnail(request: Request) -> Response:
        return Response(encoder.get_thumbnail(get_index(request)), headers=_IMAGE_HEADERS, media_type="image/jpeg")

    def get_original(request: Request) -> Response:
        content, media_type = encoder.get_original(get_index(request))
        return Response(content, headers=_IMAGE_HEADERS, media_type=media_type)

    methods = [item for item in inspect.getmembers(Api(session), inspect.ismethod) if not item[0].startswith("_")]
    routes = [
        Route("/", get_page),
        Route("/static/{name}", get_asset),
        Route("/thumbnails/{index:int}", get_thumbnail),
        Route("/originals/{index:int}", get_original),
        *(_create_api_route(name, method) for name, method in methods),
    ]
    handlers: Any = dict.fromkeys((InputError, OSError, ViewExpiredError), _handle_error)
    return RequestGuard(Starlette(routes=[Mount(f"/{token}", routes=routes)], exception_handlers=handlers), token)

"""What the dashboard's routes share, those that higher layers add too.

An entry point of the group `peerloom.dashboard` is a function of the trainer and a nursery, which returns routes.
Paths under /api/ need the token. A route whose name is "page:Title" gets a link.
"""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.http.api.guard import problem

T = TypeVar("T")

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


def api_route(path: str, handler: Callable[[Request], Awaitable[object]], methods: Sequence[str] = ("GET",)) -> Route:
    """The handler's result is sent as JSON, and its PeerloomError as a message. The browser stores neither."""

    async def respond(request: Request) -> Response:
        try:
            response = Response(msgspec.json.encode(await handler(request)), media_type="application/json")
        except (PeerloomError, msgspec.DecodeError) as error:
            response = problem(400, "refused", request.app.state.home.complete_commands(str(error)))
        response.headers["cache-control"] = "no-store"
        return response

    return Route(f"/api{path}", respond, methods=list(methods))


def parameters(request: Request, kind: type[T]) -> T:
    return msgspec.convert(dict(request.query_params), kind, strict=False)


def reading_route(
    path: str, kind: type[T], read: Callable[[T], object], offload: Callable[..., Awaitable[object]]
) -> Route:
    """`read` takes the URL's parameters and may block. It runs for one request at a time, however many pages ask."""
    turn = trio.Lock()

    async def handle(request: Request) -> object:
        async with turn:
            return await offload(read, parameters(request, kind))

    return api_route(path, handle)


def file_route(path: str, file: Path, name: str | None = None) -> Route:
    """Serve one file of the package. A page may load nothing from elsewhere, and run no inline script."""

    async def respond(request: Request) -> Response:
        return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=_TYPES[file.suffix])

    return Route(path, respond, name=name)

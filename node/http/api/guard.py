"""Authentication and size limits for the HTTP servers on loopback.

Any program on the machine can connect, and any web page can make the player's browser do so. The token stops
both. The Host check stops a page that rebinds its own name to loopback, and the Origin check stops the rest,
also on paths that need no token.
"""

import hmac
from collections.abc import Callable, Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
BODY_BYTES_MAX = 2**24

_SAFE_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cross-origin-resource-policy", b"same-origin")]


def problem(status: int, error: str, message: str, **more: object) -> Response:
    """Every failure has this shape: a word for programs, and a sentence for people."""
    return JSONResponse({"error": error, "message": message.encode(errors="replace").decode(), **more}, status)


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    token: str
    own_pages: bool = False  # Whether pages that this server has served may call it.
    is_open: Callable[[str], bool] = lambda path: False  # The paths that anyone on the machine may GET.
    hosts: Collection[str] | None = LOOPBACK_NAMES  # None takes any name.
    body_bytes_max: int = BODY_BYTES_MAX

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SAFE_HEADERS]
            await send(message)

        body = self._refusal(scope) or await self._body(receive)
        if isinstance(body, Response):
            body.headers["connection"] = "close"  # The request's body may be unread.
            await body(scope, receive, send_safely)
        elif body is not None:
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self.app(scope, replay, send_safely)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if self.hosts is not None and name not in self.hosts:
            return problem(403, "wrong_host", f"the Host header must be one of {', '.join(self.hosts)}")
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if self.own_pages:
            opened = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"  # By following a link.
            foreign = origin not in (None, f"http://{host}") or not (opened or site in (None, "none", "same-origin"))
        else:
            foreign = origin is not None or site is not None
        if foreign:
            return problem(403, "browser", "web pages may not call this server")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        trusted = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.token.encode())
        if not trusted and not (scope["method"] in ("GET", "HEAD") and self.is_open(scope["path"])):
            refusal = problem(401, "unauthorized", "send this daemon's token as 'Authorization: Bearer TOKEN'")
            refusal.headers["www-authenticate"] = "Bearer"
            return refusal
        length = headers.get("content-length", "")
        return self._too_large() if length.isdecimal() and int(length[:20]) > self.body_bytes_max else None

    async def _body(self, receive: Receive) -> bytes | Response | None:
        """None if the client left before it had sent all."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self.body_bytes_max:
                return self._too_large()
            if not message.get("more_body"):
                return bytes(body)
        return None

    def _too_large(self) -> Response:
        return problem(413, "too_large", f"a request may have {self.body_bytes_max:,} bytes; send smaller batches")

"""Hypercorn, one connection at a time, so that no request can stop the daemon or disturb another.

Hypercorn's own `serve` lets an error in one connection escape, and waits at shutdown for a client that does not
read. Here each connection's errors end with it, and its socket is closed when the server is cancelled.
Hypercorn also keeps a connection that its client has closed until the idle timeout. Here it ends at once.
"""

import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.tasks import background
from peerloom.node.http.api.guard import Guard

log = logging.getLogger(__name__)

CONNECTIONS_MAX = 256
_IDLE_S = 60.0


class _WatchedStream:
    """A connection's stream, which says when its client has gone."""

    def __init__(self, stream: trio.SocketStream, on_end: Callable[[], Awaitable[None]]) -> None:
        self._stream, self._on_end = stream, on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def receive_some(self, max_bytes: int) -> bytes | bytearray:
        try:
            data = await self._stream.receive_some(max_bytes)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            await self._on_end()
            raise
        if not data:
            await self._on_end()
        return data


class LocalServer:
    """It listens from the moment that it is made, so that `url` can be handed out before `run` starts."""

    def __init__(self, guard: Guard, port: int = 0, host: str = "127.0.0.1") -> None:
        """Port 0 takes any free one."""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen for HTTP on {host} port {port}: {error}") from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        self._app = ASGIWrapper(cast(Any, guard))
        self._config = Config()
        self._config.keep_alive_timeout = _IDLE_S
        self._config.keep_alive_max_requests = 2**62
        self._config.include_server_header = False
        self._config.errorlog = log
        self._connections = 0

    async def run(self) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._socket))
        await trio.serve_listeners(self._serve, [listener])

    def close(self) -> None:
        self._socket.close()

    async def _serve(self, stream: trio.SocketStream) -> None:
        if self._connections >= CONNECTIONS_MAX:
            return

        async def close_when_cancelled() -> None:
            with stream.socket:
                await trio.sleep_forever()

        self._connections += 1
        try:
            async with background() as nursery:
                nursery.start_soon(close_when_cancelled)
                context = WorkerContext(None)
                watched = _WatchedStream(stream, context.terminated.set)  # Which ends the wait for a next request.
                await TCPServer(self._app, self._config, context, ConnectionState({}), cast(Any, watched))
        except Exception as error:
            log.info("an HTTP connection failed: %s", type(error).__name__)
        finally:
            self._connections -= 1

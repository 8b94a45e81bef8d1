"""Serves a daemon's dashboard on loopback, and its metrics and health there and wherever the operator says."""

import contextlib
import logging
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import trio
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.home import Home
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.process import Node, full_status
from peerloom.node.edge.role import Edge
from peerloom.node.http.api.guard import Guard, problem
from peerloom.node.http.api.server import LocalServer
from peerloom.node.http.dashboard.access import write_access
from peerloom.node.http.dashboard.health import problems
from peerloom.node.http.dashboard.metrics import metrics_registry
from peerloom.node.http.dashboard.overview import Overview
from peerloom.node.http.dashboard.web import api_route, file_route

log = logging.getLogger(__name__)

_STATIC = Path(__file__).with_name("static")


def _monitoring_routes(status: Callable[[], dict[str, Any]]) -> list[Route]:
    registry = metrics_registry(status)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def alive(request: Request) -> Response:
        return JSONResponse({"alive": True})

    async def ready(request: Request) -> Response:
        serious = [problem.text for problem in problems(status()) if problem.serious]
        return JSONResponse({"ready": not serious, "problems": serious}, 503 if serious else 200)

    return [Route("/metrics", metrics), Route("/healthz", alive), Route("/readyz", ready)]


def _drain_route(edge: Edge, stop: Callable[[], None]) -> Route:
    async def leave() -> None:
        log.info("stopping, since the other edges hold all that this one did")
        stop()

    async def drain(request: Request) -> Response:
        try:
            return JSONResponse({"shards": await edge.edge_vault.drain()}, background=BackgroundTask(leave))
        except PeerloomError as error:
            return problem(503, "not_drained", str(error))

    return Route("/api/drain", drain, methods=["POST"])


async def serve_dashboard(
    home: Home,
    role: str,
    node: Node,
    edge: Edge | None,
    port: int,
    metrics_address: str | None,
    stop: Callable[[], None],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    def status() -> dict[str, Any]:
        return full_status(role, node)

    async def overview(request: Request) -> object:
        pages = {route.name.removeprefix("page:"): route.path for route in routes if route.name.startswith("page:")}
        return await watcher.document() | {"pages": pages}

    token = node.peer.seams.rng.randbytes(16).hex()  # New each time, like the games' API's.
    watcher = Overview(home.path, lambda: node.peer, status)
    monitoring = _monitoring_routes(status)
    routes = [*monitoring, api_route("/overview", overview), file_route("/", _STATIC / "index.html")]
    routes += [file_route(f"/static/{file.name}", file) for file in _STATIC.iterdir()]
    if edge is not None:
        routes.append(_drain_route(edge, stop))
    with contextlib.ExitStack() as stack:
        async with trio.open_nursery() as nursery:

            def serve(guard: Guard, port: int, host: str = "127.0.0.1") -> str:
                server = stack.enter_context(contextlib.closing(LocalServer(guard, port, host)))
                nursery.start_soon(server.run)
                return server.url

            for point in entry_points(group="peerloom.dashboard") if role == "trainer" else ():
                routes += point.load()(node, nursery)
            app = Starlette(routes=routes)
            app.state.home = home
            url = serve(Guard(app, token, own_pages=True, is_open=lambda path: not path.startswith("/api/")), port)
            log.info("the dashboard is at %s; `peerloom dashboard` prints its link", url)
            if metrics_address:
                address = parse_address(metrics_address)
                app = Starlette(routes=monitoring)
                public = Guard(app, token, own_pages=True, is_open=lambda _: True, hosts=None, body_bytes_max=1024)
                serve(public, address.port, address.host)
            stack.callback(home.dashboard_file.unlink, missing_ok=True)
            with contextlib.suppress(OSError):  # An edge with a full disk still serves.
                write_access(home, node.peer.seams.disk, url, token)
            nursery.start_soon(watcher.run)
            task_status.started()

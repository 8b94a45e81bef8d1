"""The API's operations, as one table from which both the router and the OpenAPI document are made."""

import contextlib
import functools
import math
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from peerloom.datavault.schema import FieldError
from peerloom.netflow.base import wire
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.tasks import background
from peerloom.node.http.api import messages
from peerloom.node.http.api.body_limits import TooLargeError, check_value_count
from peerloom.node.http.api.game_host import GameHost
from peerloom.node.http.api.guard import problem
from peerloom.node.http.api.inference import Models, UnknownModelError
from peerloom.node.http.api.openapi import JSON, MSGPACK, Operation, document
from peerloom.node.http.api.recording import pack
from peerloom.node.models import BadModelError, NoModelError
from peerloom.node.spool import erasure_key
from peerloom.node.spool.memory import DeviceMemory
from peerloom.node.spool.outside import has_named_players
from peerloom.node.spool.records import secrets_lost

_INLINE_BYTES_MAX = 2**15  # A larger request is parsed and packed in a thread.
_CONCURRENT_BYTES_MAX = 2**20  # Larger requests take turns, so that their memory does not add up.


class UnknownPlayerError(UsageError):
    """Nothing was ever recorded under the name."""


@dataclass(frozen=True)
class Call:
    request: Request
    body: Any
    host: GameHost
    models: Models
    status: Callable[[], dict[str, Any]]


@contextlib.asynccontextmanager
async def _while_connected(call: Call, timeout_s: float = math.inf) -> AsyncIterator[None]:
    """Leave the block at the timeout, or if the client goes, so that a long wait does not keep a connection's slot."""

    async def watch() -> None:
        while (await call.request.receive())["type"] != "http.disconnect":
            pass
        nursery.cancel_scope.cancel()

    with trio.move_on_after(timeout_s):
        async with background() as nursery:
            nursery.start_soon(watch)
            yield


async def status(call: Call) -> dict[str, Any]:
    """What the daemon is doing, as `peerloom status --json` shows it."""
    return call.status()


async def streams(call: Call) -> dict[str, Any]:
    """The streams that can be recorded, with their fields."""
    return dict(msgspec.to_builtins(call.host.capture.schema))


async def get_consent(call: Call) -> messages.Consent:
    """The player's last choice. It is off until given, and outlasts a restart of the daemon."""
    call.host.capture.notice_withdrawal()
    return messages.Consent(call.host.capture.consent)


async def set_consent(call: Call) -> messages.Consent:
    """Give or withdraw consent."""
    call.host.capture.consent = call.body.consent
    call.host.device.wake()
    return await get_consent(call)


async def set_ticket(call: Call) -> messages.Finished:
    """Upload under this ticket from now on."""
    call.host.device.ticket = call.body.ticket.encode() if call.body.ticket else None
    call.host.device.wake()
    return messages.Finished(True)


async def record(call: Call) -> messages.Recorded:
    """Record samples. The first request that names an episode opens it, and `end` ends it."""
    layout = call.host.episodes.layout(call.body)
    packed = await _run(call.host, await call.request.body(), pack, call.body, layout)
    await call.models.set_running(call.body.versions)  # Last, so that no other request's come in between.
    call.host.capture.notice_withdrawal()
    recorded = call.host.episodes.write(call.body, layout, packed)
    if (call.body.end or not call.body.episode) and not recorded.repeated:
        call.models.end_episode(call.body)
    return recorded


async def flush(call: Call) -> messages.Finished:
    """Wait until all that was recorded is acknowledged."""
    async with _while_connected(call, call.body.timeout):
        return messages.Finished(await call.host.capture.flush(call.host.device.flush))
    return messages.Finished(False)


async def forget(call: Call) -> messages.Forgotten:
    """Erase what was contributed, here and on the network. The request stands until the network accepts it."""
    host, player = call.host, call.body.player or None
    if player and call.body.everyone:
        raise UsageError("give `player` or `everyone`, not both")
    if not player and not call.body.everyone and await host.peer.seams.offload(has_named_players, host.home):
        raise UsageError('players here have names: give the `player` to erase, or "everyone": true')
    request = host.capture.ask_erasure(player)
    async with _while_connected(call, call.body.timeout):
        await host.device.forgotten()
        if lost := secrets_lost(host.home):
            raise MalformedError(lost)
        found = request not in host.device.unmatched or DeviceMemory(host.home).knows(player)
        if player and not found:
            raise UnknownPlayerError("no player of that name has played here; letter case counts")
        return messages.Forgotten(True, found)
    return messages.Forgotten(False)


async def erasure_code(call: Call) -> messages.ErasureCode:
    """A code to show the player, with which the studio can erase their play after this home is gone."""
    host = call.host
    return messages.ErasureCode(await host.peer.seams.offload(erasure_key.erasure_code, host.home, call.body.player))


async def model(call: Call) -> messages.ModelState:
    """The version in force. With a `timeout`, wait that long for there to be one other than `newer_than`."""
    query = call.request.query_params
    try:
        timeout_s = msgspec.convert(query.get("timeout", 0), messages.Timeout, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"timeout: {error}") from None
    async with _while_connected(call):
        return await call.models.state(call.request.path_params["name"], query.get("newer_than"), timeout_s)
    return messages.ModelState(None, [], [], {})


async def set_running(call: Call) -> messages.Running:
    """Say which version the engine runs itself. Later samples are credited to it, and adoption counts it."""
    await call.models.set_running({call.request.path_params["name"]: call.body.version})
    return messages.Running(call.body.version)


async def infer(call: Call) -> messages.Inferred:
    """Run the model."""
    return await call.models.infer(call.request.path_params["name"], call.body)


async def act(call: Call) -> messages.Inferred:
    """Run the model, and draw its action."""
    return await call.models.infer(call.request.path_params["name"], call.body)


async def remember(call: Call) -> messages.Remembered:
    """Add to a player's history, which stays on this machine. `infer` reads it when `inputs` is empty."""
    return await call.models.remember(call.request.path_params["name"], call.body)


async def recall(call: Call) -> messages.Recalled:
    """A player's history, for a fallback or for an engine that runs the model itself."""
    return await call.models.recall(call.request.path_params["name"], call.body.player)


async def generate(call: Call) -> messages.Generated:
    """Generate a level or a character."""
    return await call.models.generate(call.request.path_params["name"], call.body)


async def onnx(call: Call) -> Response:
    """The verified version in force, as one ONNX file. The header Peerloom-Version has its hash."""
    version, data = await call.models.onnx(call.request.path_params["name"])
    return Response(data, media_type="application/octet-stream", headers={"Peerloom-Version": version})


async def value(call: Call) -> messages.ValueAnswer:
    """What the studio has set, or what this device's arm gets. From now on, episodes count for its experiment."""
    return messages.ValueAnswer(call.host.loader.values.get(call.request.path_params["name"], call.body.default))


async def openapi(call: Call) -> dict[str, Any]:
    """This document."""
    return document(OPERATIONS)


OPERATIONS = (
    Operation("GET", "/v1/status", status),
    Operation("GET", "/v1/streams", streams),
    Operation("GET", "/v1/consent", get_consent),
    Operation("PUT", "/v1/consent", set_consent, messages.Consent),
    Operation("PUT", "/v1/ticket", set_ticket, messages.Ticket),
    Operation("POST", "/v1/record", record, messages.Record),
    Operation("POST", "/v1/flush", flush, messages.Flush),
    Operation("POST", "/v1/forget", forget, messages.Forget),
    Operation("POST", "/v1/erasure-code", erasure_code, messages.PlayerQuery),
    Operation("GET", "/v1/models/{name}", model, query=(("newer_than", "string"), ("timeout", "number"))),
    Operation("POST", "/v1/models/{name}/infer", infer, messages.Infer),
    Operation("POST", "/v1/models/{name}/act", act, messages.Act),
    Operation("POST", "/v1/models/{name}/remember", remember, messages.Remember),
    Operation("POST", "/v1/models/{name}/recall", recall, messages.PlayerQuery),
    Operation("POST", "/v1/models/{name}/generate", generate, messages.Generate),
    Operation("GET", "/v1/models/{name}/onnx", onnx),
    Operation("PUT", "/v1/models/{name}/running", set_running, messages.Running),
    Operation("POST", "/v1/values/{name}", value, messages.ValueQuery),
    Operation("GET", "/v1/openapi.json", openapi),
)


async def _run(host: GameHost, body: bytes, work: Callable[..., Any], *arguments: object) -> Any:
    return work(*arguments) if len(body) <= _INLINE_BYTES_MAX else await host.peer.seams.offload(work, *arguments)


def _parse(data: bytes, content_type: str, kind: type) -> Any:
    msgpack = "msgpack" in content_type
    check_value_count(data, msgpack=msgpack)
    try:
        if data and msgpack:
            return wire.decode(data, kind)
        return msgspec.json.decode(data.decode("utf-8-sig") or "{}", type=kind)
    except (msgspec.DecodeError, MalformedError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"the body is not valid: {str(error)[:300]}") from None


def _release_frames(error: BaseException | None) -> None:
    """A traceback holds the parsed body in a reference cycle, and the next full collection may be far off."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


def _failure(error: Exception) -> Response:
    if isinstance(error, FieldError):
        return problem(400, "invalid", str(error), field=error.field, row=error.row)
    if isinstance(error, UnknownModelError | UnknownPlayerError):
        return problem(404, "not_found", str(error))
    if isinstance(error, TooLargeError):
        return problem(413, "too_large", str(error))
    if isinstance(error, UsageError):
        return problem(400, "invalid", str(error))
    if isinstance(error, NoModelError | BadModelError):
        return problem(503, "no_model", str(error))
    return problem(507, "storage", str(error))


def application(open_host: Callable[[], GameHost], daemon_status: Callable[[], dict[str, Any]]) -> Starlette:
    """`open_host` returns the same host each time, and is not called before a request needs it."""
    open_models = functools.cache(Models)
    large_turn = trio.Lock()

    def endpoint(operation: Operation) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            data = b"" if operation.request is None else await request.body()
            async with large_turn if len(data) > _CONCURRENT_BYTES_MAX else contextlib.nullcontext():
                try:
                    answer = await carry_out(request, data)
                except (UsageError, NoModelError, MalformedError, OSError, sqlite3.OperationalError) as error:
                    _release_frames(error)
                    return _failure(error)
            if isinstance(answer, Response):
                return answer
            if "msgpack" in request.headers.get("accept", ""):
                return Response(wire.encode(answer), media_type=MSGPACK)
            return Response(msgspec.json.encode(answer), media_type=JSON)

        async def carry_out(request: Request, data: bytes) -> object:
            host, body = open_host(), None
            if operation.request is not None:
                content_type = request.headers.get("content-type", "").lower()
                body = await _run(host, data, _parse, data, content_type, operation.request)
            return await operation.handler(Call(request, body, host, open_models(host), daemon_status))

        return respond

    def no_route(request: Request, error: Exception) -> Response:
        message = f"there is no {request.method} here; /v1/openapi.json lists the operations"
        return problem(error.status_code if isinstance(error, HTTPException) else 404, "not_found", message)

    routes = [Route(operation.path, endpoint(operation), methods=[operation.method]) for operation in OPERATIONS]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})

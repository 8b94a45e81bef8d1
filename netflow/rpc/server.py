"""The serving side of an exchange: access, limits and deadlines, then the handler."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio

from peerloom.netflow.base.errors import (
    MalformedError,
    PeerloomError,
    RefusedError,
    UnreachableError,
    UntrustedError,
    first_cause,
)
from peerloom.netflow.base.limits import REQUEST_BYTES
from peerloom.netflow.base.wire import Message, decode, encode
from peerloom.netflow.links.connection import Connection
from peerloom.netflow.links.gate import LOOPBACK
from peerloom.netflow.links.libp2p.stream import YamuxStream
from peerloom.netflow.links.manager import ConnectionManager
from peerloom.netflow.methods import AnswerT, Caller, Empty, EventT, Feed, Method, RequestT
from peerloom.netflow.rpc.frames import (
    DETAIL_CHARACTERS_MAX,
    PROTOCOL,
    RETRY_AFTER_S_MAX,
    FrameHeader,
    FrameKind,
    Refusal,
    pack_head,
    read_head,
)

logger = logging.getLogger(__name__)

Handler = Callable[..., Awaitable[Any]]

_EXCHANGE_BYTES = 2**13  # Roughly what an exchange holds besides its messages.
_UNCOUNTED_BYTES = 2**14  # A smaller reply is always sent: it may report something that is already done.
_REASONS = ((MalformedError, "malformed"), (UntrustedError, "untrusted"), (UnreachableError, "unavailable"))


class Server:
    def __init__(self, manager: ConnectionManager) -> None:
        self._manager = manager
        self._handlers: dict[str, tuple[Method[Any, Any] | Feed[Any, Any], Handler]] = {}
        manager.protocols[PROTOCOL] = self._serve

    def add(self, service: Method[Any, Any] | Feed[Any, Any], handler: Handler) -> None:
        self._handlers[service.name] = service, handler

    @contextlib.contextmanager
    def holding(self, caller: Caller, size: int) -> Iterator[None]:
        """Count `size` bytes against a non-member's memory limit. Raises "busy" if they are refused or evicted."""
        if caller.member is not None or size <= 0:
            yield
            return
        shares = self._manager.gate.held_bytes
        with trio.CancelScope() as scope:
            reservation = shares.reserve(caller.source, size, trio.current_time(), scope.cancel)
            if reservation is not None:
                if caller.source != LOOPBACK and (connection := self._manager.best_connection(caller.key)) is not None:
                    connection.requests.spend(size // REQUEST_BYTES, trio.current_time())  # Delays its next request.
                try:
                    yield
                finally:
                    shares.release(reservation)
                return
        self._manager.counters["request_busy"] += 1
        raise RefusedError("busy", "too many transfers are under way", retry_after_s=1.0)

    async def call_locally(self, caller: Caller, method: Method[RequestT, AnswerT], request: RequestT) -> AnswerT:
        """A call from this peer to itself, with the errors that a remote caller would see."""
        _, handler = self._find(caller, method.name)
        await trio.lowlevel.checkpoint()
        return decode(await self._answer(caller, method, handler, request), method.answer)

    async def follow_locally(
        self,
        caller: Caller,
        feed: Feed[RequestT, EventT],
        request: RequestT,
        on_event: Callable[[EventT], Awaitable[None]],
    ) -> None:
        _, handler = self._find(caller, feed.name)
        if not self._manager.is_running:
            raise UnreachableError("this peer is not running")
        # The handler has a task of its own, so that neither end sees the other's errors as its own.
        sender, events = trio.open_memory_channel[bytes | RefusedError](0)
        scope = trio.CancelScope()

        async def produce() -> None:
            with scope, sender:
                try:
                    with self._as_refusals(feed.name):
                        await handler(caller, request, lambda event: sender.send(_checked(event, feed.event_bytes_max)))
                except RefusedError as error:
                    await sender.send(error)

        self._manager.nursery.start_soon(produce)
        try:
            async for event in events:
                if isinstance(event, RefusedError):
                    raise event
                await on_event(decode(event, feed.event))
        finally:
            scope.cancel()

    def _find(self, caller: Caller, name: str) -> tuple[Method[Any, Any] | Feed[Any, Any], Handler]:
        if name not in self._handlers:
            self._manager.counters["request_unknown"] += 1
            raise RefusedError("unknown", f"this peer does not serve {name}")
        service, handler = self._handlers[name]
        if not caller.may(service.access):
            self._manager.counters["request_forbidden"] += 1
            raise RefusedError("forbidden", f"{service.name} is for {service.access} callers")
        return service, handler

    async def _answer(self, caller: Caller, method: Method[Any, Any], handler: Handler, request: Any) -> bytes:
        with trio.move_on_after(method.timeout_s), self._as_refusals(method.name):
            return _checked(await handler(caller, request), method.answer_bytes_max)
        self._manager.counters["request_timeout"] += 1
        raise RefusedError("timeout", f"{method.name} took more than {method.timeout_s:g} s")

    async def _serve(self, connection: Connection, stream: YamuxStream) -> None:
        while await stream.wait_for_bytes():
            head = await read_head(stream)
            if head.kind != FrameKind.REQUEST:
                raise MalformedError("an exchange did not begin with a request")
            try:
                await self._exchange(connection, stream, head)
            except RefusedError as error:
                retry_after_s = min(max(0.0, float(error.retry_after_s)), RETRY_AFTER_S_MAX)
                refusal = encode(Refusal(error.reason[:128], error.detail[:DETAIL_CHARACTERS_MAX], retry_after_s))
                await _write(stream, FrameKind.REFUSAL, refusal)
                return

    async def _exchange(self, connection: Connection, stream: YamuxStream, head: FrameHeader) -> None:
        caller = connection.caller
        service, handler = self._find(caller, head.name)
        if head.size > service.request_bytes_max:
            self._manager.penalize(connection.key, "request_too_large")
            raise RefusedError("too_large", f"{service.name} takes at most {service.request_bytes_max} bytes")
        if caller.member is not None:  # With a wider window, its next large request needs only one round trip.
            stream.window = max(stream.window, 2 * head.size)
        with self.holding(caller, head.size + _EXCHANGE_BYTES):
            try:
                request = decode(await stream.read_exactly(head.size), service.request)
            except MalformedError as error:
                self._manager.penalize(connection.key, "request_malformed")
                raise RefusedError("malformed", str(error)) from error
            if stream.unread:
                raise MalformedError("a request came before the last was answered")
            stream.expects_nothing = True
            if caller.member is None and (wait_s := connection.requests.spend(1, trio.current_time())):
                await trio.sleep(wait_s)
            if isinstance(service, Method):
                body = await self._answer(caller, service, handler, request)
        if isinstance(service, Feed):
            await self._feed(caller, stream, service, handler, request)
            body = encode(Empty())
        await self._reply(caller, stream, FrameKind.ANSWER, body)
        stream.expects_nothing = False

    async def _feed(
        self, caller: Caller, stream: YamuxStream, feed: Feed[Any, Any], handler: Handler, request: Any
    ) -> None:
        turn = trio.StrictFIFOLock()

        async def send(event: Message) -> None:
            body = _checked(event, feed.event_bytes_max)
            async with turn:
                try:
                    await self._reply(caller, stream, FrameKind.EVENT, body)
                except UnreachableError:
                    await trio.lowlevel.checkpoint()  # The stream has ended, so this cancels the handler.
                    raise

        with trio.CancelScope() as stream.on_reset, self._as_refusals(feed.name):
            stream.wake()
            await handler(caller, request, send)
        stream.on_reset = None

    async def _reply(self, caller: Caller, stream: YamuxStream, kind: FrameKind, body: bytes) -> None:
        with self.holding(caller, len(body) - _UNCOUNTED_BYTES):
            await _write(stream, kind, body)

    @contextlib.contextmanager
    def _as_refusals(self, name: str) -> Iterator[None]:
        """Turn whatever a handler raises into a refusal."""
        try:
            yield
        except Exception as raised:
            error = first_cause(raised)
            if isinstance(error, RefusedError):
                raise error from None
            if isinstance(error, PeerloomError):
                reason = next((reason for kind, reason in _REASONS if isinstance(error, kind)), "failed")
                self._manager.counters[f"handler_{reason}"] += 1
                raise RefusedError(reason, str(error)) from error
            self._manager.counters["handler_crashed"] += 1
            logger.exception("the handler of %s failed", name)
            raise RefusedError("failed", "the handler failed, and the peer's log says why") from error


def _checked(message: Message, size_max: int) -> bytes:
    body = encode(message)
    if len(body) > size_max:
        raise ValueError(f"a {type(message).__name__} of {len(body)} bytes is above its limit of {size_max}")
    return body


async def _write(stream: YamuxStream, kind: FrameKind, body: bytes) -> None:
    try:
        await stream.write(pack_head(kind, len(body)) + body)
    except BaseException:
        stream.end()  # Nothing can follow half a frame.
        raise

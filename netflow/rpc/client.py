"""The caller's side of an exchange. It costs one round trip, on a new stream or on one kept from an earlier call."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from peerloom.netflow.base.errors import MalformedError, RefusedError, UsageError
from peerloom.netflow.base.wire import Message, decode, encode
from peerloom.netflow.links.connection import Connection
from peerloom.netflow.links.libp2p.negotiation import confirm, offer
from peerloom.netflow.links.libp2p.stream import YamuxStream
from peerloom.netflow.methods import AnswerT, EventT, Feed, Method, RequestT
from peerloom.netflow.rpc.frames import PROTOCOL, REFUSAL_BYTES_MAX, FrameKind, Refusal, pack_head, read_head

_IDLE_STREAMS_MAX = 8
_SLACK_S = 5.0  # For the answer to travel, on top of the handler's timeout.
_QUEUED_BYTES_PER_S = 16 * 2**10  # The slowest rate assumed for a request that is still in network buffers.
_END_BYTES_MAX = 1024


class BadAnswerError(MalformedError):
    """The peer's reply broke the protocol, as opposed to an error that a callback of ours raised."""


class _Exchange:
    def __init__(self, stream: YamuxStream, is_new: bool) -> None:
        self.stream = stream
        self._is_new = is_new

    async def send(self, name: str, body: bytes) -> None:
        head = (offer(PROTOCOL) if self._is_new else b"") + pack_head(FrameKind.REQUEST, len(body), name)
        await self.stream.write(head + body, until_finished=True)

    async def receive(
        self, within_s: float, expected: dict[FrameKind, tuple[type[Message], int]]
    ) -> tuple[FrameKind, Message]:
        try:
            if self._is_new:
                self._is_new = False
                await confirm(self.stream, PROTOCOL)
            await self.stream.wait_for_bytes(within_s)
            head = await read_head(self.stream)
            kind, size_max = expected.get(
                head.kind, (Refusal, REFUSAL_BYTES_MAX if head.kind == FrameKind.REFUSAL else -1)
            )
            if head.size > size_max:
                raise MalformedError(f"an unexpected frame ({head.kind.name.lower()} of {head.size} bytes)")
            message = decode(await self.stream.read_exactly(head.size), kind)
        except MalformedError as error:
            raise BadAnswerError(f"the peer's reply is not valid: {error}") from error
        if isinstance(message, Refusal):
            raise RefusedError(message.reason, message.detail, message.retry_after_s)
        return head.kind, message


def _encoded(name: str, request: Message, size_max: int) -> bytes:
    body = encode(request)
    if len(body) > size_max:
        raise UsageError(f"the request to {name} has {len(body)} bytes, and the limit is {size_max}")
    return body


@asynccontextmanager
async def _exchange(connection: Connection, window: int) -> AsyncIterator[_Exchange]:
    with connection.in_use():
        async with connection.slots:
            while connection.idle_streams and connection.idle_streams[-1].is_finished:
                connection.idle_streams.pop().end()
            is_new = not connection.idle_streams
            stream = connection.muxer.open() if is_new else connection.idle_streams.pop()
            try:
                stream.expects_nothing = False
                stream.window = max(stream.window, window)  # A large reply then needs no second round trip.
                stream.grant(0)
                yield _Exchange(stream, is_new)
            except BaseException:
                stream.end()
                raise
            if stream.unread or len(connection.idle_streams) >= _IDLE_STREAMS_MAX:
                stream.end()
            else:
                stream.expects_nothing = True
                connection.idle_streams.append(stream)


async def call(connection: Connection, method: Method[RequestT, AnswerT], request: RequestT) -> AnswerT:
    body = _encoded(method.name, request, method.request_bytes_max)
    async with _exchange(connection, method.answer_bytes_max) as exchange:
        await exchange.send(method.name, body)
        within_s = method.timeout_s + _SLACK_S + len(body) / _QUEUED_BYTES_PER_S
        _, answer = await exchange.receive(within_s, {FrameKind.ANSWER: (method.answer, method.answer_bytes_max)})
    assert isinstance(answer, method.answer)
    return answer


async def follow(
    connection: Connection,
    feed: Feed[RequestT, EventT],
    request: RequestT,
    on_event: Callable[[EventT], Awaitable[None]],
    within_s: float,
) -> None:
    """Returns if the other end finishes the feed."""
    body = _encoded(feed.name, request, feed.request_bytes_max)
    expected: dict[FrameKind, tuple[type[Message], int]] = {
        FrameKind.EVENT: (feed.event, feed.event_bytes_max),
        FrameKind.ANSWER: (Message, _END_BYTES_MAX),
    }
    async with _exchange(connection, feed.event_bytes_max) as exchange:
        await exchange.send(feed.name, body)
        while True:
            kind, event = await exchange.receive(within_s, expected)
            if kind == FrameKind.ANSWER:
                return
            assert isinstance(event, feed.event)
            await on_event(event)
            if exchange.stream.unread:
                await trio.lowlevel.checkpoint()  # A flood of events must not hold the event loop.

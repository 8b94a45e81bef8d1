"""What peers can ask of each other: methods, feeds and gossip topics, and who may use them.

Each is a value that both ends import, so the two cannot disagree on a name, a type or a limit.
"""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from peerloom.netflow.base.wire import Message
from peerloom.netflow.charter import Member

RequestT = TypeVar("RequestT", bound=Message)
AnswerT = TypeVar("AnswerT", bound=Message)
EventT = TypeVar("EventT", bound=Message)

Access = Literal["anyone", "member", "studio"]  # "studio" is a member whose role is trainer.

BLOB_BYTES_MAX = 4 * 2**20 + 64 * 2**10
BODY_BYTES_MAX = 16 * 2**20  # No method or feed may declare more.
GOSSIP_BYTES_MAX = 128 * 2**10  # An encoded message of 64 KiB, with room to spare.
NAME_BYTES_MAX = 64


class Empty(Message):
    """A request or an answer without fields."""


def _check(name: str, *sizes: int) -> None:
    if not 0 < len(name.encode()) <= NAME_BYTES_MAX:
        raise ValueError(f"the name {name!r} must have 1 to {NAME_BYTES_MAX} bytes")
    if not all(0 < size <= BODY_BYTES_MAX for size in sizes):
        raise ValueError(f"the size limits of {name} must be from 1 to {BODY_BYTES_MAX} bytes")


@dataclass(frozen=True)
class Method(Generic[RequestT, AnswerT]):
    """One request and one answer. The size limits apply to the encoded messages."""

    name: str
    request: type[RequestT]
    answer: type[AnswerT]
    access: Access = "anyone"
    request_bytes_max: int = 64 * 2**10
    answer_bytes_max: int = 2**20
    timeout_s: float = 30.0  # For the handler. The time that bytes take to travel is allowed on top.

    def __post_init__(self) -> None:
        _check(self.name, self.request_bytes_max, self.answer_bytes_max)


@dataclass(frozen=True)
class Feed(Generic[RequestT, EventT]):
    """One request, then events for as long as the follower stays."""

    name: str
    request: type[RequestT]
    event: type[EventT]
    access: Access = "anyone"
    event_bytes_max: int = 2**20
    request_bytes_max: int = 64 * 2**10

    def __post_init__(self) -> None:
        _check(self.name, self.request_bytes_max, self.event_bytes_max)


@dataclass(frozen=True)
class Topic(Generic[EventT]):
    """A gossip topic among members. A message may be lost, so what it says must also be available by request."""

    name: str
    message: type[EventT]

    def __post_init__(self) -> None:
        _check(self.name)


@dataclass(frozen=True)
class Caller:
    member: Member | None
    source: str  # An opaque name for the caller's IP address, for rate limits. Never store it.
    key: bytes = b""  # The identity on this connection. A micro node's is new with each start.

    def may(self, access: Access) -> bool:
        if access == "anyone":
            return True
        return self.member is not None and (access == "member" or self.member.role == "trainer")

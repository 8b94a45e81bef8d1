"""The pipe between the C library and its sidecar, as docs/formats.md specifies it.

The game writes MessagePack, which takes C a few lines. The sidecar writes numbers and counted strings in a fixed order,
which C reads with no parser.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Literal

import msgspec

from peerloom.datavault.schema import Field, Schema, Stream
from peerloom.datavault.schema.values import TIMESTAMP_MAX_S, default_of, integer_range
from peerloom.netflow.base.wire import check_format
from peerloom.node.spool.options import DeviceOptions
from peerloom.node.spool.pipe import GameMessage
from peerloom.node.spool.repeats import is_compared

PIPE_FORMAT = 1
MARK = b"PEERLOOM PIPE 1\n"  # What the sidecar prints before it is not a message.
REFUSAL, GREETING, REPORT = 1, 2, 3
OK, DROPPED, NOT_FOUND, BAD_VALUE, SYSTEM_ERROR = 0, 1, 3, -1, -3  # As peerloom_result numbers them.

# In the order of peerloom_type, from 1, and of peerloom_reason.
DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "text", "identifier", "timestamp",
)  # fmt: skip
_DROP_REASONS = ("no_consent", "spool_full", "disk_full", "read_only", "home_in_use", "idle_repeat")

Item = int | str | bytes


class ModelRequest(msgspec.Struct):
    request: int  # Counts the changes of `inputs` and `outputs`.
    inputs: str | None
    outputs: str | None
    in_use: str  # Empty while the game's fallback plays.


class NativeState(msgspec.Struct):
    """All that the game has to say. The newest message replaces every earlier one."""

    pid: int
    network: bytes
    home: bytes | None
    spool_bytes: int  # For these three, 0 is the default.
    outbox_bytes: int
    seal_after_ms: int
    ticket: bytes | None
    locked: bytes | None  # The home whose game lock it holds. Until it holds one, the sidecar only watches.
    wakes: int
    flushes: int
    erasures: int
    leave_within_ms: int
    questions: int
    question: Literal["code", "forgotten", "remember", "recall"] | None
    player: str | None  # Whom the question is about.
    consent: bool
    restarts: int
    counts: tuple[int, int]  # Samples, and open episodes.
    dropped: list[int]
    models: dict[str, ModelRequest]
    details: bytes | None = None  # The rest of a question about the device's memory, as MessagePack.

    @property
    def options(self) -> DeviceOptions:
        given: dict[str, Any] = {"spool_bytes": self.spool_bytes, "outbox_bytes": self.outbox_bytes}
        given["seal_after_s"] = self.seal_after_ms / 1000
        return DeviceOptions(**{name: value for name, value in given.items() if value})

    def as_game_message(self, schema_version: int, sidecar_pid: int) -> GameMessage:
        """What a Python game would say in this state."""
        capture = {
            "consent": self.consent,
            "schema_version": schema_version,
            "samples": self.counts[0],
            "open_episodes": self.counts[1],
            "dropped": {reason: count for reason, count in zip(_DROP_REASONS, self.dropped, strict=False) if count},
        }
        models = {name: {"version": m.in_use or None, "fallback": not m.in_use} for name, m in self.models.items()}
        status = {"capture": capture, "models": models, "sidecar": {"pid": sidecar_pid, "restarts": self.restarts}}
        requests = self.wakes, self.flushes, self.erasures
        return GameMessage(self.options, self.pid, *requests, self.ticket, status, self.leave_within_ms / 1000 or None)


def read_state(source: BinaryIO) -> NativeState | None:
    """The game's next message, or None if it has gone."""
    try:
        size = int.from_bytes(source.read(4), "little")
        data = source.read(size)
    except ConnectionError:
        return None
    if not size or len(data) < size:
        return None
    message = msgspec.msgpack.decode(data)
    check_format("the C library's pipe", message["format"], PIPE_FORMAT)
    return msgspec.convert(message, NativeState)


def pack_message(items: Iterable[Item]) -> bytes:
    parts = []
    for item in items:
        if isinstance(item, int):
            parts.append((item % 2**64).to_bytes(8, "little"))
        else:
            data = item if isinstance(item, bytes) else item.encode(errors="replace")
            parts += [len(data).to_bytes(8, "little"), data, b"\0"]
    return b"".join([sum(map(len, parts)).to_bytes(8, "little"), *parts])


def schema_items(schema: Schema) -> Iterator[Item]:
    yield from (schema.version, len(schema.streams))
    for stream in schema.streams.values():
        yield from (stream.name, msgspec.msgpack.encode(stream))
        yield from _field_items(stream.fields, stream)
        yield from _field_items(stream.outcome, None)


def _field_items(fields: Sequence[Field], stream: Stream | None) -> Iterator[Item]:
    yield len(fields)
    for field in fields:
        element_bytes = field.storage.itemsize
        yield from (field.name, DTYPES.index(field.dtype) + 1, field.item.size // element_bytes, element_bytes)
        yield field.max_items or 0
        if field.dtype == "timestamp":
            yield from (0, TIMESTAMP_MAX_S, True)
        elif field.storage.kind in "biu":
            yield from (*integer_range(field), field.dtype == "bool" or field.classes is not None)
        else:
            yield from (0, 0, False)
        yield stream is not None and is_compared(stream, field)
        yield b"" if field.default is None else default_of(field).tobytes()

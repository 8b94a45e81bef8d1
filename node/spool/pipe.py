"""What the game and its sidecar tell each other, as one line of JSON each time something changes.

Both messages are whole states, not events. A restarted sidecar thus needs only the latest, and a game that asks
for a thousand flushes queues nothing.
"""

from typing import Any

import msgspec

from peerloom.node.spool.options import DeviceOptions


class GameMessage(msgspec.Struct):
    """From the game. The numbers count its requests."""

    options: DeviceOptions
    pid: int
    wakes: int = 0
    flushes: int = 0
    erasures: int = 0
    ticket: bytes | None = None
    status: dict[str, Any] = msgspec.field(default_factory=dict)
    leave_within_s: float | None = None


class SidecarMessage(msgspec.Struct):
    """From the sidecar. The numbers name the last request that was met."""

    flushes: int = 0
    withheld: int = 0  # The last flush that could not finish for want of consent.
    erasures: int = 0
    unmatched: tuple[str, ...] = ()  # The latest erasures that found nothing, by name.
    models: int = 0  # Grows when the models folder changes.


def line(message: GameMessage | SidecarMessage) -> bytes:
    return msgspec.json.encode(message) + b"\n"

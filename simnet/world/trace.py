"""What happened in a run. Each event carries a hash of every byte sent before it, with its time and its route."""

import hashlib
import json
from typing import Any, NamedTuple

import trio

from peerloom.simnet.transport import Machine


class Violation(NamedTuple):
    invariant: str
    at_s: float
    detail: str


class Trace:
    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self.violations: list[Violation] = []
        self._wire = hashlib.blake2b(digest_size=8)

    def note(self, node: str, event: str, **facts: object) -> None:
        at_s = round(trio.current_time(), 6)
        self.events.append({"at_s": at_s, "node": node, "event": event, **facts, "wire": self._wire.hexdigest()})

    def violate(self, invariant: str, detail: str) -> None:
        if not any(known.invariant == invariant and known.detail == detail for known in self.violations):
            self.violations.append(Violation(invariant, round(trio.current_time(), 3), detail))
            self.note("simnet", "violation", invariant=invariant)

    def tap(self, sender: Machine, receiver: Machine, data: bytes) -> None:
        self._wire.update(f"{trio.current_time()!r} {sender.name} {receiver.name} ".encode())
        self._wire.update(data)

    def text(self) -> str:
        """One line of JSON for each event."""
        return "".join(json.dumps(event) + "\n" for event in self.events)

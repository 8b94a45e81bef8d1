"""Notices a bot that is stuck, from nothing but its calls to the model."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from peerloom.node.models import Model
from peerloom.node.models.slot import ModelSlot

STUCK_CALLS_MIN = 30  # A guess.
CYCLE_MAX = 4  # How many situations a bot may go round in: two characters, each stepping to and fro.

Answer = dict[str, Any]


class CallWatcher:
    """A bot is stuck if, for the last half of its game, it has met nothing new or has done only one thing."""

    def __init__(self) -> None:
        self.calls = 0
        self._called_at = time.monotonic()
        self._situations: dict[int, None] = {}  # The newest few.
        self._action: int | None = None
        self._same_situations = self._same_action = 0  # Calls in a row.

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._called_at

    def note(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
        self.calls, self._called_at = self.calls + 1, time.monotonic()
        situation = hash(tuple(each.tobytes() if isinstance(each, np.ndarray) else repr(each) for each in inputs))
        self._same_situations = self._same_situations + 1 if situation in self._situations else 0
        self._situations[situation] = None
        if len(self._situations) > CYCLE_MAX:
            del self._situations[next(iter(self._situations))]
        choices = tuple(array.tobytes() for array in map(np.asarray, outputs) if array.dtype.kind in "biu")
        action = hash(choices) if choices else None
        self._same_action = self._same_action + 1 if action is not None and action == self._action else 0
        self._action = action

    def why_stuck(self) -> str | None:
        enough = max(STUCK_CALLS_MIN, self.calls / 2)
        if self._same_situations >= enough:
            return f"the bot met no new situation in its last {self._same_situations:,} calls"
        if self._same_action >= enough:
            return f"the bot gave the same action in its last {self._same_action:,} calls"
        return None


def watched_model(slot: ModelSlot, watcher: CallWatcher) -> Model:
    """A `Model` that tells `watcher` of every call, and so do the handles of its players."""
    signature = slot.current.choices[0].session.signature
    names, state = [port.name for port in signature.required], set(signature.state.values())

    def noted(inputs: Mapping[str, Any], answer: Answer) -> Answer:
        watcher.note(map(inputs.get, names), (value for name, value in answer.items() if name not in state))
        return answer

    class WatchedModel(Model):
        def _answer(self, inputs: Mapping[str, Any], draw: bool) -> Any:
            return noted(inputs, super()._answer(inputs, draw))

        def _answer_batch(self, columns: Mapping[str, Any], *others: Any) -> Answer:
            return noted(columns, super()._answer_batch(columns, *others))

    return WatchedModel(slot)

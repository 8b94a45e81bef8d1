"""Notices a bot that is stuck, from nothing but its calls to the model."""

import time
from collections.abc import Callable, Iterable, Sequence

from peerloom.node.models import Session, Version
from peerloom.node.models.version import Array, Arrays

STUCK_CALLS_MIN = 30  # A guess.
CYCLE_MAX = 4  # How many situations a bot may go round in: two characters, each stepping to and fro.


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

    def note(self, inputs: Iterable[Array], outputs: Iterable[Array]) -> None:
        self.calls, self._called_at = self.calls + 1, time.monotonic()
        situation = hash(tuple(array.tobytes() for array in inputs))
        self._same_situations = self._same_situations + 1 if situation in self._situations else 0
        self._situations[situation] = None
        if len(self._situations) > CYCLE_MAX:
            del self._situations[next(iter(self._situations))]
        choices = tuple(array.tobytes() for array in outputs if array.dtype.kind in "biu")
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


class WatchedSession(Session):
    """Tells its `watcher` of every call, whichever handle makes it."""

    def __init__(self, version: Version) -> None:
        super().__init__(version)
        self.watcher = CallWatcher()
        self._inputs = [port.name for port in version.signature.required]
        self._state = set(version.signature.state.values())

    def bind(self, feed: Arrays) -> Callable[[], Sequence[Array]]:
        run = super().bind(feed)

        def watched() -> Sequence[Array]:
            self._note(feed, results := run())
            return results

        return watched

    def run_feed(self, feed: Arrays) -> dict[str, Array]:
        self._note(feed, (outputs := super().run_feed(feed)).values())
        return outputs

    def _note(self, feed: Arrays, results: Iterable[Array]) -> None:
        outputs = (array for name, array in zip(self.output_names, results, strict=True) if name not in self._state)
        self.watcher.note((feed[name] for name in self._inputs), outputs)

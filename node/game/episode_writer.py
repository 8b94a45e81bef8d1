"""Turns episodes into spool records, for any number of threads.

What is stored under one episode id has no gaps. When a row cannot be stored, for want of consent or room, the
episode is cut: what came before ends as truncated, and what comes after goes on under a new id.
"""

import os
import random
import threading
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from peerloom.datavault.batch import Context
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import encode
from peerloom.node.game.stream_layout import StreamLayout
from peerloom.node.spool.records import BEGIN, CONTEXT, END, ROWS, SESSION, Begin, End, Position, slot_of
from peerloom.node.spool.repeats import RepeatFilter
from peerloom.node.spool.writer import SpoolWriter

if TYPE_CHECKING:
    from peerloom.node.models.loader import ModelLoader

OPEN_EPISODES_MAX = 2**14  # Past it, the oldest is cut, so a game that forgets to end its episodes leaks nothing.
_TRUNCATED = encode(End("truncated", {}, {}))
_ABANDONED = encode(End("abandoned", {}, {}))


@dataclass(slots=True, eq=False)
class EpisodeState:
    """What the writer knows of one episode."""

    layout: StreamLayout
    player: bytes
    bot: bool
    label: int = 0  # The spool label of its records, without their kind. 0 until its BEGIN is written.
    epoch: int = -1  # The ModelLoader's epoch when the context was last written. -1 forces the slow path.
    context: bytes = b""
    repeats: RepeatFilter | None = None
    outcome: dict[str, bytes] = field(default_factory=dict)
    ended: bool = False


class _NoModels:
    epoch = 0

    def context(self) -> dict[str, object]:
        return {}


class EpisodeWriter:
    def __init__(self, spool: SpoolWriter, rng: random.Random, build: str, loader: "ModelLoader | None") -> None:
        self.dropped: Counter[str] = Counter()
        self.samples = 0
        self._spool, self._rng, self._build = spool, rng, build
        self._models = loader or _NoModels()
        self._lock = threading.RLock()  # A signal handler may close the node in the middle of a write.
        self._barrier = "no_consent"  # Why nothing may be written, if so.
        self._open: dict[EpisodeState, None] = {}
        # Endings that found no room, as label, payload and player. They go before any new piece.
        self._pending: deque[tuple[int, bytes, bytes]] = deque()
        self._contexts: dict[bool, tuple[int, bytes]] = {}
        _writers.add(self)

    @property
    def open_episodes(self) -> int:
        return len(self._open)

    def open(self) -> None:
        """Start to write the spool. What an earlier game left open in it was abandoned."""
        with self._lock:
            if self._spool.open():
                self._defer(SESSION, b"", b"")

    def allow(self, consent: bool) -> None:
        with self._lock:
            if self._barrier in ("", "no_consent"):
                self._barrier = "" if consent else "no_consent"
                for state in [] if consent else list(self._open):
                    self._cut(state, _TRUNCATED)

    def write(self, state: EpisodeState, rows: bytes, count: int) -> bool:
        with self._lock:
            if state.epoch != self._models.epoch and not self._ready(state):
                self.dropped[self._barrier or self._spool.refusal] += count
                return False
            if state.repeats is not None:
                rows = state.repeats.filter(bytes(rows))  # It keeps slices, and the buffer may be reused.
                if repeats := count - len(rows) // state.layout.codec.size:
                    self.dropped["idle_repeat"] += repeats
                    count -= repeats
                if not rows:
                    return True
            if state.layout.trimmer is not None:
                rows = state.layout.trimmer.trim(rows)
            if self._spool.append(state.label | ROWS, rows):
                self.samples += count
                return True
            self._cut(state, _TRUNCATED)
            self.dropped[self._spool.refusal] += count
            return False

    def set_bot(self, state: EpisodeState, bot: bool) -> None:
        with self._lock:
            state.bot, state.epoch = bot, -1

    def finish(self, state: EpisodeState, ending: bytes, kind: int = END) -> None:
        with self._lock:
            if state.ended:
                return
            if self._barrier != "forked" and (state.epoch == self._models.epoch or self._ready(state) or state.label):
                self._cut(state, ending, kind)
            state.ended = True

    def forget(self, player: bytes | None) -> Position:
        """Drop what the spool does not hold yet of a player, and return the place up to which it must be erased."""
        with self._lock:
            for state in self._open:
                if player in (None, state.player):
                    state.outcome.clear()
            self._pending = deque(
                (label >> 8 << 8 | END, _ABANDONED, owner)
                if payload and player in (None, owner)
                else (label, payload, owner)
                for label, payload, owner in self._pending
            )
            return self._spool.position

    def catch_up(self) -> bool:
        """Write the endings that found no room earlier. False if some still wait."""
        with self._lock:
            while self._pending and self._spool.append(*self._pending[0][:2]):
                self._pending.popleft()
            return not self._pending

    def close(self) -> None:
        with self._lock:
            if self._barrier != "forked":
                self._barrier = "closed"
                for state in list(self._open):
                    self._cut(state, encode(End("abandoned", {}, state.outcome)))
                self._spool.close()

    def disown(self) -> None:
        """Refuse all writes in a forked child, whose open files are still the parent's spool."""
        self._lock = threading.RLock()
        self._barrier = "forked"
        for state in self._open:
            state.epoch = -1

    def _ready(self, state: EpisodeState) -> bool:
        """Write what must come before the episode's next rows."""
        if self._barrier == "forked":
            raise UsageError("this node belongs to the parent process; open one with a home of its own after the fork")
        if state.ended:
            raise UsageError("the episode has ended; start a new one")
        if self._barrier:
            return False
        epoch, context = self._context(state.bot)
        if not state.label:
            if not self._begin(state, context):
                return False
        elif context != state.context and not self._spool.append(state.label | CONTEXT, context):
            self._cut(state, _TRUNCATED)
            return False
        state.epoch, state.context = epoch, context
        return True

    def _begin(self, state: EpisodeState, context: bytes) -> bool:
        if len(self._open) >= OPEN_EPISODES_MAX:
            self._cut(next(iter(self._open)), _ABANDONED)
        if self._pending and not self.catch_up():
            return False
        layout, episode = state.layout, self._rng.randbytes(16)
        label = slot_of(episode) << 8
        begin = Begin(episode, state.player, layout.schema_version, layout.encoded, context)
        if not self._spool.append(label | BEGIN, encode(begin)):
            return False
        state.label = label
        state.repeats = RepeatFilter(layout.stream) if layout.stream.drop_repeats else None
        self._open[state] = None
        return True

    def _context(self, bot: bool) -> tuple[int, bytes]:
        epoch = self._models.epoch  # Read first: a change in between then costs one more check, and is not missed.
        known = self._contexts.get(bot)
        if known is None or known[0] != epoch:
            known = self._contexts[bot] = epoch, encode(Context(self._build, bot, **self._models.context()))
        return known

    def _cut(self, state: EpisodeState, ending: bytes, kind: int = END) -> None:
        if state.label:
            del self._open[state]
            if self._pending or not self._spool.append(state.label | kind, ending):
                self._defer(state.label | kind, ending, state.player)
        state.label, state.epoch = 0, -1

    def _defer(self, label: int, payload: bytes, player: bytes) -> None:
        self._pending.append((label, bytes(payload), player))
        self.catch_up()


_writers: weakref.WeakSet[EpisodeWriter] = weakref.WeakSet()


def _disown_all() -> None:
    for writer in _writers:
        writer.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)

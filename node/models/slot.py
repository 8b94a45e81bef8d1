"""The state that all `Model` handles of one name share: the loaded versions, and which one answered last.

A swap replaces one attribute, so a call runs wholly on the old version or wholly on the new.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerloom.node.models.drawing import has_random_operators, heads_of
from peerloom.node.models.drift import Bounds
from peerloom.node.models.episodes import OpenEpisodes
from peerloom.node.models.inputs import sample_converter
from peerloom.node.models.lists import list_ports
from peerloom.node.models.outputs import ExpectedOutputs
from peerloom.node.models.session import Session
from peerloom.node.models.store import Assignment
from peerloom.node.models.version import Version
from peerloom.node.spool.memory import DeviceMemory

log = logging.getLogger(__name__)

NOT_ARRIVED = "no version has arrived yet"


class InputBuffers(threading.local):
    """Where a call puts its inputs. Each thread gets its own, on its first call."""

    def __init__(self, session: Session) -> None:
        ports = session.signature.inputs
        self.feed = {port.name: np.zeros((1, *port.shape), port.dtype) for port in ports if -1 not in port.shape}
        self.inputs = [
            (port.name, np.dtype(port.dtype), port.shape, sample_converter(port), self.feed.get(port.name))
            for port in session.signature.required
        ]
        self.run = session.bind(self.feed)


class Loaded:
    """A version's session, with what a call needs worked out ahead. It keeps no second copy of the weights."""

    def __init__(self, version: Version) -> None:
        signature = version.signature
        self.hash = version.hash
        self.session = Session(version)
        self.required, self.lists = signature.required, list_ports(signature)
        self.bounds = Bounds({p.name: version.ranges[p.name] for p in self.required if p.name in version.ranges})
        self.buffers = InputBuffers(self.session)
        self.outputs = [(port.name, not port.shape, "float" in port.dtype) for port in signature.answer_outputs]
        state = signature.episode_state
        self.state = [(p, state[p.name], sample_converter(p)) for p in signature.inputs if p.name in state]
        self.input_names = frozenset(port.name for port in self.required)
        # How `act` gets an action: the graph draws from a seed, or it is drawn from `heads`, or the graph is random.
        self.draws, self.is_random = signature.draws, has_random_operators(version)
        self.heads = [] if self.draws else heads_of(signature)


@dataclass(frozen=True)
class PendingVersion:
    """An assignment with its versions loaded. A slot swaps to it as soon as the game does not hold the old one."""

    assignment: Assignment | None = None
    choices: tuple[Loaded, ...] = ()  # A call takes the first whose inputs it has.
    misfit: str | None = None  # Why the assigned version's outputs would break this build, so that it is no choice.
    withheld: tuple[Loaded, ...] = ()  # Every version, if none gives the outputs that this build expects.


@dataclass(slots=True)
class CallCounter:
    """Counts calls, whether a version or the fallback answers them. Several models may share one."""

    count: int = 0


class ModelSlot:
    def __init__(self, name: str, expected: ExpectedOutputs, calls: CallCounter, on_change: Callable[[], None]) -> None:
        self.name = name
        self.expected = expected
        self.has_fallback = False
        self.episodes, self.stream = OpenEpisodes(), ""  # The game's episodes, and the stream that the model plays.
        self.memory: DeviceMemory | None = None  # None where there is no home, as in the studio's own games.
        self.stated: tuple[str | None] | None = None  # What an engine that runs the model itself says that it runs.
        self.current = self.newest = PendingVersion()  # They differ while the game holds its version.
        self.answering: Loaded | None = None  # None while the fallback answers.
        self.noted: Loaded | None = None  # As `answering`, but None from a swap until the first call after it.
        self.reason: str | None = NOT_ARRIVED  # Why the assigned version is not answering, or is in doubt.
        self.load_error: str | None = None
        self.calls = calls
        self.fallback_calls = 0
        self.changed = threading.Condition()
        self._holds = 0
        self._warned = False
        self._on_change = on_change

    @property
    def running(self) -> str | None:
        """The hash of the version that the game plays with, or None while its fallback answers."""
        answering = self.answering
        return self.stated[0] if self.stated else answering.hash if answering else None

    def offer(self, offer: PendingVersion) -> None:
        with self.changed:
            self.newest = offer
            self._swap()

    def hold(self) -> None:
        with self.changed:
            self._holds += 1

    def release(self) -> None:
        with self.changed:
            self._holds -= 1
            self._swap()

    def note(self, offer: PendingVersion, answering: Loaded | None, reason: str | None) -> None:
        """Record which version answered a call that ran on `offer`. None is the fallback."""
        with self.changed:
            if offer is not self.current:
                return
            if reason and offer.choices and not self._warned:
                self._warned = True
                log.warning("model %r: %s", self.name, reason)
            self.reason = reason
            if answering and answering is not self.noted:
                self.expected.answered(answering.session.signature)
            self.noted = answering
            if answering is not self.answering:
                self.answering = answering
                self._on_change()
                self.changed.notify_all()

    def fallback_answered(self, offer: PendingVersion, answer: object) -> None:
        """Switch to a withheld version if it has every output of the fallback's answer: the game needs no more."""
        if offer is self.newest and isinstance(answer, Mapping) and answer:
            signature = offer.withheld[0].session.signature
            with contextlib.suppress(TypeError, ValueError):  # It holds something that is no array.
                if not any(signature.lacks_output(name, np.shape(value)) for name, value in answer.items()):
                    self.expected.start_over([each.session.signature for each in offer.withheld])
                    self.offer(PendingVersion(offer.assignment, offer.withheld))

    def status(self) -> dict[str, Any]:
        with self.changed:
            assignment, waiting = self.current.assignment, self.newest.assignment
            return {
                "version": self.running,
                "assigned": assignment.version if assignment else None,
                "release": assignment.release if assignment else None,
                "waiting": waiting.version if waiting and waiting != assignment else None,
                "held": self._holds > 0,
                "fallback": self.running is None,
                "fallback_calls": self.fallback_calls,
                "reason": self.load_error or self.current.misfit or self.reason,
            }

    def _swap(self) -> None:
        if self._holds or self.current is self.newest:
            return
        choices = self.newest.choices
        # A build that lacked the newest inputs still lacks them, so it goes on with a version that takes the old ones.
        behind = self.answering if self.answering and self.answering is not self.current.choices[0] else None
        same = [choice for choice in choices[1:] if behind and choice.required == behind.required]
        self.answering = next(iter(same or choices), None)
        self.reason = self.reason if same else None if choices else NOT_ARRIVED
        self.current, self.noted = self.newest, None
        self._on_change()
        self.changed.notify_all()

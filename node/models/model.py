"""The model as a game sees it: a function from named inputs to named outputs, which is never in the middle of a swap.

The fallback answers when there is no version, when no version takes these inputs or gives this build's outputs,
when the inputs have drifted, when inference fails or gives NaN, and when `act` finds nothing to draw from. With no
fallback, drift is only reported, and the other cases raise.
"""

import contextlib
import functools
import random
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from math import isfinite
from typing import Any, cast

import numpy as np
from numpy import ndarray, vdot

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.node.models import drawing
from peerloom.node.models.drift import PERIOD, STRIKES
from peerloom.node.models.episodes import Owner
from peerloom.node.models.inputs import MISSING, OFFERED, convert_columns, is_column
from peerloom.node.models.lists import pad_sample
from peerloom.node.models.slot import NOT_ARRIVED, Loaded, ModelSlot, PendingVersion
from peerloom.node.models.state import CarriedState
from peerloom.node.models.version import SEED, TEMPERATURE, Array, Arrays, BadModelError, NoModelError
from peerloom.node.spool.players import player_id

Fallback = Callable[..., Any]


class Model:
    """Any thread may call it. A model with carried state needs a handle for each player: see `for_player`."""

    def __init__(self, slot: ModelSlot, fallback: Fallback | None = None, player: Any = None) -> None:
        self.name = slot.name
        self.fallback = fallback
        self._slot, self._player = slot, player
        self._state = CarriedState(slot, player)
        self._players: dict[Hashable, Model] = {}
        self._episodes: weakref.WeakKeyDictionary[Owner, Model] = weakref.WeakKeyDictionary()
        self._rng = random.Random()  # For draws with no seed. The handles of players share it.
        self._until_check = 0  # Calls until the next check for drift.
        self._strikes = 0

    @property
    def version(self) -> str | None:
        """The hash of the version in use, or None while the fallback answers."""
        answering = self._slot.answering
        return answering.hash if answering else None

    @property
    def loaded(self) -> Loaded | None:
        """The session of the newest version that fits, for a caller that must make several calls on one version."""
        return next(iter(self._slot.current.choices), None)

    def __call__(self, /, **inputs: Any) -> Any:
        """Answer one sample, given with no batch axis. Inputs that the model does not take are ignored.

        A call with no inputs, or with `offered` alone, gets them from the device's memory: see `remember`.
        """
        return self._answer(inputs, TEMPERATURE in inputs)

    def act(self, /, **inputs: Any) -> Any:
        """As a call, with the action drawn from the policy. It takes two more keywords.

        `temperature` is 1 for play like that in training, and 0 for the likeliest action. The same `seed` and inputs
        give the same draw. If the model has an input of either name, write `_temperature` or `_seed`.
        """
        return self._answer(inputs, True)

    def batch(self, players: Iterable[Hashable] | None = None, /, **columns: Any) -> dict[str, Array]:
        """Answer many samples at once; the first axis of each input and output counts them.

        `players` has a name or an episode for each sample, whose state is carried as by `for_player`. Without it,
        state is passed as an input, or starts at zero. The fallback is called once for each sample.
        """
        return self._answer_batch(columns, False, self._states_of(players))

    def act_batch(self, players: Iterable[Hashable] | None = None, /, **columns: Any) -> dict[str, Array]:
        """As `batch`, with each action drawn as by `act`. `seed` is one number, or one for each sample."""
        return self._answer_batch(columns, True, self._states_of(players))

    def seed(self, seed: int) -> None:
        """Make the draws that name no seed repeat, on this handle and on those of its players."""
        self._rng.seed(drawing.folded(seed))

    def _answer(self, inputs: Mapping[str, Any], draw: bool) -> Any:
        slot = self._slot
        slot.calls.count += 1
        offer = slot.current
        if len(inputs) < 2 and (not inputs or OFFERED in inputs):
            inputs = {**self._history(offer), **inputs}
        misfit: UsageError | None = None
        for loaded in offer.choices:
            try:
                buffers = loaded.buffers
                feed, given = buffers.feed, pad_sample(loaded.lists, inputs) if loaded.lists else inputs
                for name, dtype, shape, convert, buffer in buffers.inputs:
                    value = given.get(name, MISSING)
                    if buffer is None:  # An input of any length.
                        feed[name] = convert(value)
                    elif type(value) is ndarray and value.dtype is dtype and value.shape == shape:
                        buffer[0] = value
                    else:
                        buffer[...] = convert(value)
                if loaded.state:
                    self._feed_state(loaded, inputs, feed)
                break
            except UsageError as error:
                misfit = misfit or error
        else:
            return self._fall_back(offer, misfit or NoModelError(offer.misfit or NOT_ARRIVED), draw)(**inputs)

        temperature, seed = 0.0, 0
        if draw:
            temperature = drawing.temperature_of(inputs, loaded.input_names)
            seed = drawing.seed_of(inputs, loaded.input_names, self._rng)
            if not loaded.draws and (problem := _cannot_draw(loaded, inputs, temperature)):
                return self._fall_back(offer, problem, draw)(**inputs)
        if loaded.draws:
            feed[TEMPERATURE][0], feed[SEED][0] = temperature, seed

        reason = None
        self._until_check -= 1
        if self._until_check < 0:
            reason = self._check_drift(loaded.bounds.why_far(feed))
            if reason and self.fallback:
                return self._fall_back(offer, NoModelError(reason), draw)(**inputs)

        outputs = {}
        try:
            results = iter(buffers.run())
            for name, is_scalar, is_float in loaded.outputs:
                if is_scalar:
                    value = outputs[name] = next(results).item()
                    if is_float and not isfinite(value):
                        _check_numbers(name, value)
                else:
                    value = outputs[name] = next(results)[0].copy()
                    if is_float and not isfinite(vdot(value, value)):  # The cheapest way to touch every value.
                        _check_numbers(name, value)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            self._state.reset()
            return self._fall_back(offer, BadModelError(f"inference failed: {error}"), draw)(**inputs)

        if draw and loaded.heads:
            rows = {head.source: outputs[head.source][None] for head in loaded.heads}
            drawn = drawing.draw_from(loaded.heads, rows, temperature, np.array([seed]))
            outputs |= {name: values[0] if values.ndim > 1 else values.item() for name, values in drawn.items()}
        if loaded.state:
            self._state.values = {p.name: np.array([outputs[source]], p.dtype) for p, source, _ in loaded.state}
        if misfit or reason or slot.reason or loaded is not slot.noted:
            slot.note(offer, loaded, reason or _earlier_version_reason(misfit))
        return outputs

    def _answer_batch(
        self, columns: Mapping[str, Any], draw: bool, states: Sequence[CarriedState] | None = None
    ) -> dict[str, Array]:
        self._slot.calls.count += 1
        offer = self._slot.current
        misfit: UsageError | None = None
        given = {name: each for name, each in columns.items() if name not in (SEED, TEMPERATURE)} if draw else columns
        for loaded in offer.choices:
            try:
                feed = convert_columns(loaded.session.signature, given)
                break
            except UsageError as error:
                misfit = misfit or error
        else:
            return self._fall_back_rows(offer, misfit or NoModelError(offer.misfit or NOT_ARRIVED), columns, draw)
        count = len(next(iter(feed.values())))
        if states is not None and len(states) != count:
            raise UsageError(f"there are {len(states)} players for {count} samples")
        if states and loaded.state:
            for state in states:
                state.follow_episodes()
            ports = (port for port, _, _ in loaded.state if port.name not in columns)
            feed |= {port.name: np.concatenate([state.of(port) for state in states]) for port in ports}
        if draw:
            temperature = drawing.temperature_of(columns, loaded.input_names)
            seeds = drawing.seeds_of(columns, loaded.input_names, self._rng, count)
            if loaded.draws:
                feed |= {TEMPERATURE: np.full(count, temperature, np.float32), SEED: seeds}
            elif problem := _cannot_draw(loaded, columns, temperature):
                return self._fall_back_rows(offer, problem, columns, draw)
        reason = self._check_drift(loaded.bounds.why_most_far(feed), weight=count)
        if reason and self.fallback:
            return self._fall_back_rows(offer, NoModelError(reason), columns, draw)
        try:
            results = loaded.session.run_feed(feed)
            outputs = {name: results[name] for name, _, _ in loaded.outputs}
            for name, values in outputs.items():
                _check_numbers(name, values)
        except BadModelError as error:
            for state in states or ():
                state.reset()
            return self._fall_back_rows(offer, error, columns, draw)
        if draw:
            outputs |= drawing.draw_from(loaded.heads, outputs, temperature, seeds)
        if states and loaded.state:
            carried = {port.name: outputs[source].copy() for port, source, _ in loaded.state}
            for row, state in enumerate(states):
                state.values = {name: values[row : row + 1] for name, values in carried.items()}
        self._slot.note(offer, loaded, reason or _earlier_version_reason(misfit))
        return outputs

    def for_player(self, player: Hashable) -> "Model":
        """The handle that carries the state and memory of a player, given by name, or the state of one episode.

        It shares the version. `reset(player)` drops it, and an episode's goes with the episode.
        """
        handles: Any = self._episodes if hasattr(type(player), "ended") else self._players
        if (handle := handles.get(player)) is None:
            handle = type(self)(self._slot, self.fallback, player if handles is self._players else self._player)
            if handles is self._episodes:
                handle._state = CarriedState(self._slot, episode=cast(Owner, player))
            handle._rng = self._rng
            handle = handles.setdefault(player, handle)
        return handle  # type: ignore[no-any-return]

    def reset(self, player: Hashable | None = None) -> None:
        """Set carried state back to zero. The end of its episode does that too."""
        handles: Any = self._episodes if hasattr(type(player), "ended") else self._players
        if handle := self if player is None else handles.pop(player, None):
            handle._state.reset()

    def remember(self, /, **values: Any) -> bool:
        """Add one sample to this player's history, which stays on the device. False if the disk refused it."""
        return self.remember_batch(**{name: [value] for name, value in values.items()})

    def remember_batch(self, /, **columns: Any) -> bool:
        """As `remember`, for values that have a batch axis in front."""
        memory = self._slot.memory
        return memory is not None and memory.remember(player_id(self._player), self.name, columns)

    def recall(self) -> dict[str, Array]:
        """The newest samples that were remembered, in this run or earlier ones, as columns. The oldest comes first."""
        memory = self._slot.memory
        return memory.recall(player_id(self._player), self.name) if memory else {}

    @contextlib.contextmanager
    def hold(self) -> Iterator["Model"]:
        """Keep the present version for the length of the block. A newer one takes over when the last hold ends."""
        self._slot.hold()
        try:
            yield self
        finally:
            self._slot.release()

    def wait(self, timeout: float | None = None, newer_than: str | None = None) -> bool:
        """Block until a version other than `newer_than` is in use. False if `timeout` seconds pass first."""
        timeout = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        with self._slot.changed:
            return self._slot.changed.wait_for(lambda: self.version not in (None, newer_than), timeout)

    def status(self) -> dict[str, Any]:
        return self._slot.status()

    def _history(self, offer: PendingVersion) -> dict[str, Array]:
        """The player's memory, in the graph's shapes. A new player has an empty column for each input."""
        ports = [p for loaded in offer.choices for p in loaded.required if is_column(p) and p.name != OFFERED]
        history = self.recall() or {port.name: np.zeros(0, port.dtype) for port in ports}
        for port in ports:
            with contextlib.suppress(KeyError, ValueError):  # The call then finds what does not fit.
                history[port.name] = history[port.name].reshape(len(history[port.name]), *port.shape[1:])
        return history

    def _states_of(self, players: Iterable[Hashable] | None) -> list[CarriedState] | None:
        if players is None:
            return None
        try:
            states = [self.for_player(player)._state for player in players]
        except TypeError:
            raise UsageError(f"players must be a list of names or of episodes, not {players!r:.60}") from None
        if len(set(states)) < len(states):
            raise UsageError("a player can appear only once in a batch, since each call is one step")
        return states

    def _feed_state(self, loaded: Loaded, inputs: Mapping[str, Any], feed: dict[str, Array]) -> None:
        """State that the caller passes comes first."""
        state = self._state
        state.follow_episodes()
        for port, _, convert in loaded.state:
            feed[port.name][...] = convert(inputs[port.name]) if port.name in inputs else state.of(port)

    def _check_drift(self, far: str | None, weight: int = 1) -> str | None:
        """Count one drift check, where `far` says why its sample was out of range. Returns that once it persists."""
        self._strikes = self._strikes + weight if far else 0
        self._until_check = 0 if far else PERIOD - 1
        return far if self._strikes >= STRIKES else None

    def _fall_back(self, offer: PendingVersion, error: PeerloomError, draw: bool) -> Fallback:
        self._slot.note(offer, None, str(error))
        if self.fallback is None:
            no_version = self._slot.load_error or offer.misfit or f"{error}: give a fallback, or wait() for one"
            raise type(error)(f"model {self.name!r} cannot answer: {error if offer.choices else no_version}") from None
        self._slot.fallback_calls += 1
        fallback = functools.partial(drawing.call_fallback, self.fallback) if draw else self.fallback
        return functools.partial(self._watched_fallback, offer, fallback) if offer.withheld else fallback

    def _fall_back_rows(
        self, offer: PendingVersion, error: PeerloomError, columns: Mapping[str, Any], draw: bool
    ) -> dict[str, Array]:
        fallback = self._fall_back(offer, error, draw)
        shared = {n: each for n, each in columns.items() if draw and n in drawing.KEYWORDS and not np.ndim(each)}
        return _call_rows(functools.partial(fallback, **shared), {n: columns[n] for n in columns if n not in shared})

    def _watched_fallback(self, offer: PendingVersion, fallback: Fallback, /, **inputs: Any) -> Any:
        answer = fallback(**inputs)
        self._slot.fallback_answered(offer, answer)
        return answer


def _earlier_version_reason(misfit: UsageError | None) -> str | None:
    return f"an earlier version answers, since for the newest {misfit}" if misfit else None


def _cannot_draw(loaded: Loaded, inputs: Mapping[str, Any], temperature: float) -> UsageError | None:
    """Why `act` fails on a version whose graph takes no seed, if it does."""
    if loaded.heads or (not temperature and not loaded.is_random):
        return None
    if not loaded.is_random:
        return UsageError("this version gives no `probabilities` or `logits` for `act` to draw from; call it plainly")
    if temperature != 1 or drawing.setting(inputs, SEED, loaded.input_names) is not None:
        return UsageError("this version draws with random operators of its own, which take no temperature or seed")
    return None


def _check_numbers(name: str, values: Array | float) -> None:
    """Minus infinity is a number: it is the logit of a masked action."""
    if not np.less(values, np.inf).all():
        raise BadModelError(f"output {name!r} holds NaN or infinity")


def _call_rows(fallback: Fallback, columns: Mapping[str, Any]) -> dict[str, Array]:
    try:
        rows = list(zip(*columns.values(), strict=True))
    except (TypeError, ValueError) as error:
        raise UsageError(f"each input of a batch needs one value for each sample: {error}") from error
    answers: list[Arrays] = [fallback(**dict(zip(columns, row, strict=True))) for row in rows]
    if not all(isinstance(answer, Mapping) for answer in answers):
        raise UsageError("to answer a batch, the fallback must return its outputs by name, in a dict")
    return {name: np.array([answer[name] for answer in answers]) for name in (answers[0] if answers else ())}

"""The model as a game sees it: a function from named inputs to named outputs, which is never in the middle of a swap.

The fallback answers when there is no version, when no version takes these inputs or gives this build's outputs,
when the inputs have drifted, and when inference fails or gives NaN. With no fallback, drift is only reported, and
the other cases raise.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from math import isfinite
from typing import Any

import numpy as np
from numpy import ndarray, vdot

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.node.models.drift import PERIOD, STRIKES
from peerloom.node.models.inputs import MISSING, OFFERED, convert_columns, is_column
from peerloom.node.models.lists import pad_sample
from peerloom.node.models.slot import NOT_ARRIVED, Loaded, ModelSlot, PendingVersion
from peerloom.node.models.version import Array, Arrays, BadModelError, NoModelError
from peerloom.node.spool.players import player_id

Fallback = Callable[..., Any]


class Model:
    """Any thread may call it. A model with carried state needs a handle for each player: see `for_player`."""

    def __init__(self, slot: ModelSlot, fallback: Fallback | None = None, player: Any = None) -> None:
        self.name = slot.name
        self.fallback = fallback
        self._slot, self._player = slot, player
        self._state: dict[str, Array] = {}
        self._players: dict[Hashable, Model] = {}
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
        slot = self._slot
        slot.calls.count += 1
        offer = slot.current
        if len(inputs) < 2 and (not inputs or OFFERED in inputs):
            inputs = self._history(offer) | inputs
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
            return self._fall_back(offer, misfit or NoModelError(offer.misfit or NOT_ARRIVED))(**inputs)

        reason = None
        self._until_check -= 1
        if self._until_check < 0:
            reason = self._check_drift(loaded.bounds.why_far(feed))
            if reason and self.fallback:
                return self._fall_back(offer, NoModelError(reason))(**inputs)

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
            self._state = {}
            return self._fall_back(offer, BadModelError(f"inference failed: {error}"))(**inputs)

        if loaded.state:
            self._state = {port.name: np.array([outputs[source]], port.dtype) for port, source, _ in loaded.state}
        if misfit or reason or slot.reason or loaded is not slot.noted:
            slot.note(offer, loaded, reason or _earlier_version_reason(misfit))
        return outputs

    def batch(self, /, **columns: Any) -> dict[str, Array]:
        """Answer many samples at once; the first axis of each input and output counts them.

        State is not carried: pass it as an input, or it starts at zero. The fallback is called once for each sample.
        """
        self._slot.calls.count += 1
        offer = self._slot.current
        misfit: UsageError | None = None
        for loaded in offer.choices:
            try:
                feed = convert_columns(loaded.session.signature, columns)
                break
            except UsageError as error:
                misfit = misfit or error
        else:
            return _call_rows(self._fall_back(offer, misfit or NoModelError(offer.misfit or NOT_ARRIVED)), columns)
        far = loaded.bounds.why_most_far(feed)
        reason = self._check_drift(far, weight=len(next(iter(feed.values()))))
        if reason and self.fallback:
            return _call_rows(self._fall_back(offer, NoModelError(reason)), columns)
        try:
            outputs = loaded.session.run_feed(feed)
            for name, values in outputs.items():
                _check_numbers(name, values)
        except BadModelError as error:
            return _call_rows(self._fall_back(offer, error), columns)
        self._slot.note(offer, loaded, reason or _earlier_version_reason(misfit))
        return outputs

    def for_player(self, player: Hashable) -> "Model":
        """The handle that carries this player's state and memory. It shares the version; `reset(player)` drops it."""
        return self._players.get(player) or self._players.setdefault(player, Model(self._slot, self.fallback, player))

    def reset(self, player: Hashable | None = None) -> None:
        """Set carried state back to zero, as at the start of an episode."""
        handle = self if player is None else self._players.pop(player, None)
        if handle:
            handle._state = {}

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
        """The player's memory or, for a new player, an empty column for each input of any length."""
        ports = (port for loaded in offer.choices for port in loaded.required if port.name != OFFERED)
        return self.recall() or {p.name: np.zeros((0, *p.shape[1:]), p.dtype) for p in ports if is_column(p)}

    def _feed_state(self, loaded: Loaded, inputs: Mapping[str, Any], feed: dict[str, Array]) -> None:
        """State outlives a swap unless its shape changed. State that the caller passes comes first."""
        for port, _, convert in loaded.state:
            carried = self._state.get(port.name)
            if port.name in inputs:
                carried = convert(inputs[port.name])
            elif carried is None or carried.shape[1:] != port.shape or carried.dtype != port.dtype:
                carried = np.zeros((1, *port.shape), port.dtype)
            feed[port.name][...] = carried

    def _check_drift(self, far: str | None, weight: int = 1) -> str | None:
        """Count one drift check, where `far` says why its sample was out of range. Returns that once it persists."""
        self._strikes = self._strikes + weight if far else 0
        self._until_check = 0 if far else PERIOD - 1
        return far if self._strikes >= STRIKES else None

    def _fall_back(self, offer: PendingVersion, error: PeerloomError) -> Fallback:
        self._slot.note(offer, None, str(error))
        if self.fallback is None:
            no_version = self._slot.load_error or offer.misfit or f"{error}: give a fallback, or wait() for one"
            raise type(error)(f"model {self.name!r} cannot answer: {error if offer.choices else no_version}") from None
        self._slot.fallback_calls += 1
        return functools.partial(self._watched_fallback, offer, self.fallback) if offer.withheld else self.fallback

    def _watched_fallback(self, offer: PendingVersion, fallback: Fallback, /, **inputs: Any) -> Any:
        answer = fallback(**inputs)
        self._slot.fallback_answered(offer, answer)
        return answer


def _earlier_version_reason(misfit: UsageError | None) -> str | None:
    return f"an earlier version answers, since for the newest {misfit}" if misfit else None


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

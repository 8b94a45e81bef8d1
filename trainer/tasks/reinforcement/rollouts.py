"""Turns recorded samples into rollouts: runs of consecutive steps, each of which ends its episode or bootstraps.

A step is learned from once the observation after it is known. So the last step of an unfinished episode only lends
its value to those before it, and comes again at the head of the episode's next run. Nothing waits for an episode to
end. A run that arrives out of order, or follows a quarantined sample, starts afresh.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import default_of
from peerloom.trainer.data.examples import PICKED, SOURCE, Array, Examples, joined
from peerloom.trainer.data.list_fields import padded_columns

TAILS_MAX = 2**16  # Unfinished episodes. The one that has been silent for longest is forgotten first.
TAIL_BYTES_MAX = 2**26
REWARD = "_reward"

STEP = np.dtype(
    [
        ("reward", "<f8"),
        ("version", "S64"),  # The one that the sample names. Empty where the fallback played.
        ("bot", "?"),
        ("is_last", "?"),  # In its run.
        ("bootstraps", "?"),  # What followed is unknown, so only the value of its observation is used.
        ("learns", "?"),  # It does not bootstrap, `where` picks it, and its mask allows its action.
    ]
)


class FinishedEpisode(NamedTuple):
    """An episode that was seen from its beginning to its end."""

    total_reward: float
    context: Context


@dataclass
class Rollout:
    rows: Array  # Examples.
    steps: Array  # A `STEP` for each.
    finished: list[FinishedEpisode]


def joined_rollouts(parts: Sequence[Rollout]) -> Rollout:
    rows, steps = joined([each.rows for each in parts], parts[0].rows.dtype), [each.steps for each in parts]
    return Rollout(rows, joined(steps, STEP), [episode for each in parts for episode in each.finished])


def discounted_sums(values: Array, factors: Array) -> Array:
    """sums[t] = values[t] + factors[t] * sums[t + 1]."""
    sums, later = [], 0.0
    for value, factor in zip(values[::-1].tolist(), factors[::-1].tolist(), strict=True):
        sums.append(later := value + factor * later)
    return np.array(sums[::-1])


def has_outcome_reward(examples: Examples) -> bool:
    return any(field.name == examples.spec.reward for field in examples.stream.outcome)


def discount_of(examples: Examples) -> float:
    """An outcome is worth the same however late it comes."""
    return 1.0 if has_outcome_reward(examples) else examples.spec.discount


class _Piece(NamedTuple):
    """Consecutive samples with one context."""

    samples: Array
    offset: int
    context: Context

    @property
    def stop(self) -> int:
        return self.offset + len(self.samples)


class _Tail(NamedTuple):
    """An unfinished episode's last step, after as many before it as the model looks back."""

    piece: _Piece
    total_reward: float  # NaN if a part of the episode is missing.


class RolloutReader:
    """It reads only samples that name the model, as one that was in use or whose fallback answered."""

    def __init__(self, name: str, examples: Examples) -> None:
        self._name, self._examples = name, examples
        fields = [field for field in examples.stream.fields if field.name in (examples.dtype.names or ())]
        self._inputs = {field.name for field in examples.inputs}
        self._fields = {field.name: field for field in fields}
        self._outcome = next((each for each in examples.stream.outcome if each.name == examples.spec.reward), None)
        columns = [(field.name, field.value_dtype) for field in fields]
        self._dtype = np.dtype([*columns, (REWARD, "<f8"), (PICKED, "?"), (SOURCE, "<i8")])
        self._tails_max = min(TAILS_MAX, TAIL_BYTES_MAX // (self._dtype.itemsize * (examples.lookback + 1)) + 1)
        self._tails: dict[bytes, _Tail] = {}
        self.illegal = 0  # Recorded actions that their own masks forbid.

    def read(self, batch: Batch, source: int, picked: Array | bool = True) -> Rollout | None:
        samples = np.zeros(batch.rows, self._dtype)
        for name in self._fields:
            samples[name] = batch.columns[name]
        samples[PICKED], samples[SOURCE] = picked, source
        if self._outcome is None:
            samples[REWARD] = batch.columns[self._examples.spec.reward or ""]
        episodes: dict[bytes, list[tuple[Segment, Array]]] = defaultdict(list)
        for segment, span in batch.spans():
            if self._name in segment.context.versions or self._name in segment.context.fallback:
                episodes[segment.episode].append((segment, samples[span]))
        runs = [run for episode, parts in episodes.items() for run in self._runs(episode, parts)]
        return self._rollout(runs) if runs else None

    def sources(self) -> Array:
        return joined([tail.piece.samples for tail in self._tails.values()], self._dtype)[SOURCE]

    def erase(self, sources: Array) -> None:
        if np.isin(self.sources(), sources).any():
            kept = (item for item in self._tails.items() if not np.isin(item[1].piece.samples[SOURCE], sources).any())
            self._tails = dict(kept)

    def _runs(self, episode: bytes, parts: list[tuple[Segment, Array]]) -> Iterator["_Run"]:
        run, tail = _Run(episode, [], 0, np.nan), self._tails.pop(episode, None)
        if tail and tail.piece.stop == parts[0][0].offset:
            run, tail = _Run(episode, [tail.piece], len(tail.piece.samples) - 1, tail.total_reward), None
        for segment, samples in parts:
            if run.pieces and run.pieces[-1].stop != segment.offset:
                yield run
                run = _Run(episode, [], 0, np.nan)
            if len(samples):
                run.pieces.append(_Piece(samples, segment.offset, segment.context))
                run.total_reward = (run.total_reward if segment.offset else 0) + float(samples[REWARD].sum())
        if run.pieces and segment.end:
            self._end(run, segment)
        elif run.pieces:
            keep, last = self._examples.lookback + 1, run.pieces[-1]
            samples = joined([piece.samples[-keep:] for piece in run.pieces], self._dtype)[-keep:].copy()
            ours = _Tail(_Piece(samples, last.stop - len(samples), last.context), run.total_reward)
            self._tails[episode] = tail if tail and tail.piece.stop > last.stop else ours
            if len(self._tails) > self._tails_max:
                del self._tails[next(iter(self._tails))]
        if run.pieces:
            yield run

    def _end(self, run: "_Run", ending: Segment) -> None:
        """An episode that was cut short goes on in its final observation's value, unless its outcome is the reward."""
        last, field = run.pieces[-1], self._outcome
        if field is None:
            run.is_terminal = ending.end == "terminated"
        elif field.name in ending.outcome or (field.default is not None and ending.end == "terminated"):
            given = ending.outcome.get(field.name)
            reward = float(default_of(field) if given is None else np.frombuffer(given, field.storage)[0])
            last.samples[REWARD][-1], run.total_reward, run.is_terminal = reward, reward, True
        run.is_finished = run.is_terminal or (field is None and ending.end == "truncated")
        if not run.is_terminal and ending.end != "terminated" and not self._inputs.isdisjoint(ending.final):
            final = last.samples[-1:].copy()
            for name in self._fields.keys() & ending.final.keys():
                final[name] = np.frombuffer(ending.final[name], self._dtype[name])
            final[REWARD] = 0
            run.pieces.append(_Piece(final, last.stop, last.context))

    def _rollout(self, runs: list["_Run"]) -> Rollout:
        examples, pieces = self._examples, [piece for run in runs for piece in run.pieces]
        samples = joined([piece.samples for piece in pieces], self._dtype)
        segments = [Segment(run.episode, run.pieces[0].offset, run.length) for run in runs]
        lengths, counts = np.array([run.length for run in runs]), [len(piece.samples) for piece in pieces]
        lasts, places = lengths.cumsum() - 1, np.arange(len(samples))
        firsts = (lasts + 1 - lengths).repeat(lengths)

        rows = np.zeros(len(samples), examples.dtype)
        values = padded_columns({name: samples[name] for name in (*self._fields, PICKED)})
        window = places[:, None] + np.arange(1 - examples.spec.window, 1)
        for field in examples.inputs:
            target = examples.fed_back.get(field.name)
            if target or examples.spec.window > 1:
                column = values[target or field.name][np.maximum(window - bool(target), firsts[:, None])]
                if target:
                    column[window <= firsts[:, None]] = 0
                rows[field.name] = values[field.name] = column if examples.spec.window > 1 else column[:, 0]
        examples.fill(rows, 0, segments, values)
        rows[SOURCE] = samples[SOURCE]

        steps = np.zeros(len(samples), STEP)
        versions = [piece.context.versions.get(self._name, "").encode() for piece in pieces]
        steps["reward"], steps["version"] = samples[REWARD], np.array(versions, "S64").repeat(counts)
        steps["bot"] = np.repeat([piece.context.bot for piece in pieces], counts)
        steps["is_last"][lasts], steps["bootstraps"][lasts] = True, [not run.is_terminal for run in runs]
        is_new = places - firsts >= np.repeat([run.history for run in runs], lengths)
        steps["learns"] = samples[PICKED] & ~steps["bootstraps"] & is_new
        if (allowed := examples.allowed(rows)) is not None:
            self.illegal += int((steps["learns"] & ~allowed).sum())
            steps["learns"] &= allowed
        whole = [run for run in runs if run.is_finished and np.isfinite(run.total_reward)]
        finished = [FinishedEpisode(run.total_reward, run.pieces[-1].context) for run in whole]
        return Rollout(rows.compress(is_new), steps.compress(is_new), finished)


@dataclass
class _Run:
    episode: bytes
    pieces: list[_Piece]
    history: int  # How many of its first samples are only there to be looked back on.
    total_reward: float
    is_terminal: bool = False
    is_finished: bool = False

    @property
    def length(self) -> int:
        return self.pieces[-1].stop - self.pieces[0].offset

"""The examples that judge a model and never train it: a stable share of the episodes, or a pinned dataset version.

Only a bounded sample is kept: the stretches of play with the lowest hashes, which no order of arrival changes.
"""

from collections.abc import Callable, Mapping

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Session, Version
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.candidate import Score
from peerloom.trainer.data.examples import EPISODE, OFFSET, SOURCE, Array, Examples, joined
from peerloom.trainer.data.reading import ExampleReader
from peerloom.trainer.tasks.measures import guess_score, measure, weighted_by_return
from peerloom.trainer.tasks.suspicion import suspect_episodes

ROWS_MAX = 8192
BYTES_MAX = 32 * 2**20
STRETCH = 64  # Rows of one episode that stay or go together.
PASS_BYTES = 2**20  # How much goes through a model at once.


def _priority(rows: Array) -> Array:
    mixed = (rows[EPISODE] + (rows[OFFSET] // STRETCH).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)  # type: ignore[no-any-return]


def answer_all(answer: Callable[[Array], Mapping[str, Array]], rows: Array) -> dict[str, Array]:
    """A model's outputs for many rows, a bounded number at a time."""
    size = int(np.clip(PASS_BYTES // rows.itemsize, 8, 512))
    answers = [answer(rows[start : start + size]) for start in range(0, len(rows), size)]
    return {name: np.concatenate([each[name] for each in answers]) for name in answers[0]}


def score(examples: Examples, outputs: Mapping[str, Array], rows: Array) -> Score | None:
    """Totals by episode or, with `split_by`, by group, since those are what is independent."""
    if not (measures := measure(examples, outputs, rows)):
        return None
    spec, first, suspect = examples.spec, next(iter(measures)), None
    groups, index = np.unique(examples.groups(rows), return_inverse=True)
    if spec.distrusts and not spec.benchmark and first in ("log_likelihood", "clipped_explained", "combined"):
        suspect = suspect_episodes(measures[first] - guess_score(examples, rows), index)
    if spec.task == "reward":
        measures = weighted_by_return(spec, measures, rows) | measures
    totals = {name: np.bincount(index, values).astype(np.float64) for name, values in measures.items()}
    return Score(groups, np.bincount(index).astype(np.float64), totals, suspect)


class HeldOut:
    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._rows_max = int(np.clip(BYTES_MAX // examples.dtype.itemsize, 16, ROWS_MAX))
        self._parts: list[Array] = []
        self._count = 0
        self._priority_max = np.uint64(2**64 - 1)
        self.changes = 0

    @classmethod
    def read(cls, examples: Examples, reader: ExampleReader, *, whole: bool) -> "HeldOut":
        """From all that `reader` has, or from its held-out episodes only."""
        held = cls(examples)
        for seq, _ in reader.listing():
            for rows in reader.read(seq):
                held.add(rows if whole else rows.compress(examples.is_held_out(rows)))
        return held

    def __len__(self) -> int:
        return min(self._count, self._rows_max)

    @property
    def rows(self) -> Array:
        """In the order of play."""
        if len(self._parts) != 1:
            rows = joined(self._parts, self._examples.dtype)
            if len(rows) > self._rows_max:
                priority = _priority(rows)
                kept = np.lexsort((rows[OFFSET], priority))[: self._rows_max]
                rows, self._priority_max = rows.take(kept), priority[kept[-1]]
            self._parts, self._count = [rows.take(np.lexsort((rows[OFFSET], rows[EPISODE])))], len(rows)
        return self._parts[0]

    def add(self, rows: Array) -> None:
        rows = rows.compress(_priority(rows) <= self._priority_max)
        if len(rows):
            self._parts = [*(self._parts or [rows[:0]]), rows]
            self._count += len(rows)
            self.changes += 1
            if self._count > 2 * self._rows_max:
                self._count = len(self.rows)

    def erase(self, sources: Array) -> None:
        erased = np.isin(self.rows[SOURCE], sources)
        if erased.any():
            self._parts, self._priority_max = [self.rows.compress(~erased)], np.uint64(2**64 - 1)
            self._count = len(self.rows)
            self.changes += 1

    def judge(self, version: Version) -> Score | None:
        """None if there is nothing to judge on, or the version reads or answers other fields than this model."""
        rows, examples = self.rows, self._examples
        if not len(rows) or not {port.name for port in version.signature.required} <= set(examples.spec.inputs):
            return None
        session = Session(version)
        try:
            if set(version.signature.state) == set(examples.state_names):
                outputs = answer_all(lambda part: _visible(version, session.run_batch(examples.feed(part))), rows)
            else:
                outputs = _play_through(examples, version, session, rows)
        except PeerloomError:
            return None
        return score(examples, outputs, rows)


def _visible(version: Version, outputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name: value for name, value in outputs.items() if name not in version.signature.state.values()}


def _play_through(examples: Examples, version: Version, session: Session, rows: Array) -> dict[str, Array]:
    """Run a model with carried state of its own as a game would, each episode step by step."""
    _, starts, lengths = np.unique(rows[EPISODE], return_index=True, return_counts=True)
    starts, state = starts[np.argsort(-lengths, kind="stable")], version.signature.zero_state(len(starts))
    outputs: dict[str, Array] = {}
    for step in range(lengths.max()):
        places = starts[: (lengths > step).sum()] + step
        feed = examples.feed(rows.take(places))
        given = {port.name: feed[port.name] for port in version.signature.required}
        answers = session.run_batch(given | {name: value[: len(places)] for name, value in state.items()})
        state = {name: answers[source] for name, source in version.signature.state.items()}
        for name, value in _visible(version, answers).items():
            outputs.setdefault(name, np.zeros((len(rows), *value.shape[1:]), value.dtype))[places] = value
    return outputs


def examples_of(spec: ModelSpec, catalog: Catalog) -> Examples:
    return Examples(spec, catalog.stream(spec.stream))


def held_out_of(spec: ModelSpec, catalog: Catalog) -> HeldOut:
    examples = examples_of(spec, catalog)
    return HeldOut.read(examples, ExampleReader(examples, catalog, spec.benchmark), whole=spec.benchmark is not None)


def judge_for(spec: ModelSpec, catalog: Catalog) -> Callable[[Version], Score | None]:
    """Judges as the model's Learner does, with no torch and no lock. It reads the stream once."""
    return held_out_of(spec, catalog).judge if spec.task else lambda version: None

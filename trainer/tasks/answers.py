"""Runs a version on held-out examples, as a game would."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from peerloom.node.models import Session, Version
from peerloom.trainer.data.examples import Array, Examples
from peerloom.trainer.data.sequences import run_edges

CHUNK_BYTES = 2**20  # How much goes through a model at once.
EPISODE_STEPS_MAX = 2**62


def chunk_rows(rows: Array) -> int:
    return int(np.clip(CHUNK_BYTES // rows.itemsize, 8, 512))


def joined_answers(answers: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([each[name] for each in answers]) for name in answers[0]}


def answer_all(answer: Callable[[Array], Mapping[str, Array]], rows: Array) -> dict[str, Array]:
    """A model's outputs for many rows, a bounded number at a time."""
    size = chunk_rows(rows)
    return joined_answers([answer(rows[start : start + size]) for start in range(0, len(rows), size)])


def answers_of(version: Version, session: Session, examples: Examples, rows: Array) -> dict[str, Array]:
    """The version's outputs for each row, without its carried state."""
    if set(version.signature.episode_state) == set(examples.state_names) and not examples.spec.memory:
        return answer_all(lambda part: _visible(version, session.run_batch(examples.model_inputs(part))), rows)
    return _play_through(examples, version, session, rows)


def _visible(version: Version, outputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name: value for name, value in outputs.items() if name not in version.signature.state.values()}


def _play_through(examples: Examples, version: Version, session: Session, rows: Array) -> dict[str, Array]:
    """Run a model with carried state of its own as a game would, each episode step by step.

    The previous action is the recorded one, since that is what led to the recorded situation.
    """
    edges = run_edges(rows, examples.sequence_length or EPISODE_STEPS_MAX)
    starts, lengths = edges[:-1], np.diff(edges)
    taken = [
        port.name
        for port in version.signature.inputs
        if port.name not in version.signature.state or port.name in examples.fed_back
    ]
    starts, state = starts[np.argsort(-lengths, kind="stable")], version.signature.zero_state(len(starts))
    outputs: dict[str, Array] = {}
    for step in range(lengths.max()):
        places = starts[: (lengths > step).sum()] + step
        feed = examples.model_inputs(rows.take(places))
        given = {name: feed[name] for name in taken}
        answers = session.run_batch({name: value[: len(places)] for name, value in state.items()} | given)
        state = {name: answers[source] for name, source in version.signature.state.items()}
        for name, value in _visible(version, answers).items():
            outputs.setdefault(name, np.zeros((len(rows), *value.shape[1:]), value.dtype))[places] = value
    return outputs

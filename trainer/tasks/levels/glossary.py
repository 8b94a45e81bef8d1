"""Builds the lexicon that a device reads prompts with.

The sentence encoder is far too large to ship. So it is asked here, once, which known word each word of its dictionary
is nearest to, and only that table travels. A word is left out if nothing is near, or two opposites are about as near.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.prompts.words import (
    ALIKE,
    COLOURS,
    DEGREES,
    KINDS,
    ROLES,
    Role,
    first_known,
    stem_of,
)
from peerloom.node.models.generators.sampling import Array
from peerloom.trainer.tasks.levels.encoder import SentenceEncoder

log = logging.getLogger(__name__)

# Cosines, after the dictionary's mean vector is taken off. They were tuned with all-MiniLM-L6-v2.
NOUN_MIN = 0.33
SURE_MIN = 0.48  # For degrees, colours, and words that have another meaning.
WANTED_BONUS = 0.08  # For a meaning that the game has.
OPPOSITE_MARGIN = 0.05
GROUP_EXAMPLES_MIN = 50  # With fewer, phrases may exclude each other by chance.


class Glossary:
    """The encoder is loaded when it is first needed. If that fails, prompts are read by their keywords."""

    def __init__(self, source: str, project_folder: Path) -> None:
        self._source, self._folder = source, project_folder
        self._neighbours: dict[frozenset[str], dict[str, str]] = {}
        self.error: str | None = None

    def lexicon(self, legend: Legend, descriptions: Array) -> Lexicon:
        """`descriptions` has the phrase numbers of each example."""
        return Lexicon(self.neighbours(legend), exclusive_groups(legend, descriptions))

    def neighbours(self, legend: Legend) -> dict[str, str]:
        words = PromptReader(legend).game_words
        if words not in self._neighbours and self._source and self.error is None:
            try:
                self._neighbours = {words: nearest_known_words(SentenceEncoder(self._source, self._folder), words)}
            except Exception as error:  # The hub, the tokenizer and ONNX Runtime have no common base.
                self.error = f"{type(error).__name__}: {error}"
                log.warning("prompts will be read by keyword, since %r did not load: %s", self._source, self.error)
        return self._neighbours.get(words, {})


def nearest_known_words(encoder: SentenceEncoder, game_words: frozenset[str]) -> dict[str, str]:
    dictionary, vectors = encoder.dictionary()
    centre, meanings = vectors.mean(axis=0), _meanings(game_words)
    anchors = sorted({stem for meaning in meanings for stem in meaning})
    spelt = set(dictionary)
    # A noun's two forms together say more of its meaning, and less of its spelling.
    plurals = [stem if stem in DEGREES or f"{stem}s" not in spelt else f"{stem}s" for stem in anchors]
    cosines = _unit(vectors - centre) @ _unit(encoder.encode(anchors) + encoder.encode(plurals) - 2 * centre).T
    columns = {stem: column for column, stem in enumerate(anchors)}
    scores = np.stack([_closeness(cosines[:, [columns[stem] for stem in meaning]]) for meaning in meanings], axis=1)
    is_wanted = np.array([bool(game_words & {*meaning}) for meaning in meanings])
    found: dict[str, str] = {}
    listed = game_words | COLOURS | {stem for stem, role in ROLES.items() if role is not Role.DEGREE}
    for row in np.argsort(scores.max(axis=1))[np.sort(scores.max(axis=1)) >= NOUN_MIN]:  # The surest form wins.
        stem = stem_of(dictionary[row])
        is_listed = stem in ALIKE or stem in DEGREES  # It has a meaning, and may gain only one of this game's.
        best = int(np.argmax(scores[row] * is_wanted if is_listed else scores[row] + WANTED_BONUS * is_wanted))
        near, score = max(meanings[best], key=lambda each: cosines[row, columns[each]]), scores[row, best]
        if near in DEGREES and near not in game_words:
            rivals = [score for each, score in zip(meanings, scores[row], strict=True) if _are_opposed(near, each)]
            least = max(SURE_MIN, max(rivals, default=0) + OPPOSITE_MARGIN)
        elif is_listed:  # The lists know better than the encoder whether two of their words are alike.
            least = np.inf if near in ALIKE else SURE_MIN
        else:
            least = np.inf if not is_wanted[best] else SURE_MIN if near in COLOURS else NOUN_MIN
        if score >= least and stem != near and not first_known(stem, listed):
            found[stem] = near
    return dict(sorted(found.items()))


def _meanings(game_words: frozenset[str]) -> list[Sequence[str]]:
    """Sets of words that mean the same. Those that the game has no use for keep their neighbours away from it."""
    poles: dict[tuple[str, int], list[str]] = {}
    for stem, scales in DEGREES.items():
        for scale, levels in scales.items():
            poles.setdefault((scale, levels[-1]), []).append(stem)
    own = sorted(stem for stem in game_words - ALIKE.keys() if len(stem) > 2 and ROLES.get(stem) in (None, Role.FILLER))
    return [*KINDS, *poles.values(), *([stem] for stem in own)]


def _closeness(cosines: Array) -> Array:
    """Mostly the best of a set's cosines. The second counts too, since one word may have another sense."""
    ranked = np.sort(cosines, axis=1)
    return np.asarray(0.6 * ranked[:, -1] + 0.4 * ranked[:, -2] if ranked.shape[1] > 1 else 0.9 * ranked[:, -1])


def _are_opposed(stem: str, others: Sequence[str]) -> bool:
    ours, theirs = DEGREES[stem], DEGREES.get(others[0], {})
    return stem not in others and any(ours[scale] != theirs[scale] for scale in ours.keys() & theirs.keys())


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def exclusive_groups(legend: Legend, descriptions: Array) -> tuple[tuple[str, ...], ...]:
    """Sets of phrases of which every example has exactly one. Phrases that share words are tried together first."""
    amounts, groups = legend.amounts, []
    marks = {
        phrase: mark
        for number, phrase in enumerate(legend.phrases, 1)
        if phrase and phrase not in amounts and (mark := (descriptions == number).any(axis=1)).any()
    }
    for first in sorted(marks) if len(descriptions) >= GROUP_EXAMPLES_MIN else ():
        if first not in marks:
            continue
        group, covered = [first], marks[first]
        for other in sorted(
            marks, key=lambda each: (-len({*each.split()} & {*first.split()}), -marks[each].sum(), each)
        ):
            if not (covered & marks[other]).any():
                group, covered = [*group, other], covered | marks[other]
        if covered.all():
            groups.append(tuple(sorted(group)))
            marks = {phrase: mark for phrase, mark in marks.items() if phrase not in group}
    return tuple(groups)

"""Asks the game's judge about levels, and keeps them as rows with the phrases that describe them."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from peerloom.datavault.schema import Stream
from peerloom.node.models.generators.generator import prompt_numbers
from peerloom.node.models.generators.legend import PHRASES_MAX, Legend, Trait
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.node.releases.model_spec import ModelSpec, input_fields
from peerloom.trainer import user_code

log = logging.getLogger(__name__)

Judge = Callable[[list[str]], tuple[bool, Sequence[str]]]

PHRASE_LENGTH_MAX = 64
PHRASE_SHARE = 0.7  # Of a description's phrases, which a prompt made from it names.
NO_SOURCE = -1


def settings_of(spec: ModelSpec) -> GeneratorSpec:
    assert spec.generator is not None
    return spec.generator


class Referee:
    """Calls the game's judge. If the judge raises, the level counts as unplayable, and training goes on."""

    def __init__(self, judge: Judge, legend: Legend) -> None:
        self._judge, self.legend = judge, legend
        self.error: str | None = None  # The judge's last.
        self.dtype = np.dtype(
            [
                ("grid", np.uint8, legend.shape),
                ("prompt", np.uint8, PROMPT_PHRASES_MAX),  # Phrase numbers, like the next.
                ("description", np.uint8, PROMPT_PHRASES_MAX),
                ("context", np.float32, (1 + len(legend.traits),)),
                ("judged", bool),
                ("playable", bool),
                ("feedback", np.float32),  # The player's, in standard deviations from the mean. NaN if there is none.
                ("source", np.int64),  # The shard's seq, for erasure.
            ]
        )

    def rows(self, grids: Array, **columns: Any) -> Array:
        rows = np.zeros(len(grids), self.dtype)
        for name, values in {"grid": grids, "feedback": np.nan, "source": NO_SOURCE, **columns}.items():
            rows[name] = values
        return rows

    def judge(self, rows: Array, *, learn_phrases: bool = False) -> Array:
        """Fill in the verdicts. Only examples teach new phrases, so players cannot use up the room for them."""
        for row in rows:
            playable, phrases = self._ask(row["grid"])
            if playable and learn_phrases and (new := [each for each in phrases if each not in self.legend.phrases]):
                self.legend = replace(self.legend, phrases=(*self.legend.phrases, *new)[:PHRASES_MAX])
            row["judged"], row["playable"], row["description"] = True, playable, prompt_numbers(self.legend, phrases)
        return rows

    def _ask(self, grid: Array) -> tuple[bool, list[str]]:
        try:
            match verdict := self._judge(self.legend.rows(grid)):
                case (playable, [*phrases]) if len(phrases) <= PROMPT_PHRASES_MAX and all(map(_is_phrase, phrases)):
                    return bool(playable), list(dict.fromkeys(phrases))
            raise ValueError(
                f"it must return (playable, phrases), with a list of at most {PROMPT_PHRASES_MAX} phrases "
                f"of 1 to {PHRASE_LENGTH_MAX} characters, and gave {verdict!r:.100}"
            )
        except Exception as error:  # The studio's code may raise anything.
            if self.error is None:
                log.warning("the judge failed, so the level counts as unplayable", exc_info=True)
            self.error = f"{type(error).__name__}: {error}"
            return False, []


def referee_for(spec: ModelSpec, stream: Stream, project_folder: Path) -> Referee:
    """Its legend has no phrases yet: they come from the judge."""
    settings, traits = settings_of(spec), []
    for each in input_fields(spec, stream):
        low, high = float(each.min or 0), float(each.max or 0)
        traits.append(Trait(each.name, low, high, (low + high) / 2 if each.default is None else float(each.default)))
    height, width = stream.field(spec.targets[0]).shape
    legend = Legend((height, width), settings.tiles, settings.pieces, (), settings.synonyms, tuple(traits))
    return Referee(user_code.load(settings.judge, project_folder), legend)


def _is_phrase(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= PHRASE_LENGTH_MAX


def some_of(phrases: Array, rng: np.random.Generator) -> Array:
    """A random part of each row of phrase numbers, as a prompt."""
    return np.sort(phrases * (rng.random(phrases.shape) < PHRASE_SHARE), axis=1)[:, ::-1]


def posed(examples: Array, rng: np.random.Generator) -> Array:
    """Examples as if each had been asked for: by a part of its description, and by a player of any context."""
    rows = examples.copy()
    rows["prompt"] = some_of(rows["description"], rng)
    rows["context"][:, 1:] = rng.uniform(-1, 1, rows["context"][:, 1:].shape)
    return rows


def agrees(rows: Array) -> Array:
    """Whether each level's description has every phrase of its prompt."""
    found = (rows["prompt"][:, :, None] == rows["description"][:, None]).any(axis=2)
    return np.asarray((found | (rows["prompt"] == 0)).all(axis=1))


def succeeds(rows: Array) -> Array:
    return np.asarray(rows["playable"] & agrees(rows))

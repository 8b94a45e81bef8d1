"""Asks the game's judge about levels, and keeps them as rows with the phrases that describe them."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from peerloom.datavault.schema import Stream
from peerloom.node.models.generators.amounts import amount_phrase, is_about
from peerloom.node.models.generators.generator import prompt_numbers
from peerloom.node.models.generators.legend import PHRASES_MAX, Legend, Trait
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.node.models.generators.verdict import Verdict, read_verdict
from peerloom.node.releases.model_fields import input_fields
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer import user_code
from peerloom.trainer.tasks.levels.parts import slots_of

log = logging.getLogger(__name__)

Judge = Callable[[Any], object]  # It takes a level's rows or a character's record. See `read_verdict`.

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
                ("true", bool, PHRASES_MAX + 1),  # By phrase number: its description, and the amounts near its own.
                ("goal", np.uint8, legend.shape),  # A level like it that succeeds, or else the level itself.
                ("context", np.float32, (1 + len(legend.traits),)),
                ("judged", bool),
                ("playable", bool),
                ("feedback", np.float32),  # The player's, in standard deviations from the mean. NaN if there is none.
                ("source", np.int64),  # The shard's seq, for erasure.
            ]
        )

    def rows(self, grids: Array, **columns: Any) -> Array:
        rows = np.zeros(len(grids), self.dtype)
        for name, values in {"grid": grids, "goal": grids, "feedback": np.nan, "source": NO_SOURCE, **columns}.items():
            rows[name] = values
        return rows

    def judge(self, rows: Array, *, learn_phrases: bool = False) -> Array:
        """Fill in the verdicts. Only examples teach new phrases, so players cannot use up the room for them."""
        amounts = self.legend.amounts
        for row in rows:
            verdict, legend = self.ask(row["grid"]), self.legend
            phrases = [*verdict.phrases, *(amount_phrase(*each) for each in verdict.numbers.items())]
            new = [each for each in dict.fromkeys(phrases) if each not in legend.phrases]
            if verdict.playable and learn_phrases and new and len(legend.phrases) < PHRASES_MAX:
                measures = tuple(dict.fromkeys((*legend.measures, *verdict.numbers)))[:PHRASES_MAX]
                legend = self.legend = replace(legend, phrases=(*legend.phrases, *new)[:PHRASES_MAX], measures=measures)
                amounts = legend.amounts
            near = [each for each, (of, value) in amounts.items() if is_about(verdict.numbers.get(of, np.nan), value)]
            row["judged"], row["playable"], row["description"] = True, verdict.playable, prompt_numbers(legend, phrases)
            row["true"] = False
            row["true"][[0, *row["description"], *(legend.phrases.index(each) + 1 for each in near)]] = True
        return rows

    def ask(self, grid: Array) -> Verdict:
        try:
            return read_verdict(self._judge(self.legend.for_judge(grid)))
        except Exception as error:  # The studio's code may raise anything.
            if self.error is None:
                log.warning("the judge failed, so the level counts as unplayable", exc_info=True)
            self.error = f"{type(error).__name__}: {error}"
            return Verdict(False, (), {}, f"the judge failed with {self.error}")


def referee_for(spec: ModelSpec, stream: Stream, project_folder: Path) -> Referee:
    """Its legend has no phrases yet: they come from the judge."""
    settings, traits = settings_of(spec), []
    for each in input_fields(spec, stream):
        low, high = float(each.min or 0), float(each.max or 0)
        traits.append(Trait(each.name, low, high, (low + high) / 2 if each.default is None else float(each.default)))
    targets = [stream.field(name) for name in spec.targets]
    slots = () if settings.tiles else slots_of(targets, settings, project_folder)
    height, width = (1, len(slots)) if slots else targets[0].shape
    legend = Legend((height, width), settings.tiles, settings.pieces, (), settings.synonyms, tuple(traits), slots=slots)
    return Referee(user_code.load(settings.judge, project_folder), legend)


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
    """Whether every phrase of its prompt is true of each level."""
    return np.asarray(np.take_along_axis(rows["true"], rows["prompt"], axis=1).all(axis=1))


def succeeds(rows: Array) -> Array:
    return np.asarray(rows["playable"] & agrees(rows))

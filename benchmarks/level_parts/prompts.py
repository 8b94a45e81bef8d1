"""Prompts in a designer's own words: the 200 of `tests/support/paraphrases.toml`, read as a device reads them.

A prompt is read rightly if it gives every wish of its label and no other, and reports a problem only where the label
has one. Each unrelated sentence is read for each game, and the worst game's figure is given. The hard prompts,
of `paraphrases_hard.toml`, avoid the reader's word lists, and so show what the sentence encoder adds.
"""

import numpy as np

from benchmarks.harness import Row, SkippedError
from peerloom.node.models.generators.attachment import Attachment
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.spec import ENCODER
from peerloom.trainer.tasks.levels.glossary import Glossary
from tests.support.environments import ROOT
from tests.support.paraphrases import BLIND, HARD, HELD_OUT, PromptedGame, is_right, is_wish, load


def _right(games: dict[str, PromptedGame], glossary: Glossary) -> float:
    verdicts = []
    for game in games.values():
        reader = PromptReader(game.legend, Lexicon(glossary.neighbours(game.legend), game.groups))
        verdicts += [is_right(game, reader.read(prompt), label) for prompt, label in game.prompts.items()]
    if glossary.error:
        raise SkippedError(f"the sentence encoder did not load: {glossary.error}")
    return 100 * np.mean(verdicts)


def run() -> list[Row]:
    (games, unrelated), hard = load(HELD_OUT), load(HARD)[0]
    glossary, offline = Glossary(ENCODER, ROOT), Glossary("", ROOT)
    right, mistaken, sizes = _right(games, glossary), [], []
    for game in games.values():
        reader = PromptReader(game.legend, lexicon := Lexicon(glossary.neighbours(game.legend), game.groups))
        mistaken.append(np.mean([is_wish(reader.read(sentence)) for sentence in unrelated]))
        sizes.append(len(Attachment(lexicon).encode()))
    return [
        Row("prompts: paraphrases read rightly", "%", right, "stated floor", 90, 1, True),
        Row("prompts: the same, against no download", "%", right, "word lists alone", _right(games, offline), 1, True),
        Row("prompts: by a second author", "%", _right(load(BLIND)[0], glossary), "stated floor", 90, 1, True),
        Row("prompts: hard ones", "%", _right(hard, glossary), "word lists alone", _right(hard, offline), 1, True),
        Row("prompts: unrelated sentences taken for a wish", "%", 100 * max(mistaken), "stated limit", 5, 1),
        Row("prompts: added to a version", "kB", max(sizes) / 1000, "stated limit", 2000, 1),
    ]

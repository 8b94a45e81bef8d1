"""Prompts in a designer's own words: the 200 of `tests/support/paraphrases.toml`, read as a device reads them.

A prompt is read rightly if it gives every wish of its label and no other, and reports a problem only where the label
has one. Each unrelated sentence is read for each game, and the worst game's figure is given.
"""

import numpy as np

from benchmarks.harness import Row, SkippedError
from peerloom.node.models.generators.attachment import Attachment
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.spec import ENCODER
from peerloom.trainer.tasks.levels.glossary import Glossary
from tests.support.environments import ROOT
from tests.support.paraphrases import HELD_OUT, is_right, is_wish, load


def run() -> list[Row]:
    games, unrelated = load(HELD_OUT)
    glossary, ours, keywords, mistaken, sizes = Glossary(ENCODER, ROOT), [], [], [], []
    for game in games.values():
        lexicon = Lexicon(glossary.neighbours(game.legend), game.groups)
        if glossary.error:
            raise SkippedError(f"the sentence encoder did not load: {glossary.error}")
        reader, plain = PromptReader(game.legend, lexicon), PromptReader(game.legend, Lexicon({}, game.groups))
        ours += [is_right(game, reader.read(prompt), label) for prompt, label in game.prompts.items()]
        keywords += [is_right(game, plain.read(prompt), label) for prompt, label in game.prompts.items()]
        mistaken.append(np.mean([is_wish(reader.read(sentence)) for sentence in unrelated]))
        sizes.append(len(Attachment(lexicon).encode()))
    right = 100 * np.mean(ours)
    return [
        Row("prompts: paraphrases read rightly", "%", right, "stated floor", 90, 1, higher_is_better=True),
        Row("prompts: the encoder's part", "%", right, "word lists alone", 100 * np.mean(keywords), 1, True),
        Row("prompts: unrelated sentences taken for a wish", "%", 100 * max(mistaken), "stated limit", 5, 1),
        Row("prompts: added to a version", "kB", max(sizes) / 1000, "stated limit", 2000, 1),
    ]

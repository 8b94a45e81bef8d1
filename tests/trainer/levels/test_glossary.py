import os
import subprocess
import sys

import numpy as np
import pytest

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.prompts.words import DEGREES
from peerloom.node.models.generators.spec import ENCODER
from peerloom.trainer.tasks.levels.glossary import Glossary, exclusive_groups, nearest_known_words
from tests.support.environments import ROOT

LEGEND = Legend((1, 1), (".", "#"), phrases=("few enemies", "many enemies", "ice", "fire", "haunted"))

WITH_THE_REAL_ENCODER = """
import sys
from pathlib import Path
from huggingface_hub import hf_hub_download
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.trainer.tasks.levels.encoder import FILES
from peerloom.trainer.tasks.levels.glossary import Glossary
from tests.trainer.levels.test_glossary import ENCODER, LEGEND

folder, by_name = Path(sys.argv[1]), Glossary(ENCODER, Path())
neighbours = by_name.neighbours(LEGEND)
if by_name.error:
    sys.exit(print("absent", by_name.error))
for name in FILES:
    (folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / "model" / name).symlink_to(hf_hub_download(ENCODER, name))
assert Glossary("model", folder).neighbours(LEGEND) == neighbours
print(PromptReader(LEGEND, Lexicon(neighbours)).read("lots of invaders, with flames and ghosts and a piano").phrases)
"""


class KnownMeanings:
    """An encoder in which a word's vector is the mean of those of the words that it is said to lie between."""

    def __init__(self, **between):
        self.between = between

    def encode(self, texts):
        def vector(word):
            kind = "enemy" if word == "monster" else str(DEGREES.get(word, word))
            return np.random.default_rng(list(kind.encode())).normal(size=256)

        return np.array([np.mean([vector(each) for each in self.between.get(text, [text])], axis=0) for text in texts])

    def dictionary(self):
        words = [*self.between, *(f"other{number}" for number in range(300))]
        return words, self.encode(words)


def test_a_word_is_given_its_nearest_meaning_unless_that_is_far_ambiguous_or_of_no_use():
    encoder = KnownMeanings(
        kobolds=["monster"], myriad=["many"], middling_=["few", "many"], portal=["door"], spooky=["haunted"]
    )
    neighbours = nearest_known_words(encoder, PromptReader(LEGEND).game_words)
    assert set(neighbours) == {"kobold", "myriad", "spooky"}
    assert PromptReader(LEGEND, Lexicon(neighbours)).read("myriad kobolds, spooky").phrases == (
        "many enemies",
        "haunted",
    )


@pytest.mark.parametrize("source", [ENCODER, "an empty folder", "no/such/folder"])
def test_without_its_encoder_a_generator_reads_keywords_and_says_why(tmp_path, source, caplog):
    (tmp_path / "an empty folder").mkdir()
    glossary = Glossary(source, tmp_path)
    assert [glossary.neighbours(LEGEND) for _ in range(2)] == [{}, {}]
    assert glossary.error
    assert caplog.text.count("read by keyword") == 1


def test_phrases_are_one_group_if_every_example_has_exactly_one_of_them():
    descriptions = np.array([[1 + n % 2, 3 + n // 2 % 2, 5 * (n % 8 == 0)] for n in range(80)])
    assert exclusive_groups(LEGEND, descriptions) == (("few enemies", "many enemies"), ("fire", "ice"))
    assert exclusive_groups(LEGEND, descriptions[:8]) == ()


@pytest.mark.slow
def test_the_real_encoder_is_loaded_by_name_or_from_a_folder(tmp_path):
    online = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "HF_HUB_CACHE")}
    command = [sys.executable, "-c", WITH_THE_REAL_ENCODER, tmp_path]
    output = subprocess.check_output(command, env=online, cwd=ROOT, text=True)
    if output.startswith("absent"):
        pytest.skip(output)
    assert output == "('many enemies', 'fire', 'haunted')\n"

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.prompts import PromptReader
from peerloom.simnet.levels import PROJECT_FILE
from peerloom.simnet.levels.judge import PROPERTIES

PHRASES = [phrase for phrases, _ in PROPERTIES.values() for phrase in phrases]
READER = PromptReader(PHRASES, tomllib.loads(PROJECT_FILE.read_text())["models"]["levels"]["generator"]["synonyms"])


@pytest.mark.parametrize(
    ("prompt", "phrases", "unknown"),
    [
        ("", [], []),
        ("many enemies few walls long path", ["many enemies", "few walls", "long path"], []),
        ("A dungeon with LOTS of Monsters, and a few walls!", ["many enemies", "few walls"], []),
        ("the path is long; enemies: few", ["long path", "few enemies"], []),
        ("a long winding path", ["long path"], ["winding"]),
        ("add monsters", ["many enemies"], []),
        ("hard", ["many enemies", "long path"], []),
        ("without enemy", ["no enemies"], []),
        ("ｍａｎｙ\tenemies\n", ["many enemies"], []),
        ("lava and 3 dragons 🐉", [], ["lava", "3", "dragons", "🐉"]),
        ("no walls", [], ["no", "walls"]),
        ("many enemies and walls", ["many enemies"], ["walls"]),
        ("monsters", [], ["monsters"]),
        ("not many enemies, long path", ["long path"], ["not", "many", "enemies"]),
        ("without many walls", [], ["without", "many", "walls"]),
        ("don't add monsters", [], ["don't", "add", "monsters"]),
    ],
)
def test_free_text_is_understood_or_reported(prompt, phrases, unknown):
    reading = READER.read(prompt)
    assert (sorted(reading.phrases), list(reading.unknown_words)) == (sorted(phrases), unknown)


@given(st.lists(st.sampled_from(PHRASES), max_size=8, unique=True), st.sampled_from([" ", ", ", " and ", "\n"]))
def test_the_judges_own_phrases_are_read_back(phrases, separator):
    reading = READER.read(separator.join(phrases))
    assert (set(reading.phrases), reading.unknown_words) == (set(phrases), ())


@given(st.text(max_size=60))
def test_a_strange_word_is_reported_whatever_surrounds_it(text):
    assert "zork" in READER.read(f"{text} zork {text}").unknown_words


@pytest.mark.parametrize("prompt", ["a " * 501, None, ", ".join(PHRASES)])
def test_a_prompt_past_a_limit_is_refused(prompt):
    with pytest.raises(UsageError, match="prompt"):
        READER.read(prompt)

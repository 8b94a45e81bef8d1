import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.slots import Slot
from tests.support.paraphrases import FOR_TUNING, is_right, load

GAMES, UNRELATED = load(FOR_TUNING)
READERS = {name: PromptReader(game.legend, Lexicon({}, game.groups)) for name, game in GAMES.items()}
DUNGEON = READERS["dungeon"]


def reader_of(*phrases, **legend):
    return PromptReader(Legend((1, 1), (".", "#"), phrases=phrases, **legend))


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
        ("many enemies and walls", ["many enemies", "many walls"], []),
        ("big monsters", [], ["big", "monsters"]),
        ("lots of lava on the path", [], ["lots", "lava", "path"]),
        ("a maze with lots of monsters and lava", ["many walls", "many enemies"], ["lava"]),
    ],
)
def test_free_text_is_understood_or_reported(prompt, phrases, unknown):
    reading = DUNGEON.read(prompt)
    assert (sorted(reading.phrases), list(reading.unknown_words)) == (sorted(phrases), unknown)


@pytest.mark.parametrize(
    ("game", "prompt", "label"),
    [
        ("dungeon", "not many enemies, long path", "no enemies|few enemies; long path"),
        ("dungeon", "not few enemies", "many enemies"),
        ("dungeon", "not without monsters", "few enemies|many enemies"),
        ("dungeon", "a short or a long path", "short path|long path"),
        ("dungeon", "neither a short nor a long path", "medium path"),
        ("cave", "put the loot right next to the entrance", "treasure near start"),
        ("cave", "the exit and the treasure far apart", "exit far from treasure"),
        ("cave", "don't put the treasure near the start", "treasure far from start"),
        ("cave", "not bright and not dark", "!"),
        ("cave", "a depth of about twenty-five", "depth=25"),
        ("cave", "depth 31", "depth=31"),
        ("cave", "no fewer than 9 bats", "bats=9.."),
        ("cave", "three bats or fewer", "bats=..3"),
        ("cave", "at least 2 bats, at most 4 bats", "bats=2..4"),
        ("cave", "a depth over 1000", "?"),
        ("heroes", "an elf in a red robe, with a staff", "body:elf; armour:red robe; weapon:staff"),
        ("heroes", "no hat or boots", "hat:; boots:"),
        ("heroes", "no shield and a bow", "shield:; weapon:bow"),
        ("heroes", "a red dwarf", "body:dwarf; ?"),
        ("heroes", "a blonde elf archer", "hair:blond; body:elf; archer"),
        ("heroes", "a hooded dwarf", "hat:hood; body:dwarf"),
        ("heroes", "a wooden sword", "weapon:sword"),
        ("cave", "3 bats max", "bats=..3"),
        ("dungeon", "lots of monstres", "many enemies"),
        ("dungeon", "a zombie or two, completely open", "few enemies; few walls"),
        ("dungeon", "zero zombies", "no enemies"),
        ("heroes", "a warhammer", "weapon:hammer"),
        ("heroes", "not slow", "-slow"),
        ("heroes", "speed 11", "?"),
    ],
)
def test_paraphrases_negation_and_numbers_work_with_no_encoder(game, prompt, label):
    reading = READERS[game].read(prompt)
    assert is_right(GAMES[game], reading, label), reading


def test_a_contradiction_is_reported_in_the_persons_words_and_neither_side_is_followed():
    reading = DUNGEON.read("lots of monsters, a long path, no foes, and some lava")
    assert (reading.phrases, reading.avoided) == (("long path",), ())
    assert reading.problems == ('"lots of monsters" contradicts "no foes".', 'This game cannot express "some lava".')


def test_the_lexicon_teaches_words_and_which_phrases_exclude_each_other():
    legend = Legend((1, 1), (".", "#"), phrases=("few enemies", "many enemies", "ice", "fire"))
    plain, taught = PromptReader(legend), PromptReader(legend, Lexicon({"kobold": "monster"}, (("ice", "fire"),)))
    assert plain.read("lots of kobolds, ice and fire").phrases == ("ice", "fire")
    assert taught.read("lots of kobolds, ice and fire")[::5] == (("many enemies",), ('"ice" contradicts "fire".',))


def test_a_parts_name_may_have_digits_capitals_and_a_slot_of_the_same_word():
    slots = Slot("base", ("elf_f", "deep_elf_m", "orc")), Slot("hair", ("", "elf_black")), Slot("body", ("RedRobe2",))
    reader = PromptReader(Legend((1, 3), slots=slots, synonyms={"female": "f"}))
    assert reader.read("an elf in a red robe").slots == {"base": {"elf_f", "deep_elf_m"}, "body": {"RedRobe2"}}
    assert reader.read("an elf woman with elf hair").slots == {"base": {"elf_f"}, "hair": {"elf_black"}}


ODD = ["salt and pepper", "2 players", "not for children", "next to no loot", "no more than one exit", "level", "a"]


@given(st.lists(st.sampled_from(ODD), max_size=4, unique=True), st.sampled_from([", ", " and ", "\n"]))
def test_the_judges_own_phrases_are_read_back_whatever_their_words(phrases, separator):
    reading = reader_of(*ODD).read(separator.join(phrases))
    assert (set(reading.phrases), reading.unknown_words, reading.problems) == (set(phrases), (), ())


@given(st.text(max_size=60))
def test_a_strange_word_is_reported_whatever_surrounds_it(text):
    assert "zork" in DUNGEON.read(f"{text} zork {text}").unknown_words


WORDS = "no not or and with , - + 3 twenty hundred than more far few lots bats exit lava dark red robe bow speed a"


@given(st.lists(st.sampled_from(WORDS.split()), max_size=12), st.sampled_from(["cave", "heroes"]))
def test_no_order_of_words_asks_for_the_impossible(words, game):
    reading = READERS[game].read(" ".join(words))
    assert not set(reading.phrases) & set(reading.avoided)
    assert all(reading.slots.values())
    assert all(len(set(group) & set(reading.phrases)) <= 1 for group in GAMES[game].groups)


@pytest.mark.parametrize("prompt", ["a " * 501, None, "red, blue, green, pink, ice, fire, sand, mud, rock"])
def test_a_prompt_past_a_limit_is_refused(prompt):
    with pytest.raises(UsageError, match="prompt"):
        reader_of("red", "blue", "green", "pink", "ice", "fire", "sand", "mud", "rock").read(prompt)

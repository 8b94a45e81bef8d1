import io
import itertools

import numpy as np
import pytest
from PIL import Image

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.simnet.heroes import PROJECT_FILE
from peerloom.simnet.heroes.examples import example_heroes, write_project
from peerloom.simnet.heroes.judge import judge
from peerloom.trainer.tasks.levels.parts import slots_of, sprite_sheet
from tests.support.characters import columns_of, sampler_of, studio_with_characters, trained_version
from tests.support.training import OfflineStudio

EXAMPLES = list(itertools.islice(example_heroes(), 1500))
GUARD = {
    "cloak": "red", "body": "elf_woman", "boots": "brown", "armour": "leather_green", "hair": "red", "hat": "",
    "weapon": "sword", "shield": "kite_blue", "strength": 5, "speed": 6,
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_project(folder := tmp_path_factory.mktemp("heroes"), 0)
    return folder


@pytest.fixture(scope="module")
def heroes(folder):
    with studio_with_characters(folder, EXAMPLES, "steps = 400\nwidth = 16\n") as room:
        return sampler_of(trained_version(room))


def test_a_character_has_the_parts_and_numbers_that_its_prompt_names(heroes):
    made = [heroes.level("an elf in a red robe, with a staff, speed under 9", seed, None, {}) for seed in range(30)]
    for hero in made:
        assert (hero["body"][:3], hero["armour"], hero["weapon"], hero["speed"] < 9) == (
            "elf",
            "robe_red",
            "staff",
            True,
        )
    assert np.mean([judge(hero)[0] for hero in made]) > 0.7
    assert len({str(hero) for hero in made}) == len(made)
    assert heroes.level(made[3].prompt, 3, None, {}).record == made[3].record


def test_a_prompt_changes_what_it_names_and_what_then_no_longer_fits(heroes):
    assert judge(GUARD)[0]
    edits = [heroes.level("give her a bow", seed, GUARD, {}).record for seed in range(10)]
    assert edits.count(GUARD | {"weapon": "bow", "shield": ""}) >= 7
    assert heroes.level("a blue cloak", 0, GUARD, {}).record == GUARD | {"cloak": "blue"}
    assert heroes.level("make her a dwarf", 0, GUARD, {})["body"] == "dwarf_woman"
    assert heroes.level("drop the sword", 0, GUARD, {})["weapon"] == ""


def test_with_no_wish_only_holes_are_filled_even_if_the_judge_objects(heroes):
    unfair = GUARD | {"strength": 10, "speed": 10}
    assert heroes.level("", 0, unfair, {}).record == unfair
    filled = [heroes.level("", seed, GUARD | {"hair": "?"}, {}).record for seed in range(10)]
    assert all(each | {"hair": "red"} == GUARD for each in filled)
    assert len({each["hair"] for each in filled}) > 1


def test_wishes_that_the_judge_never_allows_together_are_reported(heroes):
    assert heroes.level("a sword and a shield", 0, None, {}).problems == ()
    (problem,) = heroes.level("strength 10 and speed 10", 0, None, {}).problems
    assert "strength 10; speed 10" in problem


@pytest.mark.parametrize(
    ("keep", "message"),
    [({"wepon": "bow"}, "'weapon'"), ({"weapon": "bwo"}, "'bow'"), ({"speed": 11}, "1 to 10"), (["#"], "a record")],
)
def test_a_record_that_does_not_fit_is_refused_with_its_fault(heroes, keep, message):
    with pytest.raises(UsageError, match=message):
        heroes.level("", 0, keep, {})


def test_the_sprite_is_the_parts_laid_over_each_other_in_the_targets_order(heroes, folder):
    hero, expected = heroes.level("", 0, GUARD, {}), Image.new("RGBA", (32, 32))
    for slot, part in GUARD.items():
        if isinstance(part, str) and part:
            expected.alpha_composite(Image.open(folder / "parts" / slot / f"{part}.png"))
    assert (hero.sprite == np.asarray(expected)).all()
    assert (np.asarray(Image.open(io.BytesIO(hero.png()))) == hero.sprite).all()


@pytest.fixture
def room(tmp_path):
    write_project(tmp_path, 0)
    with OfflineStudio(tmp_path, PROJECT_FILE.read_text()) as room:
        yield room


def test_parts_may_be_translucent_have_a_palette_or_have_no_picture(room):
    for slot, picture in (
        ("body", Image.new("P", (32, 32), (200, 0, 0))),
        ("hat", Image.new("RGBA", (32, 32), "#0000ff40")),
    ):
        picture.save(room.folder / "parts" / slot / "Odd.PNG")
    room.change(PROJECT_FILE.read_text() + 'choices = { weapon = ["fists"] }')
    settings = room.task().spec.generator
    slots = slots_of(room.stream.fields[:8], settings, room.folder)
    assert "fists" in slots[6].options
    sprite = sprite_sheet(slots, settings, room.folder).draw({"body": "Odd", "hat": "Odd", "weapon": "fists"})
    assert sprite[0, 0].tolist() == [150, 0, 64, 255]


def test_samples_with_a_part_of_no_file_are_left_out_and_ratings_are_read(room):
    room.add([(columns_of(room, [*EXAMPLES[:20], GUARD | {"hat": "fez"}]), {})])
    room.add([(columns_of(room, [each]), {"rating": 4}) for each in (GUARD, GUARD | {"cloak": "pink"})])
    learner = room.learner()
    while learner.status()["state"] != "training":
        learner.step()
    status = learner.status()
    learner.close()
    assert (status["examples"], status["played"], status["unknown_parts"]) == (20, 1, ["cloak", "hat"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('dtype = "uint8", min = 1, max = 10', 'dtype = "float32"', "'strength' must be text"),
        ('"cloak", "body"', '"cloak", "cloak"', "different fields"),
        ('parts = "parts"', 'parts = "prts"', "no parts; it needs PNG files in"),
        ('parts = "parts"', 'choices = { wepon = ["axe"] }', "did you mean 'weapon'"),
        ('parts = "parts"', 'tiles = [".", "#"]', "for levels"),
        ('body = { dtype = "text" }', 'body = { dtype = "text", max_bytes = 8 }', "longer than the 8 bytes"),
    ],
)
def test_a_project_that_cannot_work_says_why(tmp_path, old, new, message):
    write_project(tmp_path, 0)
    with (
        pytest.raises(PeerloomError, match=message),
        OfflineStudio(tmp_path, PROJECT_FILE.read_text().replace(old, new)) as room,
    ):
        room.task()


@pytest.mark.parametrize(("size", "message"), [((16, 32), "one size"), ((600, 8), "limit"), (None, "not a readable")])
def test_a_bad_picture_is_named(room, size, message):
    path = room.folder / "parts" / "hat" / "fez.png"
    Image.new("RGBA", size).save(path) if size else path.write_text("GIF89a")
    with pytest.raises(UsageError, match=message) as raised:
        room.task()
    assert "fez.png" in str(raised.value)

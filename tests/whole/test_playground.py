"""The playground in Chromium, used as a designer would, on a real studio whose level generators are scripted."""

import base64
import io
import json
import shutil
import urllib.parse

import numpy as np
import pytest
from PIL import Image

from peerloom.node.imports import forget, import_file
from peerloom.node.models.generators.legend import Legend, Trait
from peerloom.node.studio import Studio
from peerloom.simnet.heroes.examples import write_project
from peerloom.simnet.levels import PROJECT_FILE
from peerloom.simnet.levels.examples import TILES
from peerloom.simnet.levels.judge import PROPERTIES
from tests.support.browser import browser_context, expect
from tests.support.live import Live
from tests.support.processes import wait_for
from tests.support.scripted_generator import scripted_generator

CAVES = """
[streams.caves.fields]
grid = { dtype = "uint8", shape = [3, 8], classes = 3 }
prompt = { dtype = "text", max_bytes = 16, default = "" }
depth = { dtype = "uint8", min = 1, max = 4, default = 2 }

[streams.caves.outcome]
fun = { dtype = "uint8", min = 0, max = 2 }

[models.caves]
task = "levels"
stream = "caves"
target = "grid"
inputs = ["depth"]

[models.caves.generator]
judge = "caves:judge"
tiles = [" ", "<", "o"]
pieces = ["o"]
prompt = "prompt"
feedback = { fun = 1.0 }
"""
CAVE_JUDGE = """
def judge(rows):
    return "o" in "".join(rows), ["rocky" if "<" in rows[0] else "smooth and very bare"], "<i>there is no gold</i>"
"""
# Six moves to the right win it. The enemy has a pen of its own.
ROOM = ["@..K..D..", *["." * 9] * 3, "#" * 9, "E........", *["." * 9] * 3]
PHONE = {"width": 360, "height": 640}


class Playground:
    """A page, with the steps that several tests take."""

    def __init__(self, page, network):
        self.page, self.network = page, network
        self.address = network.dashboard_link.partition("#")[0] + "playground"

    def open(self, content=ROOM, model="levels", **more):
        saved = json.dumps({"model": model, "content": content, **more})
        self.page.goto(f"{self.address}#result={urllib.parse.quote(saved)}")
        expect(self.page.locator("#copy")).to_be_enabled()
        self.settle()

    def settle(self):
        expect(self.page.locator("#result")).to_have_attribute("aria-busy", "false")

    def ask(self, action):
        """Do something that asks for results. Returns the request, once its answer is in view."""
        with self.page.expect_request("**/generate") as sent:
            action()
        self.settle()
        return sent.value.post_data_json

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def tiles(self):
        return self.page.eval_on_selector_all("#board > div", "all => all.map((each) => each.dataset.tile).join('')")

    def marks(self):
        return self.page.eval_on_selector_all(
            "#board > div", "all => all.flatMap((c, n) => c.matches('.marked') ? n : [])"
        )

    def cell(self, number):
        return self.page.locator("#board > div").nth(number)

    def shows(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def comes_to(self, tiles):
        wait_for(lambda: self.tiles() == tiles)

    def stored(self, prompt, stream="levels"):
        """The outcomes that the dataset holds for a prompt."""
        with Studio(self.network.studio.path) as studio:
            episodes = list(studio.catalog.episodes(stream))
        rated = [each for each in episodes if each.columns["prompt"][-1] in (prompt, prompt.encode())]
        return [{name: value.item() for name, value in each.outcome.items() if name != "time_s"} for each in rated]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """With no examples of levels, the trainer never trains the two level generators."""
    folder = tmp_path_factory.mktemp("playground")
    (folder / "caves.py").write_text(CAVE_JUDGE)
    shutil.copy(PROJECT_FILE.with_name("judge.py"), folder)
    write_project(folder / "heroes", 60)
    heroes = (folder / "heroes/peerloom.toml").read_text().partition("\n")[2].replace('"judge:', '"heroes.judge:')
    heroes = heroes.replace('parts = "', 'width = 8\nsteps = 10\npractice = false\nparts = "heroes/')
    with Live(folder, PROJECT_FILE.read_text() + CAVES + heroes, trainer=True) as network:
        phrases = tuple(phrase for phrases, _ in PROPERTIES.values() for phrase in phrases)
        legend = Legend((9, 9), tuple(TILES), tuple("@KDE"), phrases, traits=(Trait("skill", 0, 1, 0.5),))
        places = {"#": np.s_[2:7, 2:7], "@": np.s_[0, 0], "K": np.s_[0, 8], "D": np.s_[8, 8], "E": np.s_[8, :3]}
        network.release("levels", scripted_generator(legend, places))
        yield network


@pytest.fixture(scope="module")
def context(network):
    with browser_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True) as context:
        with context.new_page() as page:
            page.goto(network.dashboard_link)
        wait_for(lambda: network.studio.read_status()["models"].get("levels"))
        yield context


@pytest.fixture
def at(context, network):
    """A new tab, which has never been given the token."""
    with context.new_page() as page:
        yield Playground(page, network)


def test_another_game_from_no_examples_to_a_rated_level(at):
    page = at.page
    page.goto(at.network.dashboard_link)
    page.get_by_role("link", name="Playground").click()
    page.select_option("#model", "caves")
    at.shows("#progress", f"peerloom data import FILE --stream caves --home {at.network.studio.path}")
    phrases, depth = ("rocky", "smooth and very bare"), Trait("depth", 1, 4, 2)
    at.network.release("caves", scripted_generator(Legend((3, 8), tuple(" <o"), ("o",), phrases, traits=(depth,)), {}))
    expect(page.locator("#board > div")).to_have_count(24)
    expect(page.locator("#progress")).to_be_hidden()

    at.open(["<", "", ""], "caves", prompt="please give me a level that is rocky", inputs={"depth": 3})
    at.shows("#verdict", "Unplayable: <i>there is no gold</i>.")
    at.shows("#traits", "depth3")
    at.click("0 ★")
    at.shows("#message", "too long for the stream, so what was understood of it is stored: “rocky”")
    assert at.stored("rocky", "caves") == [{"fun": 0}]
    at.open(["o", "", ""], "caves", prompt="smooth and very bare")
    at.click("2 ★")
    at.shows("#notice", "The rating was not stored, since the field 'prompt' holds only 16 bytes")


def test_a_level_outlasts_reloads_and_new_levels(at):
    page = at.page
    at.open(prompt="few walls", inputs={"skill": 0.8})
    at.shows("#traits", "skill0.8")
    at.press("ArrowRight")
    at.shows("#state", "79 turns left")
    played = at.tiles()
    page.reload()
    at.shows("#state", "79 turns left")

    page.press("#traits input", "ArrowRight")
    at.shows("#traits", "skill0.81")
    page.fill("#prompt", "<b>lava</b>")
    assert at.ask(lambda: at.press("Enter"))["inputs"] == {"skill": 0.81}
    at.shows("#reading", "lava")
    assert page.locator("#reading b").count() == 0
    second = at.tiles()
    for step, tiles in (
        (lambda: at.click("Undo"), played),
        (lambda: at.click("Redo"), second),
        (page.go_back, played),
        (lambda: page.press("#board", "Control+Shift+Z"), second),
        (lambda: page.press("#board", "Control+z"), played),
    ):
        step()
        at.comes_to(tiles)
    expect(page.locator("#prompt")).to_have_value("few walls")
    expect(page.locator("#undo")).to_be_disabled()
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="Playground").click()
    at.comes_to(played)


def test_a_level_can_be_copied_linked_to_saved_and_opened(at, context, tmp_path):
    page, room = at.page, "".join(ROOM)
    at.open(prompt="few walls & “more” #1 100%", seed=5)
    for button, name in (("Save", "level.json"), ("Save picture", "level.png")):
        with page.expect_download() as download:
            at.click(button)
        download.value.save_as(tmp_path / name)
    assert json.loads((tmp_path / "level.json").read_text())["rows"] == ROOM
    assert Image.open(tmp_path / "level.png").size == (288, 288)

    copied = []
    for button, message in (("Copy link", "Copied the link"), ("Copy", "Copied as text")):
        at.click(button)
        at.shows("#message", message)
        copied.append(page.evaluate("navigator.clipboard.readText()"))
        at.ask(lambda: at.click("New level"))
        at.press("Control+v")
        at.comes_to(room)
    link, text = copied
    assert (text.splitlines(), "token" in link) == (ROOM, False)
    at.ask(lambda: at.click("New level"))
    page.set_input_files("#file", tmp_path / "level.json")
    at.comes_to(room)
    page.set_input_files("#file", {"name": "short.txt", "mimeType": "text/plain", "buffer": b"@KD\n"})
    at.shows("#notice", "has 1 rows")
    assert at.tiles() == room

    with context.new_page() as tab:
        tab.goto(link[:-5])
        expect(tab.locator("#notice")).to_contain_text("damaged")
        tab.goto(link)
        expect(tab.locator("#prompt")).to_have_value("few walls & “more” #1 100%")
        Playground(tab, at.network).comes_to(room)


def test_an_edit_changes_what_was_marked_and_nothing_else(at):
    at.open(seed=1)
    at.press("ArrowRight", "ArrowRight", "ArrowRight")
    at.shows("#state", "77 turns left")
    enemy, start = at.tiles().index("E"), "".join(ROOM).index("E")
    assert enemy != start
    at.cell(enemy).click()
    assert (at.marks(), at.tiles()) == ([start], "".join(ROOM))

    requests = []
    at.page.on("request", lambda sent: sent.url.endswith("/generate") and requests.append(sent.post_data_json["keep"]))
    at.ask(at.page.locator("#edit").dblclick)
    assert requests == [[row.replace("E", "?") for row in ROOM]]
    assert at.ask(lambda: at.click("Edit this level"))["keep"] == requests[0]
    assert {cell for cell, tile in enumerate(at.tiles()) if tile != "".join(ROOM)[cell]} <= {start}


def test_cells_are_marked_by_dragging_and_by_keyboard(at):
    at.open()
    at.cell(9).drag_to(at.cell(15))
    assert at.marks() == [9, 10, 11, 12, 13, 14, 15]
    at.cell(15).drag_to(at.cell(11))
    assert at.marks() == [9, 10]
    at.press("m", "ArrowDown", "Space", "ArrowDown", "Shift+ArrowLeft", "ArrowUp")
    assert at.marks() == [9, 10, 24, 32, 33]
    at.shows("#state", "Row 3, column 6")
    at.press("m")
    at.shows("#state", "80 turns left")
    assert "".join(at.ask(lambda: at.press("Enter"))["keep"]).count("?") == 5
    at.click("Clear marks")
    assert at.marks() == []


def test_arrows_play_from_anywhere_and_typing_never_does(at):
    page = at.page
    at.open(prompt="keys")
    at.press("ArrowDown")
    at.shows("#state", "79 turns left")
    at.click("3 ★")
    at.shows("#stars", "Rated 3")
    at.press("ArrowUp")
    at.shows("#state", "78 turns left")

    page.fill("#prompt", "few")
    at.ask(lambda: at.press("Enter"))
    page.keyboard.type(" wals and")
    at.press(*["ArrowLeft"] * 5, "l")
    expect(page.locator("#prompt")).to_have_value("few walls and")
    at.ask(lambda: at.press("Enter"))
    at.press("ArrowRight")
    at.shows("#state", "79 turns left")
    assert at.tiles().index("@") == 1


def test_a_rating_is_stored_once_and_can_be_corrected(at):
    prompt = "no enemies, " + "and " * 200 + "few walls"
    at.open(prompt=prompt)
    at.press(*["ArrowRight"] * 6)
    at.shows("#state", "Finished in 6 moves")
    at.click("Restart")
    at.press("ArrowDown")
    at.shows("#state", "79 turns left")
    for stars, message in ((4, "Rated 4."), (4, "Already rated 4"), (2, "is now 2"), (4, "is now 4")):
        at.click(f"{stars} ★")
        at.shows("#message", message)
        assert at.stored(prompt) == [{"finished": True, "rating": stars}]

    at.page.evaluate("sessionStorage.clear()")
    at.page.reload()
    at.shows("#stars", "Rated 4")
    at.press("ArrowDown")
    at.click("5 ★")
    at.shows("#message", "is now 5")
    assert at.stored(prompt) == [{"finished": True, "rating": 5}]


def test_a_rating_goes_to_the_level_that_was_seen(at):
    page, held = at.page, []
    at.open(prompt="seen")
    page.route("**/generate", lambda route: held.append(route))
    page.fill("#prompt", "unseen")
    with page.expect_request("**/generate"):
        at.press("Enter")
    at.shows("#busy", "Generating")
    at.click("5 ★")
    held[0].continue_()
    at.shows("#message", "Rated 5")
    at.settle()
    at.shows("#stars", "Rate it")
    assert (at.stored("seen"), at.stored("unseen")) == ([{"rating": 5}], [])
    expect(page.locator("#busy")).to_be_hidden()

    at.click("Undo")
    at.shows("#stars", "Rated 5")
    at.press(*["ArrowRight"] * 6)
    at.shows("#message", "is now 5")
    assert at.stored("seen") == [{"finished": True, "rating": 5}]


def test_a_gallery_shows_several_results_to_choose_from(at):
    page = at.page
    at.open(prompt="many walls")
    page.fill("#seed", "7")
    at.ask(lambda: at.click("Gallery of 8"))
    page.reload()
    pictures = page.locator("#gallery img")
    expect(pictures).to_have_count(8)
    assert len(set(pictures.evaluate_all("all => all.map((each) => each.naturalWidth && each.src)"))) == 8
    third = page.locator("#gallery button").nth(2)
    third.press("Enter")
    at.shows("#verdict", "Seed 9,")
    expect(third).to_be_focused()
    at.click("1 ★")
    expect(third).to_contain_text("1 ★")
    chosen = at.tiles()
    page.fill("#seed", "9")
    at.ask(lambda: at.click("New level"))
    assert at.tiles() == chosen


def test_on_a_phone_everything_fits_and_failures_are_in_view(at):
    page = at.page
    page.set_viewport_size(PHONE)
    at.open([row.replace("K", ".") for row in ROOM], prompt="w" * 300)
    at.shows("#verdict", "Unplayable: there is no key.")
    at.cell(3).tap()
    assert at.marks() == [3]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.route("**/rate", lambda route: route.abort())
    at.click("1 ★")
    at.shows("#notice", "The daemon does not answer")
    expect(page.locator("#notice")).to_be_in_viewport(ratio=1)
    expect(page.locator("h1")).not_to_be_in_viewport()
    at.shows("#stars", "Rate it")


def test_ratings_are_erased_with_their_player_and_later_ones_still_count(at):
    at.open(prompt="erased")
    at.click("2 ★")
    at.shows("#message", "Rated 2")
    with Studio(at.network.studio.path) as studio:
        forget(studio, "playground")
    assert at.stored("erased") == []
    at.click("3 ★")
    at.shows("#message", "Rated 3")
    assert at.stored("erased") == [{"rating": 3}]


def test_characters_are_trained_drawn_changed_and_rated(at):
    page, slots = at.page, at.page.locator("#character tr")
    at.open()
    page.select_option("#model", "heroes")
    at.shows("#progress", "no examples")
    with Studio(at.network.studio.path) as studio:
        import_file(studio, studio.project_file.parent / "heroes/examples.jsonl", "heroes")
    expect(slots).to_have_count(10)

    hero = dict.fromkeys(("cloak", "boots", "armour", "hair", "hat", "weapon", "shield"), "")
    hero |= {"body": slots.nth(1).locator("td").inner_text(), "strength": 1, "speed": 1}
    at.open(hero, "heroes")
    at.shows("#verdict", "Refused: the hero is worth 2 points")
    unarmed = page.get_attribute("#character img", "src")
    assert Image.open(io.BytesIO(base64.b64decode(unarmed.partition(",")[2]))).getbbox()
    page.fill("#prompt", "elf")
    page.get_by_text("What a prompt can ask for").click()
    at.click("weapon: bow")
    expect(page.locator("#prompt")).to_have_value("elf, weapon: bow")
    page.fill("#prompt", "give her a bow")
    page.get_by_role("checkbox", name="hat").check()
    assert at.ask(lambda: page.press("#prompt", "Enter"))["keep"] == hero | {"hat": "?"}
    expect(slots.filter(has_text="weapon")).to_contain_text("bow")
    assert page.get_attribute("#character img", "src") != unarmed

    changed = slots.all_inner_texts()
    at.click("5 ★")
    at.shows("#message", "Rated 5")
    assert at.stored("give her a bow", "heroes") == [{"rating": 5}]
    wait_for(lambda: at.network.studio.read_status()["training"]["heroes"].get("played") == 1)
    page.reload()
    at.shows("#stars", "Rated 5")
    assert slots.all_inner_texts() == changed

    page.fill("#prompt", "a sword, and no sword")
    at.ask(lambda: at.click("Gallery of 8 edits"))
    expect(page.locator("#gallery img")).to_have_count(8)
    expect(page.locator("#reading .warn")).to_contain_text("sword")


def test_training_shows_its_progress_and_what_holds_up_the_release(at):
    """Real training would pass through these stages too quickly to be seen for certain."""
    progress = {"state": "training", "steps": 250, "candidate_at": 1000}
    generators = [{"name": "levels", "kind": "levels", "progress": progress}]
    at.page.route("**/generators", lambda route: route.fulfill(json=generators))
    at.page.goto(at.address)
    at.shows("#progress", "step 250 of 1,000")
    progress["problem"] = "<b>KeyError</b>"
    at.shows("#progress", "<b>KeyError</b>")
    at.page.unroute("**/generators")
    at.shows("#state", "80 turns left")

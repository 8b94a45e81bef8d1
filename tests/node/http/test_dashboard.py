"""Each page and button of the dashboard in a real browser. The tests share one network and one tab."""

import re
import shlex
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from peerloom.node.cli import cli
from peerloom.node.http.dashboard.access import dashboard_link
from peerloom.node.http.dashboard.overview import edges_and_problems
from peerloom.node.studio import Studio
from tests.node.http.dashboard_network import MARKUP, played_network, publish, raid
from tests.support.browser import browser_page
from tests.support.processes import wait_for

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with played_network(tmp_path_factory.mktemp("dashboard")) as network:
        yield network


@pytest.fixture(scope="module")
def browser(network):
    with browser_page() as page:
        page.goto(network.dashboard_link)
        yield page


@pytest.fixture
def page(browser):
    """What a test leaves on the screen must fit a phone, and hold no markup of a player's and no backtick."""
    browser.set_viewport_size(DESKTOP)
    yield browser
    check_page(browser)


def check_page(page):
    assert page.locator("img:not(.frame)").count() == 0
    assert "`" not in page.locator("main").inner_text()
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.set_viewport_size(DESKTOP)


def visit(page, fragment):
    page.evaluate("fragment => { location.hash = fragment }", fragment)


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=re.compile(f"^{title}")))


def run(command, network=None):
    home = ["--home", str(network.studio.path)] if network else []
    result = CliRunner().invoke(cli, [*shlex.split(command.removeprefix("peerloom ")), *home], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def press(page, button, *, agree=True):
    """Returns the question that the page asked."""
    questions = []
    page.once(
        "dialog", lambda dialog: (questions.append(dialog.message), (dialog.accept if agree else dialog.dismiss)())
    )
    with page.expect_response("**/api/orders" if agree else "**/api/orders/preview"):
        button.click()
    while not questions:
        page.evaluate("0")
    return questions[0]


def query(page, sql):
    page.get_by_label("SQL").fill(sql)
    with page.expect_response("**/api/data/query"):
        page.get_by_label("SQL").press("Control+Enter")
    return page.locator("#result")


def test_overview(page):
    expect(page.locator("h1")).to_have_text(MARKUP)
    assert "token" not in page.url
    for text in ("edges answering2 of 2", "games connected1", "samples now6,000", "made with", "nothing released"):
        expect(page.locator("main")).to_contain_text(text)
    expect(page.locator("#problems")).to_contain_text("Model broken is not learning: ")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Light or dark").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.parametrize(
    "path", ["data", "data/fields?stream=raids", "data/episodes?stream=raids", f"data/samples?id={'0' * 32}", "model"]
)
def test_data_needs_the_token(network, path):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(network.dashboard_link.replace("#token=", f"api/{path}#"))


def test_data(page):
    page.get_by_role("link", name="Data", exact=True).click()
    expect(card(page, "Streams")).to_contain_text("steps2,000")
    expect(card(page, "Samples of")).to_contain_text("samples 2,000")
    expect(card(page, "Quarantined")).to_contain_text("1 samplenon_finite A value is NaN")
    expect(card(page, "Dataset versions")).to_contain_text(MARKUP)
    card(page, "Streams").get_by_role("link", name="raids").click()
    expect(card(page, "weapon")).to_contain_text("0: 2,000 (50%)")
    expect(card(page, "weapon")).to_contain_text("1: 0 (0%)")
    expect(card(page, "chat")).to_contain_text(f"{MARKUP}100%")
    expect(card(page, "Newest episodes").get_by_role("row")).to_have_count(1 + 8)
    visit(page, "data?stream=raids&page=3")
    page.get_by_role("link", name="Older").click()
    expect(page).to_have_url(re.compile("page=4"))
    expect(page.get_by_role("link", name="Newer")).to_be_visible()
    expect(page.get_by_role("link", name="Older")).to_be_hidden()
    page.get_by_label("Dataset").select_option("early")
    expect(page).to_have_url(re.compile("version=early"))
    check_page(page)
    visit(page, "data?version=never")
    expect(page.locator("#page")).to_contain_text("never")


def test_episode_viewer(page):
    visit(page, "data?stream=raids")
    card(page, "Newest episodes of raids").get_by_role("link").first.click()
    expect(page.locator("#page")).to_contain_text(f"100 samples, terminated, title {MARKUP}")
    page.get_by_label("Sample", exact=True).fill("70")
    expect(card(page, "Sample at offset 70")).to_contain_text(f"allies[[70, 1]]chat{MARKUP}gold{2**64 - 1}")
    brightest = """async (image) => {
        await image.decode();
        const pen = new OffscreenCanvas(16, 12).getContext("2d");
        pen.drawImage(image, 0, 0);
        return pen.getImageData(0, 0, 16, 12).data.findIndex((level, place) => level && place % 4 < 3) / 4;
    }"""
    assert page.get_by_alt_text("screen at offset 70").evaluate(brightest) == 70
    expect(page.get_by_role("img", name="Plot of health")).to_be_visible()
    page.get_by_label("Sample", exact=True).fill("97")
    page.get_by_role("button", name="Play").click()
    expect(card(page, "Sample at offset 99")).to_be_visible()
    expect(page.get_by_role("button", name="Play")).to_be_focused()


def test_query(page, network):
    page.get_by_role("link", name="Query").click()
    expect(query(page, f"SELECT * FROM read_text('{network.studio.network_file}')")).to_contain_text(
        "nothing but the dataset"
    )
    result = query(page, "SELECT _episode, chat, gold, count(*) AS n FROM raids GROUP BY ALL")
    expect(result).to_contain_text("40 rows")
    expect(result).to_contain_text(f"{MARKUP}{2**64 - 1}100")
    check_page(page)
    result.get_by_role("link").first.click()
    expect(card(page, "Sample at offset")).to_be_visible()


def test_erased_samples_leave_open_pages(page, network):
    raid(network.game, 0, "ada", "a secret")
    assert network.game.flush(timeout=120)
    wait_for(lambda: network.studio.read_status()["datasets"]["samples"] == 6100)
    visit(page, "query")
    expect(query(page, "SELECT _episode, title FROM raids_episodes WHERE title LIKE 'a %'")).to_contain_text("a secret")
    page.locator("#result").get_by_role("link").click()
    expect(card(page, "Sample at offset 0")).to_contain_text("a secret")
    assert network.game.forget(timeout=120, player="ada")
    expect(page.locator("#page")).to_contain_text("it may have been erased")
    for fragment, text in (("query", "Samples have left the dataset"), ("data?stream=raids", "1 different among")):
        assert "a secret" not in page.content()
        visit(page, fragment)
        expect(page.locator("#page")).to_contain_text(text)
    assert "a secret" not in page.content()
    expect(card(page, "Dataset versions")).to_contain_text("−100")


def test_any_version_can_be_promoted_pinned_and_returned_to(page, network):
    def button(name, version=None):
        place = card(page, "Versions").get_by_role("row", name=version) if version else card(page, "Rollout")
        return place.get_by_role("button", name=name, exact=True)

    def expect_stable(version):
        expect(card(page, "Rollout")).to_contain_text(f"{version} stable100%")

    (first,) = publish(network, "ghost", [1])
    visit(page, "model?name=ghost")
    expect_stable(first)
    expect(button("Roll back")).to_be_disabled()
    second, third = *publish(network, "ghost", [2]), *publish(network, "ghost", [3], everyone=False)
    expect(card(page, "Side by side")).to_contain_text("wins23+1")
    page.get_by_label("A", exact=True).select_option(label=first)
    expect(card(page, "Side by side")).to_contain_text("wins13+2")
    expect(card(page, "Side by side")).to_contain_text(f'note"{MARKUP}1"')

    assert f"Goes: {second}, from 95% to 75% of players.\nComes: {third}, from 5% to 25%" in press(
        page, button("Promote")
    )
    expect(page.locator("#notice")).to_contain_text(f"{third} on 25%")
    expect(button("Promote")).to_be_focused()
    press(page, button("Pin", first), agree=False)
    assert f"Goes: {third}, from 25% to 0%" in press(page, button("Roll back"))
    expect(card(page, "Versions").get_by_role("row", name=third)).to_contain_text("rolled back0%wins 3")
    press(page, button("Promote", third))
    press(page, button("Promote to all"))
    expect_stable(third)
    press(page, button("Return to", first))
    expect_stable(first)
    assert "Comes: the game's own fallback" in press(page, button("Use fallback"))
    press(page, button("Pin", second))
    expect_stable(second)
    expect(button("Promote", third)).to_be_disabled()
    press(page, button("Free"))
    expect(button("Free")).to_be_disabled()
    expect(button("Free")).to_be_focused()

    press(page, button("Pin", second))
    expect(page.locator("#notice")).to_contain_text("pinned")
    run(card(page, "Rollout").locator("code", has_text="peerloom").inner_text())  # The hint works as it is written.
    expect(card(page, "Rollout")).not_to_contain_text("Held")
    assert page.locator("#notice").inner_text() == ""

    page.once("dialog", lambda dialog: (publish(network, "ghost", [4]), dialog.accept()))
    button("Return to", first).click()
    expect(page.locator("#notice")).to_contain_text("another release since you were asked, so nothing was changed")


def test_training_and_segments(page):
    visit(page, "model?name=judge")
    for title, text in (("Training", "held-out log likelihood"), ("New samples", "above=1"), ("Drift", "pair")):
        expect(card(page, title)).to_contain_text(text)
    expect(card(page, "Versions")).to_contain_text("stable100%log likelihood")
    check_page(page)
    for model, text in (("broken", MARKUP), ("constructor", "Nothing has been released"), ("style", "Sizes by week")):
        page.get_by_role("link", name=model, exact=True).click()
        expect(page.locator("#page")).to_contain_text(text)
        check_page(page)
    expect(card(page, "Segment 0")).to_contain_text("health")


def test_a_policy_that_learns_by_playing(page, network):
    curve = [{"steps": steps, "loss": 0, "score": steps / 10} for steps in (10, 20, 30)]
    report = {"state": "training", "steps": 30, "samples": 900, "scores": {"return": 3}, "curve": curve}
    crash = {"version": "ab" * 32, "summary": "seed 7 crashed", "repeat": "peerloom model play ally abab --seed 7"}

    def playing(route):
        model = route.fetch().json()
        model["state"]["playtest"] = [crash]
        route.fulfill(json=model | {"training": report | {"reinforcement": {"return": 3, "lag_versions": 1.5}}})

    publish(network, "ally", [1])
    visit(page, "model?name=ally")
    expect(card(page, "Versions")).to_be_visible()
    with page.route("**/api/model?name=ally", playing):
        expect(card(page, "Training")).to_contain_text("lag 1.5")
        expect(card(page, "Training").get_by_role("img", name="return")).to_be_visible()
        expect(card(page, "Rollout").locator("code").last).to_have_text(crash["repeat"])


def test_a_steep_start_does_not_flatten_a_curve(page):
    heights = page.evaluate("""async () => {
        const { chart } = await import("/static/charts.js");
        const points = [-90, -0.30, -0.25, -0.22, -0.21, -0.20].entries().toArray();
        return chart([{ points }], { settled: true })[1].querySelector("polyline").getAttribute("points");
    }""")
    _, second, *_, last = (float(point.split(",")[1]) for point in heights.split())
    assert second - last > 40


def test_status_commands_lead_with_the_answer(network):
    older, stable = publish(network, "spoken", [1, 2])
    run("model pin spoken", network)
    lines = run("model status spoken", network).splitlines()
    assert re.fullmatch(rf"spoken: {stable}\w{{4}} on 100% \(release \d\)", lines[0])
    assert re.fullmatch(rf"  {stable}\w{{4}}  stable; connected games 0; wins 2", lines[1])
    assert older not in "".join(lines)
    run(lines[2].split("`")[1])  # The hint that frees it works as it is written.
    assert "Held" not in run("model status spoken", network)

    wait_for(lambda: "Model broken is not learning" in run("status", network))
    homes = {"2,000 samples in": network.studio.path, "shards in": network.edges[0].path, "To send": network.game.home}
    for figure, home in homes.items():
        text = run(f"status --home {home}")
        assert " is running" in text.splitlines()[0]
        assert figure in text
        assert len(text.splitlines()) < 30
        assert not re.search("[0-9a-f]{13}", text.replace(str(home), ""))


def test_experiments(page, network):
    page.get_by_role("link", name="Experiments").click()
    expect(page.locator("#page")).to_contain_text("No experiment is running")
    run("experiment start lives --value 3 --value 5 --metric won --stream steps", network)
    run(f"""experiment set motto {shlex.quote(f'"{MARKUP}"')}""", network)
    expect(card(page, "lives: running")).to_contain_text("No winner yet")
    expect(card(page, "Values")).to_contain_text(MARKUP)
    run(card(page, "lives").locator("code").inner_text())
    expect(card(page, "lives: stopped")).to_contain_text("It stopped with no winner")


def test_256_edges(page):
    well = {"shards": 9000, "used_bytes": 10**9, "free_bytes": 10**10, "quota_bytes": None, "followers": 10}
    summaries = {f"edge-{number}": well | {"copies_target": 3, "copies_fewest": 2} for number in range(256)}
    summaries |= {f"edge-{number}": summaries["edge-0"] | {"short": number} for number in range(1, 30)}
    summaries |= {f"edge-{number}": None for number in range(100, 105)} | {"edge-255": well | {"full": True}}

    def crowd(route):
        overview = route.fetch().json()
        overview["status"]["peer"]["members"] = [
            {"name": name, "role": "edge", "connected": bool(summary), "down_for_s": 0 if summary else 60}
            for name, summary in summaries.items()
        ]
        route.fulfill(json=overview | edges_and_problems(overview["status"], summaries))

    with page.route("**/api/overview", crowd):
        visit(page, "")
        expect(card(page, "256 edges")).to_contain_text("221 well● 29 to watch▲ 6 in trouble")
        expect(page.locator("#problems")).to_contain_text("At edge-255: The vault is full")
        expect(card(page, "Copy health").get_by_role("row").nth(6)).to_contain_text("edge-2559,000full")
        assert page.locator("#problems > *").count() <= 6
        assert page.evaluate("document.body.scrollHeight") < 1.5 * DESKTOP["height"]
        check_page(page)


@pytest.fixture
def mended(network, browser):
    yield
    network.stop(*network.edges)
    network.edges[1].settings_file.unlink(missing_ok=True)
    with Studio(network.studio.path) as studio:
        studio.revoke(MARKUP)
    network.start(*network.edges)
    browser.goto(network.dashboard_link)


def test_edges_that_are_full_or_down(mended, page, network):
    first, second = network.edges
    publish(network, "late", [5, 6])
    network.stop(second)
    second.settings_file.write_text("quota_gb = 0.00001")
    network.start(second)
    visit(page, "")
    expect(page.locator("#problems")).to_contain_text("At edge-2: The vault is full")
    with Studio(network.studio.path) as studio:
        studio.invite(MARKUP, "edge", ["/ip4/127.0.0.1/tcp/1"])
    network.processes["edge-2"].kill()
    expect(page.locator("#problems")).to_contain_text(f"These edges cannot be reached: edge-2, {MARKUP}.")
    expect(card(page, "Copy health")).to_contain_text("edge-2no answer")
    check_page(page)

    page.goto(dashboard_link(first).partition("#")[0])
    expect(page.locator("#notice")).to_contain_text("no valid token")
    page.goto(dashboard_link(first))
    expect(page.locator("#page")).to_contain_text("games on this edge11 on all edges")
    expect(card(page, "Model late")).to_contain_text("No game on this edge has loaded this model")
    network.processes["edge-1"].kill()
    expect(page.locator("#notice")).to_contain_text("The daemon does not answer")
    check_page(page)

    page.goto(network.dashboard_link)
    expect(page.locator("#problems")).to_contain_text(f"Run peerloom doctor --home {network.studio.path}.")
    visit(page, "data?stream=raids")
    expect(card(page, "weapon")).to_contain_text("2,000")
    visit(page, "model?name=late")
    press(page, card(page, "Rollout").get_by_role("button", name="Roll back"))
    expect(page.locator("#notice .bad")).to_contain_text("edge")

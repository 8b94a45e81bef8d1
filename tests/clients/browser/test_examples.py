"""The example game and the quick start, against `peerloom up` with its trainer."""

import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.clients.browser.site import Site, building, built, run, serving, until
from tests.manual import ROOT
from tests.support.browser import browser_page
from tests.support.processes import export, up, wait_for

EXAMPLE = ROOT / "examples" / "browser"
# A person who follows the ball, at many times the speed. Returns how many moves they made.
PLAY = """const {court, step, node} = await import("/main.js");
    const points = () => court.score[0] + court.score[1];
    let moves = 0;
    for (const last = points() + argument; points() < last; moves++) {
        const gap = court.ball[1] - court.paddles[0];
        await step(1 + (gap > 0.03) - (gap < -0.03));
    }
    return moves;"""
RIVAL_RETURNS = """const {court, step} = await import("/main.js");
    let returned = 0;
    for (let serve = 0; serve < 40; serve++) {
        Object.assign(court, {ball: [0.1, 0.1 + 0.02 * serve], velocity: [0.02, serve % 2 ? 0.01 : -0.01]});
        court.paddles[1] = 0.5;
        const lost = court.score[0];
        while (court.velocity[0] > 0) await step(1);
        returned += court.score[0] === lost;
    }
    return returned;"""


@pytest.mark.slow
def test_the_game_is_closed_with_play_unsent_delivers_it_once_and_gets_a_rival_that_has_learned(tmp_path):
    def open_game():
        page = site.tab("/index.html")
        expect(page.locator("#paused")).to_have_text("Click to play", timeout=120_000)
        run(page, "window.node = (await import('/main.js')).node")
        return page

    project, dev = EXAMPLE / "peerloom.toml", tmp_path / "dev"
    with up(project, dev, "--no-trainer", "--edges", 2):
        pass
    with Site(tmp_path, dev / "network.json") as site:
        for name in ("index.html", "main.js", "court.js"):
            shutil.copy(EXAMPLE / name, site.folder)
        page = open_game()
        assert run(page, RIVAL_RETURNS) < 20
        page.get_by_label("Share my moves").check()
        moves = run(page, PLAY, 80)
        expect(page.locator("#shared")).to_have_text(f"{moves} moves on this visit. Offline.", timeout=120_000)
        page.close()
        site.quit()

        with up(project, dev):
            page = open_game()
            expect(page.get_by_label("Share my moves")).to_be_checked()
            expect(page.locator("#shared")).to_have_text("0 moves on this visit. All are sent.", timeout=120_000)
            rows = export(dev / "studio", "play")
            assert len(rows) == len({(row["_episode"], *row["ball"], *row["velocity"]) for row in rows}) == moves
            page.get_by_label("Share my moves").uncheck()
            until(page, "(await node.status()).models.rival.version")
            wait_for(lambda: run(page, RIVAL_RETURNS) >= 34, timeout=180)
            expect(page.locator("#rival")).to_contain_text("Version")

            page.get_by_role("button", name="Erase").click()
            expect(page.locator("#erased")).to_have_text("Erased.", timeout=120_000)
            assert export(dev / "studio", "play") == []


def test_the_quick_start(tmp_path):
    page = (ROOT / "docs" / "browser.md").read_text().partition("## Quick start")[2].partition("\n## ")[0]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.html").write_text(blocks["html"])
    (tmp_path / "peerloom.toml").write_text(blocks["toml"])
    install, *commands, serve = blocks["sh"].splitlines()
    assert install.startswith("npm ci")  # `built` has done it.
    assert serve.endswith("--directory site")  # On a port that is free, in place of 8000.
    built()
    with up(tmp_path / "peerloom.toml", tmp_path / "dev", "--edges", 1):
        with building():
            environment = {**os.environ, "PEERLOOM": str(ROOT)}
            subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=tmp_path, env=environment, check=True)
        with serving(tmp_path / "site") as url, browser_page() as page:
            page.goto(url)
            expect(page.locator("#out")).to_have_text("The bot's move is 1", timeout=200_000)

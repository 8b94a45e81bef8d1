"""The dashboard in a real browser, as a network goes from empty to busy to failing."""

import json
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from peerloom.node import MicroNode
from peerloom.node.http.dashboard.access import dashboard_link
from peerloom.node.studio import Studio
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.browser import browser_page
from tests.support.processes import cli_json, run_cli, wait_for
from tests.support.projects import WITH_MODEL, play, write_project
from tests.support.releasing import linear_onnx, weight

MARKUP = "<img src=x onerror=alert(1)></title>&lt;'"
# The names of streams, fields and models cannot hold markup. Those of networks, members and datasets can.
PROJECT = (
    WITH_MODEL.replace('"counting"', json.dumps(MARKUP))
    + """
[streams.steps.outcome]
won = { dtype = "bool" }

[models.ghost]
stream = "steps"
rollout = { metric = "won" }

[models.broken]
task = "imitation"
stream = "steps"
inputs = ["pair"]
target = "above"
network = "mistake:Network"
"""
)


def publish(network, seed):
    file = network.studio.path.parent / "ghost.onnx"
    file.write_bytes(linear_onnx(weight(seed)).SerializeToString())
    run_cli("model", "publish", "ghost", file, "--home", network.studio.path)


def test_empty_busy_and_failing(tmp_path):
    (tmp_path / "mistake.py").write_text(f"raise ValueError({MARKUP!r})")
    with browser_page() as page, LocalNetwork(write_project(tmp_path, PROJECT), tmp_path / "dev", 2) as network:
        main = page.locator("main")

        def section(model):
            return page.locator("#models > div", has=page.get_by_role("heading", name=f"Model {model}"))

        page.goto(network.dashboard_link.partition("#")[0])
        expect(main).to_contain_text("no valid token")
        page.goto(network.dashboard_link)
        expect(page.locator("h1")).to_have_text(MARKUP)
        assert "token" not in page.url
        expect(main).to_contain_text("edges answering2 of 2")
        expect(section("judge")).to_contain_text("Nothing has been released yet")
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.get_by_role("button", name="Light or dark").click()
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

        with MicroNode(network.network_file, home=tmp_path / "game", consent=True) as node:
            for start in range(0, 2000, 1000):
                play(node, range(start, start + 1000))
                assert node.flush(timeout=120)
            publish(network, 1)
            ghost = node.model("ghost")
            first = wait_for(lambda: ghost.version)
            publish(network, 2)
            expect(main).to_contain_text("samples2,000")
            expect(section("ghost")).to_contain_text("on trial5%")
            page.on("dialog", lambda dialog: dialog.accept())
            section("ghost").get_by_role("button", name="Promote").click()
            expect(section("ghost")).to_contain_text("on trial25%")
            second = cli_json("model", "log", "ghost", "--home", network.studio.path)[0]["trial"]["version"]
            expect(section("ghost")).to_contain_text(f"promote{second[:8]}")
            section("ghost").get_by_role("button", name="Roll back").click()
            expect(section("ghost")).to_contain_text(f"{first[:8]} stable100%")
            expect(section("ghost")).to_contain_text(f"Version adoption{first[:8]}1 of 1")
            for text in ("Rollout, release", "held-out score", "above=1", "Driftpair"):
                expect(section("judge")).to_contain_text(text)

        stale = urllib.request.Request(network.dashboard_link.replace("#token=", "api/rollback#"))
        stale.data = json.dumps({"model": "ghost", "release": 1}).encode()
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(stale)
        stale.add_header("Authorization", f"Bearer {stale.fragment}")
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            urllib.request.urlopen(stale)
        assert b"another release" in refusal.value.read()

        with Studio(network.studio.path) as studio:
            studio.invite(MARKUP, "edge", ["/ip4/127.0.0.1/tcp/1"])
        network.processes["edge-2"].kill()
        expect(main).to_contain_text(f"These edges cannot be reached: edge-2, {MARKUP}.")
        expect(section("broken")).to_contain_text(MARKUP)
        expect(main).to_contain_text("edge-2no answer")
        assert page.locator("img").count() == 0

        page.goto(dashboard_link(network.edges[0]))
        expect(section("ghost")).to_contain_text(f"{first[:8]} is stable")
        network.stop()
        expect(main).to_contain_text("The daemon does not answer")

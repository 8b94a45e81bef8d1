"""Drawn actions, and state that ends with its episode, through a real daemon and a real MicroNode."""

import pytest

from peerloom.node import MicroNode
from tests.node.models.examples import counter, drawing_policy
from tests.node.rig import PROJECT
from tests.support.live import Live
from tests.support.local_api import micro

LOGITS = [0.0, -1e30, 1.0, 0.5]
SAMPLE = {"serial": 1, "pair": [1, 2]}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    project = f'{PROJECT}\n[models.counter]\nstream = "steps"\n'
    with Live(tmp_path_factory.mktemp("acting"), project) as network:
        network.release("served", drawing_policy())
        network.release("counter", counter())
        yield network


@pytest.fixture(scope="module")
def api(network, tmp_path_factory):
    with micro(network, tmp_path_factory.mktemp("micro")) as api:
        for name in ("served", "counter"):
            assert api.get(f"/models/{name}", params={"timeout": 120}).json()["version"]
        yield api


def test_act_draws_with_a_temperature_and_a_seed(api):
    def act(**body):
        return api.post("/models/served/act", json=body).json()

    many = {"x": [LOGITS] * 60}
    drawn = act(columns=many, seed=list(range(60)))["outputs"]["action"]
    assert set(drawn) == {0, 2, 3}
    assert [act(inputs={"x": LOGITS}, seed=seed)["outputs"]["action"] for seed in range(9)] == drawn[:9]
    assert act(columns=many)["outputs"]["action"] != act(columns=many)["outputs"]["action"]
    coldest = act(columns=many, temperature=0)["outputs"]
    assert coldest == api.post("/models/served/infer", json={"columns": many}).json()["outputs"]
    assert "temperature must be" in act(columns=many, temperature=-1, fallback=True)["message"]
    refused = api.post("/models/counter/act", json={"inputs": {"x": [1]}})
    assert (refused.status_code, "to draw from" in refused.text) == (400, True)


def test_over_http_state_ends_with_its_episode(api):
    def totals(**body):
        given = {"columns": {"x": [1] * len(body["players"])}} if "players" in body else {"inputs": {"x": [1]}}
        answer = api.post("/models/counter/infer", json=given | body).json()
        return answer["outputs"]["total"] if "outputs" in answer else answer["message"]

    def record(stream="steps", **body):
        api.post("/record", json={"stream": stream, "samples": [SAMPLE], **body}).raise_for_status()

    assert [totals(), totals(player="ann")] == [[1], [1]]
    record(episode="first")
    record("idle")
    assert totals() == [2]
    record(episode="first", end="terminated")
    assert [totals(), totals(player="ann")] == [[1], [2]]
    record(player="ann")
    assert [totals(), totals(player="ann")] == [[2], [1]]
    assert [totals(episode=name) for name in "aab"] == [[1], [2], [1]]
    record(episode="a", end="truncated")  # Its end arrives late.
    assert totals(episode="b") == [2]
    assert totals(players=["ann", "bo"]) == [[2], [1]]
    assert [totals(players=["bo", "ann"], episodes=["c", name]) for name in "de"] == [[[1], [1]], [[2], [1]]]
    assert "one name for each" in totals(players=["ann"], episodes=[])
    assert "only once" in totals(players=["ann", "ann"])


def test_in_a_game_state_ends_with_its_episode_even_with_no_consent(network, tmp_path):
    with MicroNode(network.network_file, tmp_path) as node, node.episode("idle"):
        bot, seen = node.model("counter"), []
        assert bot.wait(120)
        for _ in range(2):
            with node.episode("steps"), node.episode("steps", player="ann") as ann:
                seen += [bot(x=[1])["total"].item(), *bot.batch(["ann", ann], x=[[1], [5]])["total"].ravel()]
                ann.end()
                with node.episode("steps", player="ann"):
                    seen += [bot(x=[1])["total"].item(), bot.for_player("ann")(x=[1])["total"].item()]
        assert seen == [1, 1, 5, 2, 1] * 2

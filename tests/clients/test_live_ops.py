"""The live-operations tasks give the same answers in Python, over HTTP, in a browser and from the plain ONNX file."""

import numpy as np
import pytest

from peerloom.node import MicroNode, UsageError
from peerloom.node.models import to_onnx
from peerloom.node.models.session import onnx_runtime
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.publishing import publish_candidate
from peerloom.trainer.registry import Terms
from tests.clients.browser.site import Site, run, until
from tests.support import live_ops
from tests.support.local_api import micro
from tests.support.processes import run_cli, wait_for
from tests.support.training import OfflineStudio

GRID = 'grid = { dtype = "float32", shape = [2, 2] }\n[models'


def styles(count):
    rng = np.random.default_rng(0)
    return [
        (columns | {"grid": rng.normal(size=(len(columns["move"]), 2, 2))}, {})
        for columns, _ in (live_ops.styled_game(seed % 2, seed, 1) for seed in range(count))
    ]


TASKS = {
    "next": (live_ops.ITEMS.format(classes=""), lambda: live_ops.genre_players(200, 100, 20), "items"),
    "style": (
        live_ops.STYLES.replace("[models", GRID).replace('["move"', '["grid", "move"'),
        lambda: styles(60),
        "segment",
    ),
    "challenge": (
        live_ops.ROUNDS,
        lambda: live_ops.runs_of(live_ops.Learners(30, 0).play(live_ops.staircase(4), 8)),
        "win_chances",
    ),
}


@pytest.fixture(scope="module")
def models(network, tmp_path_factory):
    """By name: a history, the output that is compared, and what ONNX Runtime gives for that history and for none."""
    found = {}
    for name, (project, play, output) in TASKS.items():
        with OfflineStudio(tmp_path_factory.mktemp(name), project) as room:
            room.add(episodes := play())
            version = room.finish(room.learner()).version
        assert publish_candidate(network.studio.path, name, Candidate(version), Terms(everyone=True)).released
        columns, session = (
            episodes[1][0] | {"offered": np.array([-1])},
            onnx_runtime().InferenceSession(to_onnx(version)),
        )
        feed = {port.name: columns[port.name][None].astype(port.dtype) for port in version.signature.inputs}
        blank = {key: each if key == "offered" else each[:, :0] for key, each in feed.items()}
        history = {key: each.tolist() for key, each in episodes[1][0].items()}
        found[name] = history, output, *(session.run([output], each)[0][0] for each in (feed, blank))
    return found


def test_python_answers_from_the_memory_of_an_earlier_run_until_it_is_erased(network, models, tmp_path):
    with MicroNode(network.network_file, tmp_path) as node:
        assert node.model("absent", lambda **history: history)() == {}
        node.model("absent").remember(item=3)
        assert node.model("absent", lambda item, offered: [*item, *offered])(offered=[4]) == [3, 4]
        for name, (history, *_) in models.items():
            assert node.model(name).for_player("ada").remember_batch(**history)
    with MicroNode(network.network_file, tmp_path) as node:
        for name, (history, output, expected, for_newcomer) in models.items():
            model = node.model(name)
            assert model.wait(120)
            np.testing.assert_allclose(model.for_player("ada")()[output], expected, atol=1e-5)
            np.testing.assert_allclose(model(**history)[output], expected, atol=1e-5)
            np.testing.assert_allclose(model()[output], for_newcomer, atol=1e-5)
        ranker, best = node.model("next").for_player("ada"), models["next"][2]
        assert list(ranker(item=[3, 17])) == ["items", "scores"]
        assert ranker(offered=best[[5, 2]])["items"].tolist() == best[[2, 5]].tolist()
        with pytest.raises(UsageError, match="input 'item' is missing"):
            ranker(items=[3])
        run_cli("forget", "--player", "ada", "--home", tmp_path)
        assert ranker.recall() == {}


def test_over_http(network, models, tmp_path):
    with micro(network, tmp_path) as api:
        for name, (history, output, expected, for_newcomer) in models.items():
            # The project does not declare these models, so the daemon knows each only once its release has come.
            wait_for(lambda name=name: api.get(f"/models/{name}", params={"timeout": 120}).json().get("version"))
            flat = {
                key: np.reshape(each, (len(each), -1)).tolist() if key == "grid" else each
                for key, each in history.items()
            }
            assert api.post(f"/models/{name}/remember", json={"columns": flat, "player": "ada"}).json() == {
                "kept": True
            }
            for player, wanted in (("ada", expected), (None, for_newcomer)):
                answer = api.post(f"/models/{name}/infer", json={"inputs": {}, "player": player}).json()
                np.testing.assert_allclose(answer["outputs"][output], wanted, atol=1e-5)
        assert api.post("/models/next/remember", json={"sample": {"item": "sword"}}).json()["error"] == "invalid"
        assert api.post("/models/next/recall", json={"player": "ada"}).json()["columns"] == models["next"][0]
        assert api.post("/forget", json={}).json()["error"] == "invalid"  # Players here have names.
        assert api.post("/forget", json={"player": "ada"}).json()["found"]
        assert api.post("/models/next/recall", json={"player": "ada"}).json() == {"columns": {}}


def test_in_a_browser(network, models, tmp_path):
    script = """const {history, output} = argument, columns = Object.entries(history);
        const ask = async inputs => {
            const value = (await model.run(inputs))[output];
            return value.length ? [...value] : value;
        };
        const first = await ask();
        const sample = (_, row) => Object.fromEntries(columns.map(([key, all]) => [key, all[row]]));
        await model.remember(columns[0][1].map(sample));
        return [first, await ask(), await ask(history)];"""
    with Site(tmp_path, network.network_file) as site:
        page = site.open(models=True)
        for name, (history, output, expected, for_newcomer) in models.items():
            run(page, "window.model = node.model(argument)", name)
            until(page, "model.version !== null")
            answers = run(page, script, {"history": history, "output": output})
            for found, wanted in zip(answers, (for_newcomer, expected, expected), strict=True):
                np.testing.assert_allclose(found, wanted, atol=1e-4)
        choices = run(
            page, "return (await model.batch(Array(300).fill(await model.recall()))).map(each => each.choice)"
        )
        assert 1 < len(set(choices)) <= 3

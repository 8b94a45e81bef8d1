"""`act`, and carried state that belongs to an episode."""

import numpy as np
import pytest
from onnx import TensorProto

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import ModelLoader
from tests.node.models.examples import (
    FLOAT,
    assign,
    counter,
    drawing_policy,
    mlp,
    node,
    onnx_model,
    scaled_sum,
    version_of,
)

SHARES = np.array([0.2, 0.0, 0.5, 0.3])
with np.errstate(divide="ignore"):
    LOGITS = np.log(SHARES).clip(-1e30)


@pytest.fixture
def loader(tmp_path):
    def opened(version):
        assign(tmp_path, version)
        return ModelLoader(tmp_path)

    return opened


def gives(output, operator="Identity", name="x"):
    return version_of(onnx_model([node(operator, [name], [output])], {name: (FLOAT, (4,))}, {output: FLOAT}, {}))


POLICIES = {
    "own": drawing_policy,
    "logits": lambda: gives("logits"),
    "shares": lambda: gives("probabilities", "Softmax"),
}


@pytest.mark.parametrize("kind", POLICIES)
def test_draws_follow_the_policy_its_temperature_and_the_seed(loader, kind):
    bot = loader(POLICIES[kind]()).model("bot")
    many = np.tile(LOGITS, (20_000, 1))
    for temperature, expected in ((1, SHARES), (0.5, SHARES**2), (0, SHARES == 0.5), (1e6, SHARES > 0)):
        drawn = bot.act_batch(x=many, temperature=temperature, seed=1)["action"]
        assert np.bincount(drawn, minlength=4) / len(many) == pytest.approx(expected / expected.sum(), abs=0.015)
        assert 1 not in drawn
    seeds = [*range(50), -1, 2**40, np.uint64(7)]
    singly = [bot.act(x=LOGITS, seed=seed)["action"] for seed in seeds]
    assert singly == bot.act_batch(x=many[: len(seeds)], seed=seeds)["action"].tolist()
    assert {type(each) for each in singly} == {int}
    runs = []
    for seed in (3, 3, 4):
        bot.seed(seed)
        runs.append([handle.act(x=LOGITS)["action"] for handle in (bot, bot.for_player("ann")) * 20])
    assert runs[0] == runs[1] != runs[2]
    assert set(runs[0]) == {0, 2, 3}


def test_a_call_stays_the_likeliest_between_draws_and_has_the_same_keys(loader):
    for version, x in ((drawing_policy(), LOGITS), (mlp(), np.zeros(4))):
        bot = loader(version).model("bot")
        answers = [(bot.act(x=x), bot(x=x)) for _ in range(50)]
        assert len({plain["action"] for _, plain in answers}) == 1 < len({drawn["action"] for drawn, _ in answers})
        for answer in (*answers[0], bot.batch(x=[x]), bot.act_batch(x=[x])):
            assert list(answer) == ["action", "probabilities"]


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"temperature": np.nan}, {"temperature": "hot"}, {"seed": 0.5}])
def test_a_bad_setting_is_named_and_not_left_to_the_fallback(loader, bad):
    bot = loader(drawing_policy()).model("bot", lambda x: {"action": 1})
    for call, x in ((bot.act, LOGITS), (bot.act_batch, [LOGITS])):
        with pytest.raises(UsageError, match=f"{next(iter(bad))} must be"):
            call(x=x, **bad)


def test_an_input_may_be_called_temperature(loader):
    bot = loader(gives("logits", name="temperature")).model("bot")
    assert {bot.act(temperature=LOGITS, _temperature=0)["action"] for _ in range(20)} == {2}
    assert len({bot.act(temperature=LOGITS)["action"] for _ in range(50)}) > 1


def test_the_fallback_answers_as_for_a_call(tmp_path):
    bot = ModelLoader(tmp_path).model("bot", lambda x: {"action": x})
    assert bot.act(x=3, temperature=0.5, seed=1) == {"action": 3}
    assert bot.act_batch(["ann", "bo"], x=[1, 2], temperature=0.5, seed=[1, 2])["action"].tolist() == [1, 2]
    bot = ModelLoader(tmp_path).model("bot", lambda temperature: {"action": temperature})
    assert bot.act(temperature=-5) == {"action": -5}


def test_a_version_with_nothing_to_draw_from_says_so(loader):
    models = loader(scaled_sum(2))
    with pytest.raises(UsageError, match="no `probabilities` or `logits`"):
        models.model("bot").act(x=1)
    assert models.model("bot").act(x=1, temperature=0) == {"y": 2}
    assert models.model("bot", lambda x: {"y": -1}).act_batch(x=[1])["y"].tolist() == [-1]
    nodes = [node("Multinomial", ["x"], ["action"])]
    bot = loader(version_of(onnx_model(nodes, {"x": (FLOAT, (4,))}, {"action": TensorProto.INT32}, {}))).model("bot")
    assert len({bot.act(x=np.zeros(4))["action"][0] for _ in range(50)}) > 1
    with pytest.raises(UsageError, match="random operators of its own"):
        bot.act(x=np.zeros(4), seed=1)


class Episode:
    def __init__(self, loader, player=None, stream="play"):
        self.ended = False
        loader.episodes.begin(self, stream, player)


def step(handle):
    return handle(x=[1])["total"][0]


def test_state_ends_with_its_episode_however_that_ends(loader):
    models = loader(counter())
    models.streams = {"bot": "play"}
    bot, session = models.model("bot"), Episode(models, stream="menus")
    assert [step(bot), step(bot)] == [1, 2]
    for ending in ("ended", "overlapped", "dropped", "ended"):
        episode = Episode(models)
        assert step(bot) == 1
        Episode(models, stream="menus").ended = Episode(models).ended = True  # Others come and go meanwhile.
        assert [step(bot), step(bot.for_player("npc")), step(bot.for_player("npc"))] == [2, 1, 2]
        following = Episode(models) if ending == "overlapped" else None
        episode.ended = ending != "dropped"
    assert (step(bot), session.ended, following) == (1, False, None)


@pytest.mark.parametrize("by", ["name", "episode"])
def test_one_call_serves_fifty_characters_each_with_the_state_of_its_own_episode(loader, by):
    models, rng = loader(counter()), np.random.default_rng(0)
    bot, totals = models.model("bot"), np.zeros(50)
    episodes = [Episode(models, str(number) if by == "name" else None) for number in range(50)]
    for _ in range(30):
        playing, xs = rng.permutation(50)[:45].tolist(), rng.integers(9, size=(45, 1))
        players = [number if by == "name" else episodes[number] for number in playing]
        totals[playing] += xs[:, 0]
        answers = bot.batch(players, x=xs)["total"]
        assert answers[:, 0].tolist() == totals[playing].tolist()
        answers[:] = -1
        totals[playing[0]] += 1
        assert step(bot.for_player(players[0])) == totals[playing[0]]
        for number in rng.integers(50, size=3):
            episodes[number].ended, totals[number] = True, 0
            episodes[number] = Episode(models, str(number) if by == "name" else None)
    assert len(bot._episodes) <= 53  # An episode's handle goes with it.
    for players, problem in ((["a", "a"], "only once"), (["a"], "1 players for 2"), (3, "list of names")):
        with pytest.raises(UsageError, match=problem):
            bot.batch(players, x=[[1], [2]])

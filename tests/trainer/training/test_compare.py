import json

import numpy as np
import pytest
from click.testing import CliRunner

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.candidate import Score, t_95
from peerloom.trainer.cli.compare import compare
from tests.support.toy import games, project


@pytest.fixture
def room(offline_studio):
    room = offline_studio(project())
    for name, played in [
        ("trusted", games(60, seed=1)),
        ("few", games(1, seed=2) + games(1, seed=5)),
        ("many", games(150, seed=3)),
        ("poisoned", games(150, seed=4, move=lambda seen, rng: seen.argmin(1))),
    ]:
        room.add(played, shard_rows=500)
        room.catalog.commit(name, name)
    return room


def run(room, *arguments):
    arguments = [*arguments, "--steps", "40", "--home", str(room.studio.home)]
    return CliRunner().invoke(compare, arguments, catch_exceptions=False).stdout


def test_a_batch_that_lowers_the_score_is_flagged_and_can_be_left_out(room):
    assert "Flagged: the 3 shards that poisoned added" in run(room, "many", "poisoned", "--benchmark", "trusted")
    assert room.catalog.status()["samples"] == 3620
    result = json.loads(run(room, "many", "poisoned", "--leave-out", "--json"))
    assert result["verdict"] == "worse"
    assert result["difference"]["log_likelihood"]["high"] < 0
    assert result["a"]["scores"]["log_likelihood"]["low"] > result["b"]["scores"]["log_likelihood"]["high"]
    assert room.catalog.version(result["left_out"]).samples == room.catalog.status()["samples"] == 2120


def test_more_good_data_is_better_and_the_same_data_is_not(room):
    better = json.loads(run(room, "few", "many", "--benchmark", "trusted", "--leave-out", "--json"))
    assert (better["verdict"], better["flagged"], better["left_out"]) == ("better", [], None)
    assert better["benchmark"]["samples"] == 600
    assert json.loads(run(room, "many", "many", "--seeds", "1", "--json"))["verdict"] == "no clear difference"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["many", "poisend"], "did you mean 'poisoned'"),
        (["few", "many", "--model", "bit"], "did you mean 'bot'"),
        (["trusted", "many", "--benchmark", "trusted"], "version trusted, outside the benchmark: there is no sample"),
    ],
)
def test_a_mistake_is_named(room, arguments, message):
    with pytest.raises(UsageError, match=message):
        run(room, *arguments)


@pytest.mark.parametrize("episodes", [3, 30])
def test_intervals_hold_the_truth_when_samples_of_an_episode_are_alike(episodes):
    rng, held = np.random.default_rng(0), []
    for _ in range(1000):
        lengths = rng.integers(20, 40, episodes).astype(float)
        interval = Score(np.arange(episodes), lengths, {"x": lengths * rng.normal(size=episodes)}).interval("x")
        held.append(interval.low < 0 < interval.high)
    assert 0.92 < np.mean(held) < 0.975
    assert [t_95(count) for count in (4, 6, 21)] == pytest.approx([3.182, 2.571, 2.086], rel=0.01)

"""Each reported figure, against a formula that shares no code with it."""

import math
import statistics
from pathlib import Path

import numpy as np
import pytest

from peerloom.datavault.schema import Field, Stream
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.examples import EPISODE, RETURN
from peerloom.trainer.tasks import load_task

COUNT, EPISODES = 2000, 10
STREAM = Stream(
    "play",
    (
        Field("seen", "float32"),
        Field("stick", "float32"),
        Field("aim", "float32", shape=(3,)),
        Field("move", "uint8", classes=4),
        Field("keys", "bool", shape=(2,)),
    ),
)
NUMBERS = {
    "normal": lambda rng: rng.normal(5, 3, COUNT),
    "mostly zero": lambda rng: rng.choice([-1, 0, 1], COUNT, p=[0.05, 0.9, 0.05]),
    "rare and one-sided": lambda rng: rng.random(COUNT) * (rng.random(COUNT) < 0.03),
    "long tail": lambda rng: rng.lognormal(0, 2, COUNT),
}


def scored(truth, outputs, task="imitation", returns=0):
    spec = ModelSpec(task=task, stream="play", inputs=("seen",), target=tuple(truth))
    task = load_task("bot", spec, STREAM, Path())
    rows = np.zeros(COUNT, task.examples.dtype)
    rows[EPISODE], rows[RETURN] = np.arange(COUNT) % EPISODES, returns
    for name, values in truth.items():
        rows[name] = values
    return task.score(outputs, rows)


def r_squared(truth, answers):
    errors = [(float(one) - float(other)) ** 2 for one, other in zip(truth, answers, strict=True)]
    return 1 - statistics.fmean(errors) / statistics.pvariance(map(float, truth))


def classes(rng):
    """Moves, a model's probabilities, and the log of the one that it gave each move."""
    moves, table = rng.integers(4, size=COUNT), rng.dirichlet([2] * 4, COUNT)
    return moves, table, [math.log(row[move]) for row, move in zip(table, moves, strict=True)]


@pytest.mark.parametrize("kind", NUMBERS)
def test_explained_is_r_squared(kind):
    rng = np.random.default_rng(0)
    truth = NUMBERS[kind](rng)
    answers = 0.7 * truth + rng.normal(0, 0.3 * truth.std(), COUNT)
    found = scored({"stick": truth}, {"stick": answers}).means()
    assert found["explained"] == pytest.approx(r_squared(truth, answers), abs=1e-5)
    if kind in ("normal", "mostly zero"):
        assert found["clipped_explained"] == pytest.approx(found["explained"])


@pytest.mark.parametrize("kind", NUMBERS)
def test_no_constant_answer_explains_anything(kind):
    truth = NUMBERS[kind](np.random.default_rng(1))
    for answer in (0, truth.mean(), np.median(truth), np.nan):
        found = scored({"stick": truth}, {"stick": np.full(COUNT, answer)}).means()
        assert all(-math.inf < value < 1e-9 for value in found.values()), found


def test_columns_count_equally_and_a_constant_one_earns_nothing():
    rng = np.random.default_rng(2)
    truth = rng.normal(size=(COUNT, 3)) * [1, 100, 0]
    answers = truth * [0.9, 0.2, 1]
    wanted = (r_squared(truth[:, 0], answers[:, 0]) + r_squared(truth[:, 1], answers[:, 1])) / 2
    assert scored({"aim": truth}, {"aim": answers}).means()["explained"] == pytest.approx(wanted, abs=1e-5)
    assert scored({"stick": np.full(COUNT, 3)}, {"stick": np.full(COUNT, 5)}).means()["explained"] == -4


def test_one_wild_sample_does_not_hide_which_model_is_better():
    honest = np.random.default_rng(3).normal(size=COUNT)
    truth = np.append(1e12, honest[1:])
    good, poor = (scored({"stick": truth}, {"stick": share * honest}) for share in (1, 0.5))
    assert good.gain_over(poor).mean > 0.2


def test_class_measures_and_their_interval():
    moves, table, logs = classes(np.random.default_rng(4))
    found = scored({"move": moves}, {"probabilities": table})
    hits = [row[move] == max(row) for row, move in zip(table, moves, strict=True)]
    assert found.means() == pytest.approx({"log_likelihood": np.mean(logs), "accuracy": np.mean(hits)})
    by_episode = [statistics.fmean(logs[first::EPISODES]) for first in range(EPISODES)]
    interval = found.interval("log_likelihood")
    assert interval.high - interval.mean == pytest.approx(2.262 * statistics.stdev(by_episode) / EPISODES**0.5, 0.01)


def test_several_targets_are_measured_apart_and_summed():
    rng = np.random.default_rng(5)
    stick, keys, chance = rng.normal(size=COUNT), rng.random((COUNT, 2)) < 0.3, rng.uniform(0.1, 0.9, (COUNT, 2))
    outputs = {"stick": stick / 2, "keys": chance > 0.5, "keys_probabilities": np.stack([1 - chance, chance], -1)}
    explained, likelihood = r_squared(stick, stick / 2), np.log(np.where(keys, chance, 1 - chance)).mean()
    assert scored({"stick": stick, "keys": keys}, outputs).means() == pytest.approx(
        {
            "combined": explained + likelihood,
            "stick_clipped_explained": explained,
            "stick_explained": explained,
            "keys_log_likelihood": likelihood,
            "keys_accuracy": ((chance > 0.5) == keys).mean(),
        },
        abs=1e-5,
    )


def test_reward_is_judged_by_weighted_measures_and_reports_the_plain_ones_too():
    moves, table, logs = classes(np.random.default_rng(6))
    won = np.arange(COUNT) % 2
    found = scored({"move": moves}, {"probabilities": table}, "reward", won)
    robust_deviation = 1.3 * 0.5
    assert found.value == found.means()["weighted_log_likelihood"]
    assert found.value == pytest.approx(np.average(logs, weights=np.exp(won / robust_deviation / 0.5)))
    assert found.means()["log_likelihood"] == pytest.approx(np.mean(logs))


def test_reconstruction_is_minus_the_mean_error():
    errors = np.random.default_rng(7).exponential(size=COUNT)
    assert scored({}, {"error": errors}, "anomaly").means() == pytest.approx({"reconstruction": -errors.mean()})

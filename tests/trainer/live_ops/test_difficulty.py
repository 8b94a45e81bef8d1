import numpy as np
import pytest
import torch

from peerloom.node.models import Session, check_version
from peerloom.trainer.tasks.difficulty.fitting import SkillModel
from peerloom.trainer.tasks.difficulty.graph import choice_version
from tests.support.live_ops import ROUNDS, Learners, model_rule, runs_of, staircase
from tests.support.training import OfflineStudio


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    with OfflineStudio(tmp_path_factory.mktemp("rounds"), ROUNDS + 'inputs = ["aim"]') as room:
        room.add(runs_of(Learners(150, 0).play(staircase(4), 20)))
        room.version = room.finish(room.learner()).version
        yield room


@pytest.fixture(scope="module")
def history(room):
    return Learners(400, 1).play(model_rule(Session(room.version).run_batch), 25)


def test_it_comes_nearer_the_goal_than_a_staircase(history):
    errors = [
        np.abs(each["chance"][:, 20:] - 0.65).mean() for each in (history, Learners(400, 1).play(staircase(2), 25))
    ]
    assert errors[0] < 0.6 * errors[1]


def test_it_moves_gradually_and_explores_as_often_as_it_says(history):
    assert np.abs(np.diff(history["level"])).max() == 4  # A tenth of the settings.
    explored = history["propensity"] < 0.5
    assert explored.mean() == pytest.approx(1 - history["propensity"][~explored].mean(), abs=0.015)
    assert 0.04 < explored.mean() < 0.1


def test_every_device_accepts_a_version_whose_answers_are_drawn(room):
    assert list(room.version.probes) == ["win_chances"]
    check_version(room.version)


def test_the_graph_predicts_as_the_fitted_model_does(room):
    task, model = room.task(), SkillModel(40, 0)
    torch.nn.init.normal_(model.free["rises"], std=0.3, generator=torch.Generator().manual_seed(0))
    torch.nn.init.constant_(model.free["shared"], 0.4)
    places, won = torch.tensor([[20, 24, 21, 25, 28]]), torch.tensor([[1, 0, 1, 1, 1]])
    values = {name: each.numpy(force=True) for name, each in model.values().items()}
    values |= {"start": values["start"][0], "spread": values["spread"][0]}
    version = choice_version(task._spec, task.examples.targets[0], (), values)
    chances = Session(version).run_batch({"level": places[:, :-1], "won": won[:, :-1]})["win_chances"]
    assert chances[0, 28] == pytest.approx(model(places, won, torch.zeros(1, 5, 0))[0, -1].exp().item(), abs=0.005)


def test_only_declared_settings_are_chosen_and_new_rules_pass_the_gate(studio, room):
    speeds = [2.5, 1.5, 1.0, 0.8, 0.3]  # The time to react, so the easiest is the largest.
    project = ROUNDS.replace('"uint8", classes = 40', '"float32"') + f"difficulty = {{ settings = {speeds} }}"
    played = runs_of(Learners(60, 0).play(lambda past: (staircase(8)(past)[0] // 8 * 8, np.ones(60)), 12))
    other = studio(project, [({**each, "level": np.array(speeds)[each["level"] // 8]}, {}) for each, _ in played])
    session = Session(other.finish(learner := other.learner()).version)

    def choices(level, won):
        return session.run_batch({"level": np.full((300, 9), level), "won": np.full((300, 9), won)})["choice"]

    assert set(choices(1.0, True)) == {1.0, 0.8}
    assert set(choices(1.0, False)) == {1.0, 1.5}
    assert set(choices(99.0, False)) <= {2.5, 1.5}  # A setting of an earlier build.
    assert learner.judge(room.version) is None


def test_choices_made_on_what_the_studio_cannot_see_do_not_bias_the_hardness(studio):
    """Each episode is two rounds of a player whose device knows them well, so every setting is won about as often."""
    rng = np.random.default_rng(0)
    skill, hardness = rng.uniform(-3, 4, (4000, 1)), np.linspace(-3, 3, 7)
    best = np.abs(skill - 0.6 - hardness).argmin(1)[:, None].clip(1, 5)
    moves = rng.choice([-1, 0, 1], (4000, 2), p=[0.1, 0.8, 0.1])
    won = rng.logistic(size=moves.shape) < skill - hardness[best + moves]
    columns = {"level": best + moves, "won": won, "aim": 0 * moves, "propensity": np.where(moves, 0.1, 0.8)}
    room = studio(ROUNDS.replace("classes = 40", "classes = 7"), runs_of(columns))
    found = room.finish(room.learner()).version.tensors["/hardness"]
    rates = [won[best + moves == level].mean() for level in (2, 4)]
    assert abs(rates[0] - rates[1]) < 0.08
    assert found[5] - found[1] == pytest.approx(4, abs=1)

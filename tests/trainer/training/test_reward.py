"""`reward` gives the model of `imitation` where returns say nothing of the moves, and a better one where they do."""

import runpy

import numpy as np
import pytest

from peerloom.node.imports import import_file
from peerloom.simnet.demo.dungeon import PROJECT_FILE, win_rate
from tests.support.toy import answers, games, project, train
from tests.support.training import OfflineStudio, columns_of, dungeon_games, merged


@pytest.fixture
def default_patience(impatient, monkeypatch):
    """Undoes `impatient`, which stops training long before a real game is learned."""
    monkeypatch.undo()


def trained(folder, imitation, reward, add):
    """A learner of the project `imitation`, or of the same with `task = "reward"` and the field `reward`."""
    text = imitation.replace('task = "imitation"', f'task = "reward"\nreward = "{reward}"') if reward else imitation
    with OfflineStudio(folder / (reward or "imitation"), text) as studio:
        add(studio)
        learner = train(studio, studio.learner())
        learner.close()
    return learner


def self_play(learner, kitchen, count=100):
    """The mean score of games in which the model plays both cooks, with moves drawn from its probabilities."""
    rng, kitchens, points = np.random.default_rng(0), [kitchen() for _ in range(count)], 0
    for _ in range(400):
        seen = columns_of([each.view(seat) for each in kitchens for seat in (0, 1)])
        chances = answers(learner, **{name: value.astype(np.uint8) for name, value in seen.items()})["probabilities"]
        moves = (chances.cumsum(1)[:, :-1] < rng.random((2 * count, 1))).sum(1).reshape(count, 2)
        points += sum(each.step(pair) for each, pair in zip(kitchens, moves.tolist(), strict=True))
    return points / count


@pytest.mark.parametrize("target", ["move", "step"])
def test_returns_that_no_move_changes_give_the_model_of_imitation(tmp_path, target):
    """The situation and luck decide the reward. Some of it is wild, so the critic's gradients are clipped."""
    rng, played = np.random.default_rng(0), games(300, move=lambda seen, rng: rng.normal(seen).argmax(1))
    for columns, _ in played:
        columns["reward"] = columns["seen"][:, 0] + rng.standard_cauchy(10)
        columns["step"] = rng.normal(100 * columns["seen"][:, 0], 50).astype(np.int32)
    text = project(target=f'"{target}"')
    imitation, reward = (trained(tmp_path, text, each, lambda studio: studio.add(played)) for each in ("", "reward"))
    seen = merged(games(30, seed=2))["seen"]
    np.testing.assert_equal(answers(reward, seen=seen), answers(imitation, seen=seen))


@pytest.mark.slow
@pytest.mark.usefixtures("default_patience")
def test_reward_cooks_at_least_as_well_as_imitation_after_eight_games_of_overcooked(tmp_path, overcooked):
    def add(studio):
        import_file(studio.studio, overcooked / "train.jsonl.gz", "play")

    text, kitchen = (overcooked / "peerloom.toml").read_text(), runpy.run_path(overcooked / "kitchen.py")["Kitchen"]
    imitation, *rewards = (self_play(trained(tmp_path, text, each, add), kitchen) for each in ("", "reward", "score"))
    assert min(rewards) >= imitation > 40


@pytest.mark.slow
@pytest.mark.usefixtures("default_patience")
def test_reward_wins_more_than_imitation_in_a_dungeon_that_most_play_badly(tmp_path):
    played = dungeon_games(4000, (0.0, 0.0, 0.3, 1.0))

    def wins(reward):
        learner = trained(tmp_path, PROJECT_FILE.read_text(), reward, lambda studio: studio.add(played))
        return win_rate(lambda **inputs: answers(learner, **inputs), 1000, batched=True)

    assert wins("reward") > wins("") + 0.1

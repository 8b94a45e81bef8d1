"""Simulated players who differ widely and improve, under the trained model and under the best staircase.

The model is trained through the network on 400 other players' first 30 rounds under a staircase, as a fallback would
give them. An error is the distance from 65% of a player's true chance of winning at the setting that they were given.
"""

import numpy as np
from scipy.special import ndtr

from benchmarks.harness import Row
from benchmarks.support.trained_network import trained_network
from tests.support.live_ops import ROUNDS, History, Learners, Rule, model_rule, runs_of, staircase

PLAYERS, GOAL, WARM_UP, ROUNDS_PLAYED = 1000, 0.65, 20, 40
STEPS = (1, 1.5, 2, 3, 4, 6, 8)


def played(label: str, rule: Rule) -> tuple[float, float]:
    """The share of players within ten points in round 21, and the mean error from then on."""
    chances = Learners(PLAYERS, 1).play(rule, ROUNDS_PLAYED)["chance"][:, WARM_UP:]
    within, error = 100 * np.mean(np.abs(chances[:, 0] - GOAL) <= 0.1), 100 * np.abs(chances - GOAL).mean()
    on_average = np.mean(np.abs(chances.mean(1) - GOAL) <= 0.1)
    print(f"{label}: {within:.1f}% within in round 21, {on_average:.1%} on average; error {error:.1f} points")
    return within, error


def ideal_observer() -> Rule:
    """Bayes' rule on wins alone, with the simulation's true laws, no exploring and no limit on a step."""
    guesses, likelihoods = Learners(4000, 2), np.ones((PLAYERS, 4000), np.float32)

    def chances(number: int) -> np.ndarray:
        return ndtr(guesses.skills(number) - Learners.HARDNESS[:, None]).astype(np.float32)

    def rule(history: History) -> tuple[np.ndarray, np.ndarray]:
        if number := history["won"].shape[1]:
            chance = chances(number - 1)[history["level"][:, -1]]
            likelihoods[:] *= np.where(history["won"][:, -1:], chance, 1 - chance)
        return (likelihoods @ (np.abs(chances(number) - GOAL) <= 0.1).T.astype(np.float32)).argmax(1), np.ones(PLAYERS)

    return rule


def run() -> list[Row]:
    peer_error, step = min((played(f"staircase of {step}", staircase(step))[1], step) for step in STEPS)
    played("the ideal observer of wins", ideal_observer())
    rows = []
    for label, inputs in (("wins alone", ""), ("wins and aim", 'inputs = ["aim"]')):
        with trained_network(ROUNDS + inputs) as (_, learn):
            model = learn(runs_of(Learners(400, 0).play(staircase(4), 30)))
            within, error = played(label, model_rule(lambda history, model=model: model.batch(**history)))
        rows += [
            Row(f"difficulty: {label}, within ten points in round 21", "% of players", within, "the goal", 90, 1, True),
            Row(
                f"difficulty: {label}, error", "points", error, f"a staircase with its best step, {step}", peer_error, 2
            ),
        ]
    return rows

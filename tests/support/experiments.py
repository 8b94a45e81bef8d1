"""Simulated players of an experiment, judged by the production statistics as they arrive."""

import itertools
import random
from collections.abc import Sequence

from peerloom.node.releases.experiment import Arm, Experiment, OutcomeMetric
from peerloom.trainer.registry.experiments.results import Results
from peerloom.trainer.registry.rollout.intervals import MetricRange


def new_results(percents, metric=OutcomeMetric("won"), limits=MetricRange(0, 1), **design):  # noqa: B008
    experiment = Experiment(bytes(16), tuple(Arm("0", each) for each in percents), 0.0, "play", metric, **design)
    return Results(experiment, {each.name: limits for each in (metric, *experiment.guardrails)})


def first_winner(seed: int, gains: Sequence[float], episodes: int, regulars: int = 0) -> tuple[int | None, int]:
    """The first arm that any look calls the winner, and the episodes until then.

    Each episode is a new player's, who wins half the time plus the arm's gain. With `regulars`, that many players of
    different skill and appetite play them all. There is a look after each episode, and from 200 on after each 1% more.
    """
    rng, results, next_look = random.Random(seed), new_results([100 / len(gains)] * len(gains)), 1
    people = [(rng.randrange(len(gains)), rng.uniform(0.2, 0.8)) for _ in range(regulars)]
    appetites = list(itertools.accumulate(rng.lognormvariate(0, 1) for _ in people))
    order = rng.choices(range(regulars), cum_weights=appetites, k=episodes) if regulars else range(episodes)
    for played, player in enumerate(order, 1):
        arm, skill = people[player] if regulars else (int(rng.random() * len(gains)), 0.5)
        results.add(player.to_bytes(4), arm, {"won": rng.random() < skill + gains[arm]})
        if played == next_look:
            next_look += max(1, played // 100)
            if (winner := results.conclusion()[1]) is not None:
                return winner, played
    return None, episodes

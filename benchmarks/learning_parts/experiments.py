"""Whether experiments that are watched all the time find false winners, and how soon they find true ones.

Simulated outcomes go through the `Results` that `peerloom experiment status` reports, with default settings. There is a
look after each of the first 200 episodes, and then after each 1% more. An experiment ends at its first winner.

- A/A/A: three equal arms, for 12,000 episodes. Either each is a new player's, or 600 regulars play them all.
- A gain: 55% wins against 50%. A z-test of fixed size, two-sided at 5%, is planned to find it 4 times in 5. So its
  size is compared with the number of players by which 4 in 5 of our experiments have found it.
"""

import math
from statistics import NormalDist

import numpy as np

from benchmarks.harness import Row
from tests.support.experiments import first_winner

EXPERIMENTS = 1000
EPISODES = 12_000  # More than three arms need to find a gain of five points.
GAIN = 0.05


def fixed_size() -> int:
    """The players in both arms of a test of two proportions."""
    z, power_z, middle = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.8), 0.5 + GAIN / 2
    null, alternative = 2 * middle * (1 - middle), 0.25 + (0.5 + GAIN) * (0.5 - GAIN)
    return 2 * math.ceil(((z * math.sqrt(null) + power_z * math.sqrt(alternative)) / GAIN) ** 2)


def run() -> list[Row]:
    newcomers, regulars = (
        100 * np.mean([first_winner(seed, (0, 0, 0), EPISODES, count)[0] is not None for seed in range(EXPERIMENTS)])
        for count in (0, 600)
    )
    endings = (first_winner(seed, (0, GAIN), 4 * fixed_size()) for seed in range(EXPERIMENTS, 2 * EXPERIMENTS))
    players = [played if winner == 1 else math.inf for winner, played in endings]
    median, most = np.quantile(players, [0.5, 0.8], method="higher")
    print(f"a gain of five points is found after a median of {median:,.0f} players")
    return [
        Row("experiments: A/A/A finds a winner, new players", "% of 1,000", newcomers, "limit", 5, 1),
        Row("experiments: A/A/A finds a winner, regulars", "% of 1,000", regulars, "limit", 5, 1),
        Row("experiments: five points found 80% of the time", "players", most, "fixed-size z-test", fixed_size(), 0.5),
    ]

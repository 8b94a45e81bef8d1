"""Whether a bad model is rolled back by itself, and an equal one left alone.

A bad candidate passes the offline gate, and takes some points from each player's chance of winning. There are 1,000
players, and settings are the defaults.

- 15 points: chances are from 20% to 95%, each player plays at most 20 episodes, and no time limit expires.
- 5 points: the game is even, with chances from 25% to 75%. A player averages 10 episodes within `stage_seconds`, and
  play goes on until the rollout ends.

All rows but the last drive the real cohort rule, test and state changes over 100 seeds. The last runs one seed end to
end in simnet: real edges, devices, models and sealed shards, with the registry's own controller deciding.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from tests.support.rollouts import EPISODES, LOSS, PLAYERS, SMALL_LOSS, even, play_end_to_end, play_rules


def run() -> list[Row]:
    bad = [play_rules(seed, LOSS) for seed in range(100)]
    equal = [play_rules(seed, 0.0) for seed in range(100, 200)]
    caught = [ending for ending in bad if ending.outcome == "rolled back"]
    print(f"rolled back after a median of {np.median([ending.episodes for ending in caught]):.1f} episodes a player;")
    print(f"{sum(ending.percent == 5 for ending in caught)} never left the first stage;")
    print(f"{sum(ending.outcome == 'everyone' for ending in equal)} equal ones reached everyone")
    slipped, passed = (
        sum(play_rules(seed, loss, chance=even, pace=10).outcome == "everyone" for seed in range(100))
        for loss in (SMALL_LOSS, 0.0)
    )
    kept = sum(ending.outcome != "rolled back" for ending in equal)
    with tempfile.TemporaryDirectory() as folder:
        whole = play_end_to_end(Path(folder), PLAYERS, LOSS)
    print(whole)
    episodes = whole.episodes if whole.outcome == "rolled back" else float("inf")
    return [
        Row("rollout: a model 15 points worse is rolled back", "of 100 seeds", len(caught), "limit", 95, 1, True),
        Row("rollout: an equal model is not rolled back", "of 100 seeds", kept, "limit", 95, 1, True),
        Row("rollout: a model 5 points worse reaches everyone", "of 100 seeds", slipped, "limit", 5, 1),
        Row("rollout: an equal model reaches everyone", "of 100 seeds", passed, "limit", 95, 1, True),
        Row("rollout: rollback end to end, 1,000 devices", "episodes a player", episodes, "limit", EPISODES, 1),
    ]

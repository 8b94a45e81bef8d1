"""Times what a recording wrapper adds to each step. Run as a script, it times Minari's DataCollector.

The capture benchmark imports `measure` from here, so both sides are timed by the same code.
"""

import json
import os
import statistics
import sys
import tempfile
from time import perf_counter_ns

import gymnasium

RUNS = 5


class Stopwatch(gymnasium.Wrapper):
    """Adds up the time spent in the game itself."""

    spent_ns = 0

    def step(self, action):
        start = perf_counter_ns()
        result = self.env.step(action)
        self.spent_ns += perf_counter_ns() - start
        return result

    def reset(self, **options):
        start = perf_counter_ns()
        result = self.env.reset(**options)
        self.spent_ns += perf_counter_ns() - start
        return result


def make(name):
    env = gymnasium.make(name)
    if "MiniGrid" in name:  # Minari cannot store the space of missions, so neither side records them.
        env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
    return Stopwatch(env)


def measure(name, steps, wrap):
    """In microseconds. For the median and the worst, a step includes the reset that follows it."""
    game = make(name)
    env = wrap(game)
    env.action_space.seed(0)
    env.reset(seed=0)
    added, ends, worst = [], [], []
    for _ in range(RUNS):
        for action in [env.action_space.sample() for _ in range(steps)]:
            game.spent_ns = 0
            start = perf_counter_ns()
            result = env.step(action)
            if result[2] or result[3]:
                ends.append((perf_counter_ns() - start - game.spent_ns) / 1000)
                env.reset()
            added.append((perf_counter_ns() - start - game.spent_ns) / 1000)
        worst.append(max(added[-steps:]))
    env.close()
    medians = {"median": added, "worst": worst, "end": ends}
    return {"mean": statistics.fmean(added)} | {name: statistics.median(times) for name, times in medians.items()}


def best_of(figures):
    return {key: min(each[key] for each in figures) for key in figures[0]}


if __name__ == "__main__":
    from minari import DataCollector

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        by_format = [
            measure(sys.argv[1], int(sys.argv[2]), lambda env, name=name: DataCollector(env, data_format=name))
            for name in ("hdf5", "arrow")
        ]
    print(json.dumps(best_of(by_format)))

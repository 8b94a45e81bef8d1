"""Runs in Minari's own environment: `record FOLDER` makes a dataset in each layout, and `load FOLDER ID` prints one."""

import json
import os
import sys
import warnings

import numpy as np

os.environ["MINARI_DATASETS_PATH"] = sys.argv[2]
warnings.simplefilter("ignore")


def record():
    import gymnasium
    import minari
    from gymnasium import spaces

    class Nested(gymnasium.Env):
        observation_space = spaces.Dict(
            screen=spaces.Box(0, 255, (32, 40, 3), np.uint8),
            pair=spaces.Tuple((spaces.Discrete(5), spaces.Box(-1, 1, (2, 2), np.float32))),
            mission=spaces.Text(8),
        )
        action_space = spaces.Tuple((spaces.Discrete(3), spaces.MultiBinary(2)))

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return self.observation_space.sample(), {"lives": 3}

        def step(self, action):
            self.steps += 1
            return self.observation_space.sample(), self.steps / 4, action[0] == 0, self.steps == 4, {"lives": 2}

    for layout in ("hdf5", "arrow", "parquet"):
        env = minari.DataCollector(Nested(), data_format=layout, record_infos=True)
        env.action_space.seed(0)
        for _ in range(12):
            env.reset()
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        env.create_dataset(f"{layout}-v0")


def load(name):
    import minari

    dataset = minari.load_dataset(name)
    episodes = []
    for episode in dataset.iterate_episodes():
        for space, values in (
            (dataset.observation_space, episode.observations),
            (dataset.action_space, episode.actions),
        ):
            assert space.contains(first(values)), (space, first(values))
        keys = ("observations", "actions", "rewards", "terminations", "truncations")
        episodes.append({key: getattr(episode, key) for key in keys})
    assert dataset.total_steps == sum(len(episode["rewards"]) for episode in episodes)
    print(json.dumps(episodes, default=lambda array: array.tolist()))


def first(values):
    if isinstance(values, dict):
        return {key: first(inner) for key, inner in values.items()}
    return tuple(map(first, values)) if isinstance(values, tuple) else values[0]


if __name__ == "__main__":
    record() if sys.argv[1] == "record" else load(sys.argv[3])

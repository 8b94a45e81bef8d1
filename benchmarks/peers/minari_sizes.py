"""Records random play with Minari's DataCollector in each layout: ENV_ID STEPS FOLDER.

Prints the bytes on disk of each layout, and leaves the same play, lossless, in FOLDER/play.npz.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import ale_py
import gymnasium
import numpy as np

env_id, steps, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
os.environ["MINARI_DATASETS_PATH"] = str(folder)
warnings.simplefilter("ignore")
gymnasium.register_envs(ale_py)


def play(env):
    """Whole episodes, the same ones each time, until there are `steps`."""
    env.action_space.seed(0)
    columns = {name: [] for name in ("observation", "action", "reward", "final", "length", "terminated")}
    while len(columns["action"]) < steps:
        observation, _ = env.reset(seed=len(columns["final"]))
        start, ended = len(columns["action"]), False
        while not ended:
            columns["observation"].append(observation)
            columns["action"].append(action := env.action_space.sample())
            observation, reward, terminated, truncated, _ = env.step(action)
            columns["reward"].append(reward)
            ended = terminated or truncated
        columns["final"].append(observation)
        columns["length"].append(len(columns["action"]) - start)
        columns["terminated"].append(terminated)
    return columns


def main():
    import minari

    sizes = {}
    has_frames = len(gymnasium.make(env_id).observation_space.shape) == 3
    for layout, jpeg in [("hdf5", True), ("arrow", True), ("parquet", True), *[("parquet", False)] * has_frames]:
        name = layout + ("-jpeg" if jpeg and has_frames else "")
        env = minari.DataCollector(gymnasium.make(env_id), data_format=layout, jpeg_encoding=jpeg)
        columns = play(env)
        env.create_dataset(f"{name}-v0")
        sizes[name] = sum(path.stat().st_size for path in (folder / f"{name}-v0").rglob("*") if path.is_file())
    np.savez(folder / "play.npz", **columns)
    print(json.dumps(sizes))


main()

"""Plays the Gymnasium game that the file `game` names, and notes each episode in the file `episodes`."""

import functools
from pathlib import Path

import gymnasium

from peerloom.node.gym import record


@functools.cache
def recorded_game(node):
    return record(gymnasium.make(Path("game").read_text()), node)


def practise(node, seed):
    env, bot = recorded_game(node), node.model("bot")
    observation, _ = env.reset(seed=seed)
    steps, total, over = 0, 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(bot.act(observation=observation)["action"])
        steps, total, over = steps + 1, total + reward, terminated or truncated
    with Path("episodes").open("a") as episodes:
        print(steps, total, file=episodes)
    return steps

"""Reinforcement learning with default settings, beside Stable-Baselines3's PPO. Each part runs five seeds."""

from benchmarks import reinforcement_parts
from benchmarks.harness import Row, rows_of_parts


def run() -> list[Row]:
    return rows_of_parts(reinforcement_parts)

"""Stable-Baselines3's PPO on a Gymnasium game, until its last 100 episodes average `goal` or its CPU time is up.

Usage: GAME GOAL SETTINGS SEED CPU_SECONDS. SETTINGS is "defaults", or "zoo" for those of RL Baselines3 Zoo.
"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

# The number of environments, the steps over which rates fall, and the rest.
ZOO = {
    "CartPole-v1": (
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
    ),
    "LunarLander-v3": (
        16,
        1_000_000,
        {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
}


class StopWhenSolved(BaseCallback):
    def __init__(self, goal, cpu_s_max):
        super().__init__()
        self.goal, self.cpu_s_max, self.returns, self.solved = goal, cpu_s_max, [], False

    def _on_step(self):
        for info in self.locals["infos"]:
            if "episode" in info:
                self.returns.append(info["episode"]["r"])
                self.solved |= len(self.returns) >= 100 and sum(self.returns[-100:]) >= 100 * self.goal
        return not self.solved and time.process_time() < self.cpu_s_max


def main(game, goal, settings, seed, cpu_s_max):
    torch.set_num_threads(1)
    count, steps, options = ZOO[game] if settings == "zoo" else (1, 10**7, {})
    model = PPO("MlpPolicy", make_vec_env(game, count, int(seed)), seed=int(seed), device="cpu", **options)
    model.learn(steps, stop := StopWhenSolved(float(goal), float(cpu_s_max)))
    last = float(sum(stop.returns[-100:]) / max(len(stop.returns[-100:]), 1))
    result = {"solved": bool(stop.solved), "steps": model.num_timesteps, "cpu_s": time.process_time(), "last": last}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])

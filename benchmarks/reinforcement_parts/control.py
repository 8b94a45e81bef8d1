"""Gymnasium's games, with one local actor; and CartPole through real daemons, with four games as the only actors.

CPU time is that of a whole new process and its actor, imports and the export's trace included. Stable-Baselines3 runs
with its zoo's settings and with its defaults, and the better of the two counts for each seed.
"""

import contextlib
import math
import multiprocessing
import os
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.harness import Row, run_script
from benchmarks.support.practice import SEEDS, cpu_s, gym_project, project_folder, steps_to_solve

GOALS = {"CartPole-v1": 475, "LunarLander-v3": 200, "Pendulum-v1": -200, "Acrobot-v1": -100}
CPU_S_MAX = 600
PEER = f"Stable-Baselines3 {version('stable-baselines3')} PPO"
GAMES, STEPS_PER_S = 4, 60
SPAWN = multiprocessing.get_context("spawn")


def _train(folder: Path, goal: float) -> dict:
    from peerloom.node.studio import create_network
    from peerloom.trainer.training.scheduler import TrainingScheduler

    studio = create_network(folder / "peerloom.toml", folder / "studio")
    with studio, contextlib.closing(TrainingScheduler(studio)) as scheduler:
        while True:
            scheduler.turn()
            assert scheduler.reports["bot"]["state"] != "failed", scheduler.reports
            solved_at, steps, last = steps_to_solve(folder, goal)
            if (used := cpu_s()) > CPU_S_MAX or solved_at:
                return {"solved": bool(solved_at), "steps": steps, "cpu_s": used, "last": last}


def with_an_actor(game: str, seed: int) -> dict:
    with project_folder("control") as folder, ProcessPoolExecutor(1, SPAWN) as process:
        gym_project(folder, game, f'actors = "arena:practise"\ntraining.seed = {seed}')
        result = process.submit(_train, folder, GOALS[game]).result()
    print(game, seed, result)
    return result


def peer(game: str, seed: int, cpu_s_max: float) -> dict:
    """The least CPU time and the fewest steps of either setting. Each is stopped at `cpu_s_max`."""
    runs = []
    for settings in ("zoo", "defaults"):
        runs.append(run_script(sys.executable, "sb3_ppo.py", game, GOALS[game], settings, seed, cpu_s_max))
        print(game, seed, PEER, settings, runs[-1])
    solved = [each for each in runs if each["solved"]]
    least = {key: min(each[key] for each in solved) if solved else runs[-1][key] for key in ("cpu_s", "steps")}
    return least | {"solved": bool(solved)}


def _play(folder: Path, number: int, seed: int) -> None:
    from peerloom.node import MicroNode

    os.chdir(folder)
    practise, home = runpy.run_path("arena.py")["practise"], f"game-{number}"
    with MicroNode("network.json", home, consent=True) as node:
        node.model("bot").wait()
        for episode in range(seed << 24 | number << 20, sys.maxsize):
            began = time.monotonic()
            time.sleep(max(0, practise(node, episode) / STEPS_PER_S + began - time.monotonic()))
            if Path("enough").exists():
                return


def through_daemons(seed: int, steps_max: float) -> float:
    """The steps that all games had played when they solved it. Each plays at 60 Hz."""
    from peerloom.node.studio.local_network import LocalNetwork

    with project_folder("control") as folder:
        project = gym_project(folder, "CartPole-v1", f"training.seed = {seed}")
        with LocalNetwork(project, folder):
            games = [SPAWN.Process(target=_play, args=(folder, number, seed)) for number in range(GAMES)]
            for game in games:
                game.start()
            solved_at, steps = None, 0
            while not solved_at and steps < steps_max and all(game.is_alive() for game in games):
                time.sleep(2)
                solved_at, steps, last = steps_to_solve(folder, GOALS["CartPole-v1"])
            (folder / "enough").touch()
            for game in games:
                game.join()
    print("CartPole-v1 through daemons", seed, {"solved": bool(solved_at), "steps": steps, "last": last})
    return solved_at or math.inf


def run(seeds=SEEDS) -> list[Row]:
    ours = {game: [with_an_actor(game, seed) for seed in seeds] for game in GOALS}
    times = {game: median(each["cpu_s"] if each["solved"] else math.inf for each in ours[game]) for game in GOALS}
    cart_pole = [peer("CartPole-v1", seed, 5 * min(times["CartPole-v1"], CPU_S_MAX)) for seed in seeds]
    lander = [peer("LunarLander-v3", seed, 2.05 * min(times["LunarLander-v3"], CPU_S_MAX)) for seed in seeds]
    rows = []
    for game, runs in (("CartPole-v1", cart_pole), ("LunarLander-v3", lander)):
        stopped = sum(not each["solved"] for each in runs)
        name = PEER + f", stopped unsolved in {stopped} of {len(runs)} seeds" * bool(stopped)
        rows.append(Row(f"solve {game}", "CPU s", times[game], name, median(each["cpu_s"] for each in runs), 2))
    for game in ("Pendulum-v1", "Acrobot-v1"):
        solved = sum(each["solved"] for each in ours[game])
        rows.append(Row(f"solve {game}", "seeds", solved, "every seed", len(seeds), 1, higher_is_better=True))
    peer_steps = median(each["steps"] for each in cart_pole)
    steps = median(through_daemons(seed, 4 * peer_steps) for seed in seeds)
    return [*rows, Row("solve CartPole-v1 through daemons", "steps", steps, PEER, peer_steps, 0.5)]

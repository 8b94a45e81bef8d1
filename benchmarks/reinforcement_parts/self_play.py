"""Connect Four from nothing, by self-play. The last version meets a version from each fifth of the run, and chance."""

import contextlib
import random
import runpy
from statistics import median

from benchmarks.harness import Row
from benchmarks.support.practice import SEEDS, cpu_s, gym_project, model_of, project_folder
from tests.support.training import OfflineStudio

SAMPLES, VERSIONS = 200_000, 5
KEYS = 'actors = "arena:practise"\nmask = "observation.action_mask"'
GAMES = 200  # Of each match, with the seats taken in turn.


def _match(env, ours, theirs) -> tuple[float, float]:
    """The shares of games that are won and lost."""
    results = []
    for number in range(GAMES):
        env.reset(seed=number)
        seat = env.possible_agents[number % 2]
        while not any(env.terminations.values()):
            agent = env.agent_selection
            env.step((ours if agent == seat else theirs)(env.observe(agent)))
        results.append(env.rewards[seat])
    return results.count(1) / GAMES, results.count(-1) / GAMES


def _player(version, seed: int):
    model = model_of(version, seed)
    return lambda seen: model.act(**{f"observation.{name}": value for name, value in seen.items()})["action"]


def learn(seed: int) -> tuple[float, float]:
    began = cpu_s()
    with project_folder("connect_four") as folder:
        project = gym_project(folder, "classic/connect_four-v3", KEYS).read_text()
        env, versions = runpy.run_path(str(folder / "arena.py"))["new_game"]().unwrapped, []
        with OfflineStudio(folder, project) as studio, contextlib.closing(studio.learner(seed=seed)) as learner:
            for part in range(VERSIONS + 1):
                while learner.loader.samples < SAMPLES * part / VERSIONS:
                    learner.step()
                versions.append(learner.task.pack(learner.state.best)[0])
                print("Connect Four", seed, learner.loader.samples, learner.progress.scores, f"{cpu_s() - began:.0f} s")
    last, rng = _player(versions.pop(), seed), random.Random(seed)
    matches = [_match(env, last, _player(version, seed + 1)) for version in versions]
    beats_chance = _match(env, last, lambda seen: rng.choice(seen["action_mask"].nonzero()[0]))[0]
    print("Connect Four", seed, "won and lost", matches, "against chance", beats_chance)
    return 100 * min(won / (won + lost) for won, lost in matches), 100 * beats_chance


def run(seeds=SEEDS) -> list[Row]:
    closest, chance = map(median, zip(*map(learn, seeds), strict=True))
    return [
        Row("Connect Four, closest earlier version", "% of decided games", closest, "half", 50, 1, True),
        Row("Connect Four, against random play", "% won", chance, "the target", 95, 1, higher_is_better=True),
    ]

"""Whether a bad model is rolled back by itself, and an equal one left alone.

1,000 players have chances of winning from 20% to 95%, and each plays at most 20 episodes. The bad candidate passes
the offline gate and takes 15 points from each player's chance. Settings are the defaults, and no time limit expires.

The first rows drive the real cohort rule, test and state changes over 100 seeds. The last runs one seed end to end in
simnet: real edges, devices, models and sealed shards, with the registry's own controller deciding.
"""

import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trio

from benchmarks.harness import Row
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.cohorts import choices
from peerloom.node.releases.format import Plan
from peerloom.node.releases.spec import RolloutSpec
from peerloom.simnet import simulate
from peerloom.trainer.candidate import Candidate, Score
from peerloom.trainer.export.onnx_files import from_model
from peerloom.trainer.rollout.comparison import Tally, Verdict
from peerloom.trainer.rollout.state import State, staged
from tests.releasing import PROJECT, linear_onnx

PLAYERS, EPISODES, LOSS = 1000, 20, 0.15
EPISODE_S = 4.0
STABLE, CANDIDATE = "0" * 64, "1" * 64


class Ending(NamedTuple):
    outcome: str  # "rolled back", "everyone" or "undecided".
    episodes: float  # A player, on average.
    percent: float  # The widest stage reached.


def skill(rng: random.Random) -> float:
    return rng.uniform(0.2, 0.95)


def play_rules(seed: int, loss: float, players: int = PLAYERS) -> Ending:
    rng, spec = random.Random(seed), RolloutSpec(metric="won")
    people = [(rng.randbytes(32), skill(rng)) for _ in range(players)]
    turns = [*range(players)] * EPISODES
    rng.shuffle(turns)  # So players are ahead of each other, and behind.
    state, tally = State(Plan(STABLE)), None
    for played, turn in enumerate(turns, start=1):
        if tally is None:
            state, tally = staged(state, CANDIDATE, spec, lambda _: (), 0.0, rng), Tally(spec)
            if state.plan.trial is None:
                return Ending("everyone", played / players, 100)
            assigned = [choices(state.plan, secret, due=False)[0] for secret, _ in people]
        version, unit = assigned[turn]
        tally.add(unit, version == CANDIDATE, rng.random() < people[turn][1] - loss * (version == CANDIDATE))
        if played % 10 == 0:
            verdict, _ = tally.verdict(state.plan.trial.percent, time_up=False, online=players)
            if verdict is Verdict.WORSE:
                return Ending("rolled back", played / players, state.plan.trial.percent)
            tally = None if verdict else tally
    return Ending("undecided", EPISODES, state.plan.trial.percent)


def play_end_to_end(folder: Path, players: int, loss: float, project: str = PROJECT) -> Ending:
    """The model's output is the handicap that it gives its player."""
    stable, candidate = (
        with_probes(from_model(linear_onnx(np.array([[handicap, tag]], np.float32)), {}))[0]
        for tag, handicap in enumerate((0, loss))
    )
    equal = Score(np.arange(2, dtype=np.uint64), np.ones(2), {"accuracy": np.ones(2)})
    played, log = [], []

    async def play(game):
        model, chance = game.model("judged"), skill(game.rng)
        for _ in range(EPISODES):
            await trio.sleep(game.rng.uniform(0.5, 1.5) * EPISODE_S)
            with game.episode("play") as episode:
                episode.record(x=game.rng.random())
                episode.outcome(won=game.rng.random() < chance - float(model(x=np.ones(1, np.float32))["y"][0]))
            played.append(game)

    async def story(net):
        registry, models = net.studio.registry, [game.model("judged") for game in net.games]
        await net.studio.publish("judged", stable)
        await net.until(lambda: all(model.version == stable.hash for model in models))
        assert (await registry.submit(net.studio.peer, "judged", Candidate(candidate), lambda _: equal)).released
        async with trio.open_nursery() as nursery:
            for game in net.games:
                nursery.start_soon(play, game)
            await net.until(lambda: registry.accepts("judged") or len(played) == EPISODES * players)
            nursery.cancel_scope.cancel()
        log.extend(registry.log("judged"))

    (folder / "peerloom.toml").write_text(project)
    result = simulate(story=story, project=folder / "peerloom.toml", games=players)
    assert result.ok, result.violations  # Among them: every game ends on a version that the last release names.
    outcome = "undecided" if log[0]["trial"] else "rolled back" if log[0]["withdrawn"] else "everyone"
    return Ending(outcome, len(played) / players, max(entry["live"].get(candidate.hash, 0) for entry in log))


def run() -> list[Row]:
    bad = [play_rules(seed, LOSS) for seed in range(100)]
    equal = [play_rules(seed, 0.0) for seed in range(100, 200)]
    caught = [ending for ending in bad if ending.outcome == "rolled back"]
    print(f"rolled back after a median of {np.median([ending.episodes for ending in caught]):.1f} episodes a player;")
    print(f"{sum(ending.percent == 5 for ending in caught)} never left the first stage;")
    print(f"{sum(ending.outcome == 'everyone' for ending in equal)} equal ones reached everyone")
    kept = sum(ending.outcome != "rolled back" for ending in equal)
    with tempfile.TemporaryDirectory() as folder:
        whole = play_end_to_end(Path(folder), PLAYERS, LOSS)
    print(whole)
    episodes = whole.episodes if whole.outcome == "rolled back" else float("inf")
    return [
        Row("rollout: a model 15 points worse is rolled back", "of 100 seeds", len(caught), "limit", 95, 1, True),
        Row("rollout: an equal model is not rolled back", "of 100 seeds", kept, "limit", 95, 1, True),
        Row("rollout: rollback end to end, 1,000 devices", "episodes a player", episodes, "limit", EPISODES, 1),
    ]

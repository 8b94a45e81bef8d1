"""Whether a bad model is rolled back by itself, and an equal one left alone.

1,000 players have chances of winning from 20% to 95%, and each plays at most 20 episodes. The bad candidate passes
the offline gate and takes 15 points from each player's chance. Settings are the defaults, and no time limit expires.

The first rows drive the real cohort rule, test and state changes over 100 seeds. The last runs one seed end to end on
simnet's transport: real edges, devices, models and sealed shards, with the registry's own controller deciding.
"""

import contextlib
import random
import resource
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trio

from benchmarks.harness import Row
from peerloom.datavault.schema import schema_of
from peerloom.node.capture import Capture
from peerloom.node.capture.options import DeviceOptions
from peerloom.node.device import Device
from peerloom.node.models import Shelf
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.cohorts import choices
from peerloom.node.releases.format import Plan
from peerloom.node.releases.spec import RolloutSpec
from peerloom.simnet.transport import run_simulation
from peerloom.trainer.candidate import Score
from peerloom.trainer.export.onnx_files import from_model
from peerloom.trainer.rollout.comparison import Tally, Verdict
from peerloom.trainer.rollout.state import State, staged
from tests.networks import until
from tests.releasing import PROJECT, linear_onnx, open_world

PLAYERS, EPISODES, LOSS = 1000, 20, 0.15
EPISODE_S = 20.0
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


async def play_end_to_end(folder: Path, players: int, loss: float, project: str = PROJECT, seed: int = 0) -> Ending:
    """The model's output is the handicap that it gives its player."""
    stable, candidate = (
        with_probes(from_model(linear_onnx(np.array([[handicap, tag]], np.float32)), {}))[0]
        for tag, handicap in enumerate((0, loss))
    )
    rng, played, shelves = random.Random(seed), [], []
    async with open_world(folder, 3, project=project, seed=seed) as world:
        await world.submit(stable, "judged")
        with contextlib.ExitStack() as stack:

            async def join(name):
                peer, home = world.micro_peer(name), folder / name
                shelf, options = Shelf(home / "models"), DeviceOptions(seal_after_s=3 * EPISODE_S)
                device = Device(home, peer, options, shelf.refresh)
                capture = Capture(home, schema_of(peer.trust.trust), consent=True, shelf=shelf, seams=peer.seams)
                stack.callback(capture.close)
                await world.host(name, home, peer, device, peer.run, device.run)
                shelves.append(shelf.model("judged"))
                return capture, shelves[-1], skill(rng)

            async def play(capture, model, chance):
                await trio.sleep(rng.uniform(0, EPISODE_S))
                for _ in range(EPISODES):
                    with capture.episode("play") as episode:
                        episode.record(x=1.0)
                        episode.outcome(won=rng.random() < chance - float(model(x=np.ones(1, np.float32))["y"][0]))
                    played.append(1)
                    await trio.sleep(EPISODE_S)

            games = []
            for number in range(players):
                games.append(await join(f"player-{number}"))
                await trio.sleep(EPISODE_S / players)
            await until(lambda: all(model.version == stable.hash for model in shelves))
            equal = Score(np.arange(2, dtype=np.uint64), np.ones(2), {"accuracy": np.ones(2)})
            assert (await world.submit(candidate, "judged", judge=lambda _: equal)).released
            with trio.move_on_after((EPISODES + 4) * EPISODE_S):
                async with trio.open_nursery() as nursery:
                    for game in games:
                        nursery.start_soon(play, *game)
                    await until(lambda: world.registry.status()["judged"]["trial"] is None, 1000)
                    nursery.cancel_scope.cancel()
            log = world.registry.log("judged")
            await until(lambda: log[0]["trial"] or all(model.version == log[0]["stable"] for model in shelves))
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
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        whole = run_simulation(play_end_to_end, Path(folder), PLAYERS, LOSS)
    print(whole)
    episodes = whole.episodes if whole.outcome == "rolled back" else float("inf")
    return [
        Row("rollout: a model 15 points worse is rolled back", "of 100 seeds", len(caught), "limit", 95, 1, True),
        Row("rollout: an equal model is not rolled back", "of 100 seeds", kept, "limit", 95, 1, True),
        Row("rollout: rollback end to end, 1,000 devices", "episodes a player", episodes, "limit", EPISODES, 1),
    ]

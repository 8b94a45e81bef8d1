"""Simulated players of a staged rollout: against its rules alone, or end to end in simnet."""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trio

from peerloom.node.models import Signature
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.format import ReleasePlan
from peerloom.node.releases.spec import RolloutSpec
from peerloom.node.sidecar.releases.cohorts import choices
from peerloom.simnet import simulate
from peerloom.trainer.candidate import Candidate, Score
from peerloom.trainer.export.onnx_files import from_model
from peerloom.trainer.registry.rollout.comparison import Tally
from peerloom.trainer.registry.rollout.intervals import MetricRange
from peerloom.trainer.registry.rollout.state import ModelReleaseState, staged
from tests.support.releasing import PROJECT, linear_onnx

PLAYERS, EPISODES, LOSS, SMALL_LOSS = 1000, 20, 0.15, 0.05
EPISODE_S = 4.0
STABLE, CANDIDATE = "0" * 64, "1" * 64


class Ending(NamedTuple):
    outcome: str  # "rolled back", "everyone" or "undecided".
    episodes: float  # A player, on average.
    percent: float  # The widest stage reached.


def skill(rng: random.Random) -> float:
    return rng.uniform(0.2, 0.95)


def even(rng: random.Random) -> float:
    return rng.uniform(0.25, 0.75)


def play_rules(
    seed: int,
    loss: float,
    players: int = PLAYERS,
    chance: Callable[[random.Random], float] = skill,
    pace: float | None = None,
) -> Ending:
    """`pace` is a player's episodes within `stage_seconds`. With none, time stands still and `EPISODES` are played."""
    rng, spec = random.Random(seed), RolloutSpec(metric="won")
    people = [(rng.randbytes(32), chance(rng)) for _ in range(players)]
    state, tally = ModelReleaseState(ReleasePlan(STABLE)), None
    for played in itertools.count(1) if pace else range(1, players * EPISODES + 1):
        now = played / players / pace * spec.stage_seconds if pace else 0.0
        if tally is None:
            state = staged(state, CANDIDATE, spec, lambda _: Signature((), ()), now, rng)
            tally = Tally(spec, limits=MetricRange(0, 1))
            if state.plan.trial is None:
                return Ending("everyone", played / players, 100)
            assigned = [choices(state.plan, secret, due=False)[0] for secret, _ in people]
        turn = rng.randrange(players)  # So players are ahead of each other, and behind.
        version, unit = assigned[turn]
        tally.add(unit, version == CANDIDATE, rng.random() < people[turn][1] - loss * (version == CANDIDATE))
        if played % (players // 20 + 1) == 0:
            percent = state.plan.trial.percent
            time_up = now - state.stage_started >= tally.time_limit_s(percent)
            verdict, _ = tally.verdict(percent, time_up=time_up, online=players)
            if verdict and verdict.withdraws:
                return Ending("rolled back", played / players, percent)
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

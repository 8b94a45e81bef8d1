"""The one network that the dashboard's tests share: two edges, a trainer, a game, some play and a few versions."""

import contextlib
import json

import numpy as np

from peerloom.node import MicroNode
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.publishing import with_registry
from peerloom.trainer.registry import Terms
from tests.support.live import Live
from tests.support.processes import wait_for
from tests.support.projects import WITH_MODEL, play
from tests.support.releasing import linear

MARKUP = "<img src=x onerror=alert(1)></title>&lt;'"
# The names of streams, fields and models cannot hold markup. Those of networks, members and datasets can.
PROJECT = (
    WITH_MODEL.replace('"counting"', json.dumps(MARKUP))
    + """training = { width = 16 }

[streams.steps.outcome]
won = "bool"

[streams.raids.fields]
screen = { dtype = "uint8", shape = [12, 16, 3] }
tiles = { dtype = "uint8", shape = [9, 9], classes = 4 }
health = { dtype = "float32", min = 0, max = 100 }
weapon = { dtype = "uint8", classes = 3 }
allies = { dtype = "int16", shape = [2], max_items = 4 }
chat = "text"
gold = "uint64"

[streams.raids.outcome]
title = "text"

[models.style]
task = "segments"
stream = "raids"
inputs = ["health", "weapon"]

[models.constructor]
stream = "steps"

[models.ghost]
stream = "steps"
rollout = { metric = "won" }

[models.broken]
task = "imitation"
stream = "steps"
inputs = ["pair"]
target = "above"
network = "mistake:Network"
"""
)
RAID_SAMPLES = 100


def raid(node, number, player=None, chat=MARKUP):
    """A red pixel moves along the screen. Even raids are healthy ones with a sword."""
    rng, steps = np.random.default_rng(number), np.arange(RAID_SAMPLES)
    screens = np.zeros((RAID_SAMPLES, 12, 16, 3), np.uint8)
    screens[steps, steps // 16, steps % 16, 0] = 255
    with node.episode("raids", player) as episode:
        episode.record_batch(
            screen=screens,
            tiles=rng.integers(4, size=(RAID_SAMPLES, 9, 9)),
            health=rng.normal(30 if number % 2 else 70, 4, RAID_SAMPLES),
            weapon=np.full(RAID_SAMPLES, 2 * (number % 2)),
            allies=[[[step, 1]] * (step % 3) for step in range(RAID_SAMPLES)],
            chat=[chat] * RAID_SAMPLES,
            gold=np.full(RAID_SAMPLES, 2**64 - 1, np.uint64),
        )
        episode.outcome(title=chat)


def publish(network, model, seeds, *, everyone=True):
    """Made-up versions, whose score is their seed. Returns the first digits of their hashes."""

    async def work(studio, peer, registry):
        candidates = [Candidate(linear(seed), None, {"wins": seed}, {"note": f"{MARKUP}{seed}"}) for seed in seeds]
        terms = Terms(everyone=everyone)
        return [(await registry.submit(peer, model, each, None, terms)).version[:8] for each in candidates]

    return with_registry(network.studio.path, work)


@contextlib.contextmanager
def played_network(folder):
    (folder / "mistake.py").write_text(f"raise ValueError({MARKUP!r})")
    with (
        Live(folder, PROJECT, 2, trainer=True) as network,
        MicroNode(network.network_file, home=folder / "game", consent=True) as network.game,
    ):
        play(network.game, range(1000))
        for number in range(40):
            raid(network.game, number)
        assert network.game.flush(timeout=120)
        play(network.game, range(1000, 2000))
        with network.game.episode("steps") as episode:
            episode.record(serial=0, pair=[np.nan, 0], above=0)
        assert network.game.flush(timeout=120)
        wait_for(lambda: network.studio.read_status()["datasets"].get("samples") == 6000)
        with Studio(network.studio.path) as studio:
            studio.catalog.commit(MARKUP, "early")
        yield network

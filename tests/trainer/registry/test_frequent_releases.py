"""A policy that learns by playing: its stream of releases takes a bounded room, and a collapse is rolled back."""

import random
import shutil

import numpy as np
import pytest
import trio

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import RowCodec
from peerloom.netflow.base.errors import UsageError
from peerloom.node.studio.keyring import root_keys_beside
from peerloom.node.studio.rotation import rotate_keys
from peerloom.trainer.registry import Terms, chains, forgetting, recent_backup
from peerloom.trainer.registry import registry as registry_module
from peerloom.trainer.registry.rollout import state
from peerloom.trainer.registry.rollout.collapse import ReturnReport, find_collapse
from tests.support.networks import until
from tests.support.releasing import linear, open_world
from tests.support.toy import playing_project
from tests.support.training import OfflineStudio
from tests.trainer.registry.test_gate import OLD, RETRAINED
from tests.trainer.registry.test_registry import lose_and_recover
from tests.trainer.registry.test_restores import act_as

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_memory(monkeypatch):
    monkeypatch.setattr(forgetting, "VERSIONS_KEPT", 12)
    monkeypatch.setattr(registry_module, "FORGET_EVERY", 2)
    monkeypatch.setattr(recent_backup, "VERSIONS_BACKED_UP", 3)
    monkeypatch.setattr(chains, "CHAIN_MAX", 3)
    monkeypatch.setattr(state, "PREVIOUS_MAX", 2)


async def release(world, numbers):
    for number in numbers:
        assert (await world.submit(linear(number))).released
        await trio.sleep(1)


def stored(world):
    """How many things each part holds."""
    vaults = [world.studio.vault, *(edge.part.edge_vault for edge in world.edges)]
    records = [vault.status()["records"] for vault in vaults]
    files = [path for kind in ("*.bin", "*.version") for path in world.folder.rglob(kind)]
    return np.array([len(world.registry.log("bot")), len(files), *records])


async def test_nothing_fills_up_and_what_is_recent_or_a_persons_stays(tmp_path, autojump_clock):
    async with open_world(tmp_path, project=playing_project()) as world:
        following, late = await world.device(), await world.device("late")
        await release(world, range(3))
        await world.submit(linear(100), terms=Terms(register_only=True))
        then = world.studio.seams.now() + 2
        await late.stop()
        await release(world, range(3, 27))
        before = stored(world)
        await release(world, range(27, 51))
        assert (stored(world) <= before + 1).all(), (before, stored(world))
        await following.comes_to_run(linear(50).hash)
        await (await world.device("late")).comes_to_run(linear(50).hash)
        for number in (0, 100, *range(39, 51)):
            assert world.registry.version("bot", linear(number).hash).hash == linear(number).hash
        with pytest.raises(UsageError, match="no version"):
            world.registry.version("bot", linear(20).hash)
        with pytest.raises(UsageError, match="no longer has"):
            world.registry.log("bot", at=then + 10)
        await world.order("rollback", "bot", linear(40).hash)
        await following.comes_to_run(linear(40).hash)
        await trio.sleep(10)
        await lose_and_recover(world)
        await world.registry.catch_up(world.trainer.peer)
        for number in (40, 100):
            assert world.registry.version("bot", linear(number).hash).hash == linear(number).hash


@pytest.mark.parametrize(
    "mishap", ["restored", *(pytest.param(each, marks=SLOW) for each in ("lost", "lost after a new key"))]
)
async def test_another_home_goes_on_from_the_newest_version(tmp_path, autojump_clock, mishap):
    async with open_world(tmp_path, project=playing_project()) as world:
        await release(world, range(3))
        shutil.copytree(tmp_path / "studio", tmp_path / "old")
        await release(world, range(3, 20))
        if mishap == "lost after a new key":
            (root,) = root_keys_beside(world.studio.home)
            await rotate_keys(world.studio.home, ["release"], root, seams=world.seams("studio"))
            await trio.sleep(20)
            await release(world, range(20, 22))
        await trio.sleep(10)
        live, before = (entry["stable"] for entry in world.registry.log("bot", limit=2))
        await (act_as(world, "old") if mishap == "restored" else lose_and_recover(world))
        device = await world.device()
        await world.registry.catch_up(world.trainer.peer)
        assert (world.registry.version("bot").hash, world.registry.status()["bot"]["problems"]) == (live, [])
        await world.order("rollback", "bot")
        await device.comes_to_run(before)
        await world.order("unpin", "bot")
        await release(world, range(30, 38))
        await device.comes_to_run(linear(37).hash)


def report(room, version, returns):
    """One shard. An episode has two samples, each with half of its return."""
    stream, context, count = room.stream, Context(versions={"bot": version.hash}), 2 * len(returns)
    columns = {field.name: np.zeros((count, *field.shape), field.dtype) for field in stream.fields}
    columns["reward"] = np.repeat(np.float32(returns) / 2, 2)
    columns["seen"] = np.float32([[room.rng.random()] * 3] * count)
    outcomes = [RowCodec(stream.outcome).pack_some({"won": value > 50}) for value in returns]
    segments = [Segment(room.rng.randbytes(16), 0, 2, context, "terminated", {}, each) for each in outcomes]
    room.seal([Batch(stream, 1, columns, segments)])


@pytest.mark.parametrize("reward", ["reward", "won"])
async def test_a_collapse_is_rolled_back_and_one_liar_is_not_believed(tmp_path, autojump_clock, reward):
    async with open_world(tmp_path, 1, project=playing_project(reward=reward)) as world:
        room = OfflineStudio(tmp_path, world.studio)

        async def play(number, level, shards=8):
            await release(world, [number])
            for _ in range(shards):
                report(room, linear(number), [level + room.rng.gauss(0, 5) for _ in range(3)])
            await trio.sleep(3)

        for number in range(5):
            await play(number, 100)
        await release(world, [5])
        report(room, linear(5), [-1e30] * 500)
        await play(6, 100)
        assert world.registry.rollbacks("bot") == (0, False)
        await play(8, 20, shards=14)
        await until(lambda: world.registry.rollbacks("bot") == (1, True), 30)
        entry = world.registry.log("bot")[0]
        assert entry["stable"] in [linear(number).hash for number in range(7)]
        assert "collapsed" in entry["reason"]
        assert (await world.submit(linear(9), rollbacks=0)).retry
        for _ in range(20):
            report(room, linear(8), [20])  # From devices that have not heard yet.
        assert (await world.submit(linear(10), rollbacks=1)).released
        await trio.sleep(5)
        assert world.registry.rollbacks("bot") == (1, False)


async def test_a_policy_that_is_trained_afresh_waits_and_is_not_rolled_back(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, project=playing_project()) as world:
        room = OfflineStudio(tmp_path, world.studio)
        await world.submit(linear(0), settings=OLD)
        assert (await world.submit(linear(1), settings=RETRAINED, is_final=False)).retry
        assert (await world.submit(linear(1), settings=RETRAINED)).released
        for number, level in [(0, 100), (1, 20)] * 20:
            report(room, linear(number), [level])
        await trio.sleep(5)
        assert world.registry.log("bot")[0]["stable"] == linear(1).hash


def first_collapse(chances, seed):
    """Each version wins a game with its chance, and four devices report on it. One report in twenty is absurd."""
    rng, reports = random.Random(seed), []
    for version, chance in enumerate(chances):
        for _ in range(4):
            wins = np.mean([rng.random() < chance for _ in range(3)])
            reports.append(ReturnReport(version, version, rng.choice([-1e9, 1e9]) if rng.random() < 0.05 else wins))
        if collapse := find_collapse(reports):
            return version, collapse.last_good
    return None


@pytest.mark.parametrize("seed", range(5))
def test_learning_and_a_plateau_are_no_collapse_and_a_slow_decline_is(seed):
    rising = [*np.linspace(0.1, 0.9, 30), *[0.9] * 50]
    assert first_collapse(rising, seed) is None
    found_at, last_good = first_collapse([*rising, *np.linspace(0.9, 0.2, 70)], seed)
    assert 80 < found_at < 140
    assert 22 < last_good < 100

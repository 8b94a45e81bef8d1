"""Releases reach devices, whatever they missed."""

import shutil

import numpy as np
import pytest
import trio

from peerloom.node.models import ModelLoader
from peerloom.node.releases.format import SMALL_BYTES_MAX
from peerloom.node.sidecar.releases.follower import Follower
from peerloom.trainer.registry import Terms
from tests.support.networks import until
from tests.support.releasing import linear, open_world, weight


async def test_a_diff_arrives_with_its_release_and_the_game_runs_it(tmp_path, autojump_clock):
    async with open_world(tmp_path, 3) as world:
        devices = [await world.device() for _ in range(3)]
        for seed in range(3):
            version = (await world.submit(linear(seed))).version
            for device in devices:
                await device.comes_to_run(version, timeout_s=2)
        assert [device.part.status()["fetched_bytes"] for device in devices] == [0, 0, 0]
        assert not devices[0].part.status()["stale"]
        answer = ModelLoader(devices[0].home / "models").model("bot")(x=np.eye(16, dtype=np.float32)[0])
        assert np.array_equal(answer["y"], weight(2)[0])
        for device in devices:
            loader = ModelLoader(device.home / "models")
            loader.model("bot")
            device.part.report_running(loader.status())
        await until(lambda: world.registry.status()["bot"]["adoption"] == {version: 3})
        await devices[0].stop()
        await until(lambda: world.registry.status()["bot"]["adoption"] == {version: 2})


async def test_a_newcomer_takes_a_snapshot_and_a_laggard_only_the_diffs(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        first = await world.submit(linear(0, 300))
        assert first.payload_bytes > SMALL_BYTES_MAX
        laggard = await world.device("laggard")
        await laggard.comes_to_run(first.version)
        await laggard.stop()
        diffs = [await world.submit(linear(seed, 300)) for seed in (1, 2, 3)]
        laggard, newcomer = await world.device("laggard"), await world.device()
        await laggard.comes_to_run(diffs[-1].version)
        await newcomer.comes_to_run(diffs[-1].version)
        chain_bytes = sum(diff.payload_bytes for diff in diffs[:-1])  # The last comes with the release.
        assert laggard.part.status()["fetched_bytes"] == chain_bytes
        assert newcomer.part.status()["fetched_bytes"] == first.payload_bytes + chain_bytes


async def test_a_laggard_takes_a_snapshot_when_that_is_cheaper_and_old_ones_are_dropped(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        first = await world.submit(linear(0, 300))
        laggard = await world.device("laggard")
        await laggard.comes_to_run(first.version)
        await laggard.stop()
        diffs = [await world.submit(linear(seed, 300, changed_rows=200)) for seed in range(1, 7)]
        laggard = await world.device("laggard")
        await laggard.comes_to_run(diffs[-1].version)
        assert laggard.part.status()["fetched_bytes"] < 2 * first.payload_bytes < sum(d.payload_bytes for d in diffs)
        assert len(world.registry._signer.history.expendable("bot")) == 1


async def test_an_edge_pulls_what_it_missed_and_keeps_it_over_a_restart(tmp_path, autojump_clock):
    async with open_world(tmp_path, daemon=False) as world:
        await world.edges[1].stop()
        await world.submit(linear(0))
        version = (await world.submit(linear(1))).version
        late = await world.start_edge("edge-2")
        await until(lambda: late.part.relay.status()["models"] and not late.part.relay.status()["payloads_missing"])
        await trio.sleep(1)
        for edge in world.edges:
            await edge.stop()
        await world.start_edge("edge-2")
        await (await world.device()).comes_to_run(version)


async def test_the_trainer_refills_edges_that_lost_everything(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        await world.submit(linear(0))
        version = (await world.submit(linear(1))).version
        await world.edges[0].stop()
        shutil.rmtree(tmp_path / "edge-1" / "releases")
        await world.start_edge("edge-1")
        await (await world.device()).comes_to_run(version)


async def test_an_edge_that_captures_follows_its_own_relay(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        edge = world.edges[0]
        world.nursery.start_soon(Follower(edge.home / "models", edge.peer, lambda: None).run)
        for seed in range(2):
            await edge.comes_to_run((await world.submit(linear(seed, 300))).version)


async def test_a_device_fails_over_and_mends_a_rotten_version(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        device = await world.device("player")
        await device.comes_to_run((await world.submit(linear(0))).version)
        await (await world.edge_of(device)).stop()
        version = (await world.submit(linear(1))).version
        await device.comes_to_run(version)
        await device.stop()
        for path in (device.home / "models").glob("*.version"):
            path.write_bytes(path.read_bytes()[:-200] + bytes(200))
        device = await world.device("player")
        await until(lambda: device.part.status()["fetched_bytes"])
        await trio.sleep(1)
        assert ModelLoader(device.home / "models").model("bot").version == version


async def test_an_old_build_keeps_the_last_version_that_it_can_run(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        await world.submit(linear(0))
        old = (await world.submit(linear(1))).version
        await world.submit(linear(2, name="wider"))
        new = (await world.submit(linear(3, name="wider"))).version
        newcomer = await world.device()
        await until(lambda: newcomer.runs(new) and newcomer.assignment().earlier == (old,))
        answer = ModelLoader(newcomer.home / "models").model("bot")(x=np.eye(16, dtype=np.float32)[0])
        assert np.array_equal(answer["y"], weight(1)[0])


@pytest.mark.parametrize("daemon", [True, False])
async def test_a_scheduled_version_starts_on_time_whatever_the_clock_or_the_network(tmp_path, autojump_clock, daemon):
    async with open_world(tmp_path, 1, daemon=daemon) as world:
        old = (await world.submit(linear(0))).version
        start = trio.current_time() + 60
        new = (await world.submit(linear(1), terms=Terms(at=world.studio.seams.now() + 60))).version
        await trio.sleep(20)
        devices = [await world.device(clock_error_s=error_s) for error_s in (0, 3e7, -1.7e9)]
        await until(
            lambda: all(d.runs(old) and d.part.status()["models"]["bot"]["scheduled"]["ready"] for d in devices)
        )
        await devices[0].stop()
        devices[0] = await world.device(devices[0].name, clock_error_s=86400)  # The clock jumps while the game is off.
        await trio.sleep_until(start - 10)
        world.cut(world.edges[0], devices)
        await trio.sleep_until(start - 0.5)
        assert all(device.runs(old) for device in devices)
        await trio.sleep_until(start + 0.5)
        assert all(device.runs(new) for device in devices)
        assert not any(device.part.status()["stale"] for device in devices)


async def test_a_full_disk_keeps_the_last_good_model_until_there_is_room(tmp_path, autojump_clock, monkeypatch):
    async with open_world(tmp_path, 1) as world:
        device = await world.device()
        old = (await world.submit(linear(0))).version
        await device.comes_to_run(old)

        def full(*_, **__):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(device.peer.seams.disk, "write", full)
        new = (await world.submit(linear(1))).version
        await until(lambda: "No space" in (device.part.status()["models"]["bot"]["delayed"] or ""))
        assert device.runs(old)
        monkeypatch.undo()
        await device.comes_to_run(new)

"""The registry's orders and its log, against real edges and devices in memory."""

import dataclasses
import shutil

import numpy as np
import pytest
import trio

from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.blobs import fetch_blob
from peerloom.node.models import BadModelError, ModelLoader, Session
from peerloom.node.studio import recover_studio
from peerloom.trainer.candidate import Score
from peerloom.trainer.registry import Terms
from peerloom.trainer.registry import model_log as history
from tests.support.networks import until
from tests.support.releasing import PROJECT, linear, open_world


def judge(version):
    """The first weight is the score."""
    value = float(Session(version).run_batch({"x": np.eye(16)[:1]})["y"][0, 0])
    return Score(np.arange(2, dtype=np.uint64), np.ones(2), {"quality": np.full(2, value)})


async def test_the_gate_refuses_a_worse_candidate_and_broken_weights(tmp_path, autojump_clock):
    worse, live, better = sorted(map(linear, range(3)), key=lambda version: judge(version).value)
    async with open_world(tmp_path, 1, daemon=False) as world:
        assert (await world.submit(live, judge=judge)).released
        assert (await world.submit(worse, judge=judge)).refused
        assert (await world.submit(better, judge=lambda v: judge(v) if v.hash == live.hash else None)).refused
        assert not (await world.submit(live, judge=judge)).released
        with pytest.raises(BadModelError, match="not finite"):
            await world.submit(dataclasses.replace(better, tensors={"w": np.full((16, 16), np.nan, np.float32)}))
        with pytest.raises(UsageError, match="cannot name a model"):
            await world.submit(better, "../up")
        await world.submit(better, judge=judge, settings={"rate": 0.1, "where": tmp_path}, dataset_version="march")
        newest, _ = world.registry.log("bot")
        assert newest["added"]["parent"] == live.hash
        assert newest["added"]["scores"] == {"quality": judge(better).value}
        assert newest["added"]["settings"] == {"rate": 0.1, "where": str(tmp_path)}
        assert newest["added"]["dataset_version"] == "march"
        assert (await world.submit(worse, judge=judge, terms=Terms(force=True))).released


async def test_rollback_and_pin_hold_back_the_trainer(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, daemon=False) as world:
        device, times, versions = await world.device(), [], []
        for seed in range(3):
            versions.append((await world.submit(linear(seed), dataset_version=f"data-{seed}")).version)
            await device.comes_to_run(versions[-1])
            times.append(world.studio.seams.now())
            await trio.sleep(1)
        for version in (versions[1], versions[0]):
            await world.order("rollback", "bot")
            await device.comes_to_run(version)
        assert (device.assignment().release, device.part.status()["fetched_bytes"]) == (5, 0)
        with pytest.raises(UsageError, match="no earlier version"):
            await world.order("rollback", "bot")
        assert [world.registry.log("bot", at=at)[0]["live"] for at in times] == [{each: 100} for each in versions]

        assert (await world.submit(linear(3))).retry
        assert not world.registry.accepts("bot")
        await world.order("unpin", "bot")
        assert world.registry.accepts("bot")
        assert (await world.submit(linear(2))).refused
        assert (await world.submit(linear(4), dataset_version="data-2")).refused
        assert (await world.submit(linear(3), dataset_version="data-3")).released

        await world.order("pin", "bot", versions[1][:8].upper())
        await device.comes_to_run(versions[1])
        assert (await world.submit(linear(5))).retry
        with pytest.raises(UsageError, match="pinned"):
            await world.submit(linear(5), terms=Terms())

        loader = ModelLoader(device.home / "models")
        bot = loader.model("bot", fallback=lambda x: {"y": 0})
        assert bot.version == versions[1]
        await world.order("rollback", "bot", "fallback")
        await until(lambda: device.assignment() is None)
        loader.refresh()
        assert bot(x=np.zeros(16)) == {"y": 0}


async def test_stages_have_sticky_nested_cohorts_and_a_person_can_step_in(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, daemon=False) as world:
        stable = (await world.submit(linear(0), "judged")).version
        devices = [await world.device() for _ in range(12)]

        async def cohort(number):
            await until(lambda: all((a := each.assignment("judged")) and a.release == number for each in devices))
            await trio.sleep(1)
            return {device.name for device in devices if not device.runs(stable, "judged")}

        decision = await world.submit(linear(1), "judged")
        assert decision.state["live"] == {stable: 95, decision.version: 5}
        first = await cohort(2)
        assert (await world.submit(linear(2), "judged")).retry
        await world.order("promote", "judged")
        second = await cohort(3)
        assert first <= second
        assert 0 < len(second) < 12
        units = [device.assignment("judged").unit for device in devices]
        assert len(set(units)) == 12
        for device in devices:
            await device.stop()
        devices = [await world.device(device.name) for device in devices]
        assert await cohort(3) == second
        assert [device.assignment("judged").unit for device in devices] == units

        replaced = await world.submit(linear(2), "judged", Terms())
        assert replaced.state["live"] == {stable: 95, replaced.version: 5}
        await world.order("promote", "judged", everyone=True)
        assert len(await cohort(5)) == 12
        assert {device.assignment("judged").unit for device in devices} == {b""}


async def test_a_network_too_small_to_judge_does_not_wait_for_ever(tmp_path, autojump_clock):
    project = PROJECT.replace('metric = "won"', 'metric = "won", stage_seconds = 20')
    async with open_world(tmp_path, 1, project=project) as world:
        await world.submit(linear(0), "judged")
        version = (await world.submit(linear(1), "judged")).version
        await trio.sleep(35)
        assert world.registry.status()["judged"]["trial"]["percent"] == 25
        await trio.sleep(20)
        assert world.registry.status()["judged"]["trial"]["percent"] == 50
        await until(lambda: world.registry.status()["judged"]["live"] == {version: 100}, 10)
        assert "time ran out" in world.registry.log("judged")[0]["reason"]


async def test_a_schedule_can_move_be_cancelled_and_outlast_other_releases(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, daemon=False) as world:
        now = world.studio.seams.now
        await world.submit(linear(0))
        major = (await world.submit(linear(1), terms=Terms(register_only=True))).version
        with pytest.raises(UsageError, match="next ten years"):
            await world.order("schedule", "bot", major, now() - 1)
        await world.order("schedule", "bot", None, now() + 5)
        assert (await world.order("schedule", "bot", None, None))["scheduled"] is None
        await world.order("schedule", "bot", major, at := now() + 20)
        between = (await world.submit(linear(2))).version
        await trio.sleep(30)
        assert (await world.order("rollback", "bot"))["live"] == {between: 100}
        assert world.registry.log("bot", at=at + 1)[0]["live"] == {major: 100}


async def test_a_release_that_no_edge_took_is_sent_later(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        await world.submit(linear(0))
        await world.edges[0].stop()
        with pytest.raises(UnreachableError, match="signed, but no edge"):
            await world.submit(linear(1, 300))
        await world.start_edge("edge-1")
        await (await world.device()).comes_to_run(linear(1, 300).hash)


async def test_a_full_disk_at_the_studio_is_named_and_changes_nothing(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, daemon=False) as world:
        await world.submit(linear(0))
        database = world.registry._signer.history._db
        database.execute("PRAGMA max_page_count = 1")  # No more than it has.
        with pytest.raises(PeerloomError, match=r"model log.*full"):
            await world.submit(linear(1), settings={"notes": "long" * 9000})
        database.execute("PRAGMA max_page_count = 100000")
        assert (await world.submit(linear(1))).release == 2


async def test_an_edge_that_only_the_trainer_can_reach_is_told_directly(tmp_path, autojump_clock):
    async with open_world(tmp_path, 3) as world:
        await world.submit(linear(0))
        last = next(edge for edge in world.edges if edge.peer.key == world.trainer.peer.edges()[-1])
        world.cut(last, [edge for edge in world.edges if edge is not last])
        version = (await world.submit(linear(1))).version
        await until(lambda: last.part.relay.status()["models"]["bot"]["stable"] == version, 15)
        await until(lambda: not last.part.relay.status()["payloads_missing"], 1)


async def lose_and_recover(world):
    home, keys = world.folder / "studio", world.folder / "backup"
    await world.trainer.stop()
    world.studio.close()
    shutil.move(home / "keys", keys)
    shutil.rmtree(home)
    world.studio = await recover_studio(keys, world.folder / "edge-1" / "network.json", home, world.seams("studio"))
    await world.start_trainer(daemon=False)
    await world.order("deliver")


async def test_edges_keep_only_the_newest_large_payloads(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(history, "BACKUPS_MAX", 4)
    async with open_world(tmp_path, 1, daemon=False) as world:
        versions = [(await world.submit(linear(seed, 290, changed_rows=290))).version for seed in range(8)]
        await world.order("deliver")
        edge, signer = world.edges[0].peer.key, world.registry._signer
        with pytest.raises(RefusedError, match="does not have"):
            await fetch_blob(
                world.trainer.peer, signer.history.record("bot", versions[1]).origin.artifact.chunks[0], [edge]
            )
        await world.order("rollback", "bot", versions[1])
        await (await world.device()).comes_to_run(versions[1])
        await world.order("deliver")

        await lose_and_recover(world)
        for version in (versions[0], versions[1], versions[-1]):
            assert world.registry.version("bot", version).hash == version
        with pytest.raises(PeerloomError, match="only the newer versions"):
            await world.order("pin", "bot", versions[3])
        await (await world.device()).comes_to_run(versions[1])


async def test_a_lost_studio_recovers_its_history_from_keys_and_edges(tmp_path, autojump_clock):
    async with open_world(tmp_path, daemon=False) as world:
        versions = [(await world.submit(linear(seed, size))).version for seed, size in enumerate((16, 16, 300, 300))]
        await world.order("rollback", "bot")
        await world.order("deliver")
        log = world.registry.log("bot")
        await lose_and_recover(world)
        assert world.registry.log("bot") == log
        assert [world.registry.version("bot", version).hash for version in versions] == versions
        assert (await world.submit(linear(3, 300))).refused
        decision = await world.submit(linear(7, 300), terms=Terms())
        assert (decision.release, decision.payload_bytes < 5000) == (6, True)
        await (await world.device()).comes_to_run(decision.version)

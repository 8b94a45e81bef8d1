"""A studio's home that goes back in time or exists twice, against real edges and devices in memory."""

import shutil

import pytest
import trio

from peerloom.datavault.policy import policy_of
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.node.edge.role import Edge
from peerloom.node.studio import Studio, recover_studio
from peerloom.node.studio.keyring import root_keys_beside
from peerloom.node.studio.rotation import rotate_keys
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.registry import Terms
from peerloom.trainer.role import Trainer
from tests.support.networks import until
from tests.support.releasing import PROJECT, linear, open_world

EVERYONE = Terms(everyone=True)


def copy(world, name, source="studio"):
    return shutil.copytree(world.folder / source, world.folder / name)


async def lose_studio(world):
    await world.trainer.stop()
    world.studio.close()


async def act_as(world, name):
    """Go on with commands in another home, on another machine."""
    await lose_studio(world)
    world.studio = Studio(world.folder / name, world.seams(name))
    await world.start_trainer(daemon=False)


async def start(world, name):
    trainer = Trainer(world.folder / name, world.seams(name), learns=False)
    return await world.host(name, world.folder / name, trainer.peer, trainer, trainer.run)


def on_edges(world):
    return {edge.part.relay.status()["models"]["bot"]["stable"] for edge in world.edges}


async def stays_live(world, version, seconds=70):
    for _ in range(seconds * 2):
        assert on_edges(world) == {version}
        await trio.sleep(0.5)


async def roll_back_after_a_backup(world, then_publish):
    """The backup's live version is withdrawn. Returns the version that is live at the end."""
    live = (await world.submit(linear(0))).version
    await world.submit(linear(1))
    copy(world, "backup")
    await world.order("rollback", "bot")
    if then_publish:
        live = (await world.submit(linear(2), terms=EVERYONE)).version
    await until(lambda: on_edges(world) == {live})
    return live


async def test_a_restored_trainer_keeps_the_live_model_and_what_was_withdrawn(tmp_path, autojump_clock):
    async with open_world(tmp_path, daemon=False) as world:
        live = await roll_back_after_a_backup(world, then_publish=True)
        log = world.registry.log("bot")
        await lose_studio(world)
        trainer = (await start(world, "backup")).part
        await stays_live(world, live)
        assert trainer.superseded is None
        assert trainer.registry.log("bot") == log
        assert (await trainer.registry.submit(trainer.peer, "bot", Candidate(linear(1)), None, Terms())).refused
        assert (await trainer.registry.rollback(trainer.peer, "bot"))["stable"] == linear(0).hash


async def test_a_restored_home_honours_a_pin_that_made_no_release(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, daemon=False) as world:
        await world.submit(linear(0))
        copy(world, "backup")
        await world.order("pin", "bot")
        await act_as(world, "backup")
        with pytest.raises(UsageError, match="pinned"):
            await world.submit(linear(1), terms=EVERYONE)


async def test_releases_signed_behind_a_partition_give_way(tmp_path, autojump_clock):
    async with open_world(tmp_path, daemon=False) as world:
        live = await roll_back_after_a_backup(world, then_publish=False)
        await act_as(world, "backup")
        world.internet.partition([world.machine("backup")], [world.machine(edge.name) for edge in world.edges])
        for seed in (3, 4, 5):  # Their numbers pass the network's.
            with pytest.raises(UnreachableError):
                await world.submit(linear(seed), terms=EVERYONE)
        assert not world.registry.accepts("bot")
        world.internet.heal()
        await trio.sleep(2)
        await world.order("deliver")
        await stays_live(world, live, 5)
        assert world.registry.status()["bot"]["live"] == {live: 100}


@pytest.mark.parametrize("then_publish", [False, True])
async def test_a_release_whose_log_was_lost_is_not_undone(tmp_path, autojump_clock, monkeypatch, then_publish):
    async def no_copy(peer):
        return False

    async with open_world(tmp_path, daemon=False) as world:
        monkeypatch.setattr(world.registry._backup, "copy", no_copy)
        live = await roll_back_after_a_backup(world, then_publish)
        await lose_studio(world)
        trainer = (await start(world, "backup")).part
        await stays_live(world, live)
        assert not trainer.registry.accepts("bot")
        status = trainer.registry.status()["bot"]
        if then_publish:
            assert "model pin" in status["problems"][0]
            with pytest.raises(UsageError, match="log lacks it"):
                await trainer.registry.rollback(trainer.peer, "bot")
        else:
            assert (status["live"], status["hold"], status["problems"]) == ({live: 100}, "rolled back", [])
        await trainer.registry.submit(trainer.peer, "bot", Candidate(linear(7)), None, EVERYONE)
        await until(lambda: on_edges(world) == {linear(7).hash})
        await stays_live(world, linear(7).hash, 10)
        assert trainer.registry.status()["bot"]["problems"] == []


@pytest.mark.parametrize("made_by", ["recovery", "copying"])
async def test_one_of_two_trainers_stops_and_can_take_over_again(tmp_path, autojump_clock, made_by):
    async with open_world(tmp_path, daemon=False) as world:
        await world.submit(linear(0))
        if made_by == "recovery":
            files = tmp_path / "studio" / "keys", tmp_path / "studio" / "network.json"
            (await recover_studio(*files, tmp_path / "new", world.seams("new"))).close()
        else:
            copy(world, "new")
        await act_as(world, "new")
        live = (await world.submit(linear(1), terms=EVERYONE)).version
        await lose_studio(world)
        new = await start(world, "new")
        await trio.sleep(10)
        old = await start(world, "studio")
        await stays_live(world, live, 100)
        (stopped,) = [each for each in (old, new) if each.part.superseded]
        assert stopped is old or made_by == "copying"
        leader = new if stopped is old else old

        await stopped.stop()
        stopped = await start(world, stopped.name)
        await trio.sleep(40)
        assert "take-over" in stopped.part.status()["superseded"]
        assert not leader.part.superseded
        with Studio(stopped.home, world.seams(stopped.name)) as studio:
            async with studio.visit() as peer:
                await studio.learn_charter(peer)
                studio.take_over()
        await until(lambda: leader.part.superseded and not stopped.part.superseded)
        await stays_live(world, live)
        assert not stopped.part.superseded


async def test_a_restored_trainer_adopts_no_stale_project_file(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, daemon=False) as world:
        copy(world, "backup")
        (tmp_path / "newer.toml").write_text(PROJECT + "[vault]\nkeep_days = 9\n")
        world.studio.update(tmp_path / "newer.toml")
        await world.studio.learn_charter(world.trainer.peer)
        await lose_studio(world)
        trainer = await start(world, "backup")
        await until(lambda: trainer.part.status()["project_file"].startswith("not adopted"))
        assert policy_of(trainer.part.studio.trust_store.current).keep_days == 9

        await trainer.stop()
        (tmp_path / "newer.toml").write_text(PROJECT + "[vault]\nkeep_days = 10\n")
        await start(world, "studio")  # This home is up to date, so the edit is taken.
        await until(lambda: policy_of(world.edges[0].peer.trust_store.current).keep_days == 10)


async def test_a_restored_home_revokes_only_on_the_newest_charter(tmp_path, autojump_clock):
    async with open_world(tmp_path, 3, daemon=False) as world:
        await world.studio.learn_charter(world.trainer.peer)
        copy(world, "backup")
        for name in ("worker-1", "worker-2"):
            world.studio.invite(name, "worker")
        await world.studio.learn_charter(world.trainer.peer)
        await act_as(world, "backup")
        world.internet.partition([world.machine("backup")], [world.machine(edge.name) for edge in world.edges[1:]])
        with pytest.raises(UnreachableError, match="edge-2, edge-3"):
            await world.studio.learn_charter(world.trainer.peer)
        world.internet.heal()
        await world.studio.learn_charter(world.trainer.peer)
        world.studio.revoke("edge-3")
        assert await world.studio.learn_charter(world.trainer.peer) == 2
        names = [member.name for member in world.edges[0].peer.trust_store.current.charter.members]
        assert names == ["studio", "edge-1", "edge-2", "worker-1", "worker-2"]


async def test_a_fork_of_the_charter_is_joined_with_both_revocations(tmp_path, autojump_clock):
    async with open_world(tmp_path, 4, daemon=False) as world:
        with Studio(copy(world, "copy"), world.seams("copy")) as other:
            other.revoke("edge-3")
            world.studio.revoke("edge-4")
            world.edges[0].peer.trust_store.offer(other.trust_store.current.bundle)
        await world.studio.learn_charter(world.trainer.peer)
        for edge in world.edges[:2]:
            assert [each.name for each in edge.peer.trust_store.current.edges] == ["edge-1", "edge-2"]


async def test_edges_that_have_all_moved_find_each_other_again(tmp_path, autojump_clock):
    async with open_world(tmp_path, 2, daemon=False) as world:
        await world.submit(linear(0))
        moved = {}
        for old in world.edges:
            await old.stop()
            address = f"/ip4/{world.machine(f'moved-{old.name}').host}/tcp/4001"
            edge = Edge(old.home, world.seams(f"moved-{old.name}"))
            moved[address] = await world.host(old.name, old.home, edge.peer, edge, edge.run)
        for address, edge in moved.items():
            world.studio.move(edge.name, [address])
            await world.studio.learn_charter(world.trainer.peer, ignoring=world.trainer.peer.edges())
        first, second = moved.values()
        await until(lambda: first.peer.is_connected(second.peer.key))
        await (await world.device()).comes_to_run(linear(0).hash)


@pytest.mark.parametrize("then_publish", [False, True])
async def test_the_root_key_and_an_old_backup_regain_the_network(tmp_path, autojump_clock, then_publish):
    async with open_world(tmp_path, daemon=False) as world:
        (root,) = root_keys_beside(world.studio.home)
        live = (await world.submit(linear(0))).version
        await world.submit(linear(1))
        keys, shipped = copy(world, "backup") / "keys", tmp_path / "backup" / "network.json"
        await rotate_keys(world.studio.home, ["admission", "release", "data"], root, seams=world.seams("studio"))
        await world.order("rollback", "bot")  # Its log entry is sealed to the data key that is about to be lost.
        if then_publish:
            live = (await world.submit(linear(2), terms=EVERYONE)).version
        await lose_studio(world)

        with pytest.raises(UsageError, match="--root-key"):
            await recover_studio(keys, shipped, tmp_path / "new", world.seams("new"))
        rotation = await rotate_keys(tmp_path / "new", ["trainer"], root, seams=world.seams("new"))
        assert (sorted(rotation.purposes), len(rotation.lost_files)) == (["admission", "data", "release", "trainer"], 1)
        trainer = (await start(world, "new")).part
        await stays_live(world, live, 30)
        if then_publish:
            assert trainer.registry.status()["bot"]["problems"]
            live = (await trainer.registry.pin(trainer.peer, "bot", linear(0).hash))["stable"]
        await (await world.device()).comes_to_run(live)

"""Homes that are restored from a backup or exist twice, with real edges in memory, in virtual time."""

import contextlib
import shutil
import sqlite3

import pytest
import trio

from peerloom.datavault.edge.uploads import rate_limit as rations
from peerloom.datavault.shard import open_shard, read_header
from peerloom.node.game import Capture
from peerloom.node.sidecar import device
from peerloom.node.sidecar.device import Device
from peerloom.node.spool.records import secrets_lost
from tests.node.rig import SCHEMA, SECTIONS, steps
from tests.support import vaults as support
from tests.support.networks import open_network


class Game:
    def __init__(self, home, peer):
        self.device = Device(home, peer)
        self.capture = Capture(home, SCHEMA, consent=True, seams=peer.seams)

    def record(self, serial, player=None):
        with self.capture.episode("steps", player) as episode:
            steps(episode, [serial])

    async def play(self, serials, player=None):
        """One acknowledged shard for each."""
        for serial in serials:
            self.record(serial, player)
            assert await self.device.flush()

    async def forget(self, player=None):
        """Whether the name was found."""
        request = self.capture.ask_erasure(player)
        await self.device.forgotten()
        return request not in self.device.unmatched


class World(support.Vaults):
    def __init__(self, net, stack, root):
        super().__init__(net, stack)
        self.root = root
        self.vault = self.studio()

    @contextlib.asynccontextmanager
    async def game(self, name):
        peer = await self.net.micro()
        game = Game(self.root / name, peer)
        with contextlib.closing(game.device), contextlib.closing(game.capture), trio.fail_after(300):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(game.device.run)
                yield game
                nursery.cancel_scope.cancel()
        await self.net.stop(peer)

    async def play(self, name, serials, player=None):
        async with self.game(name) as game:
            await game.play(serials, player)

    async def forget(self, name, player=None):
        async with self.game(name) as game:
            return await game.forget(player)

    def record_offline(self, name, serial):
        with contextlib.closing(Capture(self.root / name, SCHEMA, consent=True)) as capture:
            steps(capture.episode("steps"), [serial])

    def copy(self, source, target):
        shutil.rmtree(self.root / target, ignore_errors=True)
        shutil.copytree(self.root / source, self.root / target)

    async def shards(self):
        await trio.sleep(6)  # Journals carry claims to the edges that hold their shards.
        await self.vault.sync(self.net.trainer)
        return [self.vault.read(cid) for (cid,) in self.vault.mirror.index.rows("SELECT cid FROM listed")]

    async def stored(self):
        batches = [open_shard(shard, self.net.trust.network, self.net.keys.data) for shard in await self.shards()]
        return sorted(serial for batch in batches for serial in batch.columns["serial"].tolist())


@pytest.fixture
def world(tmp_path, autojump_clock):
    @contextlib.asynccontextmanager
    async def opened(edges=1):
        with contextlib.ExitStack() as stack:
            async with open_network(tmp_path, edges, memory=True, sections=SECTIONS) as net:
                world = World(net, stack, tmp_path / "homes")
                for place in range(edges):
                    world.keep(place)
                yield world
                assert not world.counted("handler_crashed")

    return opened


async def test_a_restored_home_erases_what_it_never_knew_of_from_edges_that_it_never_met(world, monkeypatch):
    monkeypatch.setattr(device, "ERASURE_GAP", 2)
    async with world(edges=5) as w:
        await w.play("home", [1])
        w.copy("home", "backup")
        await w.play("home", range(2, 9))
        await w.play("home", [10], "ada")
        await w.play("home", [20], "bob")
        w.copy("backup", "home")
        assert [await w.forget("home", name) for name in (None, "ada", "Bob", "ada")] == [True, True, False, True]
        assert await w.stored() == [20]


async def test_play_after_a_restored_erasure_is_kept_and_the_older_backup_erases_it_too(world):
    async with world() as w:
        await w.play("home", [1])
        w.copy("home", "backup")
        await w.play("home", [2, 3])
        await w.forget("home")
        w.copy("backup", "home")
        await w.play("home", range(4, 10))
        assert await w.stored() == list(range(4, 10))
        await w.forget("backup")
        assert await w.stored() == []


async def test_a_restore_does_not_bring_back_unsent_play_that_was_erased(world):
    async with world() as w:
        await w.play("home", [1])
        w.record_offline("home", 2)
        w.copy("home", "backup")
        await w.forget("home")
        w.copy("backup", "home")
        await w.stop(0)
        async with w.game("home") as game:  # A first run with no network.
            game.record(3)
            await trio.sleep(1)
        await w.start(0)
        await w.play("home", [4])
        assert await w.stored() == [3, 4]


async def test_two_machines_share_no_tag_and_one_plays_on_after_the_other_forgets(world):
    async with world(edges=3) as w:
        await w.play("desk", [1])
        w.copy("desk", "laptop")
        async with w.game("desk") as desk, w.game("laptop") as laptop:
            for game, serials in ((desk, [2, 3]), (laptop, [4]), (desk, [5]), (laptop, [6, 7])):
                await game.play(serials)
            assert len({read_header(shard).tag for shard in await w.shards()}) == 7
            await desk.forget()
            await laptop.play([8, 9])
            await desk.play([10])
            assert await w.stored() == [8, 9, 10]
            await laptop.forget()
        assert await w.stored() == []


async def test_an_erasure_is_not_done_while_the_silent_edges_could_hold_a_shard(world):
    async with world(edges=4) as w, w.game("home") as game:
        await game.play([1])
        await w.stop(0, 1)
        with trio.move_on_after(10) as waited:
            await game.forget()
        assert waited.cancelled_caught
        await game.play([2])
        await w.start(0, 1)
        await game.device.forgotten()
        assert await w.stored() == [2]


async def test_a_damaged_secret_is_mended_and_one_past_mending_is_reported(world):
    def spoil(*places):
        with contextlib.closing(sqlite3.connect(w.root / "home/spool/outbox.db")) as db, db:
            stored = bytearray(db.execute("SELECT sequence FROM sealing_players").fetchone()[0])
            for place in places:
                stored[place] ^= 1
            db.execute("UPDATE sealing_players SET sequence = ?", [bytes(stored)])

    async with world() as w:
        await w.play("home", [1, 2])
        key = (key_file := w.root / "home/spool/erasure.key").read_bytes()
        key_file.write_bytes(bytes([key[0] ^ 1]) + key[1:])
        spoil(25)
        await w.forget("home")
        assert (await w.stored(), key_file.read_bytes(), secrets_lost(w.root / "home")) == ([], key, None)
        spoil(25, -25)
        await w.forget("home")
        assert secrets_lost(w.root / "home")


async def test_play_goes_out_while_many_players_are_searched_for_and_is_kept(world, monkeypatch):
    monkeypatch.setattr(device, "_SEARCHES_MAX", 1)
    names = [f"player {number}" for number in range(24)]
    async with world() as w, w.game("home") as game:
        for name in names:
            game.record(1, name)
        assert await game.device.flush()
        game.capture.ask_erasure()
        for name in names:
            game.record(2, name)
        assert await game.device.flush()
        assert game.device.erasing
        await game.device.forgotten()
        assert await w.stored() == [2] * len(names)


async def test_players_erased_before_cost_no_claims_and_their_play_on_a_copy_is_still_found(world, monkeypatch):
    monkeypatch.setattr(rations, "_CLAIMS_BURST", 9)
    monkeypatch.setattr(rations, "_CLAIMS_PER_S", 0.001)
    async with world() as w:
        for name in "abcde":
            await w.play("home", [1], name)
        await w.forget("home")
        w.copy("home", "copy")
        await w.play("copy", range(2, 7), "c")
        await w.forget("home")
        assert await w.stored() == []


async def test_only_tokens_that_match_nothing_are_rationed_and_those_hold_up_no_upload(world, monkeypatch):
    monkeypatch.setattr(rations, "_CLAIMS_BURST", 4)
    monkeypatch.setattr(rations, "_CLAIMS_PER_S", 0.001)
    async with world() as w, w.game("home") as game:
        with trio.fail_after(60):
            for _ in range(2):
                await game.play(range(8))
                await game.forget()
        for name in "abcdefgh":
            game.record(9, name)
            game.capture.ask_erasure(name)
        with trio.fail_after(60):
            await game.play([10, 11])
        assert game.device.erasing
        assert await w.stored() == [10, 11]

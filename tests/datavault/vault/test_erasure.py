import pytest
import trio

from peerloom.datavault.client import erase, upload, upload_many
from peerloom.datavault.edge import journal
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.errors import RefusedError, UnreachableError
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, on_disk, open_vaults


def tokens(shards):
    return [shard.token for shard in shards]


async def test_erasure_overwrites_every_copy_and_reaches_an_edge_that_was_down(tmp_path, autojump_clock):
    mine, theirs = make_shards(8), make_shards(8, seed=1)
    async with open_vaults(tmp_path, require_tickets=True) as vaults:
        net, studio = vaults.net, vaults.studio()
        await upload_many(net.edges[0], datas(mine + theirs))
        await studio.sync(net.trainer)
        await vaults.stop(2)
        await erase(await net.micro(), [*tokens(mine), *map(erasure_tag, tokens(theirs))])  # A tag is no token.
        assert vaults.copies(mine) == {0}
        await studio.sync(net.trainer)
        assert {event.cid for event in studio.events() if event.kind == "erased"} == set(cids(mine))

        await vaults.start(2)
        await until(lambda: vaults.copies(mine) == {0})
        await upload_many(net.edges[2], datas(mine))  # A late retry is acknowledged, and stores nothing.
        assert vaults.counted("shards_kept_out") >= len(mine)
        await trio.sleep(20)
        await studio.sync(net.trainer)
        assert not any(on_disk(tmp_path, shard) for shard in mine)
        assert vaults.copies(theirs) == {3}
        assert [studio.read(cid) for cid in cids(theirs)] == datas(theirs)
        with pytest.raises(RefusedError, match="missing"):
            studio.read(mine[0].cid)


async def test_a_token_waits_for_holders_that_were_all_down_and_for_a_late_upload(tmp_path, autojump_clock):
    stored, late = make_shards(2)
    async with open_vaults(tmp_path, 5, repair_grace_s=600) as vaults:
        micro = await vaults.net.micro()
        await upload(micro, stored.data)
        holders = vaults.holders(stored.cid)
        await vaults.stop(*holders)
        await erase(micro, [stored.token, late.token])
        await vaults.start(*holders)
        await until(lambda: not vaults.holders(stored.cid))
        await upload(micro, late.data)
        await until(lambda: [edge_vault.status()["erased"] for edge_vault in vaults.edge_vaults] == [2] * 5)
        assert not on_disk(tmp_path, stored)
        assert not on_disk(tmp_path, late)


async def test_erasure_is_not_accepted_without_a_quorum(tmp_path, autojump_clock):
    async with open_vaults(tmp_path) as vaults:
        await vaults.stop(0, 1)
        with pytest.raises(UnreachableError):
            await erase(await vaults.net.micro(), [bytes(32)])


async def test_made_up_tokens_neither_fill_an_edge_nor_block_a_real_erasure(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(journal, "CLAIMS_MAX", 300)
    (real,), made_up = make_shards(1), tokens(make_shards(1000, size=0, seed=1))
    async with open_vaults(tmp_path, 2) as vaults:
        flooder, player = await vaults.net.micro(), await vaults.net.micro()
        await upload(player, real.data)
        with pytest.raises(RefusedError, match="full"):
            await erase(flooder, made_up)
        await erase(player, [real.token])
        await trio.sleep(10)
        for edge_vault in vaults.edge_vaults:
            assert edge_vault.store.index.value("SELECT count(*) FROM claims") == 300
            assert (edge_vault.status()["shards"], edge_vault.status()["erased"]) == (0, 1)
        for edge in vaults.net.edges:
            edge.seams.clock_error_s = 700
        await erase(player, made_up[-200:])  # Old ones that every edge has read make room.


async def test_erasure_makes_room_on_a_full_edge(tmp_path, autojump_clock):
    shards = make_shards(30, size=4000)
    async with open_vaults(tmp_path, 1, quotas={0: 100_000}) as vaults:
        micro = await vaults.net.micro()
        with pytest.raises(RefusedError, match="full"):
            await upload_many(micro, datas(shards))
        await erase(micro, tokens(shards[:15]))
        await until(lambda: not vaults.edge_vaults[0].status()["full"])
        await upload_many(micro, datas(shards))
        assert vaults.copies(shards[15:]) == {1}
        assert sum(path.stat().st_size for path in vaults.folder(0).rglob("*.pack")) < 100_000

"""An edge's home that goes back in time or runs twice, and what the edges then say of their copies."""

import contextlib
import shutil

import pytest
import trio

from peerloom.datavault.client import upload_many
from peerloom.datavault.edge import EdgeVault, journal
from peerloom.datavault.exchange.methods import JOURNAL, Cursor, ReadJournal
from peerloom.node.http.dashboard.health import edge_problems
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, open_vaults


async def back_up(vaults, place):
    await vaults.stop(place)
    shutil.copytree(vaults.folder(place), vaults.folder(place).with_name("backup"))
    await vaults.start(place)


async def restore(vaults, place):
    await vaults.stop(place)
    shutil.rmtree(vaults.folder(place))
    shutil.copytree(vaults.folder(place).with_name("backup"), vaults.folder(place))
    await vaults.start(place)


@pytest.mark.parametrize("heard_s", [0, 0.5, 1.5, 3, 20])
async def test_a_restored_edge_gets_its_copies_back_however_much_the_others_had_heard(
    tmp_path, autojump_clock, heard_s
):
    before, after = make_shards(20), make_shards(20, seed=1)
    async with open_vaults(tmp_path) as vaults:
        await upload_many(vaults.net.edges[1], datas(before))
        await trio.sleep(10)
        await vaults.stop(0)
        shutil.copytree(vaults.folder(0), vaults.folder(0).with_name("backup"))
        await upload_many(vaults.net.edges[1], datas(after))
        await vaults.start(0)
        await until(lambda: vaults.copies(after) == {3})  # By repair, which gets receipts before any announcement.
        await trio.sleep(heard_s)
        await restore(vaults, 0)
        assert vaults.copies(after) == {2}
        await until(lambda: vaults.copies(before + after) == {3}, 30)
        assert not vaults.counted("spot_check_failed")


@pytest.mark.parametrize("new", [3, 10, 30])
async def test_a_reader_skips_nothing_when_numbers_are_used_again(tmp_path, autojump_clock, new):
    old, undone, fresh = make_shards(5), make_shards(10, seed=1), make_shards(new, seed=2)
    async with open_vaults(tmp_path, 1) as vaults:
        net, studio = vaults.net, vaults.studio()
        await upload_many(net.edges[0], datas(old))
        await studio.sync(net.trainer)
        await back_up(vaults, 0)
        await upload_many(net.edges[0], datas(undone))
        await studio.sync(net.trainer)
        await restore(vaults, 0)
        await upload_many(net.edges[0], datas(fresh))
        await studio.sync(net.trainer)
        assert [studio.read(cid) for cid in cids(fresh)] == datas(fresh)
        await studio.sync(net.trainer)
        assert vaults.copies(undone) == {1}  # The studio has put back what only it still had.


async def test_a_cursor_costs_a_fresh_start_only_when_its_batch_is_forgotten(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(journal, "_BATCHES_KEPT", 3)
    async with open_vaults(tmp_path, 1) as vaults:
        net, cursors = vaults.net, [Cursor()]
        for shard in make_shards(7):
            await upload_many(net.edges[0], [shard.data])
            page = await net.trainer.call(net.edges[0].key, JOURNAL, ReadJournal(cursors[-1], flush=True))
            assert [entry.cid for entry in page.held] == [shard.cid]
            cursors.append(page.cursor)
        store = vaults.edge_vaults[0].store
        assert [store.page(cursor).after for cursor in cursors] == [0, 0, 0, 0, 4, 5, 6, 7]
        assert store.page(Cursor(cursors[5].epoch, 5)).after == 5  # As version 0.2.0 asks, with no nonce.


async def test_missing_copies_stay_reported_until_they_are_made_up(tmp_path, autojump_clock):
    def health():
        status = vaults.edge_vaults[0].status()
        return status["short"], status["unsettled"], status["copies_fewest"], status["copies_target"]

    async with open_vaults(tmp_path) as vaults:
        await upload_many(vaults.net.edges[0], datas(make_shards(3)))
        await until(lambda: vaults.edge_vaults[0].store.journal.head().seq)
        await trio.sleep(10)
        await vaults.stop(2)
        await upload_many(vaults.net.edges[0], datas(make_shards(4, seed=1)))
        await until(lambda: health() == (4, 4, 2, 3), 20)  # In the grace period, the older shards' third copies count.
        await trio.sleep(120)
        assert health() == (7, 7, 2, 3)
        (problem,) = edge_problems({"edge-1": vaults.edge_vaults[0].status(), "edge-2": vaults.edge_vaults[1].status()})
        assert problem.text.startswith("At edge-1, edge-2: Shards with fewer than 3 copies: 7. The fewest is 2.")
        await vaults.join()
        await until(lambda: health() == (0, 0, 3, 3))


async def test_two_daemons_with_one_key_are_reported_and_restarts_are_not(tmp_path, autojump_clock):
    async with open_vaults(tmp_path) as vaults:
        net = vaults.net
        for _ in range(4):
            await vaults.stop(0)
            await vaults.start(0)
            await trio.sleep(15)
        assert not any(edge_vault.status()["cloned"] for edge_vault in vaults.edge_vaults)

        twin = await net.start("twin", key=net.signing_key(net.edges[0]), listen=["0.0.0.0:4001"])
        with contextlib.closing(EdgeVault(net.folder(twin) / "vault", twin)) as edge_vault:
            net.start_soon(twin, edge_vault.run)
            await until(lambda: all(one.status()["cloned"] == ["edge-1"] for one in [*vaults.edge_vaults, edge_vault]))
            await net.stop(twin)
        await until(lambda: not any(edge_vault.status()["cloned"] for edge_vault in vaults.edge_vaults), 700)

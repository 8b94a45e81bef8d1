"""A studio's vault that goes back in time, exists twice, or loses its index."""

import shutil

from peerloom.datavault.client import erase, upload_many
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, on_disk, open_vaults


def backup(studio, folder):
    studio.mirror.index.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    return shutil.copytree(studio.mirror.folder, folder / "backup")


def archive_all(studio, folder):
    return studio.retention.archive(str(folder / "archive"), studio.retention.choose(None, 0))


async def test_an_unsent_erasure_outlives_the_index(tmp_path, autojump_clock):
    shards = make_shards(2)
    async with open_vaults(tmp_path, 2) as vaults:
        studio = vaults.studio()
        studio.add_shards(datas(shards))
        await studio.sync(vaults.net.trainer)
        studio.add_tokens([shards[0].token])
        (studio.mirror.folder / "index.db").unlink()
        await studio.sync(vaults.net.trainer)
        assert [vaults.holders(cid) for cid in cids(shards)] == [[], [0, 1]]


async def test_an_erasure_is_sent_again_to_the_only_edge_after_its_restore(tmp_path, autojump_clock):
    (shard,) = make_shards(1)
    async with open_vaults(tmp_path, 1) as vaults:
        net, studio = vaults.net, vaults.studio()
        await upload_many(net.edges[0], [shard.data])
        await vaults.stop(0)
        shutil.copytree(vaults.folder(0), tmp_path / "backup")
        await vaults.start(0)
        await erase(await net.micro(), [shard.token])
        await studio.sync(await net.visitor())
        await vaults.stop(0)
        shutil.rmtree(vaults.folder(0))
        (tmp_path / "backup").rename(vaults.folder(0))
        await vaults.start(0)
        assert vaults.holders(shard.cid) == [0]
        await studio.sync(await net.visitor())
        assert not on_disk(tmp_path, shard)


async def test_a_restored_home_learns_what_was_archived_erased_and_retired_since(tmp_path, autojump_clock):
    early, late = make_shards(3), make_shards(2, seed=1)
    async with open_vaults(tmp_path, 2) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.named = set
        studio.add_shards(datas(early))
        await studio.sync(net.trainer)
        saved = backup(studio, tmp_path)
        studio.add_shards(datas(late))
        studio.retention.retire([early[2].cid])
        archive_all(studio, tmp_path)
        await studio.sync(net.trainer)
        studio.close()
        await erase(await net.micro(), [early[0].token, late[0].token])

        restored = vaults.studio(saved)
        restored.named = set
        await restored.sync(net.trainer)
        assert not any(on_disk(tmp_path, shard) for shard in (early[0], late[0]))
        assert (restored.read(late[1].cid), restored.status()["retired_elsewhere"]) == (late[1].data, 1)
        restored.retention.retire(restored.mirror.listing.retired_elsewhere())
        assert (on_disk(tmp_path, early[2]), restored.mirror.listing.retired_elsewhere()) == (False, [])


async def test_an_order_that_was_signed_in_ignorance_is_signed_again(tmp_path, autojump_clock, monkeypatch):
    shards = make_shards(3)
    async with open_vaults(tmp_path, 2) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.named = set
        studio.add_shards(datas(shards))
        await studio.sync(net.trainer)
        saved = backup(studio, tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(net.trainer.seams, "now", lambda: 4e9)  # Orders are numbered by the clock.
            archive_all(studio, tmp_path)
            studio.retention.restore(cids(shards))
            studio.retention.retire([shards[2].cid])
        await studio.sync(net.trainer)
        assert vaults.copies(shards[:2]) == {2}

        restored = vaults.studio(saved)
        restored.named = set
        restored.retention.retire([shards[0].cid])
        restored.retention.archive(str(tmp_path / "another"), restored.retention.choose(None, 0))
        await restored.sync(net.trainer)
        await until(lambda: vaults.copies(shards) == {0})
        assert restored.retention.archived() == [shards[1].cid]

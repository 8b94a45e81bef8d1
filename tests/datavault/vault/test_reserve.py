import pytest
import trio

from peerloom.datavault.client import erase, upload_many
from peerloom.datavault.mirror.mirror import RESERVE_BYTES_MIN, MirrorFullError
from peerloom.netflow.base.disk import Disk
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, on_disk, open_vaults

MIB = 2**20


async def test_a_full_mirror_keeps_its_reserve_and_still_erases_signs_and_archives(
    tmp_path, autojump_clock, monkeypatch
):
    first, later = make_shards(6, size=MIB), make_shards(5, size=MIB, seed=1)
    async with open_vaults(tmp_path, 1, upload_mb_per_s=100) as vaults:
        net, studio = vaults.net, vaults.studio()
        packs, size = studio.mirror.folder / "packs", RESERVE_BYTES_MIN + 12 * MIB

        def free_bytes(disk, path):
            return size - sum(each.stat().st_size for each in packs.iterdir()) if path == packs.parent else 2**40

        monkeypatch.setattr(Disk, "free_bytes", free_bytes)
        await upload_many(net.edges[0], datas(first))
        await studio.sync(net.trainer)
        assert (studio.status()["shards"], studio.status()["full"]) == (6, False)

        await upload_many(net.edges[0], datas(later))
        await upload_many(net.edges[0], datas(make_shards(4, size=MIB, seed=2)))
        await erase(await net.micro(), [first[0].token])
        studio.add_record("versions", b"a rollback")
        await studio.sync(net.trainer)
        status = studio.status()
        assert status["full"]
        assert status["shards_awaited"] == 14 - status["shards"] > 0
        assert (status["pending"], on_disk(packs, first[0])) == (0, False)
        for attempt in (studio.require_all_shards, lambda: studio.add_shards(datas(make_shards(4, MIB, seed=3)))):
            with pytest.raises(MirrorFullError, match="down to its reserve"):
                attempt()
        net.start_soon(net.trainer, studio.follow, net.trainer)
        await trio.sleep(30)
        assert free_bytes(None, packs.parent) >= RESERVE_BYTES_MIN

        studio.retention.archive(str(tmp_path / "archive"), studio.retention.choose(None, 0))
        await until(lambda: not studio.status()["shards_awaited"])
        assert [studio.read(cid) for cid in cids(later)] == datas(later)
        assert not studio.status()["full"]

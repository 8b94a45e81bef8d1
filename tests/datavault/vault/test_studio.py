import shutil

import pytest
import trio

from peerloom.datavault.client import deliver, erase, upload_many
from peerloom.datavault.exchange.blob import NO_TAG, BlobKind
from peerloom.datavault.exchange.signed import VaultOrder, sign
from peerloom.datavault.mirror.records import PART_BYTES
from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.signing import SigningKey
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, on_disk, open_vaults, spoil


def listed(studio):
    states = {event.cid: event.kind for event in studio.events()}
    return {cid for cid, kind in states.items() if kind == "arrived"}


async def test_sync_holds_all_that_was_acknowledged_or_raises(tmp_path, autojump_clock):
    shards, later = make_shards(10), make_shards(2, seed=1)
    async with open_vaults(tmp_path, announce_s=600) as vaults:
        net, studio = vaults.net, vaults.studio()
        await vaults.stop(0)
        await upload_many(net.edges[1], datas(shards))
        await studio.sync(await net.visitor())
        assert listed(studio) == set(cids(shards))

        await upload_many(net.edges[1], datas(later))
        await vaults.stop(1, 2)
        await vaults.start(0)
        with pytest.raises(UnreachableError, match="edge-2, edge-3"):
            await studio.sync(await net.visitor())

        await vaults.start(1)
        spoil(vaults.folder(1), later[0])  # The only good copy is now on the edge that is down.
        for _ in range(2):
            with pytest.raises(UnreachableError, match="edge-3"):
                await studio.sync(await net.visitor())
        await vaults.start(2)
        await studio.sync(await net.visitor())
        assert listed(studio) == set(cids(shards + later))


async def test_an_import_is_all_or_nothing_and_waits_for_room(tmp_path, autojump_clock):
    shards = make_shards(20)
    async with open_vaults(tmp_path, 2, quotas={0: 5000}) as vaults:
        studio = vaults.studio()
        with pytest.raises(MalformedError):
            studio.add_shards([*datas(shards), b"junk"])
        assert not studio.events()
        studio.add_shards(datas(shards + shards))
        studio.add_tokens([shards[0].token])
        await studio.sync(vaults.net.trainer)
        assert studio.status()["pending"] == 20 - 1 + 1
        await vaults.stop(0)
        await vaults.start(0)
        await studio.sync(vaults.net.trainer)
        assert (vaults.copies(shards[1:]), studio.status()["pending"]) == ({2}, 0)
        assert not on_disk(tmp_path, shards[0])


async def test_a_new_machine_recovers_shards_history_and_archive_across_rotations(tmp_path, autojump_clock):
    old, junk, new = make_shards(6), make_shards(2, seed=1), make_shards(3, seed=2)
    history = [b"first", b"", b"long" * (PART_BYTES // 3), b"first"]
    async with open_vaults(tmp_path) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.named = set
        studio.add_shards(datas(old))
        await studio.sync(net.trainer)
        await vaults.stop(2)
        studio.retention.archive(str(tmp_path / "archive"), studio.retention.choose(0, None))
        studio.add_shards(datas(junk + new))
        studio.retention.retire(cids(junk))
        for payload in history:
            studio.add_record("versions", payload)
        await studio.sync(net.trainer)
        assert b"longlonglong" not in b"".join(path.read_bytes() for path in vaults.folder(0).rglob("*.pack"))

        net.rotate(release=SigningKey(bytes(range(32))), data=[*net.keys.data, bytes(range(1, 33))])
        studio.mirror.keys.release, studio.mirror.keys.data = net.keys.release, net.keys.data
        studio.add_record("versions", b"after")
        await studio.sync(net.trainer)
        await vaults.start(2)
        await until(lambda: vaults.copies(old + junk) == {0} and vaults.copies(new) == {3})
        await erase(await net.micro(), [old[0].token])

        recovered = vaults.studio()
        await recovered.sync(net.trainer)
        assert recovered.records("versions") == [*history, b"after"]
        assert recovered.records("versions", after=3) == [b"first", b"after"]
        assert listed(recovered) == set(cids(old[1:] + new))
        assert [recovered.read(cid) for cid in cids(old[1:] + new)] == datas(old[1:] + new)
        assert not on_disk(tmp_path / "archive", old[0])

        recovered.retention.restore(recovered.retention.archived())
        await recovered.sync(net.trainer)
        await until(lambda: vaults.copies(old[1:]) == {3})
        assert not vaults.holders(old[0].cid)


async def test_what_a_stolen_key_ordered_is_undone_by_a_rotation(tmp_path, autojump_clock):
    shards = make_shards(4)
    async with open_vaults(tmp_path) as vaults:
        net, studio, thief = vaults.net, vaults.studio(), vaults.studio()
        studio.add_shards(datas(shards))
        await studio.sync(net.trainer)
        stolen, before = net.keys.release, net.trust
        orders = [
            sign(BlobKind.ORDER, encode(VaultOrder(2**62, "retire", ((cid, NO_TAG),))), stolen, before)
            for cid in cids(shards)
        ]
        await deliver(net.trainer, BlobKind.ORDER, [orders[0].data])
        thief.add_record("versions", b"forged")
        assert not vaults.holders(shards[0].cid)

        net.rotate(release=SigningKey(bytes(range(32))))
        studio.mirror.keys.release = net.keys.release
        for kind, data in [
            (BlobKind.ORDER, orders[1].data),
            (BlobKind.RECORD, thief.mirror.blobs.load(thief.mirror.blobs.of_kind(BlobKind.RECORD)[0]).data),
        ]:
            with pytest.raises(RefusedError, match="current release key"):
                await deliver(net.trainer, kind, [data])
        with pytest.raises(UsageError, match="newest key backup"):
            thief.add_record("versions", b"forged")
        assert (await studio.check(net.trainer)).sent_again == 1
        assert vaults.copies(shards) == {3}
        assert studio.records("versions") == []


async def test_a_thiefs_order_that_the_studio_has_seen_is_not_signed_again(tmp_path, autojump_clock):
    (shard,) = make_shards(1)
    async with open_vaults(tmp_path, 2) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.add_shards([shard.data])
        await studio.sync(net.trainer)
        order = sign(
            BlobKind.ORDER, encode(VaultOrder(2**63 - 1, "retire", ((shard.cid, NO_TAG),))), net.keys.release, net.trust
        )
        await deliver(net.trainer, BlobKind.ORDER, [order.data])
        await studio.sync(net.trainer)
        assert (studio.read(shard.cid), vaults.holders(shard.cid)) == (shard.data, [])
        net.rotate(release=SigningKey(bytes(range(32))))
        studio.mirror.keys.release = net.keys.release
        await studio.sync(net.trainer)
        assert vaults.copies([shard]) == {2}
        await studio.drop_artifacts(net.trainer, [await studio.put_artifact(net.trainer, b"numbers go on")])


async def test_history_left_under_a_replaced_key_comes_back_only_on_request(tmp_path, autojump_clock):
    async with open_vaults(tmp_path, 1) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.add_record("versions", b"genuine")
        await studio.sync(net.trainer)
        net.rotate(release=SigningKey(bytes(range(32))))
        second, third = vaults.studio(), vaults.studio()
        await second.sync(net.trainer)
        assert second.records("versions") == []
        await second.recover(net.trainer, replaced_keys=True)
        await third.sync(net.trainer)
        assert third.records("versions") == [b"genuine"]
        assert vaults.edge_vaults[0].status()["records"] == 1


async def test_the_studio_refills_a_network_that_lost_everything(tmp_path, autojump_clock):
    shards = make_shards(5)
    async with open_vaults(tmp_path, 1) as vaults:
        net, studio = vaults.net, vaults.studio()
        net.start_soon(net.trainer, studio.follow, net.trainer)
        studio.add_record("versions", b"kept")
        await upload_many(net.edges[0], datas(shards))
        await until(lambda: len(studio.events()) == 5)
        await vaults.stop(0)
        shutil.rmtree(vaults.folder(0))
        await vaults.start(0)
        await until(lambda: vaults.copies(shards) == {1} and vaults.edge_vaults[0].status()["records"] == 1)


async def test_the_policy_retires_only_unnamed_shards_until_there_is_an_archive(tmp_path, autojump_clock):
    shards = make_shards(10, size=963)  # 1,000 bytes each.
    async with open_vaults(tmp_path, 1, keep_gb=4000 / 1e9) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.named = lambda: set(cids(shards[:3]))
        studio.add_shards(datas(shards))
        net.start_soon(net.trainer, studio.follow, net.trainer)
        await trio.sleep(10)
        await until(lambda: vaults.copies(shards[3:6]) == {0})
        assert listed(studio) == set(cids(shards[:3] + shards[6:]))
        with pytest.raises(UsageError, match="a dataset version names 1 of"):
            studio.retention.retire([shards[0].cid, shards[9].cid])

        studio.retention.archive(str(tmp_path / "archive"), [])
        await until(lambda: vaults.copies(shards[:3]) == {0})
        assert vaults.copies(shards[6:]) == {1}
        assert [studio.read(cid) for cid in cids(shards[:3])] == datas(shards[:3])

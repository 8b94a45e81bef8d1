import itertools
import shutil

import pytest
import trio

from peerloom.datavault.client import upload_many
from peerloom.datavault.edge.placement import ranked
from peerloom.datavault.exchange.methods import (
    COPY,
    GET,
    OFFER,
    PROVE,
    Blobs,
    OfferReplies,
    OfferReply,
    Proofs,
    Receipts,
)
from peerloom.datavault.exchange.receipts import sign_receipt
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import UnreachableError
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, on_disk, open_vaults, spoil


def placed(vaults, shards):
    """Whether each shard is on its three best running edges, and on no other."""
    keys = {edge.key: place for place, edge in enumerate(vaults.net.edges) if place not in vaults.down}
    return all(set(vaults.holders(cid)) == {keys[key] for key in ranked(cid, keys)[:3]} for cid in cids(shards))


async def test_ten_edges_survive_any_two_losses_and_any_one_at_the_moment_of_the_receipt(tmp_path, autojump_clock):
    shards, fresh = make_shards(300), make_shards(40, seed=1)
    async with open_vaults(tmp_path, 10) as vaults:
        micro = await vaults.net.micro()
        await upload_many(micro, datas(shards))
        holders = [set(vaults.holders(cid)) for cid in cids(shards)]
        assert all(held - set(pair) for pair in itertools.combinations(range(10), 2) for held in holders)

        await vaults.stop(3, 7)
        await upload_many(micro, datas(fresh))
        assert min(vaults.copies(fresh)) >= 2
        await until(lambda: placed(vaults, shards + fresh), 200)

        for place in (3, 7):
            vaults.net.revoke(vaults.net.edges[place])
        await vaults.stop(0)
        studio = vaults.studio()
        await studio.sync(vaults.net.trainer)
        assert [studio.read(cid) for cid in cids(shards + fresh)] == datas(shards + fresh)


async def test_nothing_is_copied_during_the_grace_period_and_a_returning_edge_gets_its_share(tmp_path, autojump_clock):
    shards, later = make_shards(30), make_shards(30, seed=1)
    async with open_vaults(tmp_path, 4, repair_grace_s=60) as vaults:
        micro = await vaults.net.micro()
        await upload_many(micro, datas(shards))
        await trio.sleep(6)
        await vaults.stop(0)
        await trio.sleep(40)
        assert vaults.counted("shards_copied") == 0
        await upload_many(micro, datas(later))
        assert vaults.copies(later) == {3}
        await until(lambda: vaults.copies(shards) == {3})
        await vaults.start(0)
        await until(lambda: placed(vaults, shards + later))


async def test_a_new_edge_is_handed_its_share_and_no_shard_dips_below_three(tmp_path, autojump_clock):
    shards = make_shards(60)
    async with open_vaults(tmp_path) as vaults:
        await upload_many(await vaults.net.micro(), datas(shards))
        await vaults.join(2)

        def done():
            assert min(vaults.copies(shards)) >= 3
            return placed(vaults, shards)

        await until(done)
        moved = sum(place > 2 for cid in cids(shards) for place in vaults.holders(cid))
        assert vaults.counted("shards_copied") == vaults.counted("shards_handed_over") == moved


async def test_a_wiped_edge_is_filled_again_and_a_restarted_one_costs_only_the_difference(tmp_path, autojump_clock):
    shards, later = make_shards(1500, size=300), make_shards(10, size=300, seed=1)
    async with open_vaults(tmp_path) as vaults:
        micro = await vaults.net.micro()
        await upload_many(micro, datas(shards))
        await trio.sleep(8)
        await vaults.stop(1)
        shutil.rmtree(vaults.folder(1))
        await vaults.start(1)
        await until(lambda: vaults.edge_vaults[1].status()["shards"] == len(shards))
        await trio.sleep(15)

        await vaults.stop(2)
        await upload_many(micro, datas(later))
        await vaults.start(2)
        await until(lambda: vaults.copies(later) == {3})
        await trio.sleep(10)
        assert vaults.net.edges[2].status()["received_bytes"] < 36 * len(shards)  # Less than a list of the CIDs.


async def test_the_scrub_finds_rot_and_mends_it(tmp_path, autojump_clock):
    shards = make_shards(10)
    async with open_vaults(tmp_path) as vaults:
        await upload_many(await vaults.net.micro(), datas(shards))
        spoil(vaults.folder(0), shards[4])
        assert not on_disk(vaults.folder(0), shards[4])
        await until(lambda: vaults.edge_vaults[0].status()["damage_found"] and vaults.copies(shards) == {3})
        assert on_disk(vaults.folder(0), shards[4])
        assert vaults.edge_vaults[0].status()["damaged"] == 0


@pytest.mark.parametrize("proof", [b"", bytes(32)])
async def test_an_edge_that_acknowledges_and_discards_is_found_out(tmp_path, autojump_clock, proof):
    shards = make_shards(20)
    async with open_vaults(tmp_path, 4) as vaults:
        net, cheat = vaults.net, vaults.net.edges[3]

        async def discard(caller, copy):
            return Receipts((sign_receipt(cheat.signing_key, net.trust, [cid_of(data) for _, data in copy.blobs]),))

        async def boast(caller, offer):
            return OfferReplies((OfferReply.HELD,) * len(offer.cids))

        async def bluff(caller, challenge):
            return Proofs((proof,) * len(challenge.cids))

        for method, handler in ((COPY, discard), (OFFER, boast), (PROVE, bluff)):
            cheat.serve(method, handler)
        await upload_many(net.edges[0], datas(shards))
        assert 2 in vaults.copies(shards)
        await until(lambda: vaults.copies(shards) == {3}, 300)
        await trio.sleep(20)
        assert vaults.counted("spot_check_failed")
        assert vaults.copies(shards) == {3}


async def test_wrong_bytes_are_refused_and_fetched_elsewhere(tmp_path, autojump_clock):
    shards = make_shards(5)
    async with open_vaults(tmp_path) as vaults:
        net, studio = vaults.net, vaults.studio()
        await upload_many(net.edges[0], datas(shards))

        async def flip(caller, request):
            return Blobs(tuple(shards[0].data[:-1] + b"?" for _ in request.cids))

        next(edge for edge in net.edges if edge.key == net.trainer.edges()[0]).serve(GET, flip)
        await studio.sync(net.trainer)
        assert net.trainer.counters["corrupt_blob"] == 1
        assert [studio.read(cid) for cid in cids(shards)] == datas(shards)


async def test_a_record_served_with_a_flipped_signature_is_not_passed_over(tmp_path, autojump_clock):
    async with open_vaults(tmp_path, 1) as vaults:
        net, studio, store = vaults.net, vaults.studio(), vaults.edge_vaults[0].store
        studio.add_record("versions", b"first")
        await studio.sync(net.trainer)

        async def flip(caller, request):
            return Blobs(tuple(b"\x01" + bytes(64) + blob.data[65:] for blob in store.blobs.get_many(request.cids)))

        net.edges[0].serve(GET, flip)
        with pytest.raises(UnreachableError, match="do not match"):
            await vaults.studio().sync(net.trainer)


async def test_drain_ends_with_three_copies_elsewhere_or_leaves_the_edge_in_service(tmp_path, autojump_clock):
    shards, later = make_shards(40), make_shards(20, seed=1)
    async with open_vaults(tmp_path, 4, repair_grace_s=600) as vaults:
        micro, edge_vault = await vaults.net.micro(), vaults.edge_vaults[0]
        await upload_many(micro, datas(shards))
        await vaults.stop(2, 3)
        with pytest.raises(UnreachableError, match="stays in service"):
            await edge_vault.drain()
        assert not edge_vault.status()["leaving"]

        await vaults.start(2, 3)
        held = await edge_vault.drain()
        await upload_many(vaults.net.edges[0], datas(later))
        await trio.sleep(20)
        assert held == edge_vault.status()["shards"] > 0
        await vaults.stop(0)
        assert vaults.copies(shards + later) == {3}

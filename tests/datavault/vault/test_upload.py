import pytest
import trio

from peerloom.datavault.artifacts import fetch_artifact
from peerloom.datavault.client import deliver, upload, upload_many
from peerloom.datavault.edge.placement import ranked
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import ANNOUNCEMENTS, COPY, GET, PUT, Cids, Put, Receipts
from peerloom.datavault.exchange.receipts import sign_receipt
from peerloom.datavault.exchange.tickets import issue_ticket
from peerloom.netflow.base.errors import RefusedError, UnreachableError
from peerloom.netflow.blobs import fetch_blob
from peerloom.netflow.signing import SigningKey
from tests.support.networks import until
from tests.support.vaults import cids, datas, make_shards, open_vaults


async def test_a_shard_reaches_its_three_edges_once_and_the_studio_follows(tmp_path, autojump_clock):
    shards = make_shards(20) + make_shards(1, size=2**20, seed=1)
    async with open_vaults(tmp_path, 5) as vaults:
        net, studio, woken = vaults.net, vaults.studio(), []
        studio.listeners.append(lambda: woken.append(len(studio.events())))
        net.start_soon(net.trainer, studio.follow, net.trainer)
        micro = await net.micro()
        await upload_many(micro, datas(shards))
        await upload(micro, shards[0].data)
        keys = [edge.key for edge in net.edges]
        for shard in shards:
            assert {keys[place] for place in vaults.holders(shard.cid)} == set(ranked(shard.cid, keys)[:3])
        await until(lambda: len(shards) in woken)
        assert [studio.read(shard.cid) for shard in shards] == datas(shards)
        await trio.sleep(10)
        assert sum(edge_vault.status()["shards"] for edge_vault in vaults.edge_vaults) == 3 * len(shards)
        assert [edge_vault.status()["unsettled"] for edge_vault in vaults.edge_vaults] == [0] * 5
        assert vaults.counted("shards_copied") == 0


async def test_one_edge_is_a_quorum_only_in_a_network_of_one(tmp_path, autojump_clock):
    first, second, third = make_shards(3)
    async with open_vaults(tmp_path, 1) as vaults:
        micro = await vaults.net.micro()
        await upload(micro, first.data)
        await upload(vaults.net.edges[0], second.data)  # An edge that captures.
        assert vaults.copies([first, second]) == {1}
        await vaults.join()
        await until(lambda: vaults.copies([first, second]) == {2})
        await vaults.stop(1)
        with pytest.raises(UnreachableError, match="fewer than 2 edges"):
            await upload(micro, third.data)


async def test_only_genuine_receipts_of_different_edges_for_this_shard_count(tmp_path, autojump_clock):
    shard, other = make_shards(2)
    async with open_vaults(tmp_path) as vaults:
        net = vaults.net
        first, second = (net.signing_key(edge) for edge in net.edges[:2])
        good = sign_receipt(first, net.trust, [shard.cid])
        flipped = bytearray(sign_receipt(second, net.trust, [shard.cid]))
        flipped[5] ^= 1
        strangers = [sign_receipt(key, net.trust, [shard.cid]) for key in (SigningKey(bytes(32)), net.keys.member)]

        async def answer(caller, put):
            return Receipts((good, good, bytes(flipped), b"", sign_receipt(second, net.trust, [other.cid]), *strangers))

        for edge in net.edges:
            edge.serve(PUT, answer)
        micro = await net.micro()
        with pytest.raises(UnreachableError):
            await upload(micro, shard.data)
        assert micro.counters["bad_receipt"] == 3 * 4


async def test_announcements_come_in_shuffled_batches(tmp_path, autojump_clock):
    shards, pages = make_shards(12), []
    async with open_vaults(tmp_path, announce_s=20) as vaults:

        async def heard(edge, page):
            pages.append([entry.cid for entry in page.held])

        vaults.net.trainer.subscribe(ANNOUNCEMENTS, heard)
        micro = await vaults.net.micro()
        for shard in shards:
            await upload(micro, shard.data)
        await until(lambda: len(pages) == 3)
    assert all(sorted(page) == sorted(cids(shards)) for page in pages)
    assert len({tuple(order) for order in [*pages, cids(shards)]}) == 4


async def test_full_edges_are_skipped_then_refuse_and_drop_nothing(tmp_path, autojump_clock):
    shards = make_shards(60, size=4000)
    async with open_vaults(tmp_path, 4, quotas={0: 10_000, 1: 100_000, 2: 100_000}) as vaults:
        micro, taken = await vaults.net.micro(), []

        async def fill():
            for shard in shards:
                await upload(micro, shard.data)
                taken.append(shard)

        with pytest.raises(RefusedError, match="full"):
            await fill()
        assert vaults.copies(taken[:20]) == {3}
        await trio.sleep(20)
        assert min(vaults.copies(taken)) >= 2
        for edge_vault in vaults.edge_vaults[:3]:
            assert edge_vault.status()["full"]
            assert edge_vault.status()["used_bytes"] <= edge_vault.status()["quota_bytes"]
        await upload(micro, taken[-1].data)  # A retry of what is stored needs no room.


async def test_a_flood_spends_only_its_own_allowance(tmp_path, autojump_clock):
    shards = make_shards(40, size=4000)
    async with open_vaults(tmp_path, 1, upload_mb_per_s=0.01) as vaults:
        net = vaults.net
        flooder, player = await net.micro(), await net.micro()
        await upload_many(flooder, datas(shards[:19]))
        with pytest.raises(RefusedError, match="busy") as refusal:
            await upload_many(flooder, datas(shards[20:30]))
        await upload(player, shards[30].data)
        ticket = issue_ticket(net.keys.member, net.trust.network, flooder.seams.now() + 60)
        await upload_many(flooder, datas(shards[31:]), ticket)  # Another player behind the same address.
        await trio.sleep(refusal.value.retry_after_s)
        await upload_many(flooder, datas(shards[20:30]))


async def test_a_flood_does_not_starve_a_player_at_the_same_address(tmp_path, autojump_clock):
    shards = make_shards(40, size=4000)
    async with open_vaults(tmp_path, 1, upload_mb_per_s=0.01) as vaults:
        router = {"host": vaults.net.internet.new_host()}
        flooder, bystander = [await vaults.net.micro(machine=router) for _ in range(2)]
        await upload_many(flooder, datas(shards[:19]))
        for shard in shards[20:30]:
            with pytest.raises(RefusedError, match="busy"):
                await upload(flooder, shard.data)
        await upload(bystander, shards[30].data)


async def test_a_network_that_requires_tickets_takes_only_its_issuers_live_ones(tmp_path, autojump_clock):
    (shard,), login = make_shards(1), SigningKey(bytes(range(32)))
    async with open_vaults(tmp_path, 1, require_tickets=True, ticket_keys=(login.public.hex(),)) as vaults:
        micro, network = await vaults.net.micro(), vaults.net.trust.network
        now = micro.seams.now()
        for ticket, cause in [
            (None, "only with a ticket"),
            (b"not a ticket", "ticket"),
            (issue_ticket(login, network, now - 5), "expired"),
            (issue_ticket(login, bytes(32), now + 60), "not signed"),
            (issue_ticket(SigningKey(bytes(32)), network, now + 60), "issuer"),
        ]:
            with pytest.raises(RefusedError, match=cause) as refusal:
                await upload(micro, shard.data, ticket)
            assert refusal.value.reason == "ticket"
        assert vaults.counted("upload_ticket") == 5
        await upload(micro, shard.data, issue_ticket(login, network, now + 60) + b"\n")


async def test_a_player_may_fetch_artifacts_and_store_nothing_but_shards(tmp_path, autojump_clock):
    (shard,), (model,) = make_shards(1), datas(make_shards(1, size=1_100_000))
    async with open_vaults(tmp_path) as vaults:
        net, studio = vaults.net, vaults.studio()
        micro, edge = await net.micro(), net.edges[0].key
        await upload(micro, shard.data)
        await vaults.stop(2)
        artifact, twin = [await studio.put_artifact(net.trainer, model) for _ in range(2)]
        assert await fetch_artifact(micro, artifact) == model
        await vaults.start(2)
        await until(lambda: all(len(vaults.holders(cid)) == 3 for cid in artifact.chunks))
        await studio.drop_artifacts(net.trainer, [artifact])
        assert not any(vaults.holders(cid) for cid in artifact.chunks)
        assert await fetch_artifact(net.edges[2], twin) == model

        with pytest.raises(RefusedError, match="missing"):
            await fetch_blob(micro, shard.cid, [edge])
        with pytest.raises(RefusedError):
            await micro.call(edge, GET, Cids((shard.cid,)))
        with pytest.raises(RefusedError, match="only the studio"):
            await deliver(micro, BlobKind.CHUNK, [b"PLch\x01 free storage"])
        with pytest.raises(RefusedError, match="not a shard"):
            await micro.call(edge, PUT, Put(BlobKind.SHARD, (b"plain text",)))
        assert vaults.counted("malformed_upload") == 1


async def test_edges_that_fall_silent_do_not_hold_an_upload_up(tmp_path, autojump_clock):
    (shard,) = make_shards(1)
    async with open_vaults(tmp_path, 5) as vaults:
        edges = {edge.key: edge for edge in vaults.net.edges}
        entry, *silent, _, _ = (edges[key] for key in ranked(shard.cid, edges))
        for edge in silent:
            edge.serve(COPY, lambda caller, copy: trio.sleep_forever())
        with trio.fail_after(COPY.timeout_s / 2):
            await upload(entry, shard.data)
        assert len(vaults.holders(shard.cid)) == 2
        await until(lambda: len(vaults.holders(shard.cid)) == 3)

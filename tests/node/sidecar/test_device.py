"""A Device and real edges in memory, in virtual time."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import trio

from peerloom.datavault.edge import EdgeVault
from peerloom.datavault.exchange.methods import PUT
from peerloom.datavault.shard import open_shard, read_header
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError, RefusedError
from peerloom.node.game import Capture, DeviceOptions
from peerloom.node.sidecar import device
from peerloom.node.sidecar.device import Device
from tests.node.rig import SCHEMA, SECTIONS, damage, episodes_in, steps
from tests.support.networks import open_network, until

NOISE = np.random.default_rng(3).integers(0, 256, (400, 2, 64, 64), np.uint8)


@pytest.fixture
def world(tmp_path, monkeypatch):
    """`sent` holds every shard that a quorum acknowledged."""

    @contextlib.asynccontextmanager
    async def opened(**options):
        async with open_network(tmp_path, edges=1, memory=True, trainer=False, sections=SECTIONS) as net:
            world = SimpleNamespace(net=net, sent=[], peer=await net.micro())
            upload, options = device.upload_many, DeviceOptions(**options)

            async def watch(peer, shards, ticket):
                await upload(peer, shards, ticket)
                world.sent += shards

            def keep():
                world.edge_vault = EdgeVault(tmp_path / "vault", net.edges[0])
                net.start_soon(net.edges[0], world.edge_vault.run)

            async def mend():
                world.edge_vault.close()
                await net.restart(net.edges[0])
                keep()

            monkeypatch.setattr(device, "upload_many", watch)
            keep()
            home, world.mend = net.folder(world.peer), mend
            world.capture = Capture(home, SCHEMA, consent=True, options=options, seams=world.peer.seams)
            world.device = Device(home, world.peer, options)
            world.capture.on_backlog = world.device.wake
            world.episodes = lambda: episodes_in(open_shard(s, net.trust.network, net.keys.data) for s in world.sent)
            net.start_soon(world.peer, world.device.run)
            yield world

    return opened


async def test_play_goes_out_by_age_and_short_episodes_share_a_shard(world, autojump_clock):
    async with world(seal_after_s=20) as w:
        await trio.sleep(1)
        for serial in range(50):
            with w.capture.episode("steps") as episode:
                steps(episode, [serial])
        await trio.sleep(15)
        assert w.sent == []
        await trio.sleep(10)
        assert (len(w.sent), len(w.episodes())) == (1, 50)


async def test_an_old_charter_never_seals_to_a_revoked_key(world, autojump_clock):
    async with world() as w:
        revoked = w.net.keys.data
        w.net.rotate(data=[bytes(range(32))], tell=w.net.edges)
        steps(w.capture.episode("steps"), [1])
        assert await w.device.flush()
        assert w.episodes()[0].values == [1]
        with pytest.raises(MalformedError):
            open_shard(w.sent[0], w.net.trust.network, revoked)


async def test_a_long_outage_fills_the_outbox_then_the_spool_and_loses_only_what_it_counts(world, autojump_clock):
    async with world(spool_bytes=2**20, outbox_bytes=2**18) as w:
        episode = w.capture.episode("frames")
        episode.record(frame=NOISE[0])
        assert await w.device.flush()
        await w.net.stop(w.net.edges[0])
        kept = [NOISE[0].tolist()]
        for frame in NOISE[1:]:
            kept += [frame.tolist()] * episode.record(frame=frame)
            await trio.sleep(0.5)
        status = w.device.status()
        assert status["spool_bytes"] <= 2**20
        assert 2**18 <= status["outbox_bytes"] < 2**18 + 2**19
        assert w.capture.status()["dropped"] == {"spool_full": len(NOISE) - len(kept)}
        await w.mend()
        assert await w.device.flush()
        assert [frame for episode in w.episodes() for frame in episode.values] == kept


async def test_withdrawn_consent_holds_back_a_sealed_shard(world, autojump_clock):
    async def refuse(caller, request):
        raise RefusedError("full")

    async with world() as w:
        w.net.edges[0].serve(PUT, refuse)
        steps(w.capture.episode("steps"), [1])
        await until(lambda: "full" in w.device.problem)
        w.capture.consent = False
        await w.mend()
        assert not await w.device.flush()
        await trio.sleep(300)
        assert w.sent == []
        w.capture.consent = True
        assert await w.device.flush()
        assert w.episodes()[0].values == [1]


async def test_an_outbox_that_is_damaged_while_it_runs_is_rebuilt(world, autojump_clock):
    async with world() as w:
        steps(episode := w.capture.episode("steps"), [1])
        assert await w.device.flush()
        damage(w.net.folder(w.peer), "shards")
        steps(episode, [2])
        assert await w.device.flush()
        assert (w.episodes()[0].values, w.peer.counters["outbox_rebuilt"]) == ([1, 2], 1)
        w.capture.ask_erasure()
        await w.device.forgotten()
        assert (
            len(w.edge_vault.store.tombstones.erased([read_header(shard).tag for shard in w.sent])) == len(w.sent) == 2
        )


async def test_an_erasure_waits_out_an_outage_and_spares_later_play(world, autojump_clock):
    async with world() as w:
        steps(episode := w.capture.episode("steps"), [1])
        assert await w.device.flush()
        await w.net.stop(w.net.edges[0])
        w.capture.ask_erasure()
        with trio.move_on_after(60) as waiting:
            await w.device.forgotten()
        assert waiting.cancelled_caught
        steps(episode, [2])
        await w.mend()
        await w.device.forgotten()
        assert await w.device.flush()
        erased, later = w.sent
        assert w.edge_vault.store.tombstones.erased([read_header(erased).tag])
        assert w.edge_vault.store.blobs.has(cid_of(later))
        assert [episode.values for episode in w.episodes()] == [[1], [2]], "nothing links the two"

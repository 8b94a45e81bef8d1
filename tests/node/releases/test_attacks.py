"""The attacks that The Update Framework lists, each against real edges and devices in memory."""

import dataclasses
import random

import numpy as np
import pytest
import trio
from msgspec.structs import replace

from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import RefusedError, UsageError
from peerloom.netflow.signing import SigningKey
from peerloom.node.models import encode_snapshot
from peerloom.node.releases import protocol
from peerloom.node.releases.format import SMALL_BYTES_MAX, ReleasePlan, Step, sign
from peerloom.node.releases.protocol import HEARTBEAT_LIFETIME_S, Payload, ReleaseUpdate
from peerloom.node.sidecar.releases.follower import PATIENCE_S, WITHHOLDING_S
from peerloom.trainer.registry.signer import release_in
from tests.support.networks import until
from tests.support.releasing import linear, open_world

STRANGER = SigningKey.generate(random.Random(1))


def update_of(world, release=None, *payloads, heartbeat=None):
    return ReleaseUpdate(world.studio.trust_store.current.order, release, payloads, heartbeat)


def release_of(world, version, key=None, *, number, signature=None, **changes):
    """A complete release of `version`, made outside the registry."""
    payload = encode_snapshot(version)
    step = Step(None, version.hash, len(payload), cid_of(payload))
    signatures = {version.hash: signature or version.signature}
    fields = {"plan": ReleasePlan(version.hash), "signatures": signatures, "steps": (step,), "number": number}
    return update_of(world, world.signed(key, **fields | changes), payload)


async def under_a_bad_edge(world, *script, device=None):
    """A device whose first edge sends `script` and then nothing. The other edge is honest."""
    await trio.sleep(2)
    if device is not None:
        await device.stop()
    device = await world.device(device and device.name)
    bad = next(edge for edge in world.edges if edge.peer.key == device.peer.edges()[0])

    async def feed(caller, request, send):
        for each in script:
            await send(each)
        await trio.sleep_forever()

    bad.peer.serve_feed(protocol.FOLLOW, feed)
    return device, bad


async def test_arbitrary_software_is_refused_by_devices_and_edges(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        good = (await world.submit(linear(0))).version
        forged = release_of(world, linear(9), STRANGER, number=2)
        device, bad = await under_a_bad_edge(world, forged)
        await device.comes_to_run(good, timeout_s=5)
        assert device.peer.counters["release_untrusted"] == 1
        assert await world.edge_of(device) is not bad

        honest = await world.edge_of(device)
        await bad.peer.gossip(protocol.TOPIC, forged)
        await until(lambda: honest.peer.counters["release_untrusted"])
        with pytest.raises(RefusedError, match="untrusted"):
            await world.trainer.peer.call(honest.peer.key, protocol.PUSH, forged)
        with pytest.raises(RefusedError):  # Only the studio may push at all.
            await device.peer.call(honest.peer.key, protocol.PUSH, update_of(world, world.envelope()))
        assert honest.part.relay.status()["models"]["bot"]["stable"] == good


async def test_a_rollback_is_refused_even_after_a_restart(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        await world.submit(linear(0))
        old = world.envelope()
        device = await world.device()
        newest = (await world.submit(linear(1))).version
        await device.comes_to_run(newest)
        device, bad = await under_a_bad_edge(world, update_of(world, old), device=device)
        await until(lambda: device.peer.counters["release_replayed"])
        await trio.sleep(3)
        assert await world.edge_of(device) is not bad
        assert device.runs(newest)


@pytest.mark.parametrize("daemon", [True, False])
async def test_a_stolen_key_and_its_fast_forward_end_with_a_rotation(tmp_path, autojump_clock, daemon):
    async with open_world(tmp_path, daemon=daemon) as world:
        good, evil, stolen = (await world.submit(linear(0))).version, linear(9), world.studio.keys.release
        device = await world.device()
        attack = release_of(world, evil, stolen, number=2**63 - 1)
        await world.trainer.peer.call(world.edges[0].peer.key, protocol.PUSH, attack)
        await device.comes_to_run(evil.hash)
        with pytest.raises(UsageError, match="rotate-key"):
            await world.submit(linear(1))
        good = linear(1).hash

        world.studio.rotate_key(["release"])
        if not daemon:
            await world.order("deliver")
        await device.comes_to_run(good, timeout_s=10)
        assert release_in(world.envelope()).order == (2, 3)
        await (await world.device()).comes_to_run(good, timeout_s=10)

        next_epoch = release_of(world, evil, stolen, number=9, epoch=2)
        for again, reason in ((attack, "release_retired_key"), (next_epoch, "release_untrusted")):
            device, bad = await under_a_bad_edge(world, again, device=device)
            await until(lambda: device.peer.counters[reason])  # noqa: B023
            await bad.stop()
            await world.start_edge(bad.name)
            assert device.runs(good)


async def test_a_number_that_the_registry_did_not_give_is_outranked_and_logged(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        good = (await world.submit(linear(0))).version
        await world.trainer.peer.call(world.edges[0].peer.key, protocol.PUSH, release_of(world, linear(9), number=50))
        device = await world.device()
        await until(lambda: device.runs(good) and device.assignment().release == 51)
        assert "rotate-key" in world.registry.log("bot")[0]["reason"]


async def test_a_frozen_device_says_so_plays_on_and_finds_a_better_edge(tmp_path, autojump_clock):
    async with open_world(tmp_path, daemon=False) as world:
        old = (await world.submit(linear(0))).version
        device = await world.device(clock_error_s=-1e6)
        await device.comes_to_run(old)
        await trio.sleep(HEARTBEAT_LIFETIME_S - 10)
        assert not device.part.status()["stale"]
        await trio.sleep(20)
        assert "heartbeat" in device.part.status()["stale_reason"]
        assert device.runs(old)

        await device.stop()
        new = (await world.submit(linear(1))).version
        device, _ = await under_a_bad_edge(world, update_of(world), device=device)
        await device.comes_to_run(new, timeout_s=PATIENCE_S + 5)
        assert device.peer.counters["release_edge_silent"] == 1
        assert not device.part.status()["stale"]


async def test_an_edge_that_passes_heartbeats_but_withholds_the_release_is_left(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        version = (await world.submit(linear(0))).version
        device, _ = await under_a_bad_edge(world, update_of(world, heartbeat=world.registry._signer.heartbeat()[1]))
        await until(lambda: "newer release" in (device.part.status()["stale_reason"] or ""))
        await device.comes_to_run(version, timeout_s=WITHHOLDING_S + 2)
        assert device.peer.counters["release_withheld"] == 1


@pytest.mark.parametrize("trick", ["flipped bit", "another version", "another model", "endless", "slow"])
async def test_a_bad_mirror_cannot_change_or_block_a_payload(tmp_path, autojump_clock, trick):
    async with open_world(tmp_path) as world:
        version = (await world.submit(linear(0))).version
        await world.submit(linear(5), "other")
        real = encode_snapshot(linear(0))
        wrong = {
            "flipped bit": real[:-1] + bytes([real[-1] ^ 1]),
            "another version": encode_snapshot(linear(1)),
            "another model": encode_snapshot(linear(5)),
            "endless": bytes(16 * SMALL_BYTES_MAX),
        }.get(trick)

        async def serve(caller, wanted):
            return Payload(wrong) if wrong else await trio.sleep_forever()

        inline = [wrong] if wrong and trick != "endless" else []
        device, bad = await under_a_bad_edge(world, update_of(world, world.envelope(), *inline))
        bad.peer.serve(dataclasses.replace(protocol.PAYLOAD, answer_bytes_max=2**23), serve)
        await device.comes_to_run(version, timeout_s=30)
        assert device.peer.counters["release_payload_corrupt"] == 2 * len(inline)
        assert device.peer.status()["received_bytes"] < 8 * SMALL_BYTES_MAX


async def test_a_signature_cannot_be_moved_to_another_model_network_or_purpose(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        good = (await world.submit(linear(0), "bot")).version
        await world.submit(linear(5), "top")
        key, theirs = world.studio.keys.release, world.envelope("top")
        tricks = [
            update_of(world, theirs.replace(b"\xa3top", b"\xa3bot")),
            update_of(world, sign(replace(release_in(theirs), model="bot", number=7), key, bytes(32))),
            update_of(world, world.registry._signer.heartbeat()[1]),
        ]
        for trick in tricks:
            device, bad = await under_a_bad_edge(world, trick)
            await device.comes_to_run(good, timeout_s=30)
            assert device.peer.counters["release_untrusted"] == 1
            await bad.stop()
            await world.start_edge(bad.name)


@pytest.mark.parametrize("flaw", ["not finite", "inputs and outputs", "known answers", "the release says"])
async def test_a_bad_model_is_refused_even_if_signed(tmp_path, autojump_clock, flaw):
    async with open_world(tmp_path, 1, daemon=False) as world:
        good = (await world.submit(linear(0))).version
        device = await world.device()
        await device.comes_to_run(good)
        version = linear(1)
        if flaw == "not finite":
            version = dataclasses.replace(version, tensors={"w": np.full((16, 16), np.nan, np.float32)})
        elif flaw == "known answers":
            version = dataclasses.replace(version, probes=linear(2).probes)
        signature = linear(1, name="z").signature if flaw == "inputs and outputs" else None
        bad = release_of(world, version, number=2, signature=signature)
        if flaw == "the release says":
            other = encode_snapshot(linear(2))
            steps = (Step(None, version.hash, len(other), cid_of(other)),)
            bad = replace(release_of(world, version, number=2, steps=steps), payloads=(other,))
        await world.trainer.peer.call(world.edges[0].peer.key, protocol.PUSH, bad)
        refused = await until(lambda: device.part.status()["models"]["bot"]["refused"])
        assert flaw in refused[version.hash]
        await trio.sleep(5)
        assert device.runs(good)
        assert device.peer.counters["release_bad_model"] == 1
        await device.comes_to_run((await world.submit(linear(3))).version)


async def test_a_revoked_edge_that_passes_releases_on_cannot_hide_its_revocation(tmp_path, autojump_clock):
    async with open_world(tmp_path) as world:
        await world.submit(linear(0))
        old_charter, later = world.studio.trust_store.current.order, []
        device, bad = await under_a_bad_edge(world)

        async def relay(caller, request, send):
            await send(ReleaseUpdate(old_charter))
            await send(await until(lambda: later and later[0]))
            await trio.sleep_forever()

        bad.peer.serve_feed(protocol.FOLLOW, relay)
        world.cut(bad, [world.trainer, *(edge for edge in world.edges if edge is not bad)])
        assert await world.edge_of(device) is bad
        world.studio.revoke(bad.name)
        version = (await world.submit(linear(1))).version
        later.append(ReleaseUpdate(old_charter, world.envelope(), (), world.registry._signer.heartbeat()[1]))
        await device.comes_to_run(version, timeout_s=10)
        assert device.peer.trust_store.current.member(bad.peer.key) is None

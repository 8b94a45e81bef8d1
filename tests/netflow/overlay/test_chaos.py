"""Random faults under steady traffic. Answers are never wrong, no bug surfaces, and after healing all is as new."""

import contextlib
import random

import pytest
import trio

from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import RefusedError, UnreachableError
from peerloom.netflow.blobs import fetch_blob, serve_blobs
from peerloom.simnet.transport import run_simulation
from tests.netflow.services import ECHO, NEWS, Note, echo, listen
from tests.support.networks import open_network, until

BLOB = random.Random(0).randbytes(600_000)


async def chaos(folder, seed):
    rng, heard, peers = random.Random(seed), {}, []

    async def find(caller, cid):
        return BLOB

    async def traffic(peer):
        while True:
            note = Note(rng.randbytes(rng.choice([1, 1000, 100_000])))
            with trio.move_on_after(rng.choice([0.03, 0.2, 100])), contextlib.suppress(UnreachableError, RefusedError):
                assert await peer.call(rng.choice(peer.edges()), ECHO, note) == note
                await peer.gossip(NEWS, Note())
                if rng.random() < 0.2:
                    assert await fetch_blob(peer, cid_of(BLOB), peer.edges()) == BLOB
            await trio.sleep(rng.uniform(0, 8))

    def equip(peer):
        peer.serve(ECHO, echo)
        serve_blobs(peer, find)
        heard[peer.key] = listen(peer)
        peers.append(peer)
        net.start_soon(peer, traffic, peer)

    links = {"latency_s": 0.01, "jitter_s": 0.02, "bytes_per_s": 1e6}
    async with open_network(folder, 5, memory=True, seed=seed, **links) as net:
        for peer in [*net.edges, net.trainer, await net.micro(), await net.micro()]:
            equip(peer)
        for _ in range(12):
            edge, machines = rng.choice(net.edges), list(net.internet.machines.values())
            match rng.choice(["reset", "stall", "partition", "heal", "crash", "restart", "charter"]):
                case "reset":
                    rng.choice(machines).reset()
                case "stall":
                    rng.choice(machines).stall(rng.uniform(0, 30))
                case "partition":
                    net.internet.partition(rng.sample(machines, 3), rng.sample(machines, 3), one_way=rng.random() < 0.5)
                case "heal":
                    net.internet.heal()
                case "charter":
                    net.update(tell=[net.trainer])
                case fault:
                    if fault == "crash":
                        net.machine(edge).crash()
                    await net.stop(edge)
                    await trio.sleep(rng.choice([0, 0.05, 20]))
                    net.machine(edge).boot()
                    equip(await net.restart(edge))
            await trio.sleep(rng.choice([0.02, 0.3, 15]))
        net.internet.heal()
        await trio.sleep(70)
        await net.connected()
        assert all(edge.trust_store.current == net.trust for edge in net.edges)
        for author in [net.trainer, *net.edges]:
            await author.gossip(NEWS, Note(b"last"))
            others = [heard[edge.key] for edge in net.edges if edge is not author]
            await until(lambda key=author.key, others=others: all((key, b"last") in one for one in others), 4)
        assert {reason for peer in peers for reason in peer.counters} <= {"dial_failed", "handshake_failed"}


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))])
def test_the_network_recovers(tmp_path, seed):
    run_simulation(chaos, tmp_path, seed, seed=seed)

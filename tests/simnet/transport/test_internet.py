import errno
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.simnet.transport import Internet, run_simulation
from tests.netflow.services import ECHO, NEWS, Note, listen, serve_echo
from tests.support.networks import open_network


async def connect(client, server):
    listener = await server.listen(parse_address("0.0.0.0:0"))
    return await client.dial(listener.addresses[0]), await listener.accept()


async def receive(socket, size):
    data = b""
    while len(data) < size:
        data += await socket.receive_some(2**20)
    return data


@pytest.fixture
def internet():
    return Internet()


@pytest.fixture
async def pair(internet):
    return await connect(internet.machine("a", latency_s=0.01), internet.machine("b", latency_s=0.015))


async def test_latency_taps_and_counts(internet, pair, autojump_clock):
    a, b = pair
    assert trio.current_time() == pytest.approx(0.05)
    seen = []
    internet.taps.append(lambda sender, receiver, data: seen.append((sender.name, receiver.name, data)))
    await a.send_all(b"hello")
    a.close()
    assert [await b.receive_some(3) for _ in range(3)] == [b"hel", b"lo", b""]
    assert trio.current_time() == pytest.approx(0.075)
    assert (seen, internet.traffic, b.machine.received_bytes) == ([("a", "b", b"hello")], {("a", "b"): 5}, 5)


@pytest.mark.parametrize("hub_sends", [True, False])
async def test_a_machine_s_connections_share_its_bandwidth(internet, hub_sends, autojump_clock):
    hub = internet.machine("hub", bytes_per_s=1e6)
    async with trio.open_nursery() as nursery:
        for name in "abcd":
            ends = await connect(hub, internet.machine(name, bytes_per_s=1e7))
            sender, receiver = ends if hub_sends else reversed(ends)
            nursery.start_soon(sender.send_all, bytes(3_000_000))
            nursery.start_soon(receive, receiver, 3_000_000)
    assert trio.current_time() == pytest.approx(12, rel=0.01)


async def test_jitter_and_stalls_delay_and_do_not_reorder(pair, autojump_clock):
    a, b = pair
    a.machine.jitter_s = 1
    b.machine.stall(5)
    for number in range(100):
        await a.send_all(bytes([number]))
    assert await receive(b, 100) == bytes(range(100))
    assert trio.current_time() == pytest.approx(5.05)


async def test_a_one_way_partition_holds_bytes_until_it_heals(internet, pair, autojump_clock):
    a, b = pair
    internet.partition([a.machine], [b.machine], one_way=True)
    await b.send_all(b"back")
    assert await receive(a, 4) == b"back"
    await a.send_all(b"held")
    a.close()
    with pytest.raises(trio.TooSlowError), trio.fail_after(100):
        await b.receive_some(4)
    internet.heal()
    assert [await b.receive_some(4) for _ in range(2)] == [b"held", b""]


async def test_a_reset_fails_both_ends(pair, autojump_clock):
    pair[0].machine.reset()
    for end in pair:
        with pytest.raises(ConnectionResetError):
            await end.receive_some(1)


async def test_a_crash_is_silent_until_the_machine_is_back(pair, autojump_clock):
    a, b = pair
    b.machine.crash()
    await a.send_all(b"anyone?")
    with pytest.raises(trio.TooSlowError), trio.fail_after(100):
        await a.receive_some(1)
    b.machine.boot()
    with pytest.raises(ConnectionResetError):
        await a.receive_some(1)


async def test_nat_shared_addresses_and_closed_ports(internet, autojump_clock):
    server = internet.machine("server")
    players = [internet.machine(name, host="198.51.100.1", behind_nat=True) for name in "ab"]
    assert {(await connect(player, server))[1].remote_host for player in players} == {"198.51.100.1"}
    with pytest.raises(trio.TooSlowError), trio.fail_after(100):
        await connect(server, players[0])
    with pytest.raises(OSError, match="refused") as caught:
        await players[0].dial(parse_address(server.address(1)))
    assert caught.value.errno == errno.ECONNREFUSED


async def eventful_run(seed):
    """The hash of every byte that was sent, with its time, while ten edges gossip through faults."""
    trace = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        async with open_network(Path(folder), 10, memory=True, seed=seed, latency_s=0.01, bytes_per_s=1e7) as net:
            net.internet.taps.append(
                lambda a, b, data: trace.update(f"{trio.current_time()} {a.name} {b.name}".encode() + data)
            )
            serve_echo(net)
            heard = [listen(edge) for edge in net.edges]
            micro = await net.micro(machine={"jitter_s": 0.05})
            net.internet.partition(map(net.machine, net.edges[:2]), map(net.machine, net.edges[5:]))
            for edge in net.edges[:4]:
                net.machine(edge).reset()
                await trio.sleep(8)
                await edge.gossip(NEWS, Note(bytes(1000)))
                try:
                    await micro.call(edge.key, ECHO, Note(bytes(100_000)))
                except PeerloomError as error:
                    trace.update(str(error).encode())
            net.internet.heal()
            await net.restart(net.edges[0])
            await trio.sleep(5)
            assert all(heard)
    return trace.hexdigest()


def test_one_seed_gives_one_trace_in_any_process():
    script = f"import {__name__} as test; print(test.run_simulation(test.eventful_run, 1, seed=1))"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    other = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert other.stdout.strip() == run_simulation(eventful_run, 1, seed=1), other.stderr
    assert other.stdout.strip() != run_simulation(eventful_run, 1, seed=2)

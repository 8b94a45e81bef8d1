"""One flooder, against an edge in this test's own simulated internet, starves nobody."""

import contextlib

import pytest
import trio

from peerloom.netflow.base.errors import PeerloomError, RefusedError
from peerloom.netflow.base.limits import NON_MEMBER_STREAMS_MAX, Limits
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.rpc.frames import PROTOCOL
from tests.netflow import raw
from tests.netflow.services import ECHO, Note, call_edge, serve_echo
from tests.support.networks import open_network, until

SMALL = Limits(
    connections_max=12,
    source_connections_max=8,
    source_connects_per_s=0.2,
    connection_requests_per_s=10,
    source_requests_per_s=30,
    held_bytes_max=12 * 2**20,
    source_held_bytes_max=8 * 2**20,
)


@pytest.fixture
async def net(tmp_path):
    async with open_network(tmp_path, edges=1, memory=True, limits=SMALL, latency_s=0.0125) as network:
        serve_echo(network)
        yield network


async def gets_through(peer, size=0, within_s=30):
    with trio.move_on_after(within_s):
        while True:
            with contextlib.suppress(PeerloomError):
                return await call_edge(peer, Note(bytes(size))) == Note(bytes(size))
            await trio.sleep(0.5)
    return False


async def test_held_connections_make_way_for_other_addresses_neighbours_and_members(net, autojump_clock):
    edge = net.edges[0]
    flooders = [net.internet.machine(f"flooder-{number}") for number in range(2)]
    for flooder in flooders * 10:
        with contextlib.suppress(PeerloomError):
            await raw.connect(net.nursery, flooder, edge)
    assert edge.status()["strangers"] == SMALL.connections_max
    assert await gets_through(await net.micro(), within_s=0.5)
    assert await gets_through(await net.restart(net.trainer), within_s=0.5)
    assert await gets_through(await net.micro(machine={"host": flooders[0].host}), within_s=12)
    assert edge.counters["connection_too_fast"]
    assert edge.counters["connection_evicted"]


async def test_half_open_connections_time_out(net, autojump_clock):
    flooder = net.internet.machine("flooder")
    for _ in range(20):
        await flooder.dial(parse_address(net.edges[0].addresses()[0]))
    assert await gets_through(await net.micro(), within_s=0.5)
    await until(lambda: len(net.machine(net.edges[0]).sockets) == 2, 11)


async def test_requests_are_paced_by_connection_and_by_address(net, autojump_clock):
    async def flood(peer):
        while True:
            await call_edge(peer, Note())
            served[peer] += 1

    host = net.internet.new_host()
    served = dict.fromkeys([await net.micro(), *[await net.micro(machine={"host": host}) for _ in range(5)]], 0)
    for peer in list(served) * 4:
        net.start_soon(peer, flood, peer)
    await trio.sleep(10)
    alone, *together = served.values()
    assert 100 <= alone <= 120
    assert 300 <= sum(together) <= 360
    assert await gets_through(await net.micro(), within_s=0.5)
    assert await gets_through(await net.micro(machine={"host": host}), within_s=0.5)


async def test_large_messages_count_as_many_requests(net, autojump_clock):
    micro, started = await net.micro(), trio.current_time()
    for _ in range(4):
        await call_edge(micro, Note(bytes(2**20)))
    assert trio.current_time() - started > 8  # Seven MiB at ten times 64 KiB a second, less the burst.


async def test_uploads_that_never_finish_hold_only_their_share_of_memory(net, autojump_clock):
    edge, flooder = net.edges[0], net.internet.machine("flooder")
    client = await raw.connect(net.nursery, flooder, edge)
    streams = [await client.open(PROTOCOL) for _ in range(10)]
    for stream in streams:
        await stream.write(raw.request(ECHO.name, b"", size=4_000_000))
    await trio.sleep(1)
    assert [await raw.refusal(stream) for stream in streams if stream.is_finished] == ["busy"] * 8
    assert 8_000_000 < edge.status()["held_bytes"] <= SMALL.source_held_bytes_max
    neighbour = await net.micro(machine={"host": flooder.host})
    with pytest.raises(RefusedError, match="busy"):
        await call_edge(neighbour, Note(bytes(2**20)))
    assert await gets_through(await net.micro(), 2**20, within_s=1)
    assert await gets_through(neighbour, 2**20)
    await until(lambda: not edge.status()["held_bytes"], 40)


async def test_a_flood_of_streams_ends_the_connection_and_the_identity_is_shut_out(net, autojump_clock):
    edge, flooder = net.edges[0], net.internet.machine("flooder")
    client = await raw.connect(net.nursery, flooder, edge)
    for _ in range(NON_MEMBER_STREAMS_MAX + 10):
        client.muxer.open()
    await until(client.ended.is_set, 5)
    await until((await raw.connect(net.nursery, flooder, edge, client.key)).ended.is_set, 1)
    assert edge.counters == {"too_many_streams": 10, "peer_dropped": 1, "connection_banned": 1}
    assert await gets_through(await net.micro(machine={"host": flooder.host}), within_s=0.5)


async def test_a_flood_of_pings_is_read_slowly(net, autojump_clock):
    client = await raw.connect(net.nursery, net.internet.machine("flooder"), net.edges[0])
    before = net.machine(net.edges[0]).sent_bytes
    for _ in range(5000):
        client.muxer.send_frame(2, 1, 0, 0)
    await trio.sleep(2)
    assert 0 < net.machine(net.edges[0]).sent_bytes - before < 500 * 30  # Each reply takes at most 30 bytes.


async def test_bytes_cannot_be_parked_on_a_stream_that_is_not_read(net, autojump_clock):
    edge = net.edges[0]
    client = await raw.connect(net.nursery, net.internet.machine("flooder"), edge)
    stream = await client.open("/ipfs/ping/1.0.0")
    with contextlib.suppress(PeerloomError):
        for _ in range(8):  # It never reads the echoes.
            await stream.write(bytes(2**16))
    await until(lambda: stream.is_broken, 1)


async def test_a_crowd_behind_one_address_gets_through_under_the_default_limits(tmp_path, autojump_clock):
    async with open_network(tmp_path, edges=1, memory=True, latency_s=0.0125) as net, trio.open_nursery() as nursery:
        serve_echo(net)
        host = net.internet.new_host()
        for _ in range(100):
            micro = await net.micro(machine={"host": host, "behind_nat": True})
            nursery.start_soon(call_edge, micro, Note(bytes(16384)))
    assert not net.edges[0].counters


@pytest.mark.parametrize("cap", ["upload_bytes_per_s", "download_bytes_per_s"])
async def test_a_bandwidth_cap_holds_over_all_connections(tmp_path, autojump_clock, cap):
    async with open_network(tmp_path, edges=0, memory=True, trainer=False) as net:
        await net.add_edges(limits=Limits(**{cap: 50_000}))
        serve_echo(net)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(call_edge, await net.micro(), Note(bytes(500_000)))
        assert 39.5 < trio.current_time() < 42

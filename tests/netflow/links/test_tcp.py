import gc
import socket

import psutil
import pytest
import trio

from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.links.connection import Connection
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.links.sockets.transport import Tcp
from tests.netflow import raw
from tests.netflow.libp2p.hosts import admit, free_address
from tests.netflow.services import ECHO, Note, call_edge, serve_echo
from tests.support.networks import open_network, until


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("listen", "dial"),
    [
        ("localhost:0", "/dns/localhost"),
        ("127.0.0.1:0", "/dns4/localhost"),
        pytest.param("[::1]:0", "/ip6/::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")),
    ],
)
async def test_names_and_ipv6(tmp_path, listen, dial):
    async with open_network(tmp_path, edges=0, trainer=False) as net:
        [edge] = await net.add_edges(listen=[listen])
        serve_echo(net)
        admit(net, edge.key, [f"{dial}/tcp/{parse_address(edge.addresses()[0]).port}"], "edge")
        assert await call_edge(await net.micro(), Note(b"x")) == Note(b"x")


async def test_errors_name_the_address_and_the_cause(tmp_path):
    async with open_network(tmp_path, edges=1, trainer=False) as net:
        taken, nobody = net.edges[0].addresses()[0], free_address()
        with pytest.raises(UsageError, match=f"cannot listen on {taken}: Address already in use"):
            await net.add_edges(listen=[taken])
        with pytest.raises(UsageError, match="others cannot dial"):
            await net.add_edges(announce=["0.0.0.0:4001"])
        admit(net, net.keys.root.public, [nobody, taken], "edge")
        with pytest.raises(UnreachableError, match=f"{nobody}: .*refused.*{taken}: it is another peer"):
            await (await net.micro()).call(net.keys.root.public, ECHO, Note())


async def test_closed_connections_leave_nothing_behind(tmp_path):
    def usage():
        gc.collect()
        connections = sum(type(thing) is Connection and thing._manager is edge._manager for thing in gc.get_objects())
        return trio.lowlevel.current_statistics().tasks_living, psutil.Process().num_fds(), connections

    async with open_network(tmp_path, edges=1, trainer=False) as net:
        edge = net.edges[0]
        await trio.testing.wait_all_tasks_blocked()
        before = usage()
        for _ in range(30):
            client = await raw.connect(net.nursery, Tcp(), edge)
            await client.ping()
            await client.open("/peerloom/rpc/1.0.0")
            await client.close()
        await until(lambda: not edge.status()["connections"])
        await until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))

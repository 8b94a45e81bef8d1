"""Whatever arrives at any layer, the edge goes on serving, blames no bug of its own, and keeps nothing."""

import contextlib
import struct
import tempfile
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from libp2p.pubsub.pb import rpc_pb2
from libp2p.utils.varint import encode_varint_prefixed

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.links.libp2p.gossipsub.identity import peer_id
from peerloom.netflow.links.libp2p.gossipsub.router import PROTOCOL as GOSSIP
from peerloom.netflow.links.libp2p.negotiation import offer
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.rpc.frames import PROTOCOL as RPC
from peerloom.simnet.transport import run_simulation
from tests.netflow import raw
from tests.netflow.services import ECHO, NEWS, Note, call_edge, listen, serve_echo
from tests.support.networks import open_network, until

LAYERS = ("socket", "noise", "yamux", "stream", "rpc", "gossip")


async def feed(net, layer, data):
    """Send `data` to the first edge, having behaved well up to `layer`."""
    edge, machine = net.edges[0], net.internet.machines["hostile"]
    if layer in ("socket", "noise"):
        with contextlib.closing(await machine.dial(parse_address(edge.addresses()[0]))) as socket:
            await socket.send_all((offer("/noise") if layer == "noise" else b"") + data)
            await trio.sleep(1)
        return
    client = await raw.connect(net.nursery, machine, edge, net.keys.member if layer == "gossip" else None)
    with contextlib.suppress(PeerloomError):
        if layer == "yamux":
            client.session.send(data or b"\0")
        else:
            await client.muxer.open().write({"stream": b"", "rpc": offer(RPC), "gossip": offer(GOSSIP)}[layer] + data)
    await trio.sleep(1)
    await client.close()


async def withstand(layer, inputs):
    with tempfile.TemporaryDirectory() as folder:
        async with open_network(Path(folder), edges=1, memory=True, trainer=False) as net:
            edge = net.edges[0]
            serve_echo(net)
            listen(edge)
            net.internet.machine("hostile")
            for data in inputs:
                await feed(net, layer, data)
            await until(lambda: not edge.status()["connections"] and not edge.status()["held_bytes"], 1)
            assert await call_edge(await net.micro(), Note(b"alive")) == Note(b"alive")
            assert "handler_crashed" not in edge.counters


junk = st.binary(max_size=40)
small = st.integers(0, 4)
lengths = small | st.sampled_from([2**18, 2**18 + 1, 2**32 - 1])
topics = st.sampled_from([NEWS.name, "", "x" * 100])
ids = st.lists(junk, max_size=2)
anything = st.recursive(
    st.none() | st.integers(-1, 2**64 - 1) | junk, lambda inner: st.lists(inner, max_size=3), max_leaves=4
)
states = st.dictionaries(st.sampled_from(["network", "bundle", "records", "voucher", "cid", "data"]), anything).map(
    encode
)


def several(strategy):
    return st.lists(strategy, min_size=1, max_size=5).map(b"".join)


def some(**fields):
    return st.lists(st.fixed_dictionaries({}, optional=fields), max_size=2)


rpcs = st.builds(
    rpc_pb2.RPC,
    subscriptions=some(subscribe=st.booleans(), topicid=topics),
    publish=some(
        from_id=junk | st.just(peer_id(bytes(32)).to_bytes()),
        seqno=st.binary(min_size=7, max_size=8),
        topicIDs=st.lists(topics, max_size=2),
        signature=junk | st.just(bytes(64)),
        key=junk,
    ),
    control=st.fixed_dictionaries(
        {
            "ihave": some(topicID=topics, messageIDs=ids),
            "iwant": some(messageIDs=ids),
            "graft": some(topicID=topics),
            "prune": some(topicID=topics, backoff=st.just(2**64 - 1), peers=some(peerID=junk)),
        }
    ),
).map(lambda rpc: rpc.SerializeToString())

INPUTS = {
    "socket": several(junk | st.just(offer("/other"))),
    "noise": several((junk | st.binary(min_size=32, max_size=100)).map(lambda body: len(body).to_bytes(2) + body)),
    "yamux": several(
        st.builds(struct.Struct(">xBHII").pack, small, st.integers(0, 15), small, lengths) | st.just(b"\0")
    ),
    "stream": several(
        junk | st.sampled_from([offer("ls"), offer(""), offer("/ipfs/ping/1.0.0"), offer("/ipfs/id/1.0.0")])
    ),
    "rpc": several(
        junk | st.builds(raw.request, st.sampled_from([ECHO.name, "net.sync", "é"]), states, st.none() | lengths)
    ),
    "gossip": several(
        (rpcs | rpcs.map(lambda data: data.replace(b"news", b"\xff\xfe\xfd\xfc")) | junk).map(encode_varint_prefixed)
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=25)
@given(st.data())
def test_no_bytes_harm_an_edge(layer, data):
    run_simulation(withstand, layer, data.draw(st.lists(INPUTS[layer], min_size=2, max_size=2)))

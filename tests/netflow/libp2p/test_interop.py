"""A stock py-libp2p host and our peer understand each other."""

import random

import pytest
import trio
from libp2p.host.ping import PingService
from libp2p.identity.identify.identify import ID, parse_identify_response
from libp2p.io.utils import read_exactly
from libp2p.utils.varint import read_varint_prefixed_bytes
from multiaddr import Multiaddr
from noise.connection import NoiseConnection

from peerloom.netflow.base.wire import encode
from peerloom.netflow.links.libp2p.gossipsub.identity import peer_id
from peerloom.netflow.links.libp2p.noise import SUITES
from peerloom.netflow.links.sockets.transport import Tcp
from peerloom.netflow.rpc.frames import PROTOCOL
from peerloom.netflow.signing import SigningKey
from tests.netflow import raw
from tests.netflow.libp2p.hosts import Ours, Stock
from tests.netflow.services import ECHO, Note, echo
from tests.support.networks import open_network, until


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_each_suite_encrypts_as_the_noise_library_does(suite):
    key, cipher = bytes(range(32)), NoiseConnection.from_name(suite.name).noise_protocol.cipher_class()
    cipher.initialize(key)
    assert suite.cipher(key).encrypt(suite.nonce(258), b"text", None) == cipher.encrypt(key, 258, None, b"text")


async def test_a_stock_host_pings_identifies_calls_and_gossips(tmp_path):
    async with open_network(tmp_path, edges=0, trainer=False) as net:
        rng = random.Random(3)
        ours = await Ours(net, SigningKey.generate(rng)).start()
        stock = await Stock(net, SigningKey.generate(rng)).start()
        ours.peer.serve(ECHO, echo)
        await stock.dial(ours.key, ours.addresses())

        assert len(await PingService(stock.host).ping(peer_id(ours.key), 2)) == 2

        stream = await stock.host.new_stream(peer_id(ours.key), [ID])
        identity = parse_identify_response(await read_varint_prefixed_bytes(stream))
        assert [str(Multiaddr(address)) for address in identity.listen_addrs] == ours.addresses()
        assert PROTOCOL in identity.protocols

        stream = await stock.host.new_stream(peer_id(ours.key), [PROTOCOL])
        for body in (encode(Note(b"small")), encode(Note(rng.randbytes(2**20)))):
            await stream.write(bytes([1, 9]) + len(body).to_bytes(4) + b"test.echo" + body)
            assert await read_exactly(stream, 6 + len(body)) == bytes([2, 0]) + len(body).to_bytes(4) + body

        await until(lambda: ours.has_mesh() and stock.has_mesh())
        await ours.publish(b"ours")
        await stock.publish(b"stock")
        await until(lambda: (ours.heard, stock.heard) == ([b"stock"], [b"ours"]))
        assert not ours.peer.counters

        with trio.fail_after(120):  # And with our side dialling.
            await (await raw.connect(net.nursery, Tcp(), stock)).ping()

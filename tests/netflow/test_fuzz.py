"""Coverage-guided fuzzing of every netflow parser: an input that reaches a new pair of lines is kept and mutated.

Set PEERLOOM_FUZZ_RUNS for a longer search: `PEERLOOM_FUZZ_RUNS=20000 pytest -m slow tests/netflow/test_fuzz.py`.
"""

import contextlib
import os
import random
import struct
import sys

import pytest
import trio
from libp2p.pubsub.pb import rpc_pb2
from libp2p.utils.varint import encode_varint_prefixed

from peerloom.netflow.charter import Bundle, Trust
from peerloom.netflow.cid import cid_of, cid_text, parse_cid
from peerloom.netflow.errors import PeerloomError
from peerloom.netflow.hardening.negotiation import offer
from peerloom.netflow.links.address import parse_address
from peerloom.netflow.links.standing import Standing
from peerloom.netflow.overlay.sync import State
from peerloom.netflow.wire import decode, encode
from peerloom.simnet.transport import run_simulation
from tests.netflow import raw
from tests.netflow.hardening.test_hostile_bytes import LAYERS, feed
from tests.netflow.overlay.test_gossip import signed
from tests.netflow.services import ECHO, NEWS, Note, listen, serve_echo
from tests.networks import Keys, make_trust, open_network

pytestmark = pytest.mark.slow

RUNS = int(
    os.environ.get("PEERLOOM_FUZZ_RUNS", "400")
)  # For a layer of a connection. Plain parsers get 20 times as many.
WATCHED = tuple(os.sep + name + os.sep for name in ("netflow", "stream_muxer", "protocol_muxer", "pubsub"))


class Search:
    def __init__(self, seeds):
        self.corpus = list(seeds)
        self._rng = random.Random(0)
        self._arcs = set()
        self._last = None

    def _trace(self, frame, event, _):
        if event == "call" and not any(folder in frame.f_code.co_filename for folder in WATCHED):
            return None
        here = frame.f_code.co_firstlineno, frame.f_lineno
        self._arcs.add((self._last if event == "line" else None, here))
        self._last = here
        return self._trace

    @contextlib.contextmanager
    def attempt(self):
        rng, known = self._rng, len(self._arcs)
        data = bytearray(rng.choice(self.corpus))
        for _ in range(rng.choice([1, 1, 2, 4])):
            place = rng.randint(0, len(data))
            pieces = [
                b"",
                rng.randbytes(1),
                bytes([rng.choice([0, 1, 2, 4, 8, 127, 255])]),
                rng.choice(self.corpus)[:64],
            ]
            data[place : place + rng.choice([0, 1, 1, 1, 8])] = rng.choice(pieces)
        sys.settrace(self._trace)
        try:
            yield bytes(data)
        finally:
            sys.settrace(None)
        if len(self._arcs) > known:
            self.corpus.append(bytes(data))


PARSERS = {
    "address": (lambda data: parse_address(data.decode("latin-1")), [b"/ip6/::1/tcp/1", b"a.example:80", b"[::1]:1"]),
    "cid": (lambda data: parse_cid(data.decode("latin-1")), [cid_text(cid_of(b"")).encode()]),
    "bundle": (
        lambda data: Trust.verified(decode(data, Bundle)),
        [encode(make_trust(Keys.generate(random.Random(0))).bundle)],
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_returns_or_raises_its_own_error(name):
    parse, seeds = PARSERS[name]
    search = Search(seeds)
    for _ in range(20 * RUNS):
        with search.attempt() as data, contextlib.suppress(PeerloomError):
            parse(data)
    assert len(search.corpus) > len(seeds)


def seeds_for(layer, net):
    header, member = struct.Struct(">xBHII").pack, net.keys.member
    offers = {"ihave": [{"topicID": NEWS.name, "messageIDs": [b"id"]}], "iwant": [{"messageIDs": [b"id"]}]}
    meshing = {"graft": [{"topicID": NEWS.name}], "prune": [{"topicID": NEWS.name}]}
    control = rpc_pb2.RPC(subscriptions=[{"subscribe": True, "topicid": NEWS.name}], control=offers | meshing)
    state = State(
        net.trust.network, bundle=net.trust.bundle, voucher=member.sign("voucher", net.trust.network, b"\x80")
    )
    return {
        "socket": [offer("/noise"), offer("ls")],
        "noise": [b"\x00\x20" + bytes(range(32)) + b"\x00\x60" + bytes(96)],
        "yamux": [header(1, 1, 1, 0) + header(0, 0, 1, 2) + b"hi" + header(1, 4, 1, 0), header(2, 1, 0, 7)],
        "stream": [offer("/ipfs/ping/1.0.0") + bytes(32), offer("/ipfs/id/1.0.0")],
        "rpc": [raw.request(ECHO.name, encode(Note(b"x"))), raw.request("net.sync", encode(state))],
        "gossip": [encode_varint_prefixed(control.SerializeToString()), signed(member, member.public, encode(Note()))],
    }[layer]


@pytest.mark.parametrize("layer", LAYERS)
def test_no_input_finds_a_bug_in_an_edge(tmp_path, layer):
    async def fuzz():
        async with open_network(tmp_path, edges=1, memory=True, trainer=False) as net:
            edge, search = net.edges[0], Search(seeds_for(layer, net))
            serve_echo(net)
            listen(edge)
            net.internet.machine("hostile")
            for _ in range(RUNS):
                edge._board.standing = Standing()  # A ban would keep the later inputs from the parser.
                with search.attempt() as data:
                    await feed(net, layer, data)
                assert "handler_crashed" not in edge.counters, data
            await trio.sleep(1)
            assert (edge.status()["connections"], edge.status()["held_bytes"]) == (0, 0)
            assert await (await net.micro()).call_any(ECHO, Note(b"alive")) == Note(b"alive")

    run_simulation(fuzz)

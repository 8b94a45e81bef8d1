"""A live edge on an in-memory network: each layer of a connection, and then each method that it serves."""

import contextlib
import functools
import queue
import struct
from concurrent.futures import ThreadPoolExecutor

import trio
from libp2p.pubsub.pb import rpc_pb2
from libp2p.utils.varint import encode_varint_prefixed

from peerloom.datavault.artifacts import cut_chunks
from peerloom.datavault.edge import EdgeVault
from peerloom.datavault.exchange import methods as vault
from peerloom.datavault.exchange import signed as orders
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.netflow import blobs
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.links.libp2p.negotiation import offer
from peerloom.netflow.links.scores import PeerScores
from peerloom.netflow.overlay.sync import SYNC, SyncState, Voucher
from peerloom.netflow.rpc.frames import PROTOCOL as RPC
from peerloom.node.edge.relay import ReleaseRelay
from peerloom.node.releases import protocol as releases
from peerloom.node.releases.format import sign
from peerloom.simnet.transport import run_simulation
from tests.fuzz.target import TARGETS, Target, target
from tests.fuzz.targets.models import HEARTBEAT, RELEASE
from tests.netflow import raw
from tests.netflow.libp2p.test_hostile_bytes import LAYERS, feed
from tests.netflow.overlay.test_gossip import signed
from tests.netflow.services import ECHO, NEWS, Note, call_edge, listen, serve_echo
from tests.support.networks import open_network
from tests.support.vaults import make_shards


@contextlib.contextmanager
def live_edge(folder, prepare):
    """`prepare(net, stack)` gives an async sender and its seeds. Trio has a thread, as a fuzzer cannot await."""
    inputs, results = queue.SimpleQueue(), queue.SimpleQueue()

    async def serve():
        with contextlib.ExitStack() as stack:
            async with open_network(folder, edges=1, memory=True, trainer=False) as net:
                edge = net.edges[0]
                serve_echo(net)
                listen(edge)
                net.internet.machine("hostile")
                send, seeds = prepare(net, stack)
                results.put(seeds)
                for data in iter(inputs.get, None):
                    edge._manager.scores = PeerScores()  # A ban would keep the later inputs from the parser.
                    await send(data)
                    results.put([edge.counters.pop(name) for name in list(edge.counters) if "crashed" in name])
                await trio.sleep(1)
                assert (edge.status()["connections"], edge.status()["held_bytes"]) == (0, 0)
                assert await call_edge(await net.micro(), Note(b"alive")) == Note(b"alive")

    def parse(data):
        inputs.put(data)
        assert (running.result() if running.done() else results.get()) == [], "a handler crashed, or the edge stopped"

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_simulation, serve)
        running.add_done_callback(lambda _: results.put(None))
        try:
            yield Target(parse, results.get(), ())
        finally:
            inputs.put(None)
            running.result()


def _layer(layer, net, _):
    header, member = struct.Struct(">xBHII").pack, net.keys.member
    offers = {"ihave": [{"topicID": NEWS.name, "messageIDs": [b"id"]}], "iwant": [{"messageIDs": [b"id"]}]}
    meshing = {"graft": [{"topicID": NEWS.name}], "prune": [{"topicID": NEWS.name}]}
    control = rpc_pb2.RPC(subscriptions=[{"subscribe": True, "topicid": NEWS.name}], control=offers | meshing)
    return functools.partial(feed, net, layer), {
        "socket": [offer("/noise"), offer("ls")],
        "noise": [b"\x00\x20" + bytes(range(32)) + b"\x00\x60" + bytes(96)],
        "yamux": [header(1, 1, 1, 0) + header(0, 0, 1, 2) + b"hi" + header(1, 4, 1, 0), header(2, 1, 0, 7)],
        "stream": [offer("/ipfs/ping/1.0.0") + bytes(32), offer("/ipfs/id/1.0.0")],
        "rpc": [
            raw.request(ECHO.name, encode(Note(b"x"))),
            raw.request(SYNC.name, encode(SyncState(net.trust.network))),
        ],
        "gossip": [encode_varint_prefixed(control.SerializeToString()), signed(member, member.public, encode(Note()))],
    }[layer]


for _name in LAYERS:
    TARGETS[f"layer_{_name}"] = functools.partial(live_edge, prepare=functools.partial(_layer, _name))


def _requests(net):
    trust, keys, [shard, other] = net.trust, net.keys, make_shards(2, 100)
    voucher = keys.member.sign("voucher", trust.network, encode(Voucher(keys.member.public, bytes(32))))
    order = orders.sign(
        BlobKind.ORDER, encode(orders.VaultOrder(1, "retire", ((other.cid, bytes(32)),))), keys.release, trust
    )
    release, heartbeat = (sign(each, keys.release, trust.network) for each in (RELEASE, HEARTBEAT))
    copied = (
        (BlobKind.SHARD, other.data),
        (BlobKind.ORDER, order.data),
        (BlobKind.CHUNK, next(cut_chunks(b"x", bytes(16)))),
    )
    running = {RELEASE.model: RELEASE.plan.stable}
    return {
        SYNC: SyncState(trust.network, 1, 1, bundle=trust.bundle, voucher=voucher),
        vault.PUT: vault.Put(BlobKind.SHARD, (shard.data,)),
        vault.COPY: vault.Copy((*copied, (BlobKind.TOKEN, other.token))),
        vault.JOURNAL: vault.ReadJournal(vault.Cursor(), flush=True),
        vault.GET: vault.Cids((shard.cid, other.cid)),
        vault.OFFER: vault.BlobOffer((shard.cid, other.cid)),
        vault.PROVE: vault.Challenge(bytes(32), (shard.cid,)),
        blobs.BLOB: blobs.BlobRequest(shard.cid, 1),
        releases.PUSH: releases.ReleaseUpdate((1, 1), release, (b"payload",), heartbeat, 1.0),
        releases.FOLLOW: releases.Following(releases.Held({RELEASE.model: (1, 0)}), bytes(16), running),
        releases.PULL: releases.Held(),
        releases.PAYLOAD: releases.PayloadRequest(RELEASE.steps[0].cid),
        releases.REPORT: releases.Report(bytes(16), running),
    }


def _methods(net, stack):
    edge = net.edges[0]
    for part in (EdgeVault(net.folder(edge) / "vault", edge), ReleaseRelay(net.folder(edge) / "releases", edge)):
        net.start_soon(edge, stack.enter_context(contextlib.closing(part)).run)

    async def send(data):
        with contextlib.suppress(PeerloomError):
            is_studio, calls = decode(data, tuple[bool, list[tuple[str, bytes]]])
            machine = net.internet.machines["hostile"]
            client = await raw.connect(net.nursery, machine, edge, net.keys.member if is_studio else None)
            with contextlib.suppress(PeerloomError):
                for name, body in calls[:20]:
                    await client.muxer.open().write(offer(RPC) + raw.request(ascii(name)[1:-1][:64], body))
            await trio.sleep(0.2)
            await client.close()

    calls = [(method.name, encode(request)) for method, request in _requests(net).items()]
    return send, [
        encode([is_studio, calls[start : start + 4]]) for is_studio in (True, False) for start in (0, 4, 8, 9)
    ]


@target
def edge_methods(folder):
    with live_edge(folder, _methods) as made:
        yield made

import pytest
import trio
from libp2p.pubsub.pb import rpc_pb2
from libp2p.utils.varint import encode_varint_prefixed

from peerloom.netflow.base.wire import encode
from peerloom.netflow.links.libp2p.gossipsub.identity import peer_id, private_key
from peerloom.netflow.links.libp2p.gossipsub.router import MESH_MAX, PROTOCOL
from peerloom.netflow.links.libp2p.negotiation import choose, read_varint
from peerloom.netflow.methods import GOSSIP_BYTES_MAX
from peerloom.netflow.signing import SigningKey
from tests.netflow import raw
from tests.netflow.services import NEWS, Note, listen
from tests.support.networks import open_network, until


def signed(signer, author, data, number=0):
    message = rpc_pb2.Message(
        from_id=peer_id(author).to_bytes(), data=data, seqno=number.to_bytes(8), topicIDs=[NEWS.name]
    )
    message.signature = private_key(signer).sign(b"libp2p-pubsub:" + message.SerializeToString())
    return encode_varint_prefixed(rpc_pb2.RPC(publish=[message]).SerializeToString())


@pytest.mark.parametrize("subscribes", [False, True])
async def test_everyone_hears_once_and_the_author_sends_few_copies(tmp_path, autojump_clock, subscribes):
    async with open_network(tmp_path, edges=12, memory=True, latency_s=0.0125) as net:
        heard = [listen(edge) for edge in net.edges]
        own = listen(net.trainer) if subscribes else []
        await trio.sleep(3)
        data, before = bytes(GOSSIP_BYTES_MAX - 16), net.machine(net.trainer).sent_bytes
        await net.trainer.gossip(NEWS, Note(data))
        await until(lambda: all(heard), 0.2)
        await trio.sleep(10)
        assert (heard, own) == ([[(net.trainer.key, data)]] * 12, [])
        assert (net.machine(net.trainer).sent_bytes - before) // len(data) <= MESH_MAX


async def test_gossip_goes_round_a_partition_and_resumes_after_a_restart(net, autojump_clock):
    a, b, _ = net.edges
    heard = [listen(edge) for edge in net.edges]
    net.internet.partition([net.machine(a)], [net.machine(b)])
    await trio.sleep(30)
    await a.gossip(NEWS, Note(b"round"))
    await until(lambda: heard[1], 1)
    net.internet.heal()
    again = listen(await net.restart(b))
    await trio.sleep(1)
    await a.gossip(NEWS, Note(b"again"))
    await until(lambda: (a.key, b"again") in again, 1)


async def test_a_subscriber_outside_the_mesh_is_offered_a_message_and_can_fetch_it(net, autojump_clock):
    async def next_rpc():
        return rpc_pb2.RPC.FromString(bytes(await inbound.read_exactly(await read_varint(inbound, 2**20))))

    async def send(**fields):
        await stream.write(encode_varint_prefixed(rpc_pb2.RPC(**fields).SerializeToString()))

    edge = net.edges[0]
    listen(edge)
    await net.stop(net.trainer)
    client = await raw.connect(net.nursery, net.internet.machine("outsider"), edge, net.keys.member)
    stream = await client.open(PROTOCOL)
    inbound = client.inbound[0]
    await choose(inbound, [PROTOCOL])
    await send(subscriptions=[{"subscribe": True, "topicid": NEWS.name}], control={"prune": [{"topicID": NEWS.name}]})
    await trio.sleep(0.1)
    await edge.gossip(NEWS, Note(b"offered"))
    while not (rpc := await next_rpc()).control.ihave:
        assert not rpc.publish
    await send(control={"iwant": [{"messageIDs": rpc.control.ihave[0].messageIDs}]})
    assert (await next_rpc()).publish[0].data == encode(Note(b"offered"))

    message_id = peer_id(net.keys.member.public).to_bytes() + bytes(8)
    await send(control={"ihave": [{"topicID": NEWS.name, "messageIDs": [message_id]}]})
    assert (await next_rpc()).control.iwant[0].messageIDs == [message_id]

    await send(control={"graft": [{"topicID": NEWS.name}]})  # Too soon after its own prune.
    while not (await next_rpc()).control.prune:
        pass
    assert not edge.counters


async def test_a_burst_is_paced_and_arrives_whole(net, autojump_clock):
    heard = listen(net.edges[0])
    await until(lambda: net.trainer._gossip.pubsub.peer_topics.get(NEWS.name))
    for number in range(400):
        await net.trainer.gossip(NEWS, Note(number.to_bytes(2)))
    await until(lambda: len(heard) == 400, 1)
    assert [data for _, data in heard] == [number.to_bytes(2) for number in range(400)]


async def test_non_members_and_visitors_neither_speak_nor_listen(net, autojump_clock):
    edge = net.edges[0]
    heard = listen(edge)
    client = await raw.connect(net.nursery, net.internet.machine("non-member"), edge)
    stream = await client.open(PROTOCOL)
    await until(lambda: stream.is_broken, 1)
    visitor = await net.visitor()
    await visitor.refresh_trust()
    await visitor.gossip(NEWS, Note())
    await trio.sleep(2)
    assert (heard, client.inbound, edge.counters) == ([], [], {"gossip_forbidden": 1})


async def test_a_member_cannot_forge_flood_or_relay_for_a_non_member(net, autojump_clock):
    edge, member, non_member = net.edges[0], net.keys.member, SigningKey(bytes(32))
    await net.stop(net.trainer)
    heard, onward = listen(edge), listen(net.edges[1])
    stream = await (await raw.connect(net.nursery, net.internet.machine("rogue"), edge, member)).open(PROTOCOL)
    note = encode(Note(b"x"))
    await stream.write(signed(non_member, non_member.public, note) + signed(member, member.public, b"\xc1"))
    for number in range(300):
        await stream.write(signed(member, member.public, note, 1 + number) * 2)
    await stream.write(signed(member, net.edges[2].key, note))
    await until(lambda: stream.is_broken, 5)
    await trio.sleep(1)
    assert heard == onward == [(member.public, b"x")] * 199
    assert dict(edge.counters) == {
        "gossip_unknown_author": 1,
        "gossip_malformed": 1,
        "gossip_too_fast": 2 * 101,
        "malformed_stream": 1,
    }

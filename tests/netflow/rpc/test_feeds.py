import pytest
import trio

from peerloom.netflow.base.errors import RefusedError, UnreachableError
from tests.netflow.services import NOTES, Note
from tests.support.networks import until


@pytest.fixture(params=["remote", "itself"])
async def follower(request, net):
    return await net.micro() if request.param == "remote" else net.edges[0]


@pytest.mark.parametrize("ending", [None, RefusedError("moved")])
async def test_events_arrive_in_order_however_long_the_pause(net, follower, ending, autojump_clock):
    async def feed(caller, request, send):
        for number in range(20):
            await send(Note(request.data * number))
        await trio.sleep(300)
        await send(Note(b"late"))
        if ending:
            raise ending

    async def take(note):
        got.append(note.data)

    got = []
    net.edges[0].serve_feed(NOTES, feed)
    with pytest.raises(RefusedError if ending else UnreachableError):
        await follower.follow(net.edges[0].key, NOTES, Note(bytes(20000)), take)
    assert got == [bytes(20000) * number for number in range(20)] + [b"late"]


async def test_the_handler_is_cancelled_when_the_follower_fails(net, follower, autojump_clock):
    async def feed(caller, request, send):
        try:
            await send(Note())
            await trio.sleep_forever()
        finally:
            left.append(True)

    async def take(note):
        raise KeyError("the follower's own")

    left = []
    net.edges[0].serve_feed(NOTES, feed)
    with pytest.raises(KeyError):
        await follower.follow(net.edges[0].key, NOTES, Note(), take)
    await until(lambda: left, 1)


async def test_both_ends_notice_a_partition(net, autojump_clock):
    async def feed(caller, request, send):
        try:
            net.internet.partition([net.machine(micro)], [net.machine(edge)], one_way=True)
            await trio.sleep_forever()
        finally:
            left.append(True)

    micro, edge, left = await net.micro(), net.edges[0], []
    edge.serve_feed(NOTES, feed)
    with trio.fail_after(70), pytest.raises(UnreachableError):
        await micro.follow(edge.key, NOTES, Note(), None)
    assert left


async def test_a_follower_that_stops_reading_is_dropped(net, autojump_clock):
    async def feed(caller, request, send):
        try:
            while True:
                await send(Note(bytes(2**19)))
        finally:
            left.append(True)

    micro, edge, left = await net.micro(), net.edges[0], []
    edge.serve_feed(NOTES, feed)
    net.start_soon(micro, micro.follow, edge.key, NOTES, Note(), lambda note: trio.sleep_forever())
    await until(lambda: left, 70)
    assert net.machine(micro).received_bytes < 5 * 2**20
    assert (edge.status()["held_bytes"], edge.counters) == (0, {})

from collections import Counter
from dataclasses import replace

import pytest
import trio

from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError, UntrustedError, UsageError
from peerloom.netflow.base.wire import Message
from peerloom.netflow.methods import Method
from tests.netflow.services import ECHO, Note, call_edge, echo
from tests.support.networks import until


class Number(Message):
    value: int


async def test_a_call_takes_one_round_trip_on_a_new_stream_or_an_old(net, autojump_clock):
    micro, edge = await net.micro(), net.edges[0]
    await micro.call(edge.key, ECHO, Note())
    started = trio.current_time()
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(micro.call, edge.key, ECHO, Note())
    assert trio.current_time() - started == pytest.approx(0.05)
    for size in (0, 1, 200_000):
        assert await micro.call(edge.key, ECHO, Note(bytes(size))) == Note(bytes(size))
    assert trio.current_time() - started == pytest.approx(0.2)
    assert micro.status()["streams"] == 8


async def test_many_large_calls_at_once_get_their_own_answers(net, autojump_clock):
    micro, answers = await net.micro(), {}

    async def call(number):
        answers[number] = await call_edge(micro, Note(bytes([number]) * number * 5000))

    async with trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(call, number)
    assert answers == {number: Note(bytes([number]) * number * 5000) for number in range(100)}
    assert not any(edge.counters for edge in net.edges)


@pytest.mark.parametrize(("access", "allowed"), [("anyone", 5), ("member", 4), ("studio", 2)])
async def test_access(net, access, allowed, autojump_clock):
    method, edge = replace(ECHO, access=access), net.edges[0]
    edge.serve(method, echo)
    callers = [net.trainer, await net.visitor(), net.edges[1], edge, await net.micro()]
    for caller in callers[:allowed]:
        assert await caller.call(edge.key, method, Note(b"x")) == Note(b"x")
    for caller in callers[allowed:]:
        with pytest.raises(RefusedError, match="forbidden"):
            await caller.call(edge.key, method, Note(bytes(2**20)))


@pytest.mark.parametrize(
    ("raised", "reason"),
    [
        (RefusedError("full", "x" * 5000, 7), "full"),
        (ExceptionGroup("", [RefusedError("full")]), "full"),
        (MalformedError("bad"), "malformed"),
        (UntrustedError("bad"), "untrusted"),
        (UnreachableError("gone"), "unavailable"),
        (KeyError("/home/secret"), "failed"),
    ],
)
async def test_what_a_handler_raises_becomes_a_refusal(net, raised, reason, autojump_clock):
    async def fail(caller, note):
        raise raised

    edge, method = net.edges[0], replace(ECHO, name="fail")
    edge.serve(method, fail)
    for caller in (await net.micro(), edge):
        with pytest.raises(RefusedError) as caught:
            await caller.call(edge.key, method, Note())
        assert (caught.value.reason, caught.value.retry_after_s) == (reason, getattr(raised, "retry_after_s", 0))
        assert "secret" not in caught.value.detail
        await caller.call(edge.key, ECHO, Note())


async def test_limits_types_and_deadlines(net, autojump_clock):
    micro, edge = await net.micro(), net.edges[0]
    small = Method("small", Note, Note, request_bytes_max=100, timeout_s=2)
    edge.serve(small, lambda caller, note: trio.sleep_forever())
    with pytest.raises(UsageError, match="limit is 100"):
        await micro.call(edge.key, small, Note(bytes(200)))
    for method, request, reason in [
        (replace(ECHO, name="small"), Note(bytes(2**21)), "too_large"),
        (replace(ECHO, name="absent"), Note(), "unknown"),
        (ECHO, [1], "malformed"),
        (small, Note(), "timeout"),
    ]:
        with pytest.raises(RefusedError, match=reason):
            await micro.call(edge.key, method, request)
    for method in (replace(ECHO, answer=Number), replace(ECHO, answer_bytes_max=10)):
        with pytest.raises(MalformedError):
            await micro.call(edge.key, method, Note(bytes(20)))
    assert micro.edges()[-1] == edge.key
    assert micro.counters == {"answer_malformed": 2}


async def test_a_caller_that_gives_up_harms_neither_the_handler_nor_the_connection(net, autojump_clock):
    async def slow(caller, note):
        await trio.sleep(1)
        finished.append(note)
        return note

    micro, edge, finished = await net.micro(), net.edges[0], []
    edge.serve(replace(ECHO, name="slow"), slow)
    await micro.call(edge.key, ECHO, Note())
    net.machine(micro).bytes_per_s = 1e6
    for size in (4_000_000, 10):
        with trio.move_on_after(0.9):
            await micro.call(edge.key, replace(ECHO, name="slow"), Note(bytes(size)))
        assert await micro.call(edge.key, ECHO, Note(b"mine")) == Note(b"mine")
    await net.stop(micro)
    await until(lambda: finished == [Note(bytes(10))])
    assert (edge.status()["held_bytes"], edge.counters) == (0, {})


async def test_a_slow_link_is_not_taken_for_a_dead_one(net, autojump_clock):
    micro = await net.micro(machine={"bytes_per_s": 8000})
    assert await micro.call(net.edges[0].key, ECHO, Note(bytes(2**20))) == Note(bytes(2**20))


async def test_micro_nodes_spread_and_fail_over(net, autojump_clock):
    micros = [await net.micro() for _ in range(30)]
    assert min(Counter(micro.edges()[0] for micro in micros)[edge.key] for edge in net.edges) >= 4
    micro = micros[0]
    first, second, third = micro.edges()
    await call_edge(micro, Note())
    by_key = {edge.key: edge for edge in net.edges}
    net.machine(by_key[first]).crash()
    await net.stop(by_key[second])
    started = trio.current_time()
    for _ in (first, second):
        with pytest.raises(UnreachableError):
            await call_edge(micro, Note())
    await call_edge(micro, Note())
    assert trio.current_time() - started < 15
    assert micro.edges()[0] == third
    assert micro.down_for_s(first) > 0 == micro.down_for_s(third)
    await net.stop(by_key[third])
    with pytest.raises(UnreachableError, match="no edge answered"):
        await micro.refresh_trust()


async def test_an_unused_connection_is_let_go_and_is_no_outage(net, autojump_clock):
    micro = await net.micro()
    await call_edge(micro, Note())
    await until(lambda: not micro.status()["connections"])
    assert micro.down_for_s(micro.edges()[0]) == 0
    await until(lambda: not any(edge.status()["strangers"] for edge in net.edges))

"""Each known fault of py-libp2p, on real sockets. Every test must pass on our peer and fail on a stock host.

The stock half is slow, since it mostly waits for what never comes: `pytest -m slow tests/netflow/hardening`.
"""

import contextlib
import random
import socket
import threading
import time

import pytest
import trio
import trio.testing
from libp2p.pubsub.pb import rpc_pb2
from libp2p.utils.varint import encode_varint_prefixed

from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.links.libp2p.negotiation import confirm, offer
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.links.sockets.buffered import Bandwidth, BufferedSocket
from peerloom.netflow.links.sockets.transport import Tcp
from peerloom.netflow.signing import SigningKey
from tests.netflow import raw
from tests.netflow.libp2p.hosts import GOSSIP, Ours, Stock, admit, free_address
from tests.netflow.services import NEWS
from tests.support.networks import open_network, until

VERDICTS = (AssertionError, trio.TooSlowError, pytest.fail.Exception)  # Any other error is the test's own fault.
FAILS = pytest.mark.xfail(
    strict=True, raises=pytest.RaisesGroup(pytest.RaisesExc(VERDICTS), flatten_subgroups=True, allow_unwrapped=True)
)
pytestmark = pytest.mark.parametrize("kind", [Ours, pytest.param(Stock, marks=[FAILS, pytest.mark.slow])])


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


class Rig:
    def __init__(self, net, kind):
        self.net = net
        self.kind = kind
        self.patience_s = 120 if kind is Ours else 3
        self._rng = random.Random(2)

    def new_key(self):
        return SigningKey.generate(self._rng)

    async def start(self, *address, key=None):
        return await self.kind(self.net, key or self.new_key()).start(*address)

    async def client(self, host, transport=None):
        key = self.new_key()
        admit(self.net, key.public)
        return await raw.connect(self.net.nursery, transport or Tcp(), host, key)

    async def until(self, condition):
        await until(condition, self.patience_s)

    async def pair(self):
        one, other = await self.start(), await self.start()
        await one.dial(other.key, other.addresses())
        await until(lambda: one.has_mesh() and other.has_mesh())
        return one, other

    async def answers(self, host):
        with contextlib.suppress(OSError, UnreachableError):
            client = await raw.connect(self.net.nursery, Tcp(), host)
            await client.ping()
            await client.close()
            return True
        return False


@contextlib.asynccontextmanager
async def open_rig(folder, kind):
    async with open_network(folder, edges=0, trainer=False) as net:
        yield Rig(net, kind)


async def succeeds(awaitable):
    with contextlib.suppress(Exception):
        await awaitable
        return True
    return False


async def pass_time(clock, seconds):
    for _ in range(seconds):
        clock.jump(1)
        await trio.testing.wait_all_tasks_blocked(0.002)


async def test_inbound_slots_are_released(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        for number in range(260):
            assert await rig.answers(host), f"refused connection {number}"


async def test_a_handler_that_raises_does_not_stop_the_host(tmp_path, kind):
    async def handler(read, write):
        raised.set()
        raise ValueError("a handler's bug")

    async with open_rig(tmp_path, kind) as rig:
        host, raised = await rig.start(), trio.Event()
        host.handle("/bug", handler)
        await (await rig.client(host)).muxer.open().write(offer("/bug"))
        await raised.wait()
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert await rig.answers(host)


UNPARSABLE_KEY = rpc_pb2.Message(from_id=b"x", seqno=bytes(8), topicIDs=[NEWS.name], key=b"\xff", signature=b"s")


@pytest.mark.parametrize(
    "frame", [b"\xff\xff\xff", rpc_pb2.RPC(publish=[UNPARSABLE_KEY]).SerializeToString()], ids=["bytes", "key"]
)
async def test_malformed_gossip_does_not_stop_the_host(tmp_path, kind, frame):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        client = await rig.client(host)
        stream = await client.open(GOSSIP)
        await stream.write(encode_varint_prefixed(frame))
        await rig.until(lambda: stream.is_finished)
        assert await succeeds(client.ping())


async def test_a_topic_handler_that_raises_does_not_stop_the_host(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        one, other = await rig.pair()
        await one.publish(b"raise")
        await trio.testing.wait_all_tasks_blocked(0.05)
        await one.publish(b"next")
        await rig.until(lambda: b"next" in other.heard)


async def test_plaintext_is_refused(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        with contextlib.closing(await Tcp().dial(parse_address(host.addresses()[0]))) as connection:
            socket = BufferedSocket(connection, Bandwidth(Limits()))
            await socket.write(offer("/plaintext/2.0.0"))
            with pytest.raises(UnreachableError, match="does not speak"):
                await confirm(socket, "/plaintext/2.0.0")


async def test_a_failed_dial_does_not_block_the_next(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        one, key, address = await rig.start(), rig.new_key(), free_address()
        assert not await succeeds(one.dial(key.public, [address]))
        await rig.start(address, key=key)
        assert await succeeds(one.dial(key.public, [address]))


async def test_every_address_is_tried(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        one, other = await rig.start(), await rig.start()
        assert await succeeds(one.dial(other.key, [free_address(), *other.addresses()]))


async def test_messages_after_a_quick_restart_are_heard(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time(): now)  # noqa: B008
    async with open_rig(tmp_path, kind) as rig:
        key, listener = rig.new_key(), await rig.start()
        for life in (b"first", b"second"):
            speaker = await rig.start(key=key)
            await speaker.dial(listener.key, listener.addresses())
            await until(speaker.has_mesh)
            for _ in range(8):
                await speaker.publish(life)
            await rig.until(lambda life=life: listener.heard.count(life) == 8)
            await speaker.hang_up(listener.key)
            await speaker.stop()
            await until(lambda: not listener.has_mesh())


async def test_a_burst_of_messages_is_not_dropped(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        one, other = await rig.pair()
        for number in range(60):
            await one.publish(bytes([number]))
        await rig.until(lambda: len(other.heard) == 60)


async def test_a_message_too_large_to_send_is_an_error(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        one, _ = await rig.pair()
        with pytest.raises(UsageError, match="limit"):
            await one.publish(bytes(2**20))


async def test_a_stopped_host_frees_its_port(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        port = parse_address(host.addresses()[0]).port
        await host.stop()
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", port)) != 0


async def test_two_hosts_cannot_share_a_port(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        assert not await succeeds(rig.start(host.addresses()[0]))


async def test_a_port_held_by_another_program_is_an_error(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        with socket.create_server(("127.0.0.1", 0)) as holder:
            assert not await succeeds(rig.start(f"/ip4/127.0.0.1/tcp/{holder.getsockname()[1]}"))


async def test_streams_left_open_do_not_block_new_ones(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        client = await rig.client(host)
        await client.ping()
        with trio.fail_after(rig.patience_s):
            for _ in range(300):
                await host.open_stream(client.key.public, "/idle")
        await rig.until(lambda: len(client.inbound) >= 300)


async def test_a_write_waits_for_a_slow_reader(tmp_path, kind, clock):
    async def handler(read, write):
        written.append(await succeeds(write(bytes(2**20))))

    async with open_rig(tmp_path, kind) as rig:
        host, written = await rig.start(), []
        host.handle("/long", handler)
        stream = await (await rig.client(host)).open("/long")
        await until(lambda: len(stream.unread) > 2**17)
        await pass_time(clock, 8)
        assert not written
        assert await stream.read_exactly(2**20) == bytes(2**20)


async def test_bytes_that_arrived_outlive_the_connection_and_a_short_read_raises(tmp_path, kind):
    async def handler(read, write):
        await until(lambda: not host.is_connected(client.key.public))
        with contextlib.suppress(Exception):
            got.append(bytes(await read(4)))
            got.append(await succeeds(read(4)))

    async with open_rig(tmp_path, kind) as rig:
        host, got = await rig.start(), []
        host.handle("/late", handler)
        client = await rig.client(host)
        await (await client.open("/late")).write(b"last wo")
        await client.ping()
        await client.close()
        await rig.until(lambda: got == [b"last", False])


async def test_a_silent_peer_is_dropped(tmp_path, kind, clock):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        client = await rig.client(host)
        await client.ping()
        client.reading.cancel()
        assert host.is_connected(client.key.public)
        await pass_time(clock, 60)
        assert not host.is_connected(client.key.public)


class Trickle(Tcp):
    """Lets the reader take each small segment before the next is sent."""

    async def dial(self, address):
        connection = await super().dial(address)
        send_all = connection.send_all

        async def send_slowly(data):
            for start in range(0, len(data), 536):
                await send_all(data[start : start + 536])
                await trio.sleep(0.002)

        connection.send_all = send_slowly
        return connection


async def test_small_segments_do_not_break_a_read(tmp_path, kind):
    async def handler(read, write):
        with contextlib.suppress(Exception):
            got.append(len(await read(65000)))

    async with open_rig(tmp_path, kind) as rig:
        host, got = await rig.start(), []
        host.handle("/trickle", handler)
        await (await (await rig.client(host, Trickle())).open("/trickle")).write(bytes(65000))
        await rig.until(lambda: got == [65000])


async def test_a_peer_cannot_send_past_its_window(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        host = await rig.start()
        host.handle("/deaf", lambda read, write: trio.sleep_forever())
        client = await rig.client(host)
        stream = await client.open("/deaf")
        stream.send_window = 2**20
        await succeeds(stream.write(bytes(2**20)))
        await rig.until(client.ended.is_set)


async def test_a_known_peer_is_not_dialled_unasked(tmp_path, kind, clock):
    async with open_rig(tmp_path, kind) as rig:
        one, other = await rig.start(), await rig.start()
        one.learn(other.key, other.addresses())
        for _ in range(20):
            await pass_time(clock, 5)
            assert not one.is_connected(other.key)


async def test_no_thread_is_left_behind(tmp_path, kind):
    async with open_rig(tmp_path, kind) as rig:
        before = set(threading.enumerate())
        await (await rig.start()).stop()
        assert not [thread for thread in set(threading.enumerate()) - before if "Trio" not in thread.name]

"""WebSockets, TLS and proxies. The network is in memory, and TLS is real."""

import contextlib
import random
from urllib.parse import quote

import pytest
import trio

from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.links.gate import LOOPBACK, UNKNOWN, ConnectionGate
from peerloom.netflow.links.libp2p.negotiation import offer
from peerloom.netflow.links.libp2p.upgrade import UPGRADE_S
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.links.sockets.layers import HEAD_BYTES_MAX, read_http_head
from peerloom.netflow.links.sockets.proxy import HttpProxy
from peerloom.netflow.links.sockets.tls import Certificate, TlsSocket
from tests.netflow.links.web import serve_proxy, write_certificate
from tests.netflow.services import Note, call_edge, serve_echo
from tests.support.networks import open_network, until

TCP, WS, WSS = "/dns/edge.test/tcp/4001", "/dns/edge.test/tcp/4001/ws", "/dns/edge.test/tcp/4001/tls/ws"
CLOSED = "/dns/edge.test/tcp/9"
PASSWORD = "p@ss/wörd:1"
PROXY = f"player:{quote(PASSWORD, safe='')}@proxy.test:3128"
REQUEST = (
    b"GET /any/path HTTP/1.1\r\nHost: edge.test\r\nUpgrade: websocket\r\nConnection: keep-alive, Upgrade\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n"
)


@pytest.fixture
def files(tmp_path, monkeypatch):
    chain, key = write_certificate(tmp_path / "tls", "edge.test", "proxy.test")
    monkeypatch.setenv("SSL_CERT_FILE", str(chain))
    return chain, key


@contextlib.asynccontextmanager
async def one_edge(folder, files=None, **options):
    async with open_network(folder, edges=0, trainer=False, memory=True, latency_s=0.01) as net:
        [edge] = await net.add_edges(listed=False, certificate=files and Certificate(*files), **options)
        net.internet.names["edge.test"] = net.machine(edge).host
        serve_echo(net)
        yield net


async def echo(net, *addresses, proxy=None, size=1, **machine):
    """Call the edge from a new device that knows only these addresses."""
    device = await net.micro(machine=machine)
    device.extra_addresses[net.edges[0].key] = addresses
    device.seams.proxy_for = lambda host, port: proxy
    note = Note(random.Random(size).randbytes(size))
    assert await call_edge(device, note) == note
    await net.stop(device)


async def start_proxy(net, **options):
    machine, tunnels = net.internet.machine("proxy"), []
    net.internet.names["proxy.test"] = machine.host
    await net.nursery.start(
        serve_proxy, machine, "0.0.0.0:3128", tunnels, f"player:{PASSWORD}".encode(), *options.values()
    )
    return tunnels


async def send(net, data, machine=None):
    machine = machine or net.internet.machine(f"raw-{len(net.internet.machines)}")
    socket = await machine.dial(parse_address(TCP))
    await socket.send_all(data)
    return socket


async def read_to_end(socket):
    received = b""
    with contextlib.suppress(OSError):
        while chunk := await socket.receive_some(2**16):
            received += chunk
    return received


def frame(first, payload=b""):
    return bytes([first, 0x80 | len(payload)]) + bytes(4) + payload


@pytest.mark.parametrize("address", [TCP, WS, WSS, "wss://edge.test:4001/Some/path"])
async def test_one_port_takes_tcp_websockets_and_tls(tmp_path, autojump_clock, files, address):
    async with one_edge(tmp_path, files) as net:
        await echo(net, address, size=2**19)


async def test_tcp_comes_first_and_websockets_when_it_fails(tmp_path, autojump_clock, files):
    async with one_edge(tmp_path, files) as net:
        sent = []
        net.internet.taps.append(lambda sender, receiver, data: sent.append(bytes(data)))
        await echo(net, WS, TCP)
        assert not any(data.startswith(b"GET ") for data in sent)
        await echo(net, "/ip4/192.0.2.1/tcp/1", CLOSED, "/dns/edge.test/udp/1/quic-v1", WS)
        assert any(data.startswith(b"GET ") for data in sent)


@pytest.mark.parametrize(("address", "scheme"), [(WSS, "http://"), (WS, ""), (TCP, "http://"), (WSS, "https://")])
async def test_a_device_that_reaches_only_a_proxy(tmp_path, autojump_clock, files, address, scheme):
    async with one_edge(tmp_path, files) as net:
        tls = {"wrap": lambda socket: TlsSocket(socket, Certificate(*files).context())} if scheme == "https://" else {}
        tunnels = await start_proxy(net, **tls)
        await echo(net, TCP, address, proxy=scheme + PROXY)
        assert tunnels == []
        net.internet.partition([net.internet.machine("micro-2")], [net.machine(net.edges[0])])
        await echo(net, TCP, address, proxy=scheme + PROXY, size=2**18)
        assert tunnels == ["edge.test:4001"]


@pytest.mark.parametrize(
    ("proxy", "cause"),
    [
        ("http://player:secret@proxy.test:3128", "through the proxy proxy.test:3128: the proxy wants a valid user"),
        ("http://player:secret@proxy.test:1", "through the proxy proxy.test:1: Connection refused"),
        ("socks5://player:secret@proxy.test:3128", "HTTPS_PROXY must be"),
        ("http://player:secret/1@proxy.test:3128", "HTTPS_PROXY must be"),
        ("http://secret:1/2@proxy.test:3128", "HTTPS_PROXY must be"),
    ],
)
async def test_a_proxy_is_never_bypassed_and_its_password_never_shown(tmp_path, autojump_clock, proxy, cause):
    async with one_edge(tmp_path) as net:
        await start_proxy(net)
        with pytest.raises(UnreachableError, match=cause) as raised:
            await echo(net, WS, proxy=proxy)
        assert "secret" not in str(raised.value)
        await echo(net, TCP, proxy=proxy)


def test_the_environment_names_the_proxy(monkeypatch):
    for name in ("https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:8080")
    monkeypatch.setenv("NO_PROXY", "studio.test, 10.0.0.7,other.test:443,2001:db8::7")
    for host, port in [("edge.studio.test", 443), ("10.0.0.7", 1), ("other.test", 443), ("2001:db8::7", 443)]:
        assert Seams().proxy_for(host, port) is None
    assert Seams().proxy_for("other.test", 80) == Seams().proxy_for("mystudio.test", 443) == "proxy.test:8080"
    assert "word" not in repr(HttpProxy.parse("user:word@[::1]:8080/"))


async def test_a_renewed_certificate_is_used_without_a_restart(tmp_path, autojump_clock, files, monkeypatch):
    async with one_edge(tmp_path, files) as net:
        old = tmp_path / "old.pem"
        old.write_bytes(files[0].read_bytes())
        monkeypatch.setenv("SSL_CERT_FILE", str(old))
        new = write_certificate(tmp_path / "new", "edge.test")
        files[0].write_bytes(new[0].read_bytes())
        await echo(net, WSS)  # The key is still the old one.
        files[1].unlink()
        await echo(net, WSS)
        files[1].write_bytes(new[1].read_bytes())
        with pytest.raises(UnreachableError, match="its TLS certificate is not valid"):
            await echo(net, WSS)
        monkeypatch.setenv("SSL_CERT_FILE", str(new[0]))
        await echo(net, WSS)
        with pytest.raises(UnreachableError, match="IP address mismatch"):
            await echo(net, f"wss://{net.machine(net.edges[0]).host}:4001")


def test_unusable_certificate_files_are_named(tmp_path, files):
    chain, key = files
    with pytest.raises(UsageError, match=r"cannot read .*missing\.pem"):
        Certificate(chain, tmp_path / "missing.pem")
    with pytest.raises(UsageError, match="the key is another certificate's"):
        Certificate(chain, write_certificate(tmp_path / "other", "edge.test")[1])
    with pytest.raises(UsageError, match="must be PEM"):
        Certificate(key, chain)


def test_a_forwarded_address_counts_only_as_far_as_trusted_proxies_wrote_it():
    source = ConnectionGate(Limits(), b"secret", ["10.0.0.0/24", "127.0.0.1"]).source
    player = source("203.0.113.5")
    assert source("203.0.113.5", ["198.51.100.1"]) == source("203.0.113.5", ["127.0.0.1"]) == player
    assert source("127.0.0.1", ["127.0.0.1", "203.0.113.5"]) == player
    assert source("::ffff:10.0.0.1", ["forged", "203.0.113.5:4711", "10.0.0.2"]) == player
    assert source("10.0.0.1", ["[2001:db8::1]:80"]) == source("2001:db8::2") != player
    assert source("10.0.0.1", ["203.0.113.5", "unknown"]) == UNKNOWN
    assert source("10.0.0.1") == source("127.0.0.2", ["203.0.113.5"]) == LOOPBACK
    for text in ("0.0.0.0/0", "proxy.example.com"):
        with pytest.raises(UsageError):
            ConnectionGate(Limits(), b"secret", [text])


@pytest.mark.parametrize(("trusted", "admitted"), [(["10.0.0.1"], 6), ([], 2)])
async def test_players_behind_a_trusted_proxy_have_limits_of_their_own(tmp_path, autojump_clock, trusted, admitted):
    async with one_edge(tmp_path, limits=Limits(source_connections_max=2), trusted_proxies=trusted) as net:
        proxy = net.internet.machine("nginx", host="10.0.0.1")
        for player in [1, 1, 1, 1, 2, 2, 3, 3]:
            await send(net, REQUEST + b"X-Forwarded-For: 203.0.113.%d\r\n\r\n" % player, proxy)
        await trio.sleep(1)
        assert len(net.machine(net.edges[0]).sockets) == admitted
        assert bool(net.edges[0].counters["forwarded_untrusted"]) != bool(trusted)


@pytest.mark.parametrize(
    ("data", "answer"),
    [
        (b"GET / HTTP/1.1\r\nHost: edge.test\r\n\r\n", b"426 Upgrade Required"),
        (REQUEST.replace(b"GET", b"POST") + b"\r\n", b"426 Upgrade Required"),
        (REQUEST.replace(b"edge.test", b"\xff") + b"\r\n", b"426 Upgrade Required"),
        (REQUEST + b"Cookie: " + b"a" * HEAD_BYTES_MAX, b""),
        (b"\x16\x03\x01\x00\x05hello", b""),
        (REQUEST + b"\r\n" + frame(0x81, b"text"), b"s3pPLMBiTxaQ9kYGzzhZRbK+xOo="),
        (REQUEST + b"\r\n\x82\x01a", b"\x03\xea"),  # Not masked: code 1002.
        (REQUEST + b"\r\n" + frame(0xC2, b"compressed"), b"\x03\xea"),
        (REQUEST + b"\r\n" + frame(0x80, b"continues nothing"), b"\x03\xea"),
        (REQUEST + b"\r\n" + frame(0x89, b"hi") + frame(0x88, b"\x03\xe8") + b"more", b"\x8a\x02hi\x88\x02\x03\xe8"),
        (REQUEST + b"\r\n\x82\xff" + (2**62).to_bytes(8) + bytes(4) + b"\xff" * 2**16, b"101 Switching"),
    ],
    ids=range(11),
)
async def test_bad_bytes_end_one_connection_at_once(tmp_path, autojump_clock, files, data, answer):
    async with one_edge(tmp_path, files) as net:
        with trio.fail_after(1):
            assert answer in await read_to_end(await send(net, data))
        assert net.edges[0].counters["handshake_failed"] == 1
        await echo(net, WSS)


@pytest.mark.parametrize(
    ("start", "drip"),
    [(b"", b""), (REQUEST, b"X: y\r\n"), (b"\x16\x03\x01\x10\x00", b"a"), (REQUEST + b"\r\n", frame(0x89))],
    ids=["silent", "headers", "TLS", "pings"],
)
async def test_a_slow_client_is_cut_off(tmp_path, autojump_clock, files, start, drip):
    async with one_edge(tmp_path, files) as net:
        socket = await send(net, start)
        for _ in range(int(UPGRADE_S) - 1):
            await trio.sleep(1)
            await socket.send_all(drip)
        assert not net.edges[0].counters["handshake_failed"]
        await trio.sleep(2)
        assert net.edges[0].counters["handshake_failed"] == 1
        assert not net.machine(net.edges[0]).sockets


async def test_a_flood_of_empty_frames_is_slowed(tmp_path, autojump_clock):
    async with one_edge(tmp_path, limits=Limits(connection_requests_per_s=10)) as net:
        socket = await send(net, REQUEST + b"\r\n" + frame(0x82) * 700 + frame(0x82, offer("/noise")))
        _, socket = await read_http_head(socket)
        await echo(net, WS)
        assert trio.current_time() < 3
        while b"/noise" not in (chunk := await socket.receive_some(100)):
            assert chunk
        assert trio.current_time() > 4  # 100 a second, after a burst of 200.


async def test_members_connect_over_websockets_alone(tmp_path, autojump_clock, files):
    async with one_edge(tmp_path, files, announce=["wss://edge.test:4001"]) as net:
        trainer = await net.start("studio", key=net.keys.member)
        trainer.extra_addresses[net.edges[0].key] = [WSS]
        await until(lambda: net.edges[0].is_connected(trainer.key))
        await trio.sleep(120)  # Pings keep it open.
        assert trainer.status()["members"][0]["addresses"] == [WSS]
        assert trainer.is_connected(net.edges[0].key)
        assert not net.edges[0].counters["handshake_failed"]

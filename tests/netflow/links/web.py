"""Certificates and a small HTTP proxy, for tests of WebSockets."""

import base64
import contextlib
import datetime
import ipaddress

import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.links.sockets.layers import read_http_head


def write_certificate(folder, *hosts):
    """A self-signed certificate and its key, as two paths. A client trusts it through SSL_CERT_FILE."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, hosts[0])])
    names = [x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host) for host in hosts]
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName(names), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    folder.mkdir(exist_ok=True)
    (folder / "chain.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "chain.pem", folder / "key.pem"


async def serve_proxy(transport, listen, tunnels, credentials, wrap=lambda socket: socket, *, task_status):
    """Answer CONNECT for those with `credentials`, and append each target to `tunnels`."""

    async def pump(source, sink, scope):
        with contextlib.suppress(OSError):
            while data := await source.receive_some(2**16):
                await sink.send_all(data)
        scope.cancel()

    async def answer(client):
        with contextlib.closing(client), contextlib.suppress(OSError):
            head, client = await read_http_head(wrap(client))
            if b"\r\nProxy-Authorization: Basic " + base64.b64encode(credentials) + b"\r\n" not in head:
                return await client.send_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            tunnels.append(head.split()[1].decode())
            with contextlib.closing(await transport.dial(parse_address(tunnels[-1]))) as server:
                await client.send_all(b"HTTP/1.0 200 Connection established\r\n\r\n")
                async with trio.open_nursery() as pumps:
                    pumps.start_soon(pump, client, server, pumps.cancel_scope)
                    pumps.start_soon(pump, server, client, pumps.cancel_scope)

    with contextlib.closing(await transport.listen(parse_address(listen))) as listener:
        task_status.started(listener.addresses[0])
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(answer, await listener.accept())

"""TLS, which gets a connection past firewalls and into browsers. Secrecy and identity come from Noise, inside it."""

import contextlib
import logging
import ssl
from collections.abc import Iterator
from pathlib import Path

import trio

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.links.sockets.layers import RECEIVE_BYTES, Layer, protocol_error
from peerloom.netflow.links.sockets.transport import Socket

logger = logging.getLogger(__name__)


class Certificate:
    """A server's certificate chain and key, as PEM files. They are read again when either file changes."""

    def __init__(self, chain_file: Path, key_file: Path) -> None:
        self._files = chain_file, key_file
        self._seen = self._file_states()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """The newest pair that could be loaded: halfway through a renewal, that is the old one."""
        if self._seen != (states := self._file_states()):
            self._seen = states
            try:
                self._context = self._load()
                logger.info("loaded the renewed certificate in %s", self._files[0])
            except UsageError as error:
                logger.warning("%s; the previous certificate stays in use", error)
        return self._context

    def _file_states(self) -> list[tuple[int, ...]]:
        try:
            states = [path.stat() for path in self._files]
            return [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        try:
            for path in self._files:
                path.open("rb").close()  # OpenSSL would not say which one it cannot read.
            context.load_cert_chain(*self._files, password="")  # With None, OpenSSL would ask on the terminal.
        except ssl.SSLError as error:
            is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
            cause = "the key is another certificate's" if is_mismatch else "both must be PEM, without a passphrase"
            raise UsageError("cannot use the certificate {} with the key {}: {}".format(*self._files, cause)) from error
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}, for TLS: {error.strerror}") from error
        return context


def client_context() -> ssl.SSLContext:
    """Trusts the system's authorities, and Mozilla's too, since a frozen game may not find the system's."""
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context


class _TrioStream(trio.abc.Stream):
    def __init__(self, socket: Socket) -> None:
        self._socket = socket

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._socket.send_all(memoryview(data))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._socket.receive_some(max_bytes or RECEIVE_BYTES)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._socket.close()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except trio.BrokenResourceError as error:
        if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
            raise protocol_error(f"its TLS certificate is not valid: {cause.verify_message}") from error
        raise protocol_error(f"TLS failed: {getattr(cause, 'reason', None) or 'the connection ended'}") from error


class TlsSocket(Layer):
    """A client if given the server's `host`, and otherwise a server. The handshake happens on first use."""

    def __init__(self, inner: Socket, context: ssl.SSLContext, host: str | None = None) -> None:
        super().__init__(inner)
        self._stream = trio.SSLStream(
            _TrioStream(inner),
            context,
            server_hostname=host and host.rstrip("."),
            server_side=host is None,
            https_compatible=True,
        )

    async def send_all(self, data: bytes | memoryview) -> None:
        with _as_os_errors():
            await self._stream.send_all(data)

    async def receive_some(self, bytes_max: int) -> bytes:
        with _as_os_errors():
            return bytes(await self._stream.receive_some(bytes_max))

"""The encrypted session that follows a Noise handshake.

Sending only queues, and one task encrypts and writes. So a sender that is cancelled cannot leave half a message on
the socket, and frames that are sent together share a message and a system call.

libp2p's `/noise` is fixed to ChaCha20-Poly1305. Two of our own peers prefer the same handshake with Noise's other
standard cipher, AES-GCM, which most processors run in hardware.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import trio
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.links.sockets.buffered import Buffered, BufferedSocket

MESSAGE_BYTES_MAX = 2**16 - 1 - 16  # Noise's largest message, less its tag.
SMALL_BYTES = 2**14  # Smaller messages and frames are rate-limited, since each costs time however few its bytes.
_TAG_BYTES = 16
_QUEUE_BYTES = 2**18  # Senders wait above this.
_QUEUE_BYTES_MAX = 2**20  # Only replies to a peer that sends and never reads can go this far.


class CipherSuite(NamedTuple):
    name: bytes
    cipher: type[AESGCM] | type[ChaCha20Poly1305]
    nonce: Callable[[int], bytes]


SUITES = {  # By protocol, the preferred first.
    "/peerloom/noise-aesgcm/1.0.0": CipherSuite(b"Noise_XX_25519_AESGCM_SHA256", AESGCM, struct.Struct(">4xQ").pack),
    "/noise": CipherSuite(b"Noise_XX_25519_ChaChaPoly_SHA256", ChaCha20Poly1305, struct.Struct("<4xQ").pack),
}


class NoiseSession(Buffered):
    def __init__(
        self, socket: BufferedSocket, remote_key: bytes, suite: CipherSuite, sending_key: bytes, receiving_key: bytes
    ) -> None:
        self.socket = socket
        self.remote_key = remote_key
        self.delay_s: Callable[[int], float] | None = None  # For a non-member that sent this many small frames.
        self._encrypt = suite.cipher(sending_key).encrypt
        self._decrypt = suite.cipher(receiving_key).decrypt
        self._nonce = suite.nonce
        self._sent = self._received = 0
        self._queue: list[bytes] = []
        self._queued_bytes = 0
        self._sender = trio.lowlevel.ParkingLot()
        self.drained = trio.lowlevel.ParkingLot()  # Woken when the queue empties.

    @property
    def is_full(self) -> bool:
        return self._queued_bytes >= _QUEUE_BYTES

    def send(self, frame: bytes) -> None:
        """Queue at most MESSAGE_BYTES_MAX."""
        if self._queued_bytes > _QUEUE_BYTES_MAX:
            self.socket.close("the peer does not read")
            return
        self._queue.append(frame)
        self._queued_bytes += len(frame)
        self._sender.unpark_all()

    async def write(self, data: bytes) -> None:
        """Send at once. For use before `run_sender` starts."""
        self.send(data)
        await self.socket.write(self._seal_queue())

    async def run_sender(self) -> None:
        while True:
            if not self._queue:
                await self._sender.park()
            await self.socket.write(self._seal_queue())

    def _seal_queue(self) -> bytes:
        messages: list[list[bytes]] = []
        space = 0
        for frame in self._queue:
            if len(frame) > space:
                messages.append([])
                space = MESSAGE_BYTES_MAX
            messages[-1].append(frame)
            space -= len(frame)
        parts = []
        for frames in messages:
            sealed = self._encrypt(self._nonce(self._sent), b"".join(frames), None)
            self._sent += 1
            parts += [len(sealed).to_bytes(2), sealed]
        self._queue = []
        self._queued_bytes = 0
        self.drained.unpark_all()
        return b"".join(parts)

    async def throttle(self, frames: int) -> None:
        if self.delay_s is not None and (wait_s := self.delay_s(frames)):
            await trio.sleep(wait_s)

    async def _next_chunk(self) -> bytes:
        size = int.from_bytes(await self.socket.read_exactly(2))
        if size <= _TAG_BYTES:
            raise MalformedError("a Noise message is empty")
        if size < SMALL_BYTES:
            await self.throttle(1)
        try:
            plain = self._decrypt(self._nonce(self._received), await self.socket.read_exactly(size), None)
        except InvalidTag:
            raise MalformedError("a Noise message does not decrypt") from None
        self._received += 1
        return plain

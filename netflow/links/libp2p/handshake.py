"""libp2p's Noise XX handshake, in which each side proves its Ed25519 identity by signing its static Noise key.

The three messages are the dialer's, which is empty, then the listener's proof, then the dialer's. So a dialer that
has reached the wrong peer never says who it is.
"""

import random
from typing import Any

import nacl.signing
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from noise.backends.default.keypairs import KeyPair25519
from noise.connection import Keypair, NoiseConnection

from peerloom.netflow.base import protobuf
from peerloom.netflow.base.errors import PeerloomError, UntrustedError
from peerloom.netflow.links.libp2p.identity import decode_key, encode_key
from peerloom.netflow.links.libp2p.noise import CipherSuite, NoiseSession
from peerloom.netflow.links.sockets.buffered import BufferedSocket
from peerloom.netflow.signing import SigningKey

_SIGNED_PREFIX = b"noise-libp2p-static-key:"
_IDENTITY_KEY, _IDENTITY_SIGNATURE = 1, 2  # The fields of NoiseHandshakePayload.


def _proven_key(proof: bytes, static_key: bytes) -> bytes:
    fields = {number: value for number, value, _ in protobuf.fields(memoryview(proof)) if not isinstance(value, int)}
    key = decode_key(bytes(fields[_IDENTITY_KEY]))
    nacl.signing.VerifyKey(key).verify(_SIGNED_PREFIX + static_key, bytes(fields[_IDENTITY_SIGNATURE]))
    return key


class Handshaker:
    def __init__(self, key: SigningKey, rng: random.Random) -> None:
        self._rng = rng
        self._static = rng.randbytes(32)
        public = X25519PrivateKey.from_private_bytes(self._static).public_key().public_bytes_raw()
        signature = nacl.signing.SigningKey(key.seed).sign(_SIGNED_PREFIX + public).signature
        self._proof = protobuf.encode((_IDENTITY_KEY, encode_key(key.public)), (_IDENTITY_SIGNATURE, signature))

    async def secure(self, socket: BufferedSocket, suite: CipherSuite, expected_key: bytes | None) -> NoiseSession:
        """Shake hands as the dialer, who knows whom to expect, or as the listener."""
        noise = self._start(suite, is_dialer=expected_key is not None)
        state = noise.noise_protocol.handshake_state  # The library lets go of it after the last message.

        async def send(payload: bytes) -> None:
            message = bytes(noise.write_message(payload))
            await socket.write(len(message).to_bytes(2) + message)

        async def receive() -> bytes:
            size = int.from_bytes(await socket.read_exactly(2))
            return bytes(noise.read_message(bytes(await socket.read_exactly(size))))

        try:
            if expected_key is None:
                await receive()
                await send(self._proof)
            else:
                await send(b"")
            remote_key = _proven_key(await receive(), state.rs.public_bytes)
            if expected_key is not None:
                if remote_key != expected_key:
                    raise UntrustedError("it is another peer than the charter names")
                await send(self._proof)
        except PeerloomError:
            raise
        except Exception as error:  # Bad bytes raise errors of three libraries.
            raise UntrustedError(f"the Noise handshake failed ({type(error).__name__})") from error
        ciphers = noise.noise_protocol
        return NoiseSession(socket, remote_key, suite, ciphers.cipher_state_encrypt.k, ciphers.cipher_state_decrypt.k)

    def _start(self, suite: CipherSuite, *, is_dialer: bool) -> Any:
        noise = NoiseConnection.from_name(suite.name)
        noise.set_keypair_from_private_bytes(Keypair.STATIC, self._static)
        noise.noise_protocol.dh_fn.generate_keypair = lambda: KeyPair25519.from_private_bytes(self._rng.randbytes(32))
        noise.set_as_initiator() if is_dialer else noise.set_as_responder()
        noise.start_handshake()
        return noise

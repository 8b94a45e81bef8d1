"""The least that storing three copies can cost in Python: encrypt, send, hash and sync, and nothing else.

`ingest_floor.py FILE` is one of three servers. It decrypts each blob (AES-GCM, as between our peers), hashes it,
appends it to FILE and answers with the hash after a sync, which all the blobs that are waiting share.
"""

import hashlib
import os
import socket
import sys

import trio
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

CIPHER, NONCE = AESGCM(bytes(32)), bytes(12)  # Nothing here is secret.


async def _receive(stream: trio.SocketStream, size: int) -> bytearray:
    data = bytearray(size)
    left = memoryview(data)
    while left:
        if not (count := await stream.socket.recv_into(left)):
            raise EOFError
        left = left[count:]
    return data


async def store(streams: list[trio.SocketStream], blob: bytes) -> None:
    """A client's part: return once every server has synced the blob."""
    digest = hashlib.sha256(blob).digest()
    for stream in streams:
        await stream.send_all((len(blob) + 16).to_bytes(4, "big") + CIPHER.encrypt(NONCE, blob, None))
    for stream in streams:
        assert await _receive(stream, 32) == digest


async def serve(path: str) -> None:
    sender, receiver = trio.open_memory_channel(1000)

    async def take(stream: trio.SocketStream) -> None:
        try:
            while True:
                size = int.from_bytes(await _receive(stream, 4), "big")
                blob, synced = CIPHER.decrypt(NONCE, await _receive(stream, size), None), trio.Event()
                digest = hashlib.sha256(blob).digest()
                sender.send_nowait((blob, synced))
                await synced.wait()
                await stream.send_all(digest)
        except (EOFError, OSError, trio.BrokenResourceError):
            return

    def write(blobs: list[bytes]) -> None:
        file.writelines(blobs)
        file.flush()
        os.fsync(file.fileno())

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1", backlog=socket.SOMAXCONN)
    print(listeners[0].socket.getsockname()[1], flush=True)
    with open(path, "wb") as file:  # noqa: PTH123
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, take, listeners)
            async for first in receiver:
                group = [first, *(receiver.receive_nowait() for _ in range(receiver.statistics().current_buffer_used))]
                await trio.to_thread.run_sync(write, [blob for blob, _ in group])
                for _, synced in group:
                    synced.set()


if __name__ == "__main__":
    trio.run(serve, sys.argv[1])

"""Blobs by CID. A broken transfer resumes where it stopped, at the same source or the next."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from peerloom.netflow.base.cid import Cid, cid_text
from peerloom.netflow.base.errors import MalformedError, PeerloomError, RefusedError, UnreachableError
from peerloom.netflow.base.wire import Message
from peerloom.netflow.methods import BLOB_BYTES_MAX, Caller, Feed

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

PIECE_BYTES = 2**18 - 256  # The most that a broken transfer loses. With its head, it fills four Noise messages.
_RESUMES_MAX = 20  # At one source, and only while each attempt brings more bytes.

Size = Annotated[int, Meta(ge=0, le=BLOB_BYTES_MAX)]


class BlobRequest(Message):
    cid: Cid
    offset: Size = 0


class BlobPiece(Message):
    size: Size  # Of the whole blob.
    data: memoryview  # PIECE_BYTES, or all that remains.


BLOB = Feed("net.blob", BlobRequest, BlobPiece, event_bytes_max=BLOB_BYTES_MAX + 64, request_bytes_max=256)


def serve_blobs(peer: "Peer", find: Callable[[Caller, bytes], Awaitable[bytes | None]]) -> None:
    async def send_pieces(caller: Caller, wanted: BlobRequest, send: Callable[[BlobPiece], Awaitable[None]]) -> None:
        blob = await find(caller, wanted.cid)
        if blob is None:
            raise RefusedError("missing", f"this peer does not have {cid_text(wanted.cid)}")
        with peer.holding(caller, len(blob)):
            for start in range(wanted.offset, max(len(blob), wanted.offset + 1), PIECE_BYTES):
                await send(BlobPiece(len(blob), memoryview(blob)[start : start + PIECE_BYTES]))

    peer.serve_feed(BLOB, send_pieces)


class _Download:
    """What has arrived so far, and from whom. Pieces are hashed as they come."""

    def __init__(self, peer: "Peer", cid: bytes) -> None:
        self._peer = peer
        self._cid = cid
        self._restart()

    def _restart(self) -> None:
        self._pieces: list[memoryview] = []
        self._received = 0
        self._hash = hashlib.sha256()
        self._senders: set[bytes] = set()

    async def finish_from(self, source: bytes) -> bytes:
        for _ in range(_RESUMES_MAX):
            before = self._received
            try:
                await self._read(source)
            except UnreachableError:
                if self._received == before:
                    raise
                continue
            if self._hash.digest() == self._cid[4:]:
                return b"".join(self._pieces)
            is_only_sender = self._senders == {source}
            self._restart()  # If other sources sent part of it, they may be at fault, so this one starts again.
            if is_only_sender:
                self._peer.penalize(source, "blob_corrupt")
                raise MalformedError(f"the bytes do not match {cid_text(self._cid)}")
        raise UnreachableError("the transfer keeps breaking")

    async def _read(self, source: bytes) -> None:
        size: int | None = None

        async def take(piece: BlobPiece) -> None:
            nonlocal size
            is_due = size is None or (size == piece.size and self._received < size)
            if not is_due or len(piece.data) != min(PIECE_BYTES, max(0, piece.size - self._received)):
                self._peer.penalize(source, "blob_corrupt")
                raise MalformedError("the pieces of a blob do not add up")
            size = piece.size
            self._pieces.append(piece.data)
            self._hash.update(piece.data)
            self._received += len(piece.data)
            self._senders.add(source)

        await self._peer.read_feed(source, BLOB, BlobRequest(self._cid, self._received), take)
        if size is None or self._received < size:
            raise UnreachableError("the transfer stopped short")


async def fetch_blob(peer: "Peer", cid: bytes, sources: Sequence[bytes]) -> bytes:
    """The verified blob, from the first of `sources` that has it.

    If none delivers, it raises UnreachableError when one could not be asked, since that one may have it.
    Otherwise MalformedError when one sent wrong bytes, and otherwise a RefusedError: "missing" only if all said so.
    """
    download = _Download(peer, cid)
    errors: list[PeerloomError] = []
    for source in sources:
        try:
            return await download.finish_from(source)
        except (UnreachableError, MalformedError, RefusedError) as error:
            errors.append(error)
    await trio.lowlevel.checkpoint()
    raise min(errors, key=_error_rank, default=UnreachableError(f"no peer is known to have {cid_text(cid)}"))


def _error_rank(error: PeerloomError) -> int:
    if isinstance(error, RefusedError):
        return 3 if error.reason == "missing" else 2
    return 0 if isinstance(error, UnreachableError) else 1

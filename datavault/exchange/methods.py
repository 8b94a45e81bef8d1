"""The vault's wire methods. docs/vault.md describes each one."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.netflow.base.cid import Cid
from peerloom.netflow.base.wire import Bytes16, Bytes32, Count, Label, Message
from peerloom.netflow.methods import BLOB_BYTES_MAX, Method, Topic

BATCH_BLOBS_MAX = 256
BATCH_BYTES = 2 * 2**20  # Blobs share a message up to this size. A larger one travels alone.
PAGE_ITEMS_MAX = 1000
TAGS_MAX = 1000  # In one query.
TICKET_BYTES_MAX = 512
_BATCH_BYTES_MAX = BLOB_BYTES_MAX + 2**14

_Data = Annotated[bytes, Meta(min_length=1, max_length=BLOB_BYTES_MAX)]
_Nonce = Annotated[bytes, Meta(max_length=16)]
_Batch = Meta(max_length=BATCH_BLOBS_MAX)
_Page = Meta(max_length=PAGE_ITEMS_MAX)


class Put(Message):
    kind: BlobKind
    blobs: Annotated[tuple[_Data, ...], Meta(min_length=1, max_length=BATCH_BLOBS_MAX)]
    ticket: Annotated[bytes, Meta(max_length=TICKET_BYTES_MAX)] = b""


class Receipts(Message):
    signed: Annotated[tuple[bytes, ...], Meta(max_length=4096)]
    problem: Label = ""  # Why there are too few, such as "full".


class Copy(Message):
    blobs: Annotated[tuple[tuple[BlobKind, _Data], ...], _Batch]


class Cursor(Message):
    """A place in one edge's journal. The epoch is new whenever that edge's index is.

    An edge that is restored from a backup gives the same numbers to other items. The nonce, which is drawn for each
    batch of items, tells the two histories apart.
    """

    epoch: Bytes16 = bytes(16)
    seq: Count = 0
    nonce: _Nonce = b""


class JournalEntry(Message, array_like=True):
    kind: BlobKind
    cid: Cid
    size: Count


class ReadJournal(Message):
    after: Cursor
    flush: bool = False  # Announce what is still gathering. Only the studio may ask.
    process: _Nonce = b""  # Drawn by the reader when it starts, so that two daemons with one key are noticed.


class JournalPage(Message):
    """What changed at an edge between two places in its journal, and whether that edge is full or leaving."""

    after: Count
    cursor: Cursor
    more: bool
    release_epoch: Count  # A reader that is behind this cannot verify the newest orders.
    held: Annotated[tuple[JournalEntry, ...], _Page] = ()
    lost: Annotated[tuple[Cid, ...], _Page] = ()
    claims: Annotated[tuple[Bytes32, ...], _Page] = ()  # Erasure tokens that matched nothing there.
    full: bool = False
    leaving: bool = False
    after_nonce: _Nonce = b""  # That of the cursor at `after`.
    reader_cloned: bool = False  # Another daemon reads this journal under the reader's key.


class Cids(Message):
    cids: Annotated[tuple[Cid, ...], _Batch]


class Blobs(Message):
    """Answers for the first CIDs asked, as many as fit. One that is not held is empty."""

    blobs: Annotated[tuple[bytes, ...], _Batch]


class BlobOffer(Message):
    cids: Annotated[tuple[Cid, ...], _Page]
    sending: bool = True  # False only asks.


class OfferReply(IntEnum):
    HELD = 1
    WANTED = 2
    LATER = 3  # Another edge is sending it, it is here and not yet in the journal, or it is retired here.
    FULL = 4


class OfferReplies(Message):
    replies: Annotated[tuple[OfferReply, ...], _Page]


class Challenge(Message):
    nonce: Bytes32
    cids: Annotated[tuple[Cid, ...], _Batch]


class Proofs(Message):
    """For each CID, the SHA-256 of the nonce, the edge's key and the blob. Empty if it is not held."""

    proofs: Annotated[tuple[Annotated[bytes, Meta(max_length=32)], ...], _Batch]


class TagState(IntEnum):
    """Where edges disagree, the highest holds."""

    UNKNOWN = 0
    USED = 1  # A shard has it, or had it until it was retired or archived.
    ERASED = 2  # Its token has been shown.


class TagQuery(Message):
    """Asks which erasure tags are in use. A home's own count of them may have been restored from a backup."""

    tags: Annotated[tuple[Bytes32, ...], Meta(max_length=TAGS_MAX)]
    everywhere: bool = False  # Ask the other edges too. Each knows every token, but only its own shards.


class TagStates(Message):
    states: Annotated[bytes, Meta(max_length=TAGS_MAX)]  # A TagState for each tag.
    edges: Count  # How many answered.


PUT = Method("vault/put/1", Put, Receipts, "anyone", _BATCH_BYTES_MAX, answer_bytes_max=4 * 2**20, timeout_s=60)
COPY = Method("vault/copy/1", Copy, Receipts, "member", _BATCH_BYTES_MAX)
JOURNAL = Method("vault/journal/1", ReadJournal, JournalPage, "member")
GET = Method("vault/get/1", Cids, Blobs, "member", answer_bytes_max=_BATCH_BYTES_MAX)
OFFER = Method("vault/offer/1", BlobOffer, OfferReplies, "member")
PROVE = Method("vault/prove/1", Challenge, Proofs, "member")
TAGS = Method("vault/tags/1", TagQuery, TagStates, "anyone")
ANNOUNCEMENTS = Topic("vault/announce/1", JournalPage)

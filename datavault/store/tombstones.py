"""Which blobs tokens and orders keep out of a store. The outcome is the same in whatever order blobs arrive.

A token erases the shards that carry its tag, and stays to keep them out. An order keeps out the blobs that it names
until a later one restores them. Both are blobs themselves, so a rebuilt index obeys them too. A store notes all the
orders of a batch before it carries out any, so that an archiving and its undoing cancel.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import CONTENT, Blob, BlobKind
from peerloom.datavault.exchange.methods import JournalEntry
from peerloom.datavault.exchange.signed import Action, VaultOrder, opened
from peerloom.datavault.store.blobs import BlobStore
from peerloom.datavault.store.index import LIST_MAX, StoreIndex
from peerloom.datavault.store.packs import PACK_BYTES
from peerloom.netflow.base.wire import decode


def metadata_first(blobs: Iterable[Blob]) -> Iterator[tuple[list[Blob], list[Blob]]]:
    """Batches to store. Each is its tokens, orders and records, and then the content that those may keep out."""
    for batch in batches(blobs, lambda blob: len(blob.data), count=LIST_MAX, size=PACK_BYTES):
        yield [blob for blob in batch if blob.kind not in CONTENT], [blob for blob in batch if blob.kind in CONTENT]


class Tombstones:
    """It owns the table `orders`, which has the order that holds for each blob."""

    def __init__(self, index: StoreIndex, blobs: BlobStore, oldest_epoch: Callable[[], int]) -> None:
        """Orders from before the release epoch `oldest_epoch()` have no force."""
        self.kept_out = 0  # Blobs that `allowed` left out, since this object was made.
        self._index = index
        self._blobs = blobs
        self._oldest_epoch = oldest_epoch

    def ordered_out(self, cids: Sequence[bytes]) -> set[bytes]:
        query = "SELECT cid FROM orders WHERE epoch >= ? AND action != 'restore' AND cid IN (%s)"
        return self._index.found_among(query, cids, self._oldest_epoch())

    def erased(self, tags: Sequence[bytes]) -> set[bytes]:
        return self._blobs.tags_among(tags, BlobKind.TOKEN)

    def gone(self, blobs: Sequence[Blob]) -> set[bytes]:
        """The CIDs of those that a token or an order keeps out."""
        erased = self.erased([blob.tag for blob in blobs])
        return self.ordered_out([blob.cid for blob in blobs]) | {blob.cid for blob in blobs if blob.tag in erased}

    def allowed(self, content: Sequence[Blob]) -> list[Blob]:
        """Those that may be stored. The others no longer count as missing."""
        gone = self.gone(content)
        self.kept_out += len(gone)
        self._blobs.missing.forget(sorted(gone))
        return [blob for blob in content if blob.cid not in gone]

    def lacking(self, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        """Those that are neither here nor ordered out."""
        cids = [entry.cid for entry in entries]
        unwanted = self._blobs.among(cids) | self.ordered_out(cids)
        return [entry for entry in entries if entry.cid not in unwanted]

    def known_tags(self, tags: Sequence[bytes]) -> set[bytes]:
        """Those of a blob that is here or was damaged here, or that an order names."""
        ordered = self._index.found_among("SELECT tag FROM orders WHERE tag IN (%s)", tags)
        return ordered | self._blobs.tags_among(tags) | self._blobs.missing.tags_among(tags)

    def note(self, blob: Blob) -> list[bytes]:
        """Take note of a new blob, and remove what it supersedes. Returns the CIDs that it names, if it is an order."""
        if blob.kind == BlobKind.RECORD:
            self._keep_newest(blob)
        return self._note_order(blob) if blob.kind == BlobKind.ORDER else []

    def signed_before(self, epoch: int) -> list[tuple[bytes, bytes, Action]]:
        """The CID, tag and action for each blob that an order from before this release epoch keeps out."""
        return self._index.rows("SELECT cid, tag, action FROM orders WHERE epoch < ? AND action != 'restore'", epoch)

    def cancel_orders(self, cids: Sequence[bytes]) -> None:
        self._index.change_among("DELETE FROM orders WHERE cid IN (%s)", cids)

    def _note_order(self, blob: Blob) -> list[bytes]:
        signed = opened(blob.data)
        order = decode(signed.body, VaultOrder)
        self._index.change_each(
            """INSERT INTO orders VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
            SET epoch = ?3, number = ?4, action = ?5 WHERE (?3, ?4) > (epoch, number)""",
            [(cid, tag, signed.epoch, order.number, order.action) for cid, tag in order.blobs],
        )
        if signed.epoch > (self._index.setting("order_epoch") or 0):  # The studio has begun to restate its orders.
            self._index.set_setting("order_epoch", signed.epoch)
            for stored in self._blobs.of_kind(BlobKind.ORDER):
                if (older := self._blobs.load(stored)) and opened(older.data).epoch < signed.epoch:
                    self._blobs.remove([stored])
        return [cid for cid, _ in order.blobs]

    def _keep_newest(self, record: Blob) -> None:
        twins = self._blobs.tagged([record.tag], BlobKind.RECORD)
        if len(twins) > 1:
            orders = [(opened(twin.data).order, stored) for stored in twins if (twin := self._blobs.load(stored))]
            self._blobs.remove([stored for _, stored in sorted(orders)[:-1]])

"""The blobs that a store should have and does not. It owns the table `missing`.

A blob that was damaged here keeps its tag, so that its token is still recognized. One that has never been here has no
tag, and is called awaited.
"""

from collections.abc import Iterable, Sequence

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import JournalEntry
from peerloom.datavault.store.index import StoreIndex


class MissingBlobs:
    def __init__(self, index: StoreIndex) -> None:
        self._index = index

    def note_damaged(self, cid: bytes, kind: int, tag: bytes) -> None:
        self._index.insert("INSERT OR IGNORE INTO missing", [(cid, kind, tag)])

    def note_awaited(self, shards: Iterable[bytes]) -> None:
        self._index.insert("INSERT OR IGNORE INTO missing", [(cid, BlobKind.SHARD, None) for cid in shards])

    def after(self, cid: bytes) -> list[JournalEntry]:
        """The next few by CID. Their sizes are not known."""
        rows = self._index.rows("SELECT kind, cid FROM missing WHERE cid > ? ORDER BY cid LIMIT 256", cid)
        return [JournalEntry(BlobKind(kind), cid, 0) for kind, cid in rows]

    def damaged(self) -> list[bytes]:
        return self._index.column("SELECT cid FROM missing WHERE tag IS NOT NULL")

    def awaited(self) -> list[bytes]:
        return self._index.column("SELECT cid FROM missing WHERE tag IS NULL")

    def count_awaited(self) -> int:
        return int(self._index.value("SELECT count(*) FROM missing WHERE tag IS NULL"))

    def tags_among(self, tags: Sequence[bytes]) -> set[bytes]:
        return self._index.found_among("SELECT tag FROM missing WHERE tag IN (%s)", tags)

    def forget(self, cids: Sequence[bytes]) -> None:
        self._index.change_among("DELETE FROM missing WHERE cid IN (%s)", cids)

    def forget_awaited(self, cids: Sequence[bytes]) -> int:
        return self._index.change_among("DELETE FROM missing WHERE +tag IS NULL AND cid IN (%s)", cids)

    def forget_erased(self, tags: Sequence[bytes]) -> None:
        self._index.change_among(f"DELETE FROM missing WHERE kind = {BlobKind.SHARD} AND tag IN (%s)", tags)

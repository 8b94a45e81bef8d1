"""The blobs that the studio has yet to give to the edges, in the table `outbox`."""

from collections.abc import Sequence

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.store.index import StoreIndex

_QUEUE = "INSERT OR IGNORE INTO outbox SELECT NULL, cid, kind FROM blobs WHERE"


class MirrorOutbox:
    def __init__(self, index: StoreIndex) -> None:
        self._index = index

    def add(self, cids: Sequence[bytes]) -> None:
        self._index.change_among(f"{_QUEUE} cid IN (%s)", cids)

    def add_newer_than(self, last_id: int) -> None:
        self._index.change(f"{_QUEUE} id > ? AND kind != ?", last_id, BlobKind.NOTE)

    def oldest(self, kind: BlobKind) -> list[tuple[bytes, int]]:
        """The CIDs and sizes of the next blobs to send. One that has been removed since has the size 0."""
        query = """SELECT cid, coalesce(size, 0) FROM outbox LEFT JOIN blobs USING (cid)
            WHERE outbox.kind = ? ORDER BY outbox.id LIMIT 1024"""
        return self._index.rows(query, kind)

    def remove(self, cids: Sequence[bytes]) -> None:
        self._index.change_among("DELETE FROM outbox WHERE cid IN (%s)", cids)

    def count(self) -> int:
        return int(self._index.value("SELECT count(*) FROM outbox"))

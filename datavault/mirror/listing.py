"""Which shards the studio has, here or in the archive, and the log of their arrivals and departures."""

from collections.abc import Generator, Iterable, Sequence
from typing import Literal, NamedTuple

from peerloom.datavault.exchange.signed import Action
from peerloom.datavault.store.index import StoreIndex

EventKind = Literal["arrived", "erased", "retired"]

_ORDERED = "FROM listed CROSS JOIN orders USING (cid) WHERE action"
_RETIRED = "FROM orders WHERE action = 'retire' AND cid NOT IN (SELECT cid FROM listed)"


class Event(NamedTuple):
    seq: int
    cid: bytes
    kind: EventKind


class Listed(NamedTuple):
    cid: bytes
    size: int
    since: float  # When the studio first saw it, or restored it, by the retention clock.


class ShardListing:
    """It owns the tables `listed`, `events` and `retired_elsewhere`."""

    def __init__(self, index: StoreIndex) -> None:
        self._index = index

    def events(self, after: int) -> list[Event]:
        return list(map(Event._make, self._index.rows("SELECT * FROM events WHERE seq > ? ORDER BY seq", after)))

    def last_event(self) -> int:
        return self._index.value("SELECT max(seq) FROM events") or 0

    def log(self, kind: EventKind, cids: Iterable[bytes]) -> None:
        self._index.insert("INSERT INTO events", [(None, cid, kind) for cid in cids])

    def number_events_above(self, seq: int) -> None:
        self._index.change("INSERT INTO sqlite_sequence VALUES ('events', ?)", seq)

    def has(self, cid: bytes) -> bool:
        return bool(self._index.value("SELECT 1 FROM listed WHERE cid = ?", cid))

    def among(self, cids: Sequence[bytes]) -> dict[bytes, tuple[bytes, int]]:
        """The tag and size of those that are listed."""
        rows = self._index.rows_among("SELECT cid, tag, size FROM listed WHERE cid IN (%s)", cids)
        return {cid: (tag, size) for cid, tag, size in rows}

    def oldest_first(self) -> Generator[Listed, None, None]:
        """The shards that are on this disk. The index stays locked until the iterator ends or is closed."""
        query = "SELECT cid, blobs.size, since FROM blobs CROSS JOIN listed USING (cid) ORDER BY blobs.id"
        with self._index.cursor(query) as rows:
            yield from map(Listed._make, rows)

    def archived(self) -> list[bytes]:
        return self._index.column(f"SELECT cid {_ORDERED} = 'archive' ORDER BY id")

    def under_order(self, action: Action, cids: Sequence[bytes]) -> set[bytes]:
        """Those that are listed, and whose standing order is this."""
        return self._index.found_among(f"SELECT cid {_ORDERED} = ? AND cid IN (%s)", cids, action)

    def retired(self) -> list[bytes]:
        return self._index.column(f"SELECT cid {_RETIRED}")

    def retired_elsewhere(self) -> list[bytes]:
        """The shards that are still listed here, though another copy of the home retired them, or a thief did."""
        query = """SELECT cid FROM retired_elsewhere CROSS JOIN listed USING (cid) CROSS JOIN orders USING (cid)
            WHERE action = 'retire'"""
        return self._index.column(query)

    def note_retired_elsewhere(self, cids: Sequence[bytes]) -> None:
        statement = f"INSERT OR IGNORE INTO retired_elsewhere SELECT cid {_ORDERED} = 'retire' AND cid IN (%s)"
        self._index.change_among(statement, cids)

    def add(self, shards: Iterable[tuple[bytes, bytes, int]], since: float) -> None:
        """List each (CID, tag, size) that is not listed yet."""
        last_id = self._index.value("SELECT max(id) FROM listed") or 0
        self._index.insert("INSERT OR IGNORE INTO listed", [(None, *shard, since) for shard in shards])
        self._index.change("INSERT INTO events SELECT NULL, cid, 'arrived' FROM listed WHERE id > ?", last_id)

    def retire(self, cids: Sequence[bytes]) -> None:
        self._remove(list(self.among(cids)), "retired")

    def erase(self, tags: Sequence[bytes]) -> list[bytes]:
        """Log these shards as erased, and return their CIDs. Retired ones count too: a model may have used them."""
        queries = (f"SELECT cid {_RETIRED} AND tag IN (%s)", "SELECT cid FROM listed WHERE tag IN (%s)")
        cids = [cid for query in queries for (cid,) in self._index.rows_among(query, tags)]
        self._remove(cids, "erased")
        return cids

    def since(self, cids: Sequence[bytes]) -> dict[bytes, float]:
        """When the studio first saw those that are listed, by the retention clock."""
        return dict(self._index.rows_among("SELECT cid, since FROM listed WHERE cid IN (%s)", cids))

    def latest_since(self) -> float | None:
        return self._index.value("SELECT max(since) FROM listed") or None

    def set_since(self, cids: Sequence[bytes], since: float) -> None:
        self._index.change_among("UPDATE listed SET since = ? WHERE cid IN (%s)", cids, since)

    def cap_since(self, latest: float) -> None:
        self._index.change("UPDATE listed SET since = ?1 WHERE since > ?1", latest)

    def _remove(self, cids: Sequence[bytes], kind: EventKind) -> None:
        self._index.change_among("DELETE FROM listed WHERE cid IN (%s)", cids)
        self._index.change_among("DELETE FROM retired_elsewhere WHERE cid IN (%s)", cids)
        self.log(kind, cids)

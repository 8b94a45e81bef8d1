"""For each shard on this edge: which other edges hold it, and whether repair should look at it."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

from peerloom.datavault.exchange.methods import PAGE_ITEMS_MAX
from peerloom.datavault.store.index import StoreIndex
from peerloom.netflow.trust_store import TrustStore


class RepairState(IntEnum):
    DUE = 0  # Repair should look at it.
    SETTLED = 1
    WAITING = 2  # For an edge that is down or full, or for enough edges to make up its copies.


class ShardCopies(NamedTuple):
    id: int
    cid: bytes
    size: int
    holders: list[bytes]  # Other edges.


def _holder_mark(edge: bytes) -> str:
    """How an edge appears in a list of holders."""
    return edge[:6].hex() + " "


class ReplicaTable:
    """It owns the columns `state` and `holders` of `copies`. A query says `state != 1` to use the partial index."""

    def __init__(self, index: StoreIndex, trust_store: TrustStore) -> None:
        self._index = index
        self._trust_store = trust_store

    def after(self, last_id: int, limit: int = PAGE_ITEMS_MAX) -> list[ShardCopies]:
        return self._select("blob > ? ORDER BY blob LIMIT ?", last_id, limit)

    def due(self, last_id: int, up_to: int) -> list[ShardCopies]:
        """The next shards that are due, up to this place in the journal."""
        where = f"state != 1 AND state = 0 AND blob > ? AND +seq <= ? ORDER BY blob LIMIT {PAGE_ITEMS_MAX}"
        return self._select(where, last_id, up_to)

    def by_id(self, ids: list[int]) -> list[ShardCopies]:
        return self._select("blob IN (SELECT value FROM json_each(?))", str(ids))

    def sample(self, share: float, count: int = 256) -> list[ShardCopies]:
        """Consecutive shards from this share of the way through the store, going on from the first after the last."""
        start = int(share * (self._index.value("SELECT max(blob) + 1 FROM copies") or 0))
        shards = self.after(start - 1, count)
        return shards + self._select("blob < ? ORDER BY blob LIMIT ?", start, count - len(shards))

    def unsettled(self, up_to: int) -> list[tuple[list[bytes], int]]:
        """The unsettled shards up to this place in the journal, counted by the other edges that hold them."""
        holders = self._holders_reader()
        query = "SELECT holders, count(*) FROM copies WHERE state != 1 AND +seq <= ? GROUP BY holders"
        return [(holders(marks), count) for marks, count in self._index.rows(query, up_to)]

    def note_holder(self, edge: bytes, cids: Iterable[bytes], holds: bool) -> None:
        """A change of holders makes a shard due."""
        change, known = ("holders || ?1", "NOT") if holds else ("replace(holders, ?1, '')", "")
        statement = f"""UPDATE copies SET holders = {change}, state = 0 WHERE {known} instr(holders, ?1)
            AND blob IN (SELECT id FROM blobs WHERE +kind = 1 AND cid IN (%s))"""
        self._index.change_among(statement, list(cids), _holder_mark(edge))

    def forget_holder(self, edge: bytes) -> None:
        statement = "UPDATE copies SET holders = replace(holders, ?1, ''), state = 0 WHERE instr(holders, ?1)"
        self._index.change(statement, _holder_mark(edge))

    def set_states(self, states: dict[int, RepairState], as_of: dict[int, list[bytes]]) -> None:
        """Leaves alone a shard whose holders have changed from `as_of`, by id, while repair was looking."""
        with self._index.writing():
            current = self.by_id(list(states))
            rows = [(states[row.id], row.id) for row in current if set(row.holders) == set(as_of[row.id])]
            self._index.change_each("UPDATE copies SET state = ? WHERE blob = ?", rows)

    def reconsider(self, membership: bytes) -> None:
        """Make the waiting shards due, or all of them if this digest of the edges in service is a new one."""
        with self._index.writing():
            everything = self._index.setting("standing") != membership
            where = "state != 0 AND blob NOT IN (SELECT id FROM blobs WHERE kind > 1)"
            self._index.change(
                f"UPDATE copies SET state = 0 WHERE {where if everything else 'state != 1 AND state = 2'}"
            )
            self._index.set_setting("standing", membership)

    def _select(self, where: str, *values: object) -> list[ShardCopies]:
        holders = self._holders_reader()
        query = f"SELECT id, cid, size, holders FROM copies CROSS JOIN blobs ON id = blob WHERE +kind = 1 AND {where}"
        return [ShardCopies(id, cid, size, holders(marks)) for id, cid, size, marks in self._index.rows(query, *values)]

    def _holders_reader(self) -> Callable[[str], list[bytes]]:
        edges = {_holder_mark(edge.key)[:-1]: edge.key for edge in self._trust_store.current.edges}
        return lambda marks: [edges[mark] for mark in marks.split() if mark in edges]

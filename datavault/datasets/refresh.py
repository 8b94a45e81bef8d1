"""Brings the index up to date with the vault, a bounded step at a time. Its caller holds the catalog's lock."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from peerloom.datavault.datasets.cleaning import schema_breach
from peerloom.datavault.datasets.history import DatasetLog, digest
from peerloom.datavault.datasets.index import CatalogIndex
from peerloom.datavault.datasets.intake import FragmentedError, take_in
from peerloom.datavault.schema import schema_of
from peerloom.datavault.shard import open_shard
from peerloom.netflow.base.cid import cid_text
from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError
from peerloom.netflow.trust_store import TrustStore

if TYPE_CHECKING:
    from peerloom.datavault.mirror import StudioVault

log = logging.getLogger(__name__)

_STEP_SHARDS = 256
_STEP_BYTES = 8 * 2**20
_RETRY_S = 10.0  # For shards whose bytes cannot be had, as when the archive is offline.


class Refresher:
    def __init__(
        self,
        index: CatalogIndex,
        history: DatasetLog,
        vault: "StudioVault",
        trust_store: TrustStore,
        data_keys: Sequence[bytes],
        now: Callable[[], float],
    ) -> None:
        self._index, self._history, self._vault = index, history, vault
        self._trust_store, self._data_keys, self._now = trust_store, data_keys, now
        self._unreadable_at: dict[int, float] = {}

    def step(self, passed: int) -> int | None:
        """Handle waiting shards whose ids are above `passed`. Returns the last id, or None when there were none."""
        self.follow_events()
        self._history.log_removals()
        # Both numbers only grow, and a shard that was refused may pass with a new key or schema.
        generation = len(self._data_keys) + schema_of(self._trust_store.current).version
        self._index.execute(
            "UPDATE shards SET state = 'waiting', judged_with = NULL WHERE state = 'quarantined' AND judged_with < ?",
            (generation,),
        )
        due = self._index.rows(
            "SELECT id, cid FROM shards WHERE state = 'waiting' AND judged_with IS NULL AND id > ? ORDER BY id LIMIT ?",
            passed,
            _STEP_SHARDS,
        )
        if not due:
            return None
        size = 0
        with self._index.transaction():
            for shard, cid in due:
                size += self._open(shard, cid, generation)
                passed = shard
                if size > _STEP_BYTES:
                    break
        return passed

    def follow_events(self) -> None:
        """Note the shards that have arrived in the vault or left it, and open none."""
        index = self._index
        position, last = index.mark("events"), index.mark("last_event")
        events = self._vault.events(max(position - 1, 0))
        if position and (not events or events[0].seq != position or last != digest(events.pop(0).cid)):
            events = self._vault.events()  # The vault was rebuilt, or is from an earlier moment than this index.
        if not events:
            return
        with index.transaction():
            for event in events:
                shard, state = index.shard(event.cid)
                if event.kind == "arrived":
                    if state == "absent":
                        index.execute("UPDATE shards SET state = 'waiting' WHERE id = ?", (shard,))
                elif state not in ("erased", event.kind):
                    index.unindex(shard, event.kind)
                    index.execute("UPDATE shards SET logged = NULL WHERE id = ?", (shard,))
            index.set_mark("events", events[-1].seq)
            index.set_mark("last_event", digest(events[-1].cid))
        if any(event.kind == "erased" for event in events):
            index.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The journal still holds the erased outcomes.

    def _open(self, shard: int, cid: bytes, generation: int) -> int:
        """Index or quarantine a shard, and return its size."""
        if 0 <= self._now() - self._unreadable_at.get(shard, -math.inf) < _RETRY_S:
            return 0
        try:
            data = self._vault.read(cid)
        except (UnreachableError, RefusedError):
            self._unreadable_at[shard] = self._now()
            return 0
        self._unreadable_at.pop(shard, None)
        self._index.execute("UPDATE shards SET size = ? WHERE id = ?", (len(data), shard))
        if refusal := self._admit(shard, data):
            log.warning("quarantined shard %s: %s", cid_text(cid), refusal[1])
            self._index.execute(
                "UPDATE shards SET state = 'quarantined', reason = ?, detail = ?, judged_with = ? WHERE id = ?",
                (refusal[0], refusal[1][:300], generation, shard),
            )
        return len(data)

    def _admit(self, shard: int, data: bytes) -> tuple[str, str] | None:
        """Index a shard, or give the reason and the detail of why not."""
        trust = self._trust_store.current
        try:
            batch = open_shard(data, trust.network, self._data_keys)
        except MalformedError as error:
            return "does_not_open", str(error)
        if breach := schema_breach(batch, schema_of(trust)):
            return "breaks_schema", breach
        try:
            take_in(self._index, shard, batch, schema_of(trust).streams[batch.stream.name])
        except FragmentedError as error:
            return "mostly_unfit", str(error)
        return None

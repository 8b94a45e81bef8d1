"""Dataset versions and the log of changes. History is one line: a rollback is a new version.

Two copies of a studio's home may each build on the same version. Both results then join the line, each with exactly
the shards that it was made with, and the current dataset has what either added, less what either left out.

Every change is first stored as a record in the vault, and reaches the index only by being read back. So a crash,
a second process and a new machine all catch up the same way.
"""

import datetime
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from peerloom.datavault.datasets.cleaning import Cleaning
from peerloom.datavault.datasets.index import CatalogIndex, held_by
from peerloom.datavault.datasets.records import (
    LOG,
    RECORD_BYTES,
    RECORD_FORMAT,
    Commit,
    Counts,
    Record,
    Removal,
    Training,
    VersionShard,
    is_kept,
)
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.cid import cid_of, cid_text
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message, check_format, decode, encode

if TYPE_CHECKING:
    from peerloom.datavault.mirror import StudioVault

MESSAGE_LENGTH_MAX = 4096
_GONE = "state IN ('erased', 'retired')"


class DatasetVersion(Message, tag="version", tag_field="kind"):
    name: str  # The one that the user chose, or else "v" and the number.
    number: int
    id: str
    parent: str | None  # Its name.
    message: str
    at: str
    counts: dict[str, Counts]  # By stream, when the version was made.
    shards_added: int
    shards_removed: int

    @property
    def samples(self) -> int:
        return sum(counts.samples for counts in self.counts.values())


def digest(payload: bytes) -> int:
    """A hash that fits an SQLite integer, for `CatalogIndex.set_mark`."""
    return int.from_bytes(cid_of(payload)[-7:], "big")


def _time_text(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def newest(index: CatalogIndex) -> DatasetVersion | None:
    summary = index.value("SELECT summary FROM log WHERE version IS NOT NULL ORDER BY version DESC LIMIT 1")
    return None if summary is None else decode(summary, DatasetVersion)


def resolve(index: CatalogIndex, name: str) -> DatasetVersion:
    """A version by its name, by "v" and its number, or by its id."""
    number = re.fullmatch(r"[vV]?([0-9]{1,15})", name)
    found = index.value(
        "SELECT summary FROM log WHERE name = ? OR id = ? OR version = ?", name, name, number and int(number[1])
    )
    if found is None:
        names = [each for (each,) in index.rows("SELECT name FROM log WHERE version ORDER BY version DESC LIMIT 1000")]
        raise UsageError(f"there is no dataset version {name!r}; {suggest(name, names)}")
    return decode(found, DatasetVersion)


def difference(index: CatalogIndex, old: int | None, new: int | None) -> tuple[list[int], list[int]]:
    """The shards that version `new` has and `old` lacks, and the reverse, without those that have left the vault.

    None is the current dataset. Only the shards that changed between the two are looked at.
    """
    low, high = sorted(2**62 if number is None else number for number in (old, new))
    was, now = ("(working OR committed)" if number is None else held_by(number) for number in (old, new))
    rows = index.rows(
        f"SELECT id, {was}, {now} FROM shards WHERE NOT {_GONE} AND id IN ("
        "SELECT id FROM shards INDEXED BY shards_new WHERE working AND NOT committed "
        "UNION SELECT shard FROM spans WHERE since > ? AND since <= ? "
        "UNION SELECT shard FROM spans WHERE until > ? AND until <= ?) ORDER BY id",
        *(low, high) * 2,
    )
    return [row[0] for row in rows if row[2] > row[1]], [row[0] for row in rows if row[1] > row[2]]


def uncommitted(index: CatalogIndex) -> tuple[list[int], list[int]]:
    """The shards that have joined the current dataset since the newest version, and those that have left it."""
    added = index.rows("SELECT id FROM shards INDEXED BY shards_new WHERE working AND NOT committed ORDER BY id")
    removed = index.rows(
        f"SELECT id FROM shards INDEXED BY shards_lost WHERE committed AND {_GONE} "
        "UNION SELECT id FROM shards INDEXED BY shards_left_out WHERE committed AND left_out ORDER BY id"
    )
    return [shard for (shard,) in added], [shard for (shard,) in removed]


def kept_shards(index: CatalogIndex, also: Collection[int]) -> set[bytes]:
    """The shards of the kept versions, and of the versions with these numbers."""
    within = "{0} >= since AND {0} < coalesce(until, 1 << 62)"
    holders = [f"EXISTS (SELECT 1 FROM log WHERE kept AND {within.format('version')})"]
    holders += [f"({within.format(int(number))})" for number in also]
    query = f"SELECT cid FROM spans CROSS JOIN shards ON id = shard WHERE ({' OR '.join(holders)}) AND NOT {_GONE}"
    return {cid for (cid,) in index.execute(query)}


def member(index: CatalogIndex, shard: int) -> VersionShard:
    row = index.rows("SELECT cid, stream, samples, episodes, cleaning FROM shards WHERE id = ?", shard)[0]
    return VersionShard(row[0], row[1], row[2], row[3], decode(row[4], Cleaning))


def entries(index: CatalogIndex, limit: int | None) -> list[dict[str, Any]]:
    """The log, newest first. A version lists the models trained on it; an erasure, those that used its shards."""
    log = []
    query = "SELECT position, version, summary, kept FROM log ORDER BY position DESC LIMIT ?"
    for position, number, summary, kept in index.rows(query, -1 if limit is None else limit):
        if number is not None:
            trained = index.rows("SELECT model, hash FROM trainings WHERE version = ?", number)
        else:
            trained = index.rows(
                "SELECT DISTINCT model, hash FROM (SELECT DISTINCT since, until FROM spans WHERE shard IN "
                f"(SELECT id FROM shards WHERE {_GONE} AND logged = ?)) "
                "JOIN trainings ON version >= since AND (until IS NULL OR version < until) ORDER BY model, version",
                position,
            )
        models = [{"model": model, "version": version} for model, version in trained]
        log.append({**decode(summary, dict), "models": models} | ({"kept": bool(kept)} if number else {}))
    return log


class DatasetLog:
    """Writes the log. Its caller holds the catalog's lock, and has no transaction open."""

    def __init__(self, index: CatalogIndex, vault: "StudioVault", now: Callable[[], float]) -> None:
        self._index = index
        self._vault = vault
        self._now = now

    def catch_up(self) -> None:
        position = self._index.mark("records")
        payloads = self._vault.records(LOG, after=max(position - 1, 0))
        # While a new machine fills, records come in any order. An earlier one moves the last that was applied.
        moved = position and (not payloads or digest(payloads.pop(0)) != self._index.mark("last_record"))
        if not payloads and not moved:
            return
        with self._index.transaction():
            if moved:
                position, payloads = 0, self._vault.records(LOG)
                for table in ("log", "spans", "trainings"):
                    self._index.execute(f"DELETE FROM {table}")
                self._index.execute("UPDATE shards SET committed = 0, left_out = 0 WHERE committed OR left_out")
            for payload in payloads:
                position += 1
                record = cast(Record, decode(payload, cast(Any, Record)))
                check_format("a dataset record", record.format, RECORD_FORMAT)
                if isinstance(record, Commit):
                    self._apply_commit(position, cid_text(cid_of(payload)), record)
                elif isinstance(record, Removal):
                    self._apply_removal(position, record)
                else:
                    self._index.execute(
                        "INSERT OR IGNORE INTO trainings SELECT version, ?, ? FROM log WHERE id = ?",
                        (record.model, record.hash, record.dataset),
                    )
                self._index.set_mark("last_record", digest(payload))
            self._index.set_mark("records", position)

    def commit(
        self, added: Sequence[int], removed: Sequence[int], message: str, name: str = "", keep: bool = False
    ) -> DatasetVersion:
        """Make a version that differs from the newest by these shards."""
        self._check_words(message, name)
        parts = list(self._parts(added, removed))
        for number, (joining, leaving) in enumerate(parts, start=1):
            parent = newest(self._index)
            counts = dict(parent.counts) if parent else {}
            for sign, members in ((1, joining), (-1, leaving)):
                for each in members:
                    counts[each.stream] = counts.get(each.stream, Counts()).plus(each.samples, each.episodes, sign)
            is_last = number == len(parts)
            words = (name, message) if is_last else ("", f"{message} (part {number} of {len(parts)})")
            cids = [each.cid for each in leaving]
            base = parent.id if parent else ""
            self._write(Commit(RECORD_FORMAT, self._now(), base, *words, counts, joining, cids, keep and is_last))
        return cast(DatasetVersion, newest(self._index))

    def log_removals(self) -> None:
        """Write down the erasures and retirements that the log does not have yet."""
        for state in ("erased", "retired"):
            while rows := self._index.rows(
                f"SELECT cid, samples FROM shards INDEXED BY shards_by_log WHERE {_GONE} AND logged IS NULL "
                "AND state = ? LIMIT ?",
                state,
                RECORD_BYTES // 40,
            ):
                cids = [cid for cid, _ in rows]
                self._write(Removal(RECORD_FORMAT, self._now(), state, cids, sum(samples for _, samples in rows)))

    def note_training(self, model: str, version_hash: str, dataset: DatasetVersion) -> None:
        known = "SELECT 1 FROM trainings WHERE version = ? AND model = ? AND hash = ?"
        if not self._index.rows(known, dataset.number, model, version_hash):
            self._write(Training(RECORD_FORMAT, self._now(), model, version_hash, dataset.id))

    def _check_words(self, message: str, name: str) -> None:
        if len(message) > MESSAGE_LENGTH_MAX or not message.isprintable():
            raise UsageError(f"a message is one line of at most {MESSAGE_LENGTH_MAX} characters")
        if name and (not re.fullmatch(r"\w[\w.+-]{0,49}", name) or re.fullmatch(r"[vV]?[0-9]+", name)):
            raise UsageError(
                f"{name!r} cannot name a version: use up to 50 letters, digits, '.', '_', '+' or '-', "
                "and not a number such as v7, which versions get by themselves"
            )
        if name and self._index.rows("SELECT 1 FROM log WHERE name = ?", name):
            raise UsageError(f"a dataset version is already named {name!r}, and versions never change")

    def _parts(
        self, added: Sequence[int], removed: Sequence[int]
    ) -> Iterator[tuple[list[VersionShard], list[VersionShard]]]:
        """The change in parts that each fit a record. Removals come first, so no part holds a sample twice."""
        part: tuple[list[VersionShard], list[VersionShard]] = ([], [])
        size = 0
        for side, shards in ((1, removed), (0, added)):
            for shard in shards:
                each = member(self._index, shard)
                if size + (cost := len(encode(each))) > RECORD_BYTES and size:
                    yield part
                    part, size = ([], []), 0
                part[side].append(each)
                size += cost
        yield part

    def _write(self, record: Record) -> None:
        self._vault.add_record(LOG, encode(record))
        self.catch_up()

    def _apply_commit(self, position: int, id: str, commit: Commit) -> None:
        index, parent = self._index, newest(self._index)
        number = parent.number + 1 if parent else 1
        base = index.value("SELECT version FROM log WHERE id = ?", commit.parent) if commit.parent else 0
        if is_fork := base not in (None, number - 1):  # None is a parent whose record has yet to arrive.
            parent = resolve(index, str(base)) if base else None
            self._return_to(base, number)
        for cid in commit.removed:
            shard, _ = index.shard(cid)
            self._set_held(shard, number, False)
            index.execute("UPDATE shards SET left_out = 1 WHERE id = ?", (shard,))
            index.leave(shard)
        for each in commit.added:
            shard, state = index.shard(each.cid)
            if state == "quarantined" or (state == "indexed" and member(index, shard) != each):
                index.unindex(shard, "waiting")  # On a new machine, the shard came before the verdict on it.
            index.execute(
                "UPDATE shards SET named = 1, left_out = left_out AND ?, stream = ?, samples = ?, episodes = ?, "
                "cleaning = ? WHERE id = ?",
                (is_fork, each.stream, each.samples, each.episodes, encode(each.cleaning), shard),
            )
            self._set_held(shard, number, True)
            index.enter(shard)
        name = commit.name or f"v{number}"
        if index.rows("SELECT 1 FROM log WHERE name = ?", name):  # Two copies of the home chose one name.
            name += f"+{number}"
        version = DatasetVersion(
            name, number, id, parent.name if parent else None, commit.message, _time_text(commit.at),
            commit.counts, len(commit.added), len(commit.removed),
        )  # fmt: skip
        kept = is_kept(commit.kept, bool(commit.name), commit.message)
        index.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)", (position, number, id, name, encode(version), kept))

    def _return_to(self, base: int, number: int) -> None:
        """Start version `number` from the shards of version `base`. The current dataset stays as it is."""
        added, removed = difference(self._index, number - 1, base)
        for held, shards in ((True, added), (False, removed)):
            for shard in shards:
                self._set_held(shard, number, held)

    def _set_held(self, shard: int, number: int, held: bool) -> None:
        """Say whether the versions from `number` on hold a shard."""
        index = self._index
        if index.execute("UPDATE shards SET committed = ?1 WHERE id = ?2 AND committed != ?1", (held, shard)).rowcount:
            if held:
                index.execute("REPLACE INTO spans VALUES (?, ?, NULL)", (shard, number))
            else:
                index.execute("UPDATE spans SET until = ? WHERE shard = ? AND until IS NULL", (number, shard))

    def _apply_removal(self, position: int, removal: Removal) -> None:
        for cid in removal.shards:
            shard, state = self._index.shard(cid)
            if (state, removal.state) == ("erased", "retired"):
                continue  # An erasure says more: models that learned from the shard must be trained again.
            self._index.unindex(shard, removal.state)
            self._index.execute("UPDATE shards SET logged = ? WHERE id = ?", (position, shard))
        kind = "erasure" if removal.state == "erased" else "retirement"
        summary = {
            "kind": kind,
            "at": _time_text(removal.at),
            "shards": len(removal.shards),
            "samples": removal.samples,
        }
        self._index.execute("INSERT INTO log (position, summary) VALUES (?, ?)", (position, encode(summary)))

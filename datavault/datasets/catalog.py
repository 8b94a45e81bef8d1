"""The studio's view of its samples: cleaned, without duplicates, under today's schema, in any version.

The current dataset is the newest version, plus what has arrived since, less what has been erased. Any number of
threads and processes may use one catalog: writers take turns, and readers do not wait for them.
"""

import contextlib
import functools
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import filelock
import numpy as np

from peerloom.datavault.batch import Batch, Context, End, Segment
from peerloom.datavault.datasets import history
from peerloom.datavault.datasets.cleaning import Cleaning, cleaned, upgraded, widened
from peerloom.datavault.datasets.episodes import PLAN, RecordedEpisode, episodes_of, in_order, readable_values
from peerloom.datavault.datasets.history import DatasetLog, DatasetVersion
from peerloom.datavault.datasets.index import CatalogIndex, held_by
from peerloom.datavault.datasets.intake import StoredEnding
from peerloom.datavault.datasets.records import VersionShard
from peerloom.datavault.datasets.refresh import Refresher
from peerloom.datavault.datasets.summaries import SUMMARIES, EpisodeSummary, last_segment
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import Blob
from peerloom.datavault.schema import RowCodec, Schema, Stream, schema_of
from peerloom.datavault.schema.values import Array
from peerloom.datavault.shard import open_shard
from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.errors import RefusedError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode
from peerloom.netflow.trust_store import TrustStore

if TYPE_CHECKING:
    from peerloom.datavault.mirror import StudioVault

Version = str | DatasetVersion | None  # None is the current dataset.

_PIECES = "pieces JOIN shards ON shards.id = shard"


class CatalogEntry(NamedTuple):
    seq: int
    cid: bytes
    batch: Batch


class Ending(NamedTuple):
    seq: int
    episode: bytes
    context: Context
    outcome: dict[str, Array]


class Catalog:
    def __init__(
        self, folder: Path, vault: "StudioVault", trust_store: TrustStore, data_keys: Sequence[bytes], seams: Seams
    ) -> None:
        """`data_keys` may grow in place, as it does when the data key is rotated."""
        self.benchmarks: Callable[[], Collection[str]] = tuple  # Names the versions that models are judged on.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder, self._vault, self._trust_store, self._data_keys = folder, vault, trust_store, data_keys
        self._read_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._file_lock = filelock.FileLock(folder / "catalog.lock", thread_local=False)
        with self._file_lock, self._explained():
            self._writer = CatalogIndex(seams.disk.database(folder / "catalog.db"))
            self._writer.migrate(seams.now())
            self._reader = CatalogIndex(seams.disk.database(folder / "catalog.db"))
        self._history = DatasetLog(self._writer, vault, seams.now)
        self._refresher = Refresher(self._writer, self._history, vault, trust_store, data_keys, seams.now)
        vault.named = self.named

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.connection.close()
            self._writer.connection.close()

    def refresh(self) -> None:
        """Open, clean and index what the vault has gained, and apply its erasures."""
        passed: int | None = 0
        while passed is not None:  # In turns, so that another writer need not wait for a whole backlog.
            with self._writing():
                passed = self._refresher.step(passed)

    @property
    def schema(self) -> Schema:
        return schema_of(self._trust_store.current)

    def stream(self, name: str) -> Stream:
        return self.schema.stream(name)

    def streams(self) -> list[Stream]:
        return list(schema_of(self._trust_store.current).streams.values())

    # Samples

    def last_seq(self) -> int:
        """Every shard that joins the dataset later gets a higher seq."""
        with self._reading() as index:
            return index.mark("seq")

    def listing(self, stream: str, after: int = 0, version: Version = None) -> list[tuple[int, bytes, int]]:
        """The seq, CID and number of samples of each shard, without opening any."""
        where = f"stream = ? AND seq > ? AND {self._held(version)}"
        return self._rows(f"SELECT seq, cid, samples FROM shards WHERE {where} ORDER BY seq", stream, after)

    def entry(self, seq: int, version: Version = None, fields: Collection[str] | None = None) -> CatalogEntry | None:
        """One shard, or None once it has been removed. Raises UnreachableError while its bytes cannot be had."""
        for shard, cid in self._rows(f"SELECT id, cid FROM shards WHERE seq = ? AND {self._held(version)}", seq):
            if (batch := self._read(shard, fields)) is not None:
                return CatalogEntry(seq, cid, batch)
        return None

    def recorded(self, seq: int, version: Version = None) -> Sequence[Segment]:
        """A shard's segments as they were recorded, before cleaning dropped any sample."""
        for (cid,) in self._rows(f"SELECT cid FROM shards WHERE seq = ? AND {self._held(version)}", seq):
            with contextlib.suppress(RefusedError):  # It has just been erased or retired.
                return open_shard(self._vault.read(cid), self._trust_store.current.network, self._data_keys).segments
        return ()

    def batches(
        self, stream: str, *, after: int = 0, version: Version = None, fields: Collection[str] | None = None
    ) -> Iterator[CatalogEntry]:
        """Shard by shard, in the order that they joined the dataset. With `fields`, only those columns are decoded."""
        where = f"stream = ? AND seq > ? AND {self._held(version)}"
        while page := self._rows(f"SELECT id, seq, cid FROM shards WHERE {where} ORDER BY seq LIMIT 64", stream, after):
            after = page[-1][1]
            for (_, seq, cid), batch in zip(page, self._read_each([row[0] for row in page], fields), strict=True):
                if batch is not None:
                    yield CatalogEntry(seq, cid, batch)

    def removed(self, after: int = 0) -> list[tuple[int, bytes]]:
        """The shards that left the dataset, each with the seq of its leaving. One that comes back gets a new seq."""
        return self._rows("SELECT seq, cid FROM removals WHERE seq > ? ORDER BY seq", after)

    def last_erasure(self, stream: str) -> int:
        """The position in the log of the newest erasure that may have touched a stream, or 0. A rebuild keeps it."""
        query = """SELECT logged FROM shards INDEXED BY shards_by_log
            WHERE state IN ('erased', 'retired') AND +state = 'erased' AND logged IS NOT NULL
            AND coalesce(stream, ?1) = ?1 ORDER BY logged DESC LIMIT 1"""
        return next((int(logged) for (logged,) in self._rows(query, stream)), 0)

    def ordered(self, stream: str, version: Version = None) -> Iterator[Batch]:
        """Every sample, each episode's together and in order, in bounded memory."""
        query = PLAN.format(held=self._held(version))
        with self._reading() as index:
            plan = np.fromiter(index.execute(query, (self.stream(stream).name,)), np.dtype((np.int64, 2)))
        return in_order(plan, self._read_each, self._folder)

    def episodes(self, stream: str, version: Version = None) -> Iterator[RecordedEpisode]:
        return episodes_of(self.ordered(stream, version), self.stream(stream))

    def segments(self, stream: str, episode: bytes, version: Version = None) -> list[tuple[int, int, int, End | None]]:
        """The seq, offset, rows and end of each segment of an episode, in order."""
        where = f"episode = ? AND +stream = ? AND {self._held(version)}"
        query = f"SELECT seq, start, stop - start, end FROM {_PIECES} WHERE {where} ORDER BY stop, start"
        return self._rows(query, episode, stream)

    def newest_episodes(self, stream: str, version: Version, skipped: int, count: int) -> list[bytes]:
        """The ids of episodes, from the one whose latest shard joined the dataset last."""
        where = f"stream = ? AND {self._held(version)} ORDER BY seq DESC, number DESC"
        query = f"SELECT DISTINCT episode FROM shards CROSS JOIN pieces ON shards.id = shard WHERE {where}"
        return [id for (id,) in self._rows(f"{query} LIMIT ? OFFSET ?", stream, count, min(skipped, 2**62))]

    def endings(self, stream: str, after: int = 0, version: Version = None) -> list[Ending]:
        """The episodes that have ended, without opening shards."""
        where = f"stream = ? AND seq > ? AND end IS NOT NULL AND {self._held(version)}"
        rows = self._rows(f"SELECT seq, episode, ending FROM {_PIECES} WHERE {where} ORDER BY seq", stream, after)
        fields = self.stream(stream).outcome
        codec, endings = RowCodec(fields), []
        for seq, episode, data in rows:
            stored = decode(data, StoredEnding)
            endings.append(
                Ending(seq, episode, stored.context, readable_values(codec, widened(fields, stored.outcome)))
            )
        return endings

    def endings_of(self, stream: str, episodes: Collection[bytes], version: Version = None) -> dict[bytes, Segment]:
        """Those of the episodes that have ended, each as a segment with no rows and no `final`. It opens no shard."""
        where = f"episode = ? AND end IS NOT NULL AND +stream = ? AND {self._held(version)}"
        query, declared = f"SELECT episode, stop, end, ending FROM {_PIECES} WHERE {where}", self.stream(stream)
        with self._reading() as index:
            return {id: last_segment(declared, *row) for id in episodes for row in index.rows(query, id, stream)}

    def summaries(
        self, stream: str, version: Version, last_seq: int, with_context: bool
    ) -> Iterator[list[EpisodeSummary]]:
        """Every episode, in pages. The index lacks the context of one that has not ended, which its shard must give."""
        query, declared, after = SUMMARIES.format(held=self._held(version)), self.stream(stream), b""
        read = functools.lru_cache(maxsize=1)(self._read)
        while rows := self._rows(query, after, stream, last_seq):
            after, page = rows[-1][3], []
            for shard, number, samples, *piece, _ in sorted(rows):
                last = last_segment(declared, *piece)
                if with_context and not last.end and (batch := read(shard, ())) is not None:
                    last = batch.segments[number]
                page.append(EpisodeSummary(samples, last))
            yield page

    # Versions

    def commit(self, message: str, name: str = "", *, keep: bool = False) -> DatasetVersion:
        """Make the current dataset a version, or return the newest one if that would be the same.

        A version that has a name, or is made with `keep`, is kept: retention deletes none of its shards.
        """
        with self._committing():
            return self._commit(message, name, keep)

    def rollback(self, version: str | DatasetVersion, message: str = "") -> DatasetVersion:
        """Make a new version with the shards of an older one. Whatever it leaves out stays in the versions between."""
        with self._committing() as index:
            target = self.version(version)
            current = self._commit(f"Before the rollback to {target.name}")
            added, removed = history.difference(index, current.number, target.number)
            return self._history.commit(added, removed, message or f"Roll back to {target.name}")

    def exclude(self, cids: Collection[bytes], message: str) -> DatasetVersion:
        """Make a new version without these shards."""
        with self._committing() as index:
            self._commit("Before leaving shards out")
            shards = [index.value("SELECT id FROM shards WHERE cid = ? AND committed", cid) for cid in sorted({*cids})]
            if not any(shards):
                raise UsageError("the current dataset holds none of those shards")
            return self._history.commit([], [shard for shard in shards if shard], message)

    def note_training(self, model: str, version_hash: str, dataset_version: str | DatasetVersion) -> None:
        with self._writing():
            self._history.note_training(model, version_hash, self.version(dataset_version))

    def version(self, name: str | DatasetVersion) -> DatasetVersion:
        with self._reading() as index:
            return history.resolve(index, name) if isinstance(name, str) else name

    def newest(self) -> DatasetVersion | None:
        with self._reading() as index:
            return history.newest(index)

    def log(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Versions, erasures and retirements, newest first, each with the model versions that it concerns."""
        with self._reading() as index:
            return history.entries(index, limit)

    def diff(self, old: Version, new: Version) -> tuple[list[VersionShard], list[VersionShard]]:
        """The shards that `new` has and `old` lacks, and the reverse. Erased shards are in neither."""
        numbers = [None if version is None else self.version(version).number for version in (old, new)]
        with self._reading() as index:
            added, removed = history.difference(index, *numbers)
            return [history.member(index, each) for each in added], [history.member(index, each) for each in removed]

    def added_by(self, version: str | DatasetVersion) -> list[VersionShard]:
        """The shards that a version has and its parent lacks."""
        number = self.version(version).number
        with self._reading() as index:
            return [history.member(index, each) for each in history.difference(index, number - 1, number)[0]]

    # Retention and status

    def named(self) -> set[bytes]:
        """The shards that retention must leave: those of kept versions and of benchmarks."""
        with self._writing() as index:
            numbers = []
            for name in self.benchmarks():
                with contextlib.suppress(UsageError):  # It has not been made yet.
                    numbers.append(history.resolve(index, name).number)
            return history.kept_shards(index, numbers)

    def quarantined(self) -> list[tuple[bytes, str, str]]:
        """The CID, reason and detail of each shard that is quarantined whole."""
        return self._rows("SELECT cid, reason, detail FROM shards WHERE state = 'quarantined' ORDER BY id")

    def unread(self, version: Version = None) -> int:
        """How many shards of a version have not been opened, because their bytes could not be had."""
        held = "NOT left_out" if version is None else held_by(self.version(version).number)
        return int(self._rows(f"SELECT count(*) FROM shards WHERE state IN ('absent', 'waiting') AND {held}")[0][0])

    def status(self, stream: str | None = None) -> dict[str, Any]:
        """Totals for `peerloom status`. With `stream`, only that stream's dropped samples are counted."""
        with self._reading() as index:
            totals = index.rows("SELECT stream, shards, samples, episodes, bytes FROM totals")
            refused = index.rows("SELECT reason, count(*) FROM shards WHERE state = 'quarantined' GROUP BY reason")
            dropped = index.rows(
                "SELECT drops.reason, sum(count) FROM drops CROSS JOIN shards ON shards.id = shard "
                "WHERE stream = coalesce(?, stream) GROUP BY drops.reason",
                stream,
            )
            newest = history.newest(index)
        keys = ("shards", "samples", "episodes", "bytes")
        return {
            "version": newest.name if newest else None,
            "version_samples": newest.samples if newest else 0,
            "samples": sum(row[2] for row in totals),
            "streams": {row[0]: dict(zip(keys, row[1:], strict=True)) for row in totals},
            "quarantined_shards": dict(refused),
            "dropped_samples": dict(dropped),
        }

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            advice = "if it is damaged, stop the trainer and delete that folder, which is then rebuilt from the vault"
            raise StorageError(f"cannot use the dataset index in {self._folder}: {error}; {advice}") from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[CatalogIndex]:
        with self._write_lock, self._file_lock, self._explained():
            self._history.catch_up()
            yield self._writer

    @contextlib.contextmanager
    def _committing(self) -> Iterator[CatalogIndex]:
        """Every retirement is known before a version is made, and none begins until it has been."""
        with self._vault.retention.paused(), self._writing() as index:
            self._refresher.follow_events()
            self._history.log_removals()
            yield index

    @contextlib.contextmanager
    def _reading(self) -> Iterator[CatalogIndex]:
        with self._read_lock, self._explained():
            yield self._reader

    def _rows(self, sql: str, *parameters: object) -> list[Any]:
        with self._read_lock:  # As `_reading`, whose generators cost more than a small query.
            try:
                return self._reader.rows(sql, *parameters)
            except sqlite3.DatabaseError:
                with self._explained():
                    raise

    def _held(self, version: Version) -> str:
        return held_by(None) if version is None else f"+state = 'indexed' AND {held_by(self.version(version).number)}"

    def _commit(self, message: str, name: str = "", keep: bool = False) -> DatasetVersion:
        added, removed = history.uncommitted(self._writer)
        newest = history.newest(self._writer)
        is_same = newest and not (added or removed or name)
        if newest and is_same and (not keep or self._writer.value("SELECT kept FROM log WHERE id = ?", newest.id)):
            return newest
        return self._history.commit(added, removed, message, name, keep)

    def _read(self, shard: int, fields: Collection[str] | None = None) -> Batch | None:
        return next(self._read_each([shard], fields))

    def _read_each(self, shards: Sequence[int], fields: Collection[str] | None = None) -> Iterator[Batch | None]:
        """None for one that is gone. Small shards are looked up and loaded together, which is much faster."""
        blobs = self._vault.mirror.blobs
        for page in batches(shards):
            where = f"id IN ({','.join('?' * len(page))}) AND +state = 'indexed'"
            query = f"SELECT id, cid, cleaning FROM shards WHERE {where}"
            known = {shard: (cid, verdict) for shard, cid, verdict in self._rows(query, *page)}
            loaded = blobs.load_each(blobs.find_each([known[shard][0] for shard in page if shard in known]))
            for shard in page:
                yield self._open(*known[shard], next(loaded), fields) if shard in known else None

    def _open(self, cid: bytes, verdict: bytes, blob: Blob | None, fields: Collection[str] | None) -> Batch | None:
        try:
            data = blob.data if blob else self._vault.read(cid)  # It may be in the archive.
        except RefusedError:  # It has just been erased or retired.
            return None
        batch = open_shard(data, self._trust_store.current.network, self._data_keys, fields)
        return upgraded(cleaned(batch, decode(verdict, Cleaning)), self.stream(batch.stream.name), fields)

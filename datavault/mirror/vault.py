"""StudioVault: what the rest of the studio sees of the vault. Several threads and processes may share a folder.

Plain methods block and stay on this machine, apart from reading the archive. `sync` takes their effects to the edges.
"""

import functools
import logging
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import trio

from peerloom.datavault.artifacts import CHUNK_BYTES, CHUNKS_MAX, SALT_BYTES, Artifact, cut_chunks
from peerloom.datavault.client import deliver
from peerloom.datavault.exchange.admission import admit, shard_blob
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import NO_TAG, Blob, BlobKind
from peerloom.datavault.keys import StudioKeys
from peerloom.datavault.mirror.archive import Archive, unreadable
from peerloom.datavault.mirror.bundles import MANIFEST_LOG
from peerloom.datavault.mirror.listing import Event
from peerloom.datavault.mirror.mirror import Mirror, MirrorFullError
from peerloom.datavault.mirror.records import SLOT_LOGS
from peerloom.datavault.mirror.retention import Retention
from peerloom.datavault.mirror.sync import METADATA, MirrorSync
from peerloom.datavault.shard import read_header
from peerloom.datavault.store import scrub
from peerloom.datavault.store.background import keep_running
from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.cid import cid_of, cid_text
from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import Signal, gather_all
from peerloom.netflow.trust_store import TrustStore

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

_TICK_S = 2.0  # Other threads and processes change the mirror too.
_RETENTION_S = 60.0
_CLOCK_S = 15.0
_LOG_NAME_MAX = 128
_CHUNKS_AT_ONCE = 4  # An edge answers each late while another is silent.

logger = logging.getLogger(__name__)


@dataclass
class StudioCheckReport(scrub.CheckReport):
    archived: int = 0  # Shards read back from the archive. Those that failed count as damaged and lost.
    sent_again: int = 0  # Blobs that were on no edge.
    unchecked: str = ""  # What could not be checked, and why.


class StudioVault:
    def __init__(self, folder: Path, trust_store: TrustStore, keys: StudioKeys, seams: Seams) -> None:
        self.listeners: list[Callable[[], None]] = []  # Called on the event loop when there are new events.
        self.named: Callable[[], Collection[bytes] | None] = lambda: None  # The shards of kept dataset versions.
        self.mirror = Mirror(folder, trust_store, keys, seams)
        self._archive = Archive(self.mirror)
        self.retention = Retention(self.mirror, self._archive, lambda: self.named())
        self._seams = seams
        self._last_event = 0
        self._policy_error = ""
        self._backlog = self._count_backlog()

    def close(self) -> None:
        self.mirror.close()

    def status(self) -> dict[str, Any]:
        totals = self.mirror.blobs.totals
        return {
            "shards": totals.counts.get(BlobKind.SHARD, 0),
            "shard_bytes": totals.sizes.get(BlobKind.SHARD, 0),
            "records": totals.counts.get(BlobKind.RECORD, 0),
            "erased": totals.counts.get(BlobKind.TOKEN, 0),
            "used_bytes": totals.pack_bytes,
            "damaged": totals.damaged,
            "retention_error": self._policy_error,
            **self._backlog,
        }

    def events(self, after: int = 0) -> list[Event]:
        """What happened to the list of shards, in order. After the index is rebuilt, shards arrive again."""
        return self.mirror.listing.events(after)

    def read(self, cid: bytes) -> bytes:
        """A sealed shard. Raises RefusedError("missing") if it is not listed, UnreachableError if it is unreadable."""
        if blob := self.mirror.blobs.get(cid):
            return blob.data
        if self.mirror.listing.has(cid) and (blob := self._archive.read(cid, ahead=True) or self.mirror.blobs.get(cid)):
            return blob.data
        if self.mirror.listing.has(cid):
            raise unreadable(cid)
        raise RefusedError("missing", f"the vault lists no shard {cid_text(cid)}")

    def add_shards(self, shards: Iterable[bytes]) -> None:
        """Import shards, all or none. They wait in a nameless file, so a slow source keeps no other writer out."""
        with tempfile.TemporaryFile(dir=self.mirror.folder) as staged:
            for shard in shards:
                read_header(shard)
                if staged.tell() + 2 * len(shard) > self.mirror.room_bytes():  # For a time, each is there twice.
                    raise MirrorFullError(self.mirror.folder)
                try:
                    staged.writelines([len(shard).to_bytes(4, "big"), shard])
                    staged.flush()
                except OSError as error:
                    raise StorageError(f"cannot write to {self.mirror.folder}: {error.strerror}") from error
            self.mirror.originate(_unstaged(staged))
        self._backlog = self._count_backlog()

    def add_tokens(self, tokens: Iterable[bytes]) -> None:
        """Erase here and in the archive now, and on the edges at the next sync."""
        self.mirror.originate([admit(BlobKind.TOKEN, token, self.mirror.trust_store.current) for token in tokens])
        self._try_archive_erasures()

    def add_record(self, log: str, payload: bytes) -> bytes:
        """Append to a log, and return the payload's CID."""
        if len(log) > _LOG_NAME_MAX or log == MANIFEST_LOG or log.startswith(SLOT_LOGS):
            raise UsageError(f"{log[:_LOG_NAME_MAX]!r} cannot name a log")
        self.mirror.add_record(log, payload)
        return cid_of(payload)

    def records(self, log: str, after: int = 0) -> list[bytes]:
        return self.mirror.records.entries(log, after)

    async def put_artifact(self, peer: "Peer", data: bytes, salt: bytes | None = None) -> Artifact:
        """Returns once a quorum of edges has every chunk. The others get them moments later."""
        if len(data) > CHUNKS_MAX * CHUNK_BYTES:
            raise UsageError(f"an artifact has at most {CHUNKS_MAX * CHUNK_BYTES} bytes, and this has {len(data)}")
        cids: list[bytes] = []
        salt = salt or self._seams.rng.randbytes(SALT_BYTES)
        for chunks in batches(cut_chunks(data, salt), count=_CHUNKS_AT_ONCE):
            await gather_all(lambda chunk: deliver(peer, BlobKind.CHUNK, [chunk]), chunks)
            cids += map(cid_of, chunks)
        return Artifact(tuple(cids), len(data), salt)

    async def drop_artifacts(self, peer: "Peer", artifacts: Iterable[Artifact]) -> None:
        chunks = [(cid, NO_TAG) for artifact in artifacts for cid in artifact.chunks]
        await self._seams.offload(self.mirror.order, "drop", chunks)
        await MirrorSync(peer, self.mirror).push(METADATA)

    async def push(self, peer: "Peer") -> None:
        """Send pending records, orders and erasures, and pull nothing."""
        await MirrorSync(peer, self.mirror).push(METADATA)

    async def sync(self, peer: "Peer") -> None:
        """Push what is pending, and pull until all that was acknowledged is here. Raises if that is not certain.

        Imported shards that the edges are too full for stay pending, since an export needs no room there. Shards
        that this disk is too full for stay on the edges, since a release needs none; `require_all_shards` tells.
        """
        mirror_sync = MirrorSync(peer, self.mirror)
        try:
            try:
                await self._push(peer, mirror_sync)
            except PeerloomError:
                await mirror_sync.pull()  # Its error is the more telling, and what it fetches is of use either way.
                raise
            await mirror_sync.pull()
            await self._seams.offload(self.mirror.open_pending_records)
            if await self._seams.offload(self.mirror.index.setting, "audit"):
                await mirror_sync.audit()
                await self._push(peer, mirror_sync)
            else:
                await mirror_sync.push(METADATA)  # Orders and records that had to be signed again.
        finally:
            await self._seams.offload(self._try_archive_erasures)
            await self._notify()

    def require_all_shards(self) -> None:
        """After a sync, raise if it left shards on the edges for lack of room."""
        if self.mirror.is_full() and self.mirror.blobs.missing.count_awaited():
            raise MirrorFullError(self.mirror.folder)

    async def recover(self, peer: "Peer", *, replaced_keys: bool = False) -> None:
        """Read every journal from its start. With `replaced_keys`, take what earlier release keys signed too."""
        await self._seams.offload(self.mirror.cursors.clear)
        await MirrorSync(peer, self.mirror, replaced_keys=replaced_keys).pull()
        await self.sync(peer)

    async def follow(self, peer: "Peer") -> None:
        """Keep the mirror and the edges in step, scrub, and apply the retention policy, until cancelled."""
        mirror_sync, changed = MirrorSync(peer, self.mirror), Signal()
        mirror_sync.journal_reader.on_page = lambda edge, page: changed.fire()

        async def notify() -> None:
            await changed.wait(_TICK_S)
            await self._notify()

        async def push() -> None:
            if await self._seams.offload(self.mirror.index.setting, "audit"):
                await mirror_sync.audit()
            await mirror_sync.push((*METADATA, BlobKind.SHARD))
            await trio.sleep(_TICK_S)

        async def erase() -> None:
            await self._seams.offload(self._archive.apply_erasures)
            await trio.sleep(_TICK_S)

        async def retain() -> None:
            await trio.sleep(_RETENTION_S)
            try:
                await self._apply_policy(mirror_sync)
            except PeerloomError as error:
                self._policy_error = str(error)
                raise
            self._policy_error = ""

        async def count_time() -> None:
            await trio.sleep(_CLOCK_S)
            await self._seams.offload(self.mirror.clock.advance, _CLOCK_S)

        upkeep = (
            functools.partial(scrub.scrub, self.mirror),
            functools.partial(scrub.compact_and_refetch, self.mirror, mirror_sync.journal_reader),
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mirror_sync.journal_reader.follow)
            for step in (notify, push, erase, retain, count_time, *upkeep):
                nursery.start_soon(keep_running, step, peer.counters)

    async def check(self, peer: "Peer") -> StudioCheckReport:
        """Verify and repair the mirror, read the archive back, and send again whatever no edge holds."""
        mirror_sync = MirrorSync(peer, self.mirror)
        report = StudioCheckReport(**vars(await scrub.check(self.mirror, mirror_sync.journal_reader)))
        await self._seams.offload(self._check_archive, report)
        try:
            await mirror_sync.pull()
            report.sent_again = await mirror_sync.audit()
            await self._push(peer, mirror_sync)
        except (UnreachableError, RefusedError) as error:
            report.unchecked = f"the edges' copies: {error}"
        await self._notify()
        return report

    async def _apply_policy(self, mirror_sync: MirrorSync) -> None:
        offload = self._seams.offload
        is_due = bool(await offload(self.retention.overdue))
        if is_due or await offload(self.mirror.has_unconfirmed_orders):
            await mirror_sync.pull()  # A home that was restored or recovered may not know all its versions and orders.
            await offload(self.mirror.open_pending_records)
        if is_due or self._backlog["held_back_shards"]:
            await offload(self.retention.apply_policy)

    def _check_archive(self, report: StudioCheckReport) -> None:
        """Mend damaged shards from their archived copies, read the whole archive back, and apply its erasures."""
        for _, blob in self._archive.read_many(self.mirror.blobs.missing.damaged()):
            if blob:
                self.mirror.take([blob])
                report.lost -= 1
                report.mended += 1
        for _, blob in self._archive.read_many(self.retention.archived()):
            report.archived += 1
            report.damaged += blob is None
            report.lost += blob is None
        self._archive.apply_erasures()

    async def _push(self, peer: "Peer", mirror_sync: MirrorSync) -> None:
        await mirror_sync.push(METADATA)
        try:
            await mirror_sync.push([BlobKind.SHARD])
        except RefusedError as error:
            if error.reason != "full":
                raise
            peer.counters["import_refused_full"] += 1
            logger.warning("the edges are full, so some imported shards are only on this machine for now")

    def _try_archive_erasures(self) -> None:
        try:
            self._archive.apply_erasures()
        except PeerloomError as error:
            logger.warning("%s; it will be tried again", error)
        self._backlog = self._count_backlog()

    def _count_backlog(self) -> dict[str, int]:
        held_back = self.retention.held_back
        return {
            "full": self.mirror.is_full(),
            "shards_awaited": self.mirror.blobs.missing.count_awaited(),
            "held_back_shards": held_back.shards,
            "held_back_bytes": held_back.bytes,
            "retired_elsewhere": len(self.mirror.listing.retired_elsewhere()),
            "records_unreadable": len(self.mirror.records.unopened()),
            "pending": self.mirror.outbox.count(),
            "archive_erasures_pending": self.mirror.bundles.count_erased(),
        }

    async def _notify(self) -> None:
        def look() -> int:
            self.mirror.blobs.refresh_totals()
            self._backlog = self._count_backlog()
            return self.mirror.listing.last_event()

        if (last := await self._seams.offload(look)) != self._last_event:
            self._last_event = last
            for listener in list(self.listeners):
                listener()


def _unstaged(staged: IO[bytes]) -> Iterator[Blob]:
    staged.seek(0)
    while size := staged.read(4):
        yield shard_blob(staged.read(int.from_bytes(size, "big")))

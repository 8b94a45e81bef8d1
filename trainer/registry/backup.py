"""Copies the model log into the vault, and reads back what this home lacks of that copy.

A small payload is a record of its own, written before the entry that names it. A large one stays an artifact, until
the edges are told to drop it. So a recovered registry has the whole log, but may lack the weights of old versions.
Transient versions are left to `RecentBackup`.
"""

import contextlib

import trio

from peerloom.datavault.artifacts import fetch_artifact
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.peer import Peer
from peerloom.node.releases.format import Step
from peerloom.node.studio import Studio
from peerloom.trainer.registry.model_log import LogEntry, parse_entry
from peerloom.trainer.registry.publisher import ReleasePublisher
from peerloom.trainer.registry.recent_backup import RecentBackup
from peerloom.trainer.registry.signer import ReleaseSigner, release_in

ENTRIES_LOG = "models"
PAYLOADS_LOG = "model-payloads"


class Backup:
    def __init__(self, studio: Studio, signer: ReleaseSigner, publisher: ReleasePublisher) -> None:
        self._studio = studio
        self._signer = signer
        self._publisher = publisher
        self._offload = studio.seams.offload
        self._turn = trio.Lock()
        self.recent = RecentBackup(studio.vault, signer)
        self._records_read = 0  # Of the vault's copy of the log.
        self._vault_size: int | None = None  # Its count of all records, at that time.
        self._in_vault: set[bytes] = set()  # The ids of the entries read.
        self._unmerged: dict[bytes, LogEntry] = {}

    async def copy(self, peer: Peer) -> bool:
        """Returns whether anything was copied. A crash or a second process may copy an entry twice, which is harmless.

        An entry waits until its release is out: other copies of the studio take all that they read as done.
        """
        history, copied = self._signer.history, False
        async with self._turn:
            entries = await self._offload(lambda: history.after(history.counter("copied")))
            heads = await self._offload(history.heads) if entries else {}
            in_slots = await self._offload(self.recent.entries) if entries else {}
            for seq, entry in entries:
                if entry.id in self._in_vault or entry.id in in_slots:
                    await self._offload(history.set_counter, "copied", seq)
                    continue
                head = heads.get(entry.model)
                if entry.number and not (head and head.pushed and release_in(head.pushed).order >= entry.order):
                    break
                if entry.record:
                    await self._publisher.upload(peer, entry.model, entry.record.origin)
                await self._offload(self._copy_entry, seq, entry)
                copied = True
        return copied

    async def unmerged(self) -> list[LogEntry]:
        """The entries that the mirror has and the registry lacks."""
        if (size := self._studio.vault.status()["records"]) != self._vault_size or self._unmerged:
            await self._offload(self._read_entries)
            self._vault_size = size
        history = self._signer.history
        recent = await self._offload(lambda: [each for each in self.recent.entries().values() if not history.has(each)])
        return [*self._unmerged.values(), *recent]

    async def fetch(self, peer: Peer) -> list[LogEntry]:
        """As `unmerged`, once the weights of their versions are here."""
        if entries := await self.unmerged():
            await self._offload(self._read_payloads)
            entries = [*self._unmerged.values(), *await self._offload(self.recent.fetch, entries)]
            await self._fetch_payloads(peer, entries)
        return entries

    async def _fetch_payloads(self, peer: Peer, entries: list[LogEntry]) -> None:
        records = [entry.record for entry in entries if entry.record]
        has_all_diffs = all([await self._fetch(peer, record.origin) for record in records])
        if has_all_diffs and not any(record.transient for record in records):
            return
        for step in dict.fromkeys(step for entry in entries for step in entry.state.snapshots):
            try:
                await self._fetch(peer, step)
            except RefusedError as error:
                if error.reason != "missing":  # One that a newer release replaced before it was sent.
                    raise

    async def _fetch(self, peer: Peer, step: Step) -> bool:
        """Download one payload. Returns False if the edges were ordered to delete it."""
        artifact, weights = step.artifact, self._signer.weights
        if artifact is None:
            return True
        if await self._offload(self._studio.vault.mirror.tombstones.ordered_out, artifact.chunks):
            await self._offload(self._signer.history.set_dropped, artifact)
            return False
        if not weights.has_payload(step):
            await self._offload(weights.put_payload, await fetch_artifact(peer, artifact))
        return True

    def _copy_entry(self, seq: int, entry: LogEntry) -> None:
        history, vault = self._signer.history, self._studio.vault
        if seq <= history.counter("copied"):
            return
        is_transient = entry.record is not None and entry.record.transient
        if is_transient or self._signer.spec(entry.model).task_entry.learns_by_playing:
            self.recent.update(entry.model, entry.order)
        if not is_transient:
            if entry.record and entry.record.origin.artifact is None:
                vault.add_record(PAYLOADS_LOG, self._signer.weights.payload(entry.record.origin))
            vault.add_record(ENTRIES_LOG, encode(entry))
        if entry.record and entry.record.dataset_version:
            with contextlib.suppress(UsageError):  # A studio's own training loop may name data that is not here.
                self._studio.catalog.note_training(entry.model, entry.record.hash, entry.record.dataset_version)
        history.set_counter("copied", seq)

    def _read_entries(self) -> None:
        vault, history = self._studio.vault, self._signer.history
        entries = [parse_entry(body) for body in vault.records(ENTRIES_LOG, self._records_read)]
        if any(entry.id in self._in_vault for entry in entries):  # One arrived late, and took an earlier place.
            self._records_read, entries = 0, [parse_entry(body) for body in vault.records(ENTRIES_LOG)]
        self._records_read += len(entries)
        self._in_vault.update(entry.id for entry in entries)
        self._unmerged = {entry.id: entry for entry in (*self._unmerged.values(), *entries) if not history.has(entry)}

    def _read_payloads(self) -> None:
        origins = [entry.record.origin for entry in self._unmerged.values() if entry.record]
        wanted = {step.cid for step in origins if step.artifact is None and not self._signer.weights.has_payload(step)}
        for payload in self._studio.vault.records(PAYLOADS_LOG) if wanted else ():
            if (cid := cid_of(payload)) in wanted:
                self._signer.weights.put_payload(payload)
                wanted.remove(cid)
        if wanted and not self._studio.keyring.lost_data_keys(self._studio.trust_store.current):
            raise UnreachableError("the weights of a version from another copy of the studio have not arrived yet")

"""Copies the model log into the vault, and rebuilds a lost registry from that copy.

A small payload is a record of its own, written before the entry that names it. A large one stays an artifact, until
the edges are told to drop it. So a recovered registry has the whole log, but may lack the weights of old versions.
"""

import contextlib
import logging

import trio

from peerloom.datavault.artifacts import fetch_artifact
from peerloom.netflow.errors import RefusedError, UsageError
from peerloom.netflow.peer import Peer
from peerloom.netflow.wire import encode
from peerloom.node.releases.format import Step
from peerloom.node.studio import Studio
from peerloom.trainer.registry.book import Book
from peerloom.trainer.registry.courier import Courier
from peerloom.trainer.registry.history import Entry, parse_entry

log = logging.getLogger(__name__)

ENTRIES_LOG = "models"
PAYLOADS_LOG = "model-payloads"


class Backup:
    def __init__(self, studio: Studio, book: Book, courier: Courier) -> None:
        self._studio = studio
        self._book = book
        self._courier = courier
        self._offload = studio.seams.offload
        self._turn = trio.Lock()
        self._recovered = False

    async def copy(self, peer: Peer) -> None:
        """A crash or a second process may copy an entry twice, which recovery ignores."""
        history = self._book.history
        async with self._turn:
            for seq, entry in await self._offload(lambda: history.after(history.counter("copied"))):
                if entry.record:
                    await self._courier.upload(peer, entry.model, entry.record.origin)
                await self._offload(self._copy_entry, seq, entry)

    async def recover(self, peer: Peer) -> None:
        """Once in a home's life, before it signs anything: take up the history that the edges hold."""
        if self._recovered:
            return
        history = self._book.history
        async with self._turn:
            if not await self._offload(history.counter, "recovered"):
                await self._studio.vault.sync(peer)
                entries = await self._offload(self._read_vault)
                await self._fetch_payloads(peer, entries)
                await self._offload(self._adopt, entries)
            self._recovered = True

    async def _fetch_payloads(self, peer: Peer, entries: list[Entry]) -> None:
        if all([await self._fetch(peer, entry.record.origin) for entry in entries if entry.record]):
            return
        for step in dict.fromkeys(step for entry in entries for step in entry.state.snapshots):
            try:
                await self._fetch(peer, step)
            except RefusedError as error:
                if error.reason != "missing":  # One that a newer release replaced before it was sent.
                    raise

    async def _fetch(self, peer: Peer, step: Step) -> bool:
        """Returns False if the edges were told to drop it."""
        artifact, weights = step.artifact, self._book.weights
        if artifact is None:
            return True
        if await self._offload(self._studio.vault.mirror.ordered_out, artifact.chunks):
            await self._offload(self._book.history.set_dropped, artifact)
            return False
        if not weights.has_payload(step):
            await self._offload(weights.put_payload, await fetch_artifact(peer, artifact))
        return True

    def _copy_entry(self, seq: int, entry: Entry) -> None:
        history, vault = self._book.history, self._studio.vault
        if seq <= history.counter("copied"):
            return
        if entry.record and entry.record.origin.artifact is None:
            vault.add_record(PAYLOADS_LOG, self._book.weights.payload(entry.record.origin))
        vault.add_record(ENTRIES_LOG, encode(entry))
        if entry.record and entry.record.dataset_version:
            with contextlib.suppress(UsageError):  # A studio's own training loop may name data that is not here.
                self._studio.catalog.note_training(entry.model, entry.record.hash, entry.record.dataset_version)
        history.set_counter("copied", seq)

    def _read_vault(self) -> list[Entry]:
        for payload in self._studio.vault.records(PAYLOADS_LOG):
            self._book.weights.put_payload(payload)
        return [parse_entry(body) for body in self._studio.vault.records(ENTRIES_LOG)]

    def _adopt(self, entries: list[Entry]) -> None:
        history = self._book.history
        with history.locked():
            if history.counter("recovered"):
                return
            added = sum(history.append(entry) for entry in entries)
            history.set_counter("copied", added)
            history.set_counter("recovered", 1)
        if added:
            log.info("recovered %d entries of the model log from the edges", added)

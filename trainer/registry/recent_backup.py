"""The backup of transient versions, which takes a bounded room on the edges. This blocks.

Each version that is needed has one of the vault's slots, for its log entry and its small payloads. A new version takes
the slot of one that is needed no more, and every edge then deletes what the slot held.
"""

from typing import NamedTuple

from peerloom.datavault.mirror import StudioVault
from peerloom.netflow.base.wire import Message, decode, encode
from peerloom.trainer.registry.forgetting import transient_entries
from peerloom.trainer.registry.model_log import LogEntry, parse_entry
from peerloom.trainer.registry.signer import ReleaseSigner

VERSIONS_BACKED_UP = 32


class _SlotRecord(Message):
    entry: bytes  # It states its own format.
    payloads: tuple[bytes, ...]


class _Slot(NamedTuple):
    number: int  # Of the record. A later one has a higher number.
    entry: LogEntry
    payloads: int


class RecentBackup:
    def __init__(self, vault: StudioVault, signer: ReleaseSigner) -> None:
        self._vault, self._signer = vault, signer
        self._slots: dict[int, _Slot] = {}  # Replaced whole, since several threads read it.

    def entries(self) -> dict[bytes, LogEntry]:
        """What the mirror's slots hold, by id."""
        slots = {}
        for slot, number in self._vault.mirror.records.slots().items():
            if (known := self._slots.get(slot)) and known.number == number:
                slots[slot] = known
            elif record := self._read(slot):
                slots[slot] = _Slot(number, parse_entry(record.entry), len(record.payloads))
        self._slots = slots
        return {each.entry.id: each.entry for each in slots.values()}

    def fetch(self, entries: list[LogEntry]) -> list[LogEntry]:
        """Store these entries' payloads in the registry. Returns the entries, but for any whose slot has been taken."""
        wanted, found = {entry.id for entry in entries}, []
        for slot, held in self._slots.items():
            if held.entry.id in wanted and (record := self._read(slot)) and parse_entry(record.entry) == held.entry:
                for payload in record.payloads:
                    self._signer.weights.put_payload(payload)
                found.append(held.entry)
        return found

    def update(self, model: str, sent: tuple[int, int]) -> None:
        """Back up the needed versions of a model, up to the release whose order is `sent`."""
        self.entries()
        history, weights, slots = self._signer.history, self._signer.weights, self._slots
        needed = transient_entries(self._signer, model, VERSIONS_BACKED_UP)[0]
        ids, places = {entry.id for entry in needed}, {held.entry.id: slot for slot, held in slots.items()}
        free = [slot for slot, held in slots.items() if held.entry.model == model and held.entry.id not in ids]
        free.sort(key=lambda slot: slots[slot].number)
        free += range(start := max(slots, default=-1) + 1, start + len(needed))
        for entry in needed:
            assert entry.record is not None
            steps = {step.cid: step for step in (entry.record.origin, history.snapshot(entry.record.hash)) if step}
            small = [step for step in steps.values() if step.artifact is None and weights.has_payload(step)]
            slot = places.get(entry.id)
            if entry.order <= sent and (slot is None or slots[slot].payloads < len(small)):
                record = _SlotRecord(encode(entry), tuple(map(weights.payload, small)))
                self._vault.mirror.fill_slot(free.pop(0) if slot is None else slot, encode(record))

    def _read(self, slot: int) -> _SlotRecord | None:
        data = self._vault.mirror.records.in_slot(slot)
        return None if data is None else decode(data, _SlotRecord)

"""Finding damage by reading every blob back: slowly in the background, or all at once for `peerloom vault check`."""

from dataclasses import dataclass

import trio

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store.blobs import size_of
from peerloom.datavault.store.journal_reader import JournalReader, VaultStore

_STEP_BYTES = 4 * 2**20
_SEEK_BYTES = 16 * 2**10  # What reading a blob costs at least.
_PAUSE_S = 60.0  # Between passes.
_MAINTENANCE_S = 10.0


@dataclass
class CheckReport:
    blobs: int = 0
    bytes: int = 0
    damaged: int = 0  # Found now, or earlier and not yet mended.
    mended: int = 0
    lost: int = 0  # Damaged, and no edge that answered has a good copy.
    index_rebuilt: bool = False

    @property
    def ok(self) -> bool:
        return not self.lost


def _read_after(store: VaultStore, last_id: int) -> tuple[int, int, int]:
    """Verify the next few blobs. Returns the last one's id, their count and their size."""
    found = store.blobs.after(last_id, 256)
    step = next(batches(found, size_of, size=_STEP_BYTES), [])
    list(store.blobs.load_each(step))
    return (step[-1].id if step else 0), len(step), sum(stored.size for stored in step)


async def scrub(store: VaultStore) -> None:
    """One paced pass, which a restart resumes."""
    offload = store.seams.offload
    await trio.sleep(_PAUSE_S)
    last_id = await offload(store.index.setting, "scrubbed") or 0
    while True:
        last_id, count, size = await offload(_read_after, store, last_id)
        await offload(store.index.set_setting, "scrubbed", last_id)
        if not count:
            return
        await trio.sleep((size + count * _SEEK_BYTES) / (policy_of(store.trust_store.current).scrub_mb_per_s * 1e6))


async def compact_and_refetch(store: VaultStore, journal_reader: JournalReader, waste: float = 0.25) -> None:
    """Wait a little, then fetch what is missing and reclaim the room of what was removed."""
    await trio.sleep(_MAINTENANCE_S)
    while await store.seams.offload(store.blobs.compact, waste):
        pass
    await journal_reader.fetch_missing()


async def check(store: VaultStore, journal_reader: JournalReader) -> CheckReport:
    """Verify the index and every blob, and replace damaged blobs from the edges."""
    offload = store.seams.offload
    await offload(store.index.check)
    await offload(store.blobs.refresh_totals)
    report = CheckReport(
        damaged=store.blobs.totals.damaged - store.blobs.damage_found, index_rebuilt=store.blobs.rebuilds > 0
    )
    last_id, count = 0, 1
    while count:
        last_id, count, size = await offload(_read_after, store, last_id)
        report.blobs += count
        report.bytes += size
    report.damaged += store.blobs.damage_found
    await journal_reader.fetch_missing()
    await offload(store.blobs.refresh_totals)
    report.lost = store.blobs.totals.damaged
    report.mended = max(0, report.damaged - report.lost)
    return report

"""Moving shards to the archive and back, and retiring them. The edges follow at the next sync. All calls block."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from filelock import FileLock

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import NO_TAG, BlobKind
from peerloom.datavault.mirror.archive import BUNDLE_BYTES, Archive, bundled, unreadable
from peerloom.datavault.mirror.clock import DAY_S
from peerloom.datavault.mirror.listing import Listed
from peerloom.datavault.mirror.mirror import Mirror
from peerloom.datavault.mirror.storage import normal_url
from peerloom.datavault.policy import policy_of
from peerloom.netflow.base.cid import cid_text
from peerloom.netflow.base.errors import UsageError


@dataclass
class Moved:
    shards: int = 0
    bytes: int = 0

    def count(self, sizes: Sequence[int]) -> None:
        self.shards += len(sizes)
        self.bytes += sum(sizes)


def expired(
    oldest_first: Iterable[Listed], total_bytes: int, now: float, keep_days: float | None, keep_gb: float | None
) -> Iterator[Listed]:
    """The oldest shards, until those that remain are young enough and fit."""
    for shard in oldest_first:
        too_old = keep_days is not None and now - shard.since >= keep_days * DAY_S
        if not too_old and (keep_gb is None or total_bytes <= keep_gb * 1e9):
            return
        total_bytes -= shard.size
        yield shard


class Retention:
    def __init__(self, mirror: Mirror, archive: Archive, named: Callable[[], Collection[bytes] | None]) -> None:
        """`named` gives the shards of the dataset versions that are kept, or None if that is not known."""
        self._mirror = mirror
        self._archive = archive
        self._named = named

    @property
    def url(self) -> str | None:
        """Where shards were last archived. The history says so too, for a studio that was recovered."""
        return self._mirror.index.setting("archive") or self._mirror.bundles.last_url()

    @property
    def urls(self) -> list[str]:
        """Every place that archiving or an erasure may have to write to."""
        return sorted({*self._mirror.bundles.urls(), self.url or ""} - {""})

    def paused(self) -> FileLock:
        """While this is held, no other thread or process retires a shard."""
        return FileLock(self._mirror.folder / "retire.lock")

    def choose(self, keep_days: float | None, keep_gb: float | None, now: float | None = None) -> list[Listed]:
        """The mirror's shards that these limits do not keep: at `now`, or else if this machine's clock is right."""
        mirror = self._mirror
        now = mirror.clock.claimed() if now is None else now
        with mirror.index.reading(), closing(mirror.listing.oldest_first()) as shards:
            mirror.blobs.refresh_totals()
            return list(expired(shards, mirror.blobs.totals.sizes.get(BlobKind.SHARD, 0), now, keep_days, keep_gb))

    def archived(self) -> list[bytes]:
        return self._mirror.listing.archived()

    def archive(self, url: str, shards: Sequence[Listed], *, replace: bool = False) -> Moved:
        """`replace` starts the archive anew, where the one that was at this URL is gone for good."""
        url = normal_url(url)
        self._archive.prepare(url, replace)
        moved = self._put(url, shards)
        self._mirror.index.set_setting("archive", url)
        return moved

    def restore(self, cids: Sequence[bytes]) -> Moved:
        """Bring shards back to the mirror and the edges. The archive keeps its copies."""
        mirror, moved, failed = self._mirror, Moved(), []
        found = self._archive.read_many(cids)
        for batch in batches(found, lambda item: len(item[1].data) if item[1] else 0, count=10_000, size=BUNDLE_BYTES):
            failed += [cid for cid, blob in batch if blob is None]
            with mirror.index.writing():
                erased = mirror.tombstones.erased([blob.tag for _, blob in batch if blob])
                blobs = [blob for _, blob in batch if blob and blob.tag not in erased]
                mirror.order("restore", [(blob.cid, blob.tag) for blob in blobs])
                mirror.originate(blobs)
                mirror.listing.set_since([blob.cid for blob in blobs], mirror.clock.stamp())  # Or they expire again.
            moved.count([len(blob.data) for blob in blobs])
        if failed:
            raise unreadable(failed[0])
        return moved

    def retire(self, cids: Sequence[bytes]) -> Moved:
        """Delete shards for good. A CID that is not listed is junk that only the edges have."""
        with self.paused():
            if kept := sorted(self._kept(cids)):
                raise UsageError(
                    f"a dataset version names {len(kept)} of these shards, {cid_text(kept[0])} among them; "
                    "`peerloom data archive` takes them off the edges and keeps them readable"
                )
            return self._retire(cids)

    def retire_unkept(self, shards: Sequence[Listed]) -> tuple[Moved, Moved]:
        """Retire those that no kept version holds. Returns what went, and what was held back."""
        held_back = Moved()
        with self.paused():
            kept = self._kept([shard.cid for shard in shards])
            held_back.count([shard.size for shard in shards if shard.cid in kept])
            return self._retire([shard.cid for shard in shards if shard.cid not in kept]), held_back

    def overdue(self) -> list[Listed]:
        policy = policy_of(self._mirror.trust_store.current)
        return self.choose(policy.keep_days, policy.keep_gb, self._mirror.clock.counted())

    def apply_policy(self) -> Moved:
        """Archive what the policy no longer keeps. With no archive, retire those that no kept version holds."""
        shards, moved, held_back = self.overdue(), Moved(), Moved()
        if shards and (url := self.url):
            moved = self._put(url, shards)
        elif self._mirror.records.unopened():  # A record that cannot be read may be a kept version.
            held_back.count([shard.size for shard in shards])
        else:
            moved, held_back = self.retire_unkept(shards)
        if held_back != self.held_back:
            with self._mirror.index.writing():
                self._mirror.index.set_setting("held_back_shards", held_back.shards)
                self._mirror.index.set_setting("held_back_bytes", held_back.bytes)
        return moved

    @property
    def held_back(self) -> Moved:
        """What was past the policy and had to stay, when that was last applied."""
        return Moved(
            self._mirror.index.setting("held_back_shards") or 0, self._mirror.index.setting("held_back_bytes") or 0
        )

    def _put(self, url: str, shards: Sequence[Listed]) -> Moved:
        moved = Moved()
        for cids in bundled([(shard.cid, shard.size) for shard in shards]):
            moved.count([len(blob.data) for blob in self._archive.put(url, cids)])
        return moved

    def _kept(self, cids: Sequence[bytes]) -> set[bytes]:
        listed = set(self._mirror.listing.among(cids))
        named = self._named() if listed else None
        return listed if named is None else listed.intersection(named)

    def _retire(self, cids: Sequence[bytes]) -> Moved:
        mirror, moved = self._mirror, Moved()
        with mirror.index.writing():
            listed = mirror.listing.among(cids)
            mirror.order("retire", [(cid, listed[cid][0] if cid in listed else NO_TAG) for cid in dict.fromkeys(cids)])
        moved.count([size for _, size in listed.values()])
        return moved

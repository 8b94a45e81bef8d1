"""The archive: sealed shards in bundles, at any fsspec URL.

A bundle is a pack. Its manifest goes into the studio's history before it is written, so that erasure knows of every
bundle that might exist. Erasure replaces a bundle with one that has zeros where the shard was. All calls block.
"""

from collections.abc import Iterator, Sequence

from filelock import FileLock

from peerloom.datavault.exchange.admission import shard_blob
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import Blob
from peerloom.datavault.mirror.bundles import MANIFEST_LOG, Manifest
from peerloom.datavault.mirror.identity import ArchiveIdentity
from peerloom.datavault.mirror.mirror import Mirror
from peerloom.datavault.mirror.storage import ArchiveStorage
from peerloom.datavault.store import packs
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.netflow.base.cid import cid_of, cid_text
from peerloom.netflow.base.errors import PeerloomError, UnreachableError
from peerloom.netflow.base.wire import encode

BUNDLE_BYTES = 16 * 2**20  # An erasure rewrites this much for each bundle that it touches.
BUNDLE_SHARDS_MAX = 10_000  # Its manifest fits one part of a record.
_AHEAD_BYTES = 2**20  # An object store sends about this much in the time that it takes to answer.
_NOTHING_AHEAD = ("", 0, b"")  # A bundle's name, an offset, and the bytes from there.


class Archive:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._ahead = _NOTHING_AHEAD

    def prepare(self, url: str, replace: bool = False) -> None:
        with self._lock():
            ArchiveIdentity(self._mirror, url).establish(replace)

    def put(self, url: str, cids: Sequence[bytes]) -> list[Blob]:
        """Write shards that are here to one bundle, read it back, and order them off the edges and the mirror."""
        mirror = self._mirror
        with self._lock():
            archive = ArchiveIdentity(mirror, url).check()
            blobs = mirror.blobs.get_many(cids)
            there = {cid for cid, copy in self.read_many(cids, url) if copy}
            if new := [blob for blob in blobs if blob.cid not in there]:
                self._bundle(url, archive, new)
            mirror.order("archive", [(blob.cid, blob.tag) for blob in blobs])
        return blobs

    def read(self, cid: bytes, url: str | None = None, *, ahead: bool = False) -> Blob | None:
        """An intact archived copy, if there is one. Raises if the only places that could have it are out of reach.

        With `ahead`, the bytes may come from an earlier download, so they do not show that the archive has them.
        """
        fetch = self._fetch_ahead if ahead else self._fetch
        failure = None
        for place, name, offset, size in self._mirror.bundles.places(cid, url):
            try:
                data = fetch(place, name, offset + HEADER_BYTES, offset + HEADER_BYTES + size)
            except PeerloomError as error:
                failure = error
                continue
            if data and cid_of(data) == cid:
                return shard_blob(data)
        if failure:
            raise failure
        return None

    def read_many(self, cids: Sequence[bytes], url: str | None = None) -> Iterator[tuple[bytes, Blob | None]]:
        """As `read` for each, with one download for each bundle."""
        bundles: dict[tuple[str, str], list[tuple[int, int, bytes]]] = {}
        for cid, place, name, offset, size in self._mirror.bundles.newest_places(cids, url):
            bundles.setdefault((place, name), []).append((offset + HEADER_BYTES, size, cid))
        for (place, name), shards in bundles.items():
            content = self._fetch(place, name) or b""
            for start, size, cid in sorted(shards):
                data = content[start : start + size]
                yield cid, shard_blob(data) if cid_of(data) == cid else self.read(cid, url)

    def apply_erasures(self) -> None:
        """Overwrite erased shards. A bundle that is out of reach stays on the list, and the first error is raised."""
        bundles, failure = self._mirror.bundles, None
        for bundle, url, archive, name in bundles.with_erased():
            try:
                with self._lock():
                    self._ahead = _NOTHING_AHEAD
                    if erased := bundles.erased_in(bundle):
                        self._overwrite(url, archive, name, erased)
                        bundles.forget(bundle, [cid for cid, _, _ in erased])
            except PeerloomError as error:
                failure = failure or UnreachableError(f"an erasure has not reached the archive yet: {error}")
        if failure:
            raise failure

    def _lock(self) -> FileLock:
        return FileLock(self._mirror.folder / "archive.lock")

    def _bundle(self, url: str, archive: str, blobs: Sequence[Blob]) -> None:
        mirror = self._mirror
        name = packs.pack_name(int(mirror.seams.now()), mirror.seams.rng.randbytes(8))
        pieces, shards, offset = [], [], 0
        for blob in blobs:
            pieces += [packs.header(name, blob), blob.data]
            shards.append((blob.cid, blob.tag, offset, len(blob.data)))
            offset += HEADER_BYTES + len(blob.data)
        mirror.add_record(MANIFEST_LOG, encode(Manifest(url, name, tuple(shards), archive)))
        storage = ArchiveStorage(url, mirror.index.disk)
        storage.write(name, b"".join(pieces))
        storage.remove_old_copies(name)

    def _overwrite(self, url: str, archive: str, name: str, erased: Sequence[tuple[bytes, int, int]]) -> None:
        storage = ArchiveStorage(url, self._mirror.index.disk)
        if (content := storage.read(name)) is None:
            ArchiveIdentity(self._mirror, url).check(archive)  # A missing bundle proves nothing in another place.
        else:
            cleaned = bytearray(content)
            for _, offset, size in erased:
                span = memoryview(cleaned)[offset : offset + HEADER_BYTES + size]
                span[:] = bytes(len(span))
            if cleaned != content:
                storage.write(name, bytes(cleaned))
        storage.remove_old_copies(name)

    def _fetch_ahead(self, url: str, name: str, start: int, end: int) -> bytes:
        """A reader that moves forward through a bundle gets many shards for each request."""
        last_name, first, content = self._ahead
        is_onward = name == last_name and first < start <= first + len(content) + _AHEAD_BYTES
        if not is_onward or end > first + len(content):
            first, content = start, self._fetch(url, name, start, end + (_AHEAD_BYTES if is_onward else 0)) or b""
            self._ahead = name, first, content
        return content[start - first : end - first]

    def _fetch(self, url: str, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        return ArchiveStorage(url, self._mirror.index.disk).read(name, start, end)


def bundled(shards: Sequence[tuple[bytes, int]]) -> Iterator[list[bytes]]:
    """The CIDs for each bundle, from CIDs and sizes."""
    for batch in batches(shards, lambda shard: shard[1], count=BUNDLE_SHARDS_MAX, size=BUNDLE_BYTES):
        yield [cid for cid, _ in batch]


def unreadable(cid: bytes) -> UnreachableError:
    return UnreachableError(
        f"the shard {cid_text(cid)} is damaged here, or missing from the archive; run `peerloom vault check`"
    )

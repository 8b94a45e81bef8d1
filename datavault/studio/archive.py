"""The archive: sealed shards in bundles, at any fsspec URL.

A bundle is a pack. Its manifest goes into the studio's history before it is written, so that erasure knows of every
bundle that might exist. Erasure replaces a bundle with one that has zeros where the shard was. All calls block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from peerloom.datavault.exchange.admission import shard_blob
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.store import packs
from peerloom.datavault.store.blob import Blob
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.datavault.studio.mirror import MANIFEST_LOG, Manifest, Mirror
from peerloom.netflow.cid import cid_of, cid_text
from peerloom.netflow.errors import PeerloomError, UnreachableError, UsageError
from peerloom.netflow.wire import encode

BUNDLE_BYTES = 16 * 2**20  # An erasure rewrites this much for each bundle that it touches.
BUNDLE_SHARDS_MAX = 10_000  # Its manifest fits one part of a record.
_AHEAD_BYTES = 2**20  # An object store sends about this much in the time that it takes to answer.
_NOTHING_AHEAD = ("", 0, b"")  # A bundle's name, an offset, and the bytes from there.


def normal_url(url: str) -> str:
    """A folder becomes an absolute path, so that it means the same from anywhere."""
    if not url.strip():
        raise UsageError("the archive's URL is empty")
    return url.rstrip("/") if "://" in url else str(Path(url).expanduser().resolve())


def shown_url(url: str) -> str:
    """Without the password that it may hold."""
    scheme, separator, rest = url.partition("://")
    return scheme + separator + rest.rpartition("@")[2]


@contextmanager
def _filesystem(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec  # Slow to import, and most runs have no archive.

    try:
        try:
            filesystem, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise UsageError(f"cannot use the archive {shown_url(url)}: {error}") from error
        yield filesystem, root.rstrip("/")
    except PeerloomError:
        raise
    except Exception as error:  # Each fsspec backend raises its own.
        raise UnreachableError(f"cannot reach the archive {shown_url(url)}: {type(error).__name__}: {error}") from error


class Archive:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._ahead = _NOTHING_AHEAD

    def prepare(self, url: str) -> None:
        with _filesystem(url) as (filesystem, root):
            if "memory" in filesystem.protocol:
                raise UsageError("an archive in memory does not outlast this process")
            filesystem.makedirs(root, exist_ok=True)

    def put(self, url: str, cids: Sequence[bytes]) -> list[Blob]:
        """Write shards that are here to one bundle, read it back, and order them off the edges and the mirror."""
        mirror = self._mirror
        with self._lock():
            blobs = mirror.get_many(cids)
            there = {cid for cid, copy in self.read_many(cids, url) if copy}
            if new := [blob for blob in blobs if blob.cid not in there]:
                self._bundle(url, new)
            mirror.order("archive", [(blob.cid, blob.tag) for blob in blobs])
        return blobs

    def read(self, cid: bytes, url: str | None = None, *, ahead: bool = False) -> Blob | None:
        """An intact archived copy, if there is one. Raises if the only places that could have it are out of reach.

        With `ahead`, the bytes may come from an earlier download, so they do not show that the archive has them.
        """
        fetch = self._fetch_ahead if ahead else self._fetch
        query = "SELECT url, name, offset, size FROM archived JOIN bundles ON id = bundle WHERE cid = ? AND NOT erased"
        failure = None
        for place, name, offset, size in self._mirror.rows(f"{query} ORDER BY id DESC", cid):
            if url in (None, place):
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
        query = """SELECT cid, url, name, offset, size, max(id) FROM archived JOIN bundles ON id = bundle
            WHERE NOT erased AND url = coalesce(?, url) AND cid IN (%s) GROUP BY cid"""
        bundles: dict[tuple[str, str], list[tuple[int, int, bytes]]] = {}
        for cid, place, name, offset, size, _ in self._mirror.rows_among(query, cids, url):
            bundles.setdefault((place, name), []).append((offset + HEADER_BYTES, size, cid))
        for (place, name), shards in bundles.items():
            content = self._fetch(place, name) or b""
            for start, size, cid in sorted(shards):
                data = content[start : start + size]
                yield cid, shard_blob(data) if cid_of(data) == cid else self.read(cid, url)

    def apply_erasures(self) -> None:
        """Overwrite erased shards. A bundle that is out of reach stays on the list, and the first error is raised."""
        mirror, failure = self._mirror, None
        query = "SELECT id, url, name FROM bundles WHERE id IN (SELECT bundle FROM archived WHERE erased)"
        for bundle, url, name in mirror.rows(query):
            try:
                with self._lock():
                    erased = mirror.rows("SELECT cid, offset, size FROM archived WHERE erased AND bundle = ?", bundle)
                    self._ahead = _NOTHING_AHEAD
                    if erased:
                        self._overwrite(url, name, erased)
                    with mirror.writing():
                        statement = "DELETE FROM archived WHERE bundle = ? AND cid IN (%s)"
                        mirror.rows_among(statement, [cid for cid, _, _ in erased], bundle)
            except PeerloomError as error:
                failure = failure or UnreachableError(f"an erasure has not reached the archive yet: {error}")
        if failure:
            raise failure

    def _lock(self) -> FileLock:
        return FileLock(self._mirror.folder / "archive.lock")

    def _bundle(self, url: str, blobs: Sequence[Blob]) -> None:
        mirror = self._mirror
        name = packs.pack_name(int(mirror.seams.now()), mirror.seams.rng.randbytes(8))
        pieces, shards, offset = [], [], 0
        for blob in blobs:
            pieces += [packs.header(name, blob), blob.data]
            shards.append((blob.cid, blob.tag, offset, len(blob.data)))
            offset += HEADER_BYTES + len(blob.data)
        mirror.add_record(MANIFEST_LOG, encode(Manifest(url, name, tuple(shards))))
        self._write(url, name, b"".join(pieces))

    def _overwrite(self, url: str, name: str, erased: Sequence[tuple[bytes, int, int]]) -> None:
        content = self._fetch(url, name)
        with _filesystem(url) as (filesystem, root):
            if content is None and not filesystem.exists(root):
                raise UnreachableError(f"the archive {shown_url(url)} is not there")  # It may be an unmounted disk.
            with suppress(FileNotFoundError):
                filesystem.rm_file(f"{root}/{name}.part")
        if content is not None:
            cleaned = bytearray(content)
            for _, offset, size in erased:
                span = memoryview(cleaned)[offset : offset + HEADER_BYTES + size]
                span[:] = bytes(len(span))
            if cleaned != content:
                self._write(url, name, bytes(cleaned))

    def _write(self, url: str, name: str, content: bytes) -> None:
        """Replace a bundle whole, once the new one has been read back."""
        with _filesystem(url) as (filesystem, root):
            path, local = f"{root}/{name}", getattr(filesystem, "local_file", False)
            filesystem.pipe_file(f"{path}.part", content)
            if local:
                self._mirror.disk.sync(Path(f"{path}.part"))
            if filesystem.cat_file(f"{path}.part") != content:
                filesystem.rm_file(f"{path}.part")
            elif filesystem.async_impl:
                # An object store. Its `mv` ends in a bulk delete, which some S3 servers refuse.
                filesystem.cp_file(f"{path}.part", path)
                filesystem.rm_file(f"{path}.part")
            else:
                filesystem.mv(f"{path}.part", path)
            if local:
                self._mirror.disk.sync(Path(root))
        if self._fetch(url, name) != content:
            raise UnreachableError(f"the archive {shown_url(url)} did not return what was written to it")

    def _fetch_ahead(self, url: str, name: str, start: int, end: int) -> bytes:
        """A reader that moves forward through a bundle gets many shards for each request."""
        last_name, first, content = self._ahead
        is_onward = name == last_name and first < start <= first + len(content) + _AHEAD_BYTES
        if not is_onward or end > first + len(content):
            first, content = start, self._fetch(url, name, start, end + (_AHEAD_BYTES if is_onward else 0)) or b""
            self._ahead = name, first, content
        return content[start - first : end - first]

    def _fetch(self, url: str, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        with _filesystem(url) as (filesystem, root):
            try:
                return bytes(filesystem.cat_file(f"{root}/{name}", start=start, end=end))
            except FileNotFoundError:
                return None


def bundled(shards: Sequence[tuple[bytes, int]]) -> Iterator[list[bytes]]:
    """The CIDs for each bundle, from CIDs and sizes."""
    for batch in batches(shards, lambda shard: shard[1], count=BUNDLE_SHARDS_MAX, size=BUNDLE_BYTES):
        yield [cid for cid, _ in batch]


def unreadable(cid: bytes) -> UnreachableError:
    return UnreachableError(
        f"the shard {cid_text(cid)} is damaged here, or missing from the archive; run `peerloom vault check`"
    )

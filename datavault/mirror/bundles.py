"""Where in the archive each shard is, as the manifests in the studio's history say."""

from collections.abc import Collection, Sequence
from typing import Annotated

from msgspec import Meta

from peerloom.datavault.store.index import StoreIndex
from peerloom.netflow.base.cid import Cid
from peerloom.netflow.base.wire import Bytes32, Count, Label, Message, check_format

MANIFEST_FORMAT = 1
MANIFEST_LOG = "vault/archive"

_PLACES = "FROM archived JOIN bundles ON id = bundle WHERE NOT erased AND url = coalesce(?, url)"


class Manifest(Message):
    """What one bundle of the archive holds."""

    url: str
    name: Annotated[str, Meta(pattern=r"^\d+-[0-9a-f]{16}\.pack$")]
    shards: tuple[tuple[Cid, Bytes32, Count, Count], ...]  # CID, tag, offset and size.
    archive: Label = ""  # The id in the archive's marker.
    format: int = MANIFEST_FORMAT


class BundleTable:
    """It owns the tables `bundles` and `archived`. An erased shard keeps its row until its bundle is overwritten."""

    def __init__(self, index: StoreIndex) -> None:
        self._index = index

    def add(self, manifest: Manifest, erased_tags: Collection[bytes]) -> bool:
        """Record where a bundle's shards are. Returns False if the bundle was known."""
        row = (manifest.url, manifest.name, manifest.archive)
        if not (bundle := self._index.value("INSERT OR IGNORE INTO bundles VALUES (NULL, ?, ?, ?) RETURNING id", *row)):
            return False
        check_format("a manifest of the archive", manifest.format, MANIFEST_FORMAT)
        places = [(cid, bundle, tag, offset, size, tag in erased_tags) for cid, tag, offset, size in manifest.shards]
        self._index.insert("INSERT OR IGNORE INTO archived", places)
        return True

    def confirmed(self, cids: Sequence[bytes]) -> list[tuple[bytes, bytes, int]]:
        """The CID, tag and size of those ordered to the archive. Only the order says that the bundle was written."""
        query = """SELECT cid, archived.tag, size FROM archived CROSS JOIN orders USING (cid)
            WHERE action = 'archive' AND NOT erased AND cid IN (%s) ORDER BY bundle, offset"""
        return self._index.rows_among(query, cids)

    def places(self, cid: bytes, url: str | None) -> list[tuple[str, str, int, int]]:
        """The URL, bundle name, offset and size of each copy, newest first, at `url` or else anywhere."""
        return self._index.rows(f"SELECT url, name, offset, size {_PLACES} AND cid = ? ORDER BY id DESC", url, cid)

    def newest_places(self, cids: Sequence[bytes], url: str | None) -> list[tuple[bytes, str, str, int, int]]:
        """Each CID that has a copy, followed by the first of its `places`."""
        query = f"SELECT cid, url, name, offset, size, max(id) {_PLACES} AND cid IN (%s) GROUP BY cid"
        return [row[:-1] for row in self._index.rows_among(query, cids, url)]

    def tags_among(self, tags: Sequence[bytes]) -> set[bytes]:
        return self._index.found_among("SELECT tag FROM archived WHERE tag IN (%s)", tags)

    def mark_erased(self, tags: Sequence[bytes]) -> None:
        self._index.change_among("UPDATE archived SET erased = 1 WHERE tag IN (%s)", tags)

    def count_erased(self) -> int:
        return int(self._index.value("SELECT count(*) FROM archived WHERE erased"))

    def with_erased(self) -> list[tuple[int, str, str, str]]:
        """The id, URL, archive id and name of each bundle that still holds an erased shard."""
        query = "SELECT id, url, archive, name FROM bundles WHERE id IN (SELECT bundle FROM archived WHERE erased)"
        return self._index.rows(query)

    def erased_in(self, bundle: int) -> list[tuple[bytes, int, int]]:
        """The CID, offset and size of each erased shard that this bundle still holds."""
        return self._index.rows("SELECT cid, offset, size FROM archived WHERE erased AND bundle = ?", bundle)

    def forget(self, bundle: int, cids: Sequence[bytes]) -> None:
        self._index.change_among("DELETE FROM archived WHERE bundle = ? AND cid IN (%s)", cids, bundle)

    def urls(self) -> list[str]:
        """The URL of each bundle that holds a shard."""
        return self._index.column("SELECT url FROM bundles WHERE id IN (SELECT bundle FROM archived)")

    def last_url(self) -> str | None:
        query = """SELECT url FROM bundles WHERE id IN (SELECT bundle FROM archived JOIN orders USING (cid))
            ORDER BY name DESC"""
        return self._index.value(query) or None

    def at(self, url: str) -> dict[str, str]:
        """The archive id of each bundle at this URL, by the bundle's name."""
        return dict(self._index.rows("SELECT name, archive FROM bundles WHERE url = ?", url))

    def archive_ids(self, url: str) -> list[str]:
        """The ids of the archives in which bundles were written at this URL, oldest first."""
        return self._index.column("SELECT archive FROM bundles WHERE url = ? GROUP BY archive ORDER BY max(id)", url)

    def set_archive_id(self, url: str, archive: str) -> None:
        self._index.change("UPDATE bundles SET archive = ? WHERE url = ?", archive, url)

    def is_needed(self, url: str) -> bool:
        """Whether the archive at this URL has a listed shard that is not on this disk."""
        query = """SELECT 1 FROM archived CROSS JOIN listed USING (cid)
            WHERE bundle IN (SELECT id FROM bundles WHERE url = ?)
            AND NOT EXISTS (SELECT 1 FROM blobs WHERE blobs.cid = archived.cid)"""
        return bool(self._index.value(query, url))

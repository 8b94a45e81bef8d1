"""Tells an archive from whatever else may be at its URL, such as the empty mount point of a disk that is away.

An archive holds a marker file with the network's id and an id of its own, and each bundle's manifest repeats that id.
An archive from version 0.2.0 has the empty id, and is given its marker when it is recognized by a bundle.
"""

import msgspec

from peerloom.datavault.mirror.mirror import Mirror
from peerloom.datavault.mirror.storage import ArchiveStorage, shown_url
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.base.wire import Label, Message, check_format

MARKER_NAME = "peerloom-archive-{}.json"  # With the start of the network's id, since networks may share a folder.
MARKER_FORMAT = 1


class ArchiveMarker(Message):
    network: str
    id: Label
    format: int = MARKER_FORMAT


class ArchiveIdentity:
    """The caller holds the archive's lock. All calls block."""

    def __init__(self, mirror: Mirror, url: str) -> None:
        self._mirror = mirror
        self._url = url
        self._storage = ArchiveStorage(url, mirror.index.disk)
        self._network = mirror.trust_store.current.network.hex()
        self._marker = MARKER_NAME.format(self._network[:16])

    def check(self, expected: str | None = None) -> str:
        """The id of the archive that is there. Raises unless that is `expected`, or else one that the studio knows."""
        found = self._find()
        if found is None or found not in (self._known() if expected is None else [expected]):
            raise self._absent(found)
        return found

    def establish(self, replace: bool = False) -> None:
        """Make sure of an archive at a URL that a person gave, and start one if that can hide no other.

        `replace` says that the archive that was there is gone for good, and that what is there now takes its place.
        """
        found, known = self._find(), self._known()
        if known and found not in known and not replace and (found is not None or not self._all_restored()):
            raise self._absent(found)
        if found is None:
            found = self._mark(self._mirror.seams.rng.randbytes(16).hex())
        self._storage.remove_old_copies(self._marker)  # Refuses a bucket in which an erasure could not do so.
        self._remember(found)
        if replace:  # Erasures stop waiting for the old one.
            self._mirror.bundles.set_archive_id(self._url, found)

    def _known(self) -> list[str]:
        """The ids of the archives that have been at this URL, oldest first."""
        mirror = self._mirror
        known = mirror.bundles.archive_ids(self._url)
        if (remembered := mirror.index.setting(f"archive/{self._url}")) is not None:
            return [*known, remembered]
        return known or [""] * (mirror.index.setting("archive") == self._url)

    def _find(self) -> str | None:
        if (content := self._storage.read(self._marker)) is not None:
            try:
                marker = msgspec.json.decode(content, type=ArchiveMarker)
            except msgspec.DecodeError as error:
                where = f"{shown_url(self._url)}/{self._marker}"
                raise UsageError(f"{where} is damaged: {error}; delete it, and it is written again") from error
            check_format("the archive's marker", marker.format, MARKER_FORMAT)
            return marker.id
        bundles = self._mirror.bundles.at(self._url)
        if bundles and (present := sorted(self._storage.names() & bundles.keys())):
            for name in present:
                self._storage.remove_old_copies(name)  # Erasures of version 0.2.0 left them in a versioned bucket.
            return self._mark(bundles[present[-1]])
        if not bundles and self._known() == [""] and self._storage.exists():
            return self._mark("")  # Version 0.2.0 chose this place, and had nothing to put there yet.
        return None

    def _all_restored(self) -> bool:
        """Whether the archive has held shards, and is now the only place of none."""
        return bool(self._mirror.bundles.archive_ids(self._url)) and not self._mirror.bundles.is_needed(self._url)

    def _mark(self, id: str) -> str:
        self._storage.make_folder()
        self._storage.write(self._marker, msgspec.json.encode(ArchiveMarker(self._network, id)))
        self._remember(id)
        return id

    def _remember(self, id: str) -> None:
        self._mirror.index.set_setting(f"archive/{self._url}", id)

    def _absent(self, found: str | None) -> UnreachableError:
        problem = "is not there" if found is None else "is not the one that holds the studio's shards"
        return UnreachableError(
            f"the archive {shown_url(self._url)} {problem}; mount its disk, or if it is gone for good, "
            "run `peerloom data archive --replace`"
        )

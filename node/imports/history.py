"""Which rows of a file earlier imports have read, so that a log that has grown adds only its new ones.

Each import leaves a record in the vault, with the size and the digest of the file's content. A file goes on from that
import if it begins with the same content, whatever its name. So a file is a series of parts, one for each import,
and each part has episodes of its own. The records are on the edges too, where a restored studio finds them.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from peerloom.datavault.tables import Row, RowBlock
from peerloom.datavault.tables.content import TEXT_FORMATS, ContentDigest, content_digests, file_digest, line_digests
from peerloom.netflow.base.wire import Bytes16, Bytes32, Count, Message, check_format, decode, encode
from peerloom.node.imports.columns import Roles
from peerloom.node.imports.erasure import derive, import_salts
from peerloom.node.studio import Studio

PART_FORMAT = 1
_LOG = "import parts"
# Imports of 0.2.0 left no record, and are found by their episodes' ids. Several are tried, as some may be erased.
_EPISODES_TRIED, _EPISODES_TRIED_MAX = 4, 1024  # At each line, and for the whole file.


class ImportedPart(Message):
    format: int
    reading: Bytes32  # A digest of the stream's name and of the options that tell episodes and players.
    name: Bytes32  # A digest of the file's name.
    file: Bytes32  # A digest of the file as it was stored.
    size: Count  # Of the content, in bytes of text or else in rows.
    digest: bytes  # Of the content.
    after: Count  # The part starts after the line or row with this number,
    last: Count  # and ends with this one.
    rows: Count  # In the whole file.
    salt: Bytes16
    tag: Bytes32  # Of one shard. The record is stored before the shards, so it counts only if this tag is known.


@dataclass(frozen=True)
class ImportStart:
    """Where an import begins to look at rows, and how it names their episodes."""

    after: int
    episode_id: Callable[[int], bytes]


class FileHistory:
    def __init__(self, studio: Studio, path: Path, format: str, stream: str, player: str | None, roles: Roles) -> None:
        self._studio, self._path, self._format, self._stream = studio, path, format, stream
        self._options = repr((stream, player, roles.episode, roles.end, roles.player)).encode()
        self._reading = derive(studio, b"reading", self._options)
        self._name = derive(studio, b"name", os.fsencode(path.name))
        self._file = file_digest(path)
        recorded = [decode(payload, ImportedPart) for payload in studio.vault.records(_LOG)]
        for part in recorded:
            check_format("an import record", part.format, PART_FORMAT)
        self._has_unrecorded = bool(set(import_salts(studio)) - {part.salt for part in recorded})
        parts = [part for part in recorded if part.reading == self._reading]
        stored = studio.vault.mirror.known_tags([part.tag for part in parts])
        parts = [part for part in parts if part.tag in stored]
        # With no earlier import to compare them with, rows are hashed as they are imported, and so are read once.
        self._hashes_rows = not parts and format not in TEXT_FORMATS
        self._content, digests = ContentDigest(), dict[int, bytes]()
        if not self._hashes_rows:
            sizes = {part.size for part in parts}
            self._content, digests = content_digests(path, format, studio.catalog.stream(stream), sizes)
        # Two logs may well begin with the same row, so under another name one row proves nothing.
        self._matches = [
            part
            for part in parts
            if part.file == self._file
            or (
                digests.get(part.size) == part.digest
                and (part.rows > 1 or part.name == self._name or part.size == self._content.size)
            )
        ]
        self.start = self._find_start()
        self.skipped = self._last = self._rows = 0

    def new_rows(self, parts: Iterable[Row | RowBlock]) -> Iterator[Row | RowBlock]:
        """The rows that no earlier import has read. The others are counted as `skipped`."""
        for part in parts:
            if self._hashes_rows:
                self._content.add(part)
            numbers = part.numbers if isinstance(part, RowBlock) else (part[0],)
            old = sum(number <= self.start.after for number in numbers) if numbers[0] <= self.start.after else 0
            self.skipped += old
            self._rows += len(numbers)
            self._last = numbers[-1]
            if old < len(numbers):
                yield part.slice(old, len(numbers)) if old and isinstance(part, RowBlock) else part

    def record(self, salt: bytes, tag: bytes) -> None:
        """Call it once every row has been read, and before the shards are stored."""
        content = self._content
        part = ImportedPart(
            PART_FORMAT, self._reading, self._name, self._source, content.size, content.digest(), self.start.after,
            self._last, self._rows, salt, tag,
        )  # fmt: skip
        self._studio.vault.add_record(_LOG, encode(part))

    def _find_start(self) -> ImportStart:
        self._source, after = self._file, 0
        if same := [part for part in self._matches if part.file == self._file or part.size == self._content.size]:
            # Nothing is new. Its last part is read again, which brings back what a rollback has taken out.
            self._source, after = same[0].file, same[0].after
        elif self._matches:
            after = max(part.last for part in self._matches)
        elif self._has_unrecorded:
            after = self._unrecorded_rows()
        # No secret goes in, so that a file has the same ids, and so the same held-out episodes, in any studio.
        source = b"peerloom/1/imported episode\0%s%s%d:" % (self._source, self._options, after)
        return ImportStart(after, lambda number: hashlib.sha256(b"%s%d" % (source, number)).digest()[:16])

    def _unrecorded_rows(self) -> int:
        """The number of the last row that release 0.2.0 imported. It left no record, but its episodes' ids tell."""
        held = {ending.episode for ending in self._studio.catalog.endings(self._stream)}

        def was_imported(file: bytes, episodes: int) -> bool:
            ids = (derive(self._studio, b"episode", b"%s%s%d" % (file, self._options, n))[:16] for n in range(episodes))
            return not held.isdisjoint(ids)

        if was_imported(self._file, _EPISODES_TRIED_MAX):
            return sys.maxsize
        if not held or self._format not in TEXT_FORMATS or self._path.suffix.lower() == ".gz":
            return 0
        return max((line for line, file in line_digests(self._path) if was_imported(file, _EPISODES_TRIED)), default=0)

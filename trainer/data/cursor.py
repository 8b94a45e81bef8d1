"""Reads the catalog once, in order, a slice at a time. A large shard is then not thinned for want of room."""

import logging
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from peerloom.netflow.base.errors import UnreachableError
from peerloom.trainer.data.examples import SOURCE, Array, source_of
from peerloom.trainer.data.reading import ExampleReader

log = logging.getLogger(__name__)

SHARDS_AT_ONCE = 64


class ShardCursor:
    """Its place is `seq`, the last shard that was begun, and `taken`, how many of its rows if it is unfinished."""

    def __init__(
        self, reader: ExampleReader, wants: Callable[[bytes], bool], on_finish: Callable[[int, bytes, bool], None]
    ) -> None:
        """`on_finish` gets each shard's seq and CID, and whether it could be read."""
        self._reader, self._wants, self._on_finish = reader, wants, on_finish
        self._queue: deque[tuple[int, bytes]] = deque()
        self._rest: Iterator[Array] = iter(())
        self._rows: Array | None = None
        self._erased = np.empty(0, np.int64)
        self.seq, self.cid, self.taken = 0, b"", -1

    def __len__(self) -> int:
        """How many shards wait, or are unfinished."""
        return len(self._queue) + (self.taken >= 0)

    def look_for_more(self) -> None:
        if not self._queue:
            self._queue.extend(self._reader.listing(self.seq))

    def take(self, count: int) -> Iterator[tuple[bytes, Array]]:
        """`count` rows, and the rest of the last one's sequence. They come in slices, each with its shard's CID."""
        begun = 0
        while count > 0 and len(self) and begun <= SHARDS_AT_ONCE:
            if self.taken < 0:
                self.begin(*self._queue.popleft())
                begun += 1
            if self._rows is None or not len(self._rows):
                self._read_on()
            else:
                cut = self._reader.cut_after(self._rows, count)
                rows, self._rows = self._rows[:cut], self._rows[cut:]
                self.taken, count = self.taken + len(rows), count - len(rows)
                yield self.cid, rows.compress(~np.isin(rows[SOURCE], self._erased)) if len(self._erased) else rows

    def begin(self, seq: int, cid: bytes) -> None:
        self.seq, self.cid, self.taken = seq, cid, 0
        self._rest, self._erased = self._reader.read(seq) if self._wants(cid) else iter(()), self._erased[:0]

    def sources(self) -> Array:
        """The source of each row that has been read and is still to be taken."""
        read = self._erased[:0] if self._rows is None else self._rows[SOURCE]
        return read[~np.isin(read, self._erased)]

    def erase(self, sources: Array) -> None:
        self._erased = np.union1d(self._erased, sources)
        if source_of(self.cid) in sources:
            self._rest, self._rows, self.taken = iter(()), None, -1

    def _read_on(self) -> None:
        readable = True
        try:
            self._rows = next(self._rest, None)
        except UnreachableError as error:
            log.warning("a shard cannot be read now, and is left to the next epoch: %s", error)
            self._rows, readable = None, False
        if self._rows is None:
            self.taken = -1
            self._on_finish(self.seq, self.cid, readable)

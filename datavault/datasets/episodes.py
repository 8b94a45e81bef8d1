"""Puts the segments of many shards in order, episode by episode, opening each shard once.

One shard is held in memory. When the order leaves a shard that has segments still to come, they wait in a
temporary file, which has no name on disk and is encrypted with a key that only this process ever holds.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import lz4.block
import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from peerloom.datavault.batch import Batch, Context, Cut, End, Segment, concatenate
from peerloom.datavault.schema import RowCodec, Stream, readable
from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.wire import decode, encode

# An episode stands where its first segment arrived.
PLAN = (
    "SELECT shard, number FROM pieces JOIN shards ON shards.id = shard WHERE stream = ? AND {held} "
    "ORDER BY min(shard * 1000000 + number) OVER (PARTITION BY episode), start, stop, end IS NOT NULL"
)


@dataclass(frozen=True)
class RecordedEpisode:
    """One episode as arrays. Text and identifiers are str."""

    id: bytes
    columns: dict[str, Array]
    offsets: Array  # Each sample's place in the episode. A quarantined sample leaves a gap.
    end: End | None  # None while its ending has not arrived.
    final: dict[str, Array]
    outcome: dict[str, Array]
    context: Context  # Of its last segment.
    segments: tuple[Segment, ...]

    def __len__(self) -> int:
        return len(self.offsets)


def readable_values(codec: RowCodec, packed: dict[str, bytes]) -> dict[str, Array]:
    return {name: readable(codec.fields[name], value) for name, value in codec.unpack_some(packed).items()}


def _whole(batch: Batch, numbers: list[int]) -> Batch:
    if numbers == list(range(len(batch.segments))):
        return batch
    return batch.select(Cut(number, 0, batch.segments[number].rows, True) for number in numbers)


class _Waiting:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._cipher = file, AESGCM(AESGCM.generate_key(256))  # A nonce is a place in the file.
        self._places: dict[tuple[int, int], tuple[int, int]] = {}
        self._layouts: dict[int, tuple[Stream, int]] = {}

    def __contains__(self, shard: int) -> bool:
        return shard in self._layouts

    def put(self, shard: int, batch: Batch, numbers: set[int]) -> None:
        self._layouts[shard] = batch.stream, batch.schema_version
        for number, (segment, span) in enumerate(batch.spans()):
            if number in numbers:
                columns = [column[span].tobytes() for column in batch.columns.values()]
                start, data = self._file.seek(0, 2), lz4.block.compress(encode((segment, columns)))
                size = self._file.write(self._cipher.encrypt(start.to_bytes(12), data, None))
                self._places[shard, number] = start, size

    def take(self, shard: int, number: int) -> Batch:
        start, size = self._places.pop((shard, number))
        self._file.seek(start)
        compressed = self._cipher.decrypt(start.to_bytes(12), self._file.read(size), None)
        segment, columns = decode(lz4.block.decompress(compressed), tuple[Segment, list[bytes]])
        stream, schema_version = self._layouts[shard]
        arrays = {
            field.name: np.frombuffer(data, field.value_dtype)
            for field, data in zip(stream.fields, columns, strict=True)
        }
        return Batch(stream, schema_version, arrays, [segment])


def in_order(plan: Array, read_each: Callable[[list[int]], Iterator[Batch | None]], folder: Path) -> Iterator[Batch]:
    """The segments that `plan` lists as rows of (shard, number). `read_each` gives None for a shard that is gone."""
    with tempfile.TemporaryFile(dir=folder) as file:
        waiting = _Waiting(file)
        starts = [*np.flatnonzero(np.diff(plan[:, 0], prepend=-1)).tolist(), len(plan)]
        unread = dict.fromkeys(plan[starts[:-1], 0].tolist(), True)
        batches = read_each(list(unread))
        for start, stop in itertools.pairwise(starts):
            shard, numbers = int(plan[start, 0]), plan[start:stop, 1].tolist()
            if shard in waiting:
                yield from (waiting.take(shard, number) for number in numbers)
            elif unread.pop(shard, False) and (batch := next(batches)) is not None:
                if later := set(range(len(batch.segments))) - set(numbers):
                    waiting.put(shard, batch, later)
                yield _whole(batch, numbers)


def episodes_of(batches: Iterable[Batch], stream: Stream) -> Iterator[RecordedEpisode]:
    """Whole episodes, from batches in which each episode's segments follow one another."""
    finals, outcomes = RowCodec(stream.fields), RowCodec(stream.outcome)
    parts = (part for batch in batches for part in batch.each_segment())
    for id, group in itertools.groupby(parts, lambda part: part.segments[0].episode):
        whole = concatenate(list(group))
        last = next((segment for segment in whole.segments if segment.end), whole.segments[-1])
        yield RecordedEpisode(
            id,
            {field.name: readable(field, np.array(whole.columns[field.name])) for field in stream.fields},
            np.concatenate([np.arange(each.offset, each.offset + each.rows) for each in whole.segments]),
            last.end,
            readable_values(finals, last.final),
            readable_values(outcomes, last.outcome),
            last.context,
            tuple(whole.segments),
        )

"""What a game has recorded, kept outside the product so that the dataset can be held against it.

A sample is known by its stream and its numbers. Text, identifiers and timestamps are left out: sealing changes some.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import RowCodec, Stream

Sample = tuple[str, bytes]
_BUILD_PREFIX = "simnet build of "


def build_of(game: str) -> str:
    """Samples carry their game's name as their build."""
    return _BUILD_PREFIX + game


@functools.lru_cache(maxsize=64)
def _codec(stream: Stream) -> RowCodec:
    return RowCodec([field for field in stream.fields if not field.is_text and field.dtype != "timestamp"])


def sample_of(stream: Stream, values: Mapping[str, Any]) -> Sample:
    return stream.name, _codec(stream).pack(values)


def samples_in(batch: Batch) -> Iterator[tuple[str, Sample]]:
    """Each sample, with the name of the game that recorded it."""
    codec = _codec(batch.stream)
    rows, row = codec.pack_many(batch.columns) if batch.rows and codec.size else b"", 0
    for segment in batch.segments:
        game = segment.context.build.removeprefix(_BUILD_PREFIX)
        for start in range(row, row := row + segment.rows):
            yield game, (batch.stream.name, rows[start * codec.size : (start + 1) * codec.size])


class Ledger:
    def __init__(self) -> None:
        self.recorded: Counter[Sample] = Counter()  # The dataset may hold these, and no more.
        self.acknowledged: Counter[Sample] = Counter()  # It must hold these.
        self.forgotten: set[Sample] = set()
        self.waiting: list[Sample] = []  # Recorded since the last flush and the last power cut.

    def add(self, sample: Sample) -> None:
        self.recorded[sample] += 1
        self.waiting.append(sample)

    def forget(self) -> None:
        self.forgotten.update(self.recorded)
        self.recorded, self.acknowledged, self.waiting = Counter(), Counter(), []

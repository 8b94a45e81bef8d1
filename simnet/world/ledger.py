"""What a game has recorded, kept outside the product so that the dataset can be held against it.

A sample is known by its stream and its numbers. Text, identifiers and timestamps are left out: sealing changes some.
"""

import functools
from collections import Counter, defaultdict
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


class SampleLedger:
    """The account of one player's save. Copies of the save share it, and are told apart by their hosts' names."""

    def __init__(self) -> None:
        self.recorded: Counter[Sample] = Counter()  # The dataset may hold these, and no more.
        self.acknowledged: Counter[Sample] = Counter()  # It must hold these.
        self.forgotten: set[Sample] = set()  # It must not hold these.
        self.waiting: dict[str, list[Sample]] = defaultdict(list)  # What each copy's next flush will acknowledge.
        self.unsent: set[Sample] = set()  # Recorded by the original, and not covered by a flush or an erasure yet.
        self.strays: set[Sample] = set()  # Unacknowledged where the original cannot see it: no erasure is promised.
        self.erasure_asked = False
        self._unconfirmed: Counter[Sample] = Counter()  # Forgotten, by requests that the network has yet to accept.

    def add(self, copy: str, sample: Sample, *, original: bool) -> None:
        self.recorded[sample] += 1
        self.waiting[copy].append(sample)
        (self.unsent if original else self.strays).add(sample)

    def acknowledge(self, copy: str, count: int, *, original: bool) -> None:
        samples, self.waiting[copy] = self.waiting[copy][:count], self.waiting[copy][count:]
        self.acknowledged.update(samples)
        (self.unsent if original else self.strays).difference_update(samples)

    def waive(self) -> None:
        """Nothing that has been recorded so far must be in the dataset."""
        self.acknowledged.clear()
        self.waiting.clear()

    def forget(self) -> None:
        doomed = Counter({sample: count for sample, count in self.recorded.items() if sample not in self.strays})
        self.forgotten.update(doomed)
        self._unconfirmed += doomed
        self.recorded -= doomed
        self.waive()

    def confirm_erasures(self) -> None:
        self.unsent.difference_update(self._unconfirmed)
        self._unconfirmed.clear()

    def restore(self, copy: str) -> None:
        """The original has gone back to a backup, and has lost its newer samples and requests."""
        self.waiting[copy] = []
        self.strays |= self.unsent
        self.recorded += self._unconfirmed
        self.forgotten.difference_update(self._unconfirmed)
        self._unconfirmed.clear()

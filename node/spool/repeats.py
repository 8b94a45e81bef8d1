"""Idle repeats: a sample that equals the one before it in its episode.

They are dropped before a sample gets its offset, so an episode's offsets have no gaps.
"""

from peerloom.datavault.schema import Field, Stream


def is_compared(stream: Stream, field: Field) -> bool:
    """Whether the field counts in telling a repeat."""
    named = stream.drop_repeats
    return field.name in named if isinstance(named, tuple) else named and field.dtype != "timestamp"


class RepeatFilter:
    """Follows one episode of a stream that has `drop_repeats`."""

    def __init__(self, stream: Stream) -> None:
        self._spans: list[slice] = []
        self._previous: list[bytes] | None = None
        self._size = 0
        for field in stream.fields:
            if is_compared(stream, field):
                start = self._spans.pop().start if self._spans and self._spans[-1].stop == self._size else self._size
                self._spans.append(slice(start, self._size + field.size))
            self._size += field.size

    def keep(self, row: bytes) -> bool:
        """Whether the episode's next packed row is to be recorded."""
        compared = [row[span] for span in self._spans]
        repeated = bool(compared) and compared == self._previous
        self._previous = compared
        return not repeated

    def filter(self, rows: bytes) -> bytes:
        """The episode's next packed rows, without the repeats."""
        each = (rows[start : start + self._size] for start in range(0, len(rows), self._size))
        return b"".join(row for row in each if self.keep(row))

"""Rows as the spool holds them: each list without its unused room."""

from collections.abc import Sequence

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.fields import COUNT_BYTES
from peerloom.netflow.base.errors import MalformedError


class RowTrimmer:
    """Converts between the rows of a RowCodec and the payload of a ROWS record."""

    def __init__(self, fields: Sequence[Field]) -> None:
        # For each list: the bytes from the end of the one before up to its items, those of an item, and its room.
        self._lists: list[tuple[int, int, int]] = []
        self._tail = 0
        for field in fields:
            if field.max_items:
                self._lists.append((self._tail + COUNT_BYTES, field.item.size, field.size - COUNT_BYTES))
            self._tail = 0 if field.max_items else self._tail + field.size

    def trim(self, rows: bytes) -> bytes:
        parts, at = [], 0
        while at < len(rows):
            for lead, item_bytes, room in self._lists:
                start = at + lead
                count = int.from_bytes(rows[start - COUNT_BYTES : start], "little")
                parts.append(rows[at : start + count * item_bytes])
                at = start + room
            parts.append(rows[at : (at := at + self._tail)])
        return b"".join(parts)

    def pad(self, payload: bytes) -> bytes:
        """Raises MalformedError unless the payload is whole rows."""
        if not self._lists and not len(payload) % self._tail:
            return payload
        parts, at = list[bytes](), 0
        while at < len(payload):
            for lead, item_bytes, room in self._lists:
                start = at + lead
                used = int.from_bytes(payload[start - COUNT_BYTES : start], "little") * item_bytes
                if used > room:
                    raise MalformedError("a list has more than its max_items")
                parts += payload[at : (at := start + used)], bytes(room - used)
            parts.append(payload[at : (at := at + self._tail)])
        if at != len(payload):
            raise MalformedError("the record is not whole rows")
        return b"".join(parts)

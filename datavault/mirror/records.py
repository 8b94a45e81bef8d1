"""Records: the entries of the studio's logs, cut into parts that fit a blob and sealed to the data key."""

import hashlib

from peerloom.datavault.shard import open_bytes, seal_bytes
from peerloom.datavault.store.index import StoreIndex
from peerloom.netflow.base.seams import HpkeSender
from peerloom.netflow.base.wire import Bytes32, Count, Label, Message, decode, encode
from peerloom.netflow.charter import Trust

PART_BYTES = 2 * 2**20
SLOT_LOGS = "slot/"  # Before a slot's index, to name the log that holds its one record.


class RecordPart(Message):
    log: Label
    number: Count  # Orders a log's entries.
    digest: Bytes32  # Of the whole payload.
    place: Count
    parts: Count
    data: bytes


def _info(trust: Trust) -> bytes:
    return b"peerloom/1/vault record\0" + trust.network


def seal_record(log: str, number: int, payload: bytes, trust: Trust, sender: HpkeSender | None) -> list[bytes]:
    digest = hashlib.sha256(payload).digest()
    starts = range(0, max(len(payload), 1), PART_BYTES)
    parts = (
        RecordPart(log, number, digest, place, len(starts), payload[start : start + PART_BYTES])
        for place, start in enumerate(starts)
    )
    return [seal_bytes(encode(part), data_key=trust.root.data_key, info=_info(trust), sender=sender) for part in parts]


def open_part(body: bytes, trust: Trust, data_keys: list[bytes]) -> RecordPart:
    return decode(open_bytes(body, private_keys=data_keys, info=_info(trust)), RecordPart)


class RecordTable:
    """The records that have been opened, in the table `parts`. `unopened` lists those that no data key here fits."""

    def __init__(self, index: StoreIndex) -> None:
        self._index = index

    def add(self, part: RecordPart) -> None:
        row = (part.log, part.number, part.digest, part.place, part.parts, part.data)
        self._index.insert("INSERT OR IGNORE INTO parts", [row])

    def replace(self, part: RecordPart) -> None:
        self._index.change("DELETE FROM parts WHERE log = ?", part.log)
        self.add(part)

    def slots(self) -> dict[int, int]:
        """The number of the record in each slot."""
        rows = self._index.rows("SELECT log, number FROM parts WHERE log > ?1 AND log < ?1 || ':'", SLOT_LOGS)
        return {int(log.removeprefix(SLOT_LOGS)): number for log, number in rows}

    def in_slot(self, slot: int) -> bytes | None:
        return next(iter(self.entries(f"{SLOT_LOGS}{slot}", 0)), None)

    def last_number(self, log: str) -> int:
        return self._index.value("SELECT max(number) FROM parts WHERE log = ?", log) or 0

    def entries(self, log: str, after: int) -> list[bytes]:
        """The entries whose parts are all here, but for the first `after`."""
        whole = """SELECT number, digest FROM parts INDEXED BY parts_in_order WHERE log = ? GROUP BY number, digest
            HAVING count(*) = max(parts) ORDER BY number, digest LIMIT -1 OFFSET ?"""
        parts = "SELECT data FROM parts WHERE log = ? AND number = ? AND digest = ? ORDER BY place"
        with self._index.reading():
            return [b"".join(self._index.column(parts, log, *key)) for key in self._index.rows(whole, log, after)]

    def unopened(self) -> list[bytes]:
        return self._index.column("SELECT cid FROM unopened")

    def set_unopened(self, cid: bytes, unopened: bool) -> None:
        self._index.change(
            "REPLACE INTO unopened VALUES (?)" if unopened else "DELETE FROM unopened WHERE cid = ?", cid
        )

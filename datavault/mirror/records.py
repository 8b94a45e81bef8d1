"""Records: the entries of the studio's logs, cut into parts that fit a blob and sealed to the data key."""

import hashlib

from peerloom.datavault.shard import open_bytes, seal_bytes
from peerloom.netflow.base.seams import HpkeSender
from peerloom.netflow.base.wire import Bytes32, Count, Label, Message, decode, encode
from peerloom.netflow.charter import Trust

PART_BYTES = 2 * 2**20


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

"""The device's memory for a game that uses the C library, which passes its arrays to the sidecar as they are."""

from pathlib import Path

import msgspec
import numpy as np

from peerloom.netflow.base.disk import Disk
from peerloom.node.daemon.native import pipe
from peerloom.node.spool.memory import DeviceMemory
from peerloom.node.spool.players import player_id
from peerloom.node.spool.privacy import PrivacyRequests


class _Value(msgspec.Struct, array_like=True):
    name: str
    type: int  # A peerloom_type.
    count: int  # Elements in one sample.
    data: bytes


def answer_memory(home: Path, question: str, player: str | None, details: bytes) -> tuple[int, bytes]:
    """Carries out "remember" or "recall". Raises PeerloomError for values that cannot be remembered."""
    memory = DeviceMemory(home)
    for erasure in PrivacyRequests(home, Disk()).erasures().values():  # The device may not have come to them yet.
        memory.erase(erasure.player)
    if question == "recall":
        model, name = msgspec.msgpack.decode(details, type=tuple[str, str])
        return pipe.OK, np.asarray(memory.recall(player_id(player), model).get(name, ()), "<f8").tobytes()
    model, values = msgspec.msgpack.decode(details, type=tuple[str, list[_Value]])
    columns = {}
    for value in values:
        elements = np.frombuffer(value.data, pipe.DTYPES[value.type - 1])
        columns[value.name] = elements if value.count == 1 else elements.reshape(-1, value.count)
    return pipe.OK if memory.remember(player_id(player), model, columns) else pipe.DROPPED, b""

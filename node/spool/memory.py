"""A device's memory: the newest samples that a game has given each model for each player. Nothing sends it anywhere.

It holds plain values and no model's state, so it works before the first version and outlasts every release. It is read
from the disk on each use, since another process may have erased it.

    spool/memory/PLAYER/MODEL.FORMAT.jsonl    a sample on each line, oldest first
"""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import UsageError
from peerloom.node.spool.players import player_id
from peerloom.node.spool.records import spool_folder

log = logging.getLogger(__name__)

MEMORY_FORMAT = 1
SAMPLES_MAX = 1000
SAMPLE_VALUES_MAX = 1024

_decode_sample = msgspec.json.Decoder(dict[str, Any]).decode
_writing = threading.Lock()


class DeviceMemory:
    """Players are named by their `player_id`."""

    def __init__(self, home: Path) -> None:
        self._folder = spool_folder(home) / "memory"

    def remember(self, player: bytes, model: str, columns: Mapping[str, Any]) -> bool:
        """Add samples, from values with a batch axis in front. False if the disk refuses them."""
        # A line starts with its break, so that one that a power cut has torn takes no other with it.
        data = b"".join(b"\n" + msgspec.json.encode(sample) for sample in _samples(columns))
        path = self._path(player, model)
        try:
            with _writing:
                for folder in reversed(path.parents[:3]):
                    folder.mkdir(mode=0o700, exist_ok=True)
                with patiently(open, path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    before = file.tell()
                    file.write(data)
                has_doubled = (before + len(data)).bit_length() > before.bit_length()
                if has_doubled and len(lines := path.read_bytes().split(b"\n")) > 1.5 * SAMPLES_MAX:
                    Disk().write(path, b"\n".join(lines[-SAMPLES_MAX:]))
        except OSError as error:
            log.warning("model %r cannot remember: %s", model, error)
            return False
        return True

    def recall(self, player: bytes, model: str) -> dict[str, NDArray[Any]]:
        """A column for each value of the newest sample. Where an older sample lacks one, the next one's is used."""
        try:
            lines = patiently(self._path(player, model).read_bytes).split(b"\n")
        except OSError:
            return {}
        samples = []
        for line in lines[-SAMPLES_MAX:]:
            try:
                samples.append(_decode_sample(line))
            except ValueError:
                continue
        return {name: _column(samples, name) for name in (samples[-1] if samples else ())}

    def players(self) -> list[bytes]:
        """Those who have a memory, or have had one."""
        return [bytes.fromhex(folder.name) for folder in self._folder.glob("[0-9a-f]" * 32)]

    def knows(self, name: str | None) -> bool:
        return (self._folder / player_id(name).hex()).exists()

    def erase(self, player: bytes | None) -> None:
        """Delete one player's memory, or with None everyone's."""
        with _writing:
            for folder in self._folder.glob("*" if player is None else player.hex()):
                if paths := list(folder.glob("*")):
                    for path in paths:
                        patiently(path.unlink, missing_ok=True)
                    Disk().sync(folder)

    def _path(self, player: bytes, model: str) -> Path:
        name = hashlib.sha256(str(model).encode()).hexdigest()[:16]
        return self._folder / player.hex() / f"{name}.{MEMORY_FORMAT}.jsonl"


def _samples(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    arrays = {}
    for name, values in columns.items():
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            arrays[name] = np.asarray(values)
        if name not in arrays or arrays[name].dtype.kind not in "biuf" or not np.isfinite(arrays[name]).all():
            raise UsageError(f"only finite numbers can be remembered, and {name!r} is {values!r:.60}")
    lengths = {name: array.shape[:1] for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise UsageError("give at least one value to remember, and the same number of samples of each")
    if (size := sum(array[:1].size for array in arrays.values())) > SAMPLE_VALUES_MAX:
        raise UsageError(f"a remembered sample may hold {SAMPLE_VALUES_MAX:,} numbers, and this one has {size:,}")
    rows = zip(*(array[-SAMPLES_MAX:].tolist() for array in arrays.values()), strict=True)
    return [dict(zip(arrays, row, strict=True)) for row in rows]


def _column(samples: list[dict[str, Any]], name: str) -> NDArray[Any]:
    with contextlib.suppress(KeyError, ValueError):
        return np.array([sample[name] for sample in samples])
    values = [samples[-1][name]]  # An earlier build remembered other values, or other shapes.
    for sample in samples[-2::-1]:
        fits = name in sample and np.shape(sample[name]) == np.shape(values[0])
        values.append(sample[name] if fits else values[-1])
    return np.array(values[::-1])

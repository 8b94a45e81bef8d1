"""The plain values that the studio sets or experiments with. The sidecar writes this device's, and the game reads them.

A device joins an experiment's count by reading its value. So a build that never reads it is in no group.
"""

import json
import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from peerloom.netflow.base import wire
from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import MalformedError

log = logging.getLogger(__name__)

VALUES_FORMAT = 1
VALUES_FILE = "values"
UNIT_KEY = "value:{}"  # In a context's `units`, where no model has such a name.


class AssignedValue(wire.Message):
    json: str  # "null" leaves the choice to the game.
    unit: bytes = b""  # This device's pseudonym in the value's experiment, if it is in one.


class _AssignedValues(wire.Message):
    format: int
    values: dict[str, AssignedValue]


def write_values(folder: Path, disk: Disk, values: Mapping[str, AssignedValue]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    disk.write(folder / VALUES_FILE, wire.encode(_AssignedValues(VALUES_FORMAT, dict(values))))


def read_values(folder: Path) -> dict[str, AssignedValue]:
    """Empty where the file is missing or damaged. The sidecar writes it again from the signed release."""
    try:
        stored = wire.decode(patiently((folder / VALUES_FILE).read_bytes), _AssignedValues)
        wire.check_format("the values file", stored.format, VALUES_FORMAT)
    except (OSError, MalformedError):
        return {}
    return stored.values


def kind_of(value: object) -> str | None:
    """The JSON type that a value has or stands for."""
    kinds = {"boolean": bool, "number": int | float, "text": str, "list": list | tuple, "object": Mapping}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


class GameValues:
    """Any thread may use it. `on_change` is called when `units` has changed."""

    def __init__(self, folder: Path, on_change: Callable[[], None]) -> None:
        self.units: dict[str, bytes] = {}  # Of the experiments whose value the game has read. It is replaced whole.
        self._folder, self._on_change = folder, on_change
        self._assigned = read_values(folder)
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def get(self, name: str, default: Any) -> Any:
        """The value, or `default` if there is none or it is of another type than `default`."""
        with self._lock:
            if (assigned := self._assigned.get(name)) is None:
                return default
            value = json.loads(assigned.json)
            given, wanted = kind_of(value), kind_of(default)
            if given and wanted and given != wanted:
                if name not in self._warned:
                    self._warned.add(name)
                    log.warning("the value %r is not used: its type is %s, and the default's %s", name, given, wanted)
                return default
            if assigned.unit and UNIT_KEY.format(name) not in self.units:
                self._set_units(self.units | {UNIT_KEY.format(name): assigned.unit})
        return default if value is None else value

    def refresh(self) -> None:
        assigned = read_values(self._folder)
        running = {each.unit for each in assigned.values()}
        with self._lock:
            self._assigned = assigned
            self._set_units({key: unit for key, unit in self.units.items() if unit in running})

    def _set_units(self, units: dict[str, bytes]) -> None:
        if units != self.units:
            self.units = units
            self._on_change()

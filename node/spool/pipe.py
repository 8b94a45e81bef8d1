"""What the game and its sidecar tell each other, as one line of JSON each time something changes.

Both messages are whole states, not events. A restarted sidecar thus needs only the latest, and a game that asks
for a thousand flushes queues nothing.
"""

import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import msgspec

from peerloom.netflow.base.processes import take_stdin
from peerloom.node.spool.options import DeviceOptions

LOG_NAME = "sidecar.log"
_LOG_BYTES_MAX = 2**20
_NICENESS = 5


class GameMessage(msgspec.Struct):
    """From the game. The numbers count its requests."""

    options: DeviceOptions
    pid: int
    wakes: int = 0
    flushes: int = 0
    erasures: int = 0
    ticket: bytes | None = None
    status: dict[str, Any] = msgspec.field(default_factory=dict)
    leave_within_s: float | None = None


class SidecarMessage(msgspec.Struct):
    """From the sidecar. The numbers name the last request that was met."""

    flushes: int = 0
    withheld: int = 0  # The last flush that could not finish for want of consent.
    erasures: int = 0
    unmatched: tuple[str, ...] = ()  # The latest erasures that found nothing, by name.
    models: int = 0  # Grows when the models folder changes.


def line(message: GameMessage | SidecarMessage) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def open_log(path: Path) -> BinaryIO:
    """The file for a sidecar's standard error. A long one starts afresh, and an unwritable one is the null device."""
    try:
        full = path.exists() and path.stat().st_size > _LOG_BYTES_MAX
        return path.open("wb") if full else path.open("ab")
    except OSError:
        return Path(os.devnull).open("wb")


def run_on_pipe(talk: Callable[[BinaryIO, int], None]) -> NoReturn:
    """Be a sidecar's process: give `talk` the pipe from the game and the descriptor to it, and exit when it returns."""
    output = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("peerloom").setLevel(logging.INFO)
    code = 0
    try:
        talk(io.BufferedReader(io.FileIO(take_stdin(), closefd=False)), output)
    except (Exception, BaseExceptionGroup):
        logging.getLogger(__name__).exception("the sidecar stops")
        code = 1
    sys.stderr.flush()
    os._exit(code)  # A thread may still be reading the pipe, and the game is waiting.

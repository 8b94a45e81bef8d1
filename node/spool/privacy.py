"""A player's privacy requests, as files that outlive any process: consent, and erasure."""

import contextlib
import logging
import random
from pathlib import Path

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Message, check_format, decode, encode
from peerloom.node.spool.memory import DeviceMemory
from peerloom.node.spool.players import resolve_player_name
from peerloom.node.spool.records import Position, spool_folder

log = logging.getLogger(__name__)

ERASURE_FORMAT = 1


class ErasureRequest(Message):
    player: bytes | None  # None is every player of the device.
    until: Position | None  # What was spooled from here on is kept. None keeps nothing.
    format: int = ERASURE_FORMAT
    player_name: str | None = None

    def __post_init__(self) -> None:
        resolve_player_name(self)


class PrivacyRequests:
    def __init__(self, home: Path, disk: Disk) -> None:
        self._disk, self.memory = disk, DeviceMemory(home)
        self._folder = spool_folder(home)
        self._consent_file = self._folder / "consent"

    @property
    def consent(self) -> bool:
        return self._consent_file.exists()

    def set_consent(self, given: bool) -> None:
        """Consent is a file's presence, so that a full disk cannot stand in the way of withdrawing it."""
        if given == self.consent:
            return
        if given:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._disk.write(self._consent_file, b"")
        else:
            patiently(self._consent_file.unlink, missing_ok=True)
            self._disk.sync(self._folder)

    def ask_erasure(self, erasure: ErasureRequest, rng: random.Random) -> str:
        """Returns the request's name. The device's memory of the player goes at once."""
        name = f"{rng.randbytes(8).hex()}.forget"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._disk.write(self._folder / name, encode(erasure))
        self.memory.erase(erasure.player)
        return name

    def erasures(self) -> dict[Path, ErasureRequest]:
        """The requests that have not been carried out on this device yet."""
        found = {}
        for path in sorted(self._folder.glob("*.forget")):
            with contextlib.suppress(FileNotFoundError):
                try:
                    erasure = decode(patiently(path.read_bytes), ErasureRequest)
                    check_format("it", erasure.format, ERASURE_FORMAT)
                    found[path] = erasure
                except MalformedError as error:
                    log.error("a request to be forgotten is unreadable, and must be made again: %s", error)
                    patiently(path.replace, path.with_suffix(".damaged"))
        return found

    def settle(self, request: Path) -> None:
        patiently(request.unlink, missing_ok=True)
        self._disk.sync(self._folder)  # A request that came back would erase later play.

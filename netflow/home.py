"""A node's home: the folder that holds all it keeps. One daemon runs in a home at a time."""

import contextlib
import json
import os
import re
import shlex
import time
from pathlib import Path
from typing import Any, TypeVar, cast

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import UsageError

T = TypeVar("T")

STATUS_FORMAT = 1
# A message's advice to run a command, in backticks or as the whole message, that names no home.
_COMMAND = r"(?:^|(?<=`))peerloom (?:{})\b(?![^`\n]*--(?:home|help))[^`\n]*(?=`|\Z)"
_ANY_ROLE = "dashboard|doctor|service|status|vault"
_STUDIO = "data|experiment|model|network(?! create| recover)"
_LOCK_WAIT_S = 2.0  # `running` holds the lock for an instant, and a killed daemon takes a moment to let go.


def remove_partial_files(folder: Path) -> None:
    """Delete what `Disk.write` left when its process was killed. Call it before this process writes the folder."""
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob(".*.part")):
            path.unlink(missing_ok=True)


def try_lock(path: Path, wait_s: float) -> contextlib.AbstractContextManager[object] | None:
    """Take a file's lock now, for a `with` block to release. None if another holds it.

    The system releases the lock when the process dies, and a forked child does not inherit it.
    """
    import filelock  # Too slow an import for the commands that take no lock.

    try:
        return filelock.FileLock(path, thread_local=False).acquire(timeout=wait_s)
    except filelock.Timeout:
        return None


class Home:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.network_file = self.path / "network.json"
        self.settings_file = self.path / "node.toml"
        self.dashboard_file = self.path / "dashboard.json"
        self.keys = self.path / "keys"
        self.identity_file = self.keys / "identity.key"  # An edge's.
        self.worker_folder = self.path / "worker"  # Marks a worker's home, and holds the studio's own modules.
        self._status_file = self.path / "status.json"
        self._lock_file = self.path / "daemon.lock"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def role(self) -> str:
        """What the home was made for: "edge", "worker", "trainer" or "micro". Its key files show which."""
        if not self.network_file.is_file():
            inner = self.path / "studio"
            hint = f"; did you mean {inner}?" if Home(inner).network_file.is_file() else ""
            raise UsageError(f"{self.path} is not a Peerloom home: it has no network.json{hint}")
        if self.identity_file.exists():
            return "worker" if self.worker_folder.is_dir() else "edge"
        if self.keys.is_dir():
            return "trainer"
        if (self.path / "studio" / "keys").is_dir():
            raise UsageError(f"{self.path} holds a whole network; name one home in it, such as {self.path / 'studio'}")
        return "micro"

    def lock(self, wait_s: float = _LOCK_WAIT_S) -> contextlib.AbstractContextManager[object]:
        """Be the home's only daemon, until the `with` block ends."""
        if (lock := try_lock(self._lock_file, wait_s)) is None:
            pid = self.read_status().get("pid", "unknown")
            raise UsageError(f"{self.path} is in use by another Peerloom daemon (process {pid})")
        return lock

    def running(self) -> bool:
        if not self._lock_file.exists():  # Taking the lock would make the file, and its folder.
            return False
        try:
            with self.lock(wait_s=0):
                return False
        except UsageError:
            return True

    def complete_commands(self, message: T) -> T:
        """Add this home to the commands that a message advises, so that they run as written.

        It also takes a document of messages, which must hold no recorded data.
        """
        if isinstance(message, str) and "peerloom " in message:
            is_studio = self.keys.is_dir() and not self.identity_file.exists()
            command = _COMMAND.format(f"{_ANY_ROLE}|{_STUDIO}" if is_studio else _ANY_ROLE)
            home = shlex.quote(str(self.path.absolute()))
            return cast(T, re.sub(command, lambda found: f"{found[0]} --home {home}", message))
        if isinstance(message, dict):
            return cast(T, {key: self.complete_commands(each) for key, each in message.items()})
        return cast(T, list(map(self.complete_commands, message))) if isinstance(message, list) else message

    def write_status(self, status: dict[str, Any]) -> None:
        """Leave a report for `peerloom status`. A full disk loses the report and nothing else."""
        document = {"format": STATUS_FORMAT, "pid": os.getpid(), "written": round(time.time(), 3), **status}
        with contextlib.suppress(OSError):
            Disk().write(self._status_file, json.dumps(document).encode(), durable=False)

    def read_status(self) -> dict[str, Any]:
        """The daemon's last report, or nothing if there is none to read."""
        try:
            return dict(json.loads(patiently(self._status_file.read_bytes)))
        except (OSError, ValueError, TypeError):
            return {}

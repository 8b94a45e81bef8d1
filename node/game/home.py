"""Where a game's home is, its lock, and what it must hold before a sidecar can run in it."""

import contextlib
from pathlib import Path

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.charter import Trust
from peerloom.netflow.home import Home, remove_partial_files, try_lock
from peerloom.netflow.trust_store import TrustStore, read_network_file
from peerloom.node.spool.records import spool_folder

_LOCK_WAIT_S = 1.0  # A game that was killed takes a moment to let go.


class HomeInUseError(UsageError):
    """Another game records into the home."""


def game_home(path: Path | str | None, network: bytes) -> Home:
    """The home at `path`, or else a folder for this network among the user's application data."""
    if path is None:
        import platformdirs

        path = platformdirs.user_data_path("peerloom", appauthor=False) / network.hex()[:16]
    home = Home(Path(path).expanduser().absolute())
    with contextlib.suppress(PermissionError):
        if home.network_file.exists() and home.role != "micro":
            raise UsageError(f"{home.path} is the home of a {home.role}; give the game a folder of its own")
    return home


def game_lock(home: Home, *, wait: bool = True) -> contextlib.AbstractContextManager[object]:
    """Be the only game that records into the home, until the `with` block ends."""
    if (lock := try_lock(home.path / "game.lock", _LOCK_WAIT_S if wait else 0)) is None:
        raise HomeInUseError(f"{home.path} is in use by another game; give each a home of its own")
    remove_partial_files(spool_folder(home.path))
    return lock


def copy_network_file(home: Home, shipped: Trust) -> None:
    """Give the home the shipped network file, unless it has a newer one. Raises UsageError if it has another's."""
    try:
        read_network_file(home.network_file)
    except UsageError:  # It is only a copy of what the edges have, and must not keep the game from starting.
        home.network_file.unlink(missing_ok=True)
    TrustStore(home.network_file, Disk(), shipped)

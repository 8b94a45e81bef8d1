"""One game at a time records into a home."""

import contextlib
from collections.abc import Iterator

import filelock

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home, remove_partial_files
from peerloom.node.spool.records import spool_folder

_WAIT_S = 1.0  # A game that was killed takes a moment to let go.


class HomeInUseError(UsageError):
    """Another game records into the home."""


@contextlib.contextmanager
def game_lock(home: Home, *, wait: bool = True) -> Iterator[None]:
    """The system releases the lock when the process dies, and a forked child does not inherit it."""
    lock = filelock.FileLock(home.path / "game.lock", thread_local=False)
    try:
        lock.acquire(timeout=_WAIT_S if wait else 0)
    except filelock.Timeout:
        raise HomeInUseError(f"{home.path} is in use by another game; give each a home of its own") from None
    try:
        remove_partial_files(spool_folder(home.path))
        yield
    finally:
        lock.release()

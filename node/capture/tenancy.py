"""One game at a time records into a home."""

import contextlib
from collections.abc import Iterator

import filelock

from peerloom.netflow.errors import UsageError
from peerloom.node.home import Home

_WAIT_S = 1.0  # A game that was killed takes a moment to let go.


@contextlib.contextmanager
def tenancy(home: Home) -> Iterator[None]:
    """The system releases the lock when the process dies, and a forked child does not inherit it."""
    lock = filelock.FileLock(home.path / "game.lock", thread_local=False)
    try:
        lock.acquire(timeout=_WAIT_S)
    except filelock.Timeout:
        raise UsageError(f"{home.path} is in use by another game; give each running game a home of its own") from None
    try:
        yield
    finally:
        lock.release()

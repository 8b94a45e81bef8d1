"""Folders for training that is not the trainer's. They may hold samples, so none may outlast its process for long."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_FOLDER, _LOCK = "scratch", "in-use.lock"


@contextlib.contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    (parent := home / _FOLDER).mkdir(mode=0o700, exist_ok=True)
    remove_abandoned_scratch(home)
    with filelock.FileLock(parent / _LOCK):  # Or it could be taken for abandoned before it is locked.
        folder = Path(tempfile.mkdtemp(dir=parent))
        (lock := filelock.FileLock(folder / _LOCK)).acquire()
    try:
        yield folder
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_scratch(home: Path) -> None:
    """Delete the folders of processes that were killed."""
    for folder in (home / _FOLDER).glob("*/"):
        with filelock.FileLock(folder.parent / _LOCK), contextlib.suppress(filelock.Timeout, FileNotFoundError):
            with filelock.FileLock(folder / _LOCK, blocking=False):
                pass
            shutil.rmtree(folder, ignore_errors=True)

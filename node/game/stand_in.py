"""A game whose home is read-only still follows releases, from a stand-in home in the user's cache.

It holds models and nothing of the player's: no sample is recorded there, and consent is never given.
"""

import hashlib
import os
from pathlib import Path

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.home import Home
from peerloom.node.models.store import ASSIGNMENTS_FILE
from peerloom.node.spool.records import spool_folder
from peerloom.node.spool.writer import READ_ONLY


def is_read_only(home: Home) -> bool:
    """Whether the system refuses to write there. A full disk is not read-only."""
    try:
        home.create()
        for folder in filter(Path.is_dir, (home.path, spool_folder(home.path))):
            probe = folder / f".{os.getpid()}.part"  # `os.access` does not know Windows' permissions.
            probe.touch()
            patiently(probe.unlink, missing_ok=True)
    except OSError as error:
        return error.errno in READ_ONLY
    return False


def stand_in_for(home: Home, network: bytes) -> Home | None:
    """The stand-in, with the home's models where those are newer. None if the cache cannot be written either."""
    import platformdirs

    name = hashlib.sha256(network + os.fsencode(home.path)).hexdigest()[:16]
    stand_in = Home(platformdirs.user_cache_path("peerloom", appauthor=False) / name)
    if is_read_only(stand_in):
        return None
    try:
        _copy_if_newer(home.path / "models", stand_in.path / "models")
    except OSError:
        return None
    return stand_in


def _copy_if_newer(source: Path, target: Path) -> None:
    if _assigned_at(source) > _assigned_at(target):
        target.mkdir(exist_ok=True)
        # The assignments go last, since they name the versions.
        for path in sorted(source.iterdir(), key=lambda path: path.name == ASSIGNMENTS_FILE):
            if path.is_file() and not path.name.startswith("."):
                Disk().write(target / path.name, path.read_bytes(), durable=False)


def _assigned_at(models: Path) -> float:
    try:
        return (models / ASSIGNMENTS_FILE).stat().st_mtime
    except OSError:
        return -1.0

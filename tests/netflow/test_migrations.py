import signal
import sqlite3
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.migrations import migrate

FIRST = "CREATE TABLE items (n INTEGER); INSERT INTO items VALUES (1), (2);"
SECOND = "ALTER TABLE items ADD COLUMN twice INTEGER; UPDATE items SET n = n + 10;"
KILLED_HALFWAY = f"""
import os, pathlib, signal, sys
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.migrations import migrate
db = Disk().database(pathlib.Path(sys.argv[1]))
db.execute("PRAGMA cache_size = 1")  # So that the unfinished change reaches the disk.
fill = "CREATE TABLE large AS SELECT randomblob(1000000)"
migrate(db, "it", [{FIRST!r}, {SECOND!r}, fill, lambda db: os.kill(os.getpid(), signal.SIGKILL)])
"""


def opened(path, *migrations):
    with closing(Disk().database(path)) as db:
        return migrate(db, "the list", migrations), db.execute("SELECT * FROM items").fetchall()


def test_each_migration_runs_once(tmp_path):
    def third(db):
        db.execute("UPDATE items SET twice = 2 * n")

    assert opened(tmp_path / "db", FIRST) == (0, [(1,), (2,)])
    assert opened(tmp_path / "db", FIRST, SECOND, third) == (1, [(11, 22), (12, 24)])
    assert opened(tmp_path / "db", FIRST, SECOND, third) == (3, [(11, 22), (12, 24)])
    with pytest.raises(MalformedError, match=r"the list has format 3, and this release .* up to 1"):
        opened(tmp_path / "db", FIRST)


def test_a_crash_in_mid_migration_leaves_the_old_format_whole(tmp_path):
    opened(tmp_path / "db", FIRST)
    assert subprocess.run([sys.executable, "-c", KILLED_HALFWAY, tmp_path / "db"]).returncode == -signal.SIGKILL
    assert (tmp_path / "db-wal").stat().st_size > 500_000
    assert opened(tmp_path / "db", FIRST) == (1, [(1,), (2,)])
    assert opened(tmp_path / "db", FIRST, SECOND) == (1, [(11, None), (12, None)])


def test_one_of_many_openers_migrates(tmp_path):
    opened(tmp_path / "db", FIRST)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: opened(tmp_path / "db", FIRST, SECOND), range(8)))
    assert sorted(found for found, _ in results) == [1] + [2] * 7
    assert all(rows == [(11, None), (12, None)] for _, rows in results)


def test_an_old_sqlite_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(UsageError, match=r"needs SQLite 3\.35"):
        Disk().database(tmp_path / "db")


def test_macos_flushes_the_drives_cache(tmp_path, monkeypatch):
    commands = []
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: commands.append(command))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(sys, "platform", "darwin")
    Disk().write(tmp_path / "file", b"kept")
    assert commands == [51, 51]  # The file, then its folder.

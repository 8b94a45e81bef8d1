"""Picks a file's format by its name. An export appears whole or not at all."""

import contextlib
import gzip
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import Stream
from peerloom.datavault.tables.delimited.reading import read_csv
from peerloom.datavault.tables.delimited.writing import write_csv
from peerloom.datavault.tables.jsonl import read_jsonl, write_jsonl
from peerloom.datavault.tables.nesting import flattened
from peerloom.datavault.tables.rows import Dialect, Progress, Row, RowBlock
from peerloom.datavault.tables.text_files import lines_of, read_text
from peerloom.netflow.base.disk import sync_descriptor
from peerloom.netflow.base.errors import UsageError

_SUFFIXES = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet",
    ".minari": "minari", ".hdf5": "d4rl", ".h5": "d4rl",
}  # fmt: skip
PLACES = {"jsonl": "line", "csv": "line", "parquet": "row", "minari": "step", "d4rl": "step"}  # What a RowError counts.


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str:
    if path.is_dir() or re.search(r"-v\d+$", path.name) or path.name == "main_data.hdf5":
        return "minari"
    if _suffix(path) not in _SUFFIXES:
        raise UsageError(
            f"the name {path.name!r} does not tell the format: end it with .jsonl, .csv or .parquet, or with -v0 for "
            "a Minari dataset, or give --format"
        )
    return _SUFFIXES[_suffix(path)]


def read_rows(
    path: Path, format: str, stream: Stream | None, dialect: Dialect, progress: Progress
) -> Iterator[Row | RowBlock]:
    """Raises RowError for a fault that has a place, and UsageError for others.

    With no stream, as for a sample to draft one from, a CSV cell is whatever it looks like.
    """
    if format == "minari":
        from peerloom.datavault.tables.minari.reading import read_minari  # These libraries are slow to load.

        if stream is None:
            raise UsageError("for a Minari dataset, give the id of its environment with --gym")
        return read_minari(path, stream, progress)
    if format == "d4rl":
        from peerloom.datavault.tables.d4rl import read_d4rl

        return flattened(read_d4rl(path, progress), stream)
    if format == "parquet":
        from peerloom.datavault.tables.parquet import read_parquet

        return flattened(read_parquet(path, stream, progress), stream)
    pieces = read_text(path, dialect.encoding, progress)
    rows = read_jsonl(lines_of(pieces)) if format == "jsonl" else read_csv(pieces, stream, dialect.decimal)
    return flattened(rows, stream)


def is_outlet(path: Path) -> bool:
    """Whether the path is a pipe, a device, or the file that standard output already goes to."""
    with contextlib.suppress(OSError):
        found = path.stat()
        return not (path.is_file() or path.is_dir()) or os.path.samestat(found, os.fstat(1))
    return False


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A new place to write. On success it takes the name of `path`, and the permissions of a file that was there."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
        if replaces := path.is_file():
            path.open("ab").close()  # A file that is protected from writing stays.
            staged.touch(0o600)
            shutil.copymode(path, staged)
        yield staged
        if replaces:
            with staged.open("ab") as file:
                sync_descriptor(file.fileno())  # Or a power cut could leave neither file.
        elif path.is_dir():
            path.rmdir()
        staged.replace(path)
    finally:
        shutil.rmtree(staged) if staged.is_dir() else staged.unlink(missing_ok=True)


def write_batches(
    path: Path, format: str, stream: Stream, batches: Iterable[Batch], actions: Sequence[str] = ()
) -> None:
    """Write batches that are in episode order. `actions` names the fields that are Minari's actions."""
    if format == "minari" and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} already exists; a Minari dataset needs a new or empty folder")
    if format != "minari" and path.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    try:
        with contextlib.nullcontext(path) if is_outlet(path) else _staged(path) as staged:
            if format == "minari":
                from peerloom.datavault.tables.minari.writing import write_minari

                write_minari(staged, path.resolve().name, stream, batches, actions)
            else:
                _write_file(staged, path, format, stream, batches)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error


def _write_file(staged: Path, path: Path, format: str, stream: Stream, batches: Iterable[Batch]) -> None:
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(staged.open("ab"))
        if format == "parquet":
            from peerloom.datavault.tables.parquet import write_parquet

            return write_parquet(file, stream, batches)
        if path.suffix.lower() == ".gz":
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 4, file, mtime=0)))
        if format == "jsonl":
            return write_jsonl(file, stream, batches)
        return write_csv(file, stream, batches, "\t" if _suffix(path) == ".tsv" else ",")

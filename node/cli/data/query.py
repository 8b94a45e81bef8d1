"""`peerloom data query`."""

import contextlib
import itertools
import numbers
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.node.cli.common import printable
from peerloom.node.cli.data.shared import data_options, open_studio, try_edges, version_option
from peerloom.node.cli.progress import progress_bar

if TYPE_CHECKING:
    from peerloom.datavault.sql import Query

_ROWS_SHOWN = 200
_CELL_LENGTH_MAX = 60


def _cell(value: object) -> str:
    from peerloom.datavault.sql import json_of

    if isinstance(value, float):
        return f"{value:.7g}" if abs(value) < 1e7 else f"{value:.0f}" if abs(value) < 1e16 else repr(value)
    text = json_of(value).decode() if isinstance(value, list | dict | bool) else "NULL" if value is None else str(value)
    return printable(text if len(text) <= _CELL_LENGTH_MAX else text[: _CELL_LENGTH_MAX - 1] + "…")


def _table(columns: Sequence[str], result: "Query") -> str:
    rows, is_number = [list(map(printable, columns))], [False] * len(columns)
    for row in itertools.islice(result, _ROWS_SHOWN + 1):
        rows.append(list(map(_cell, row)))
        is_number = [was or isinstance(value, numbers.Number) for was, value in zip(is_number, row, strict=True)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    formats = [f"{'>' if right else '<'}{width}" for right, width in zip(is_number, widths, strict=True)]
    lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
    if len(lines) > _ROWS_SHOWN + 2:
        lines[-1] = f"These are the first {_ROWS_SHOWN} rows; --json prints all of them."
    return "\n".join(lines)


def _print_json(result: "Query") -> None:
    """A row to a line, as they come."""
    from peerloom.datavault.sql import json_of

    output, opening = sys.stdout.buffer, b"["
    for row in result:
        output.write(b"%b\n  %b" % (opening, json_of(dict(zip(result.columns, row, strict=True)))))
        opening = b","
    output.write(b"[]\n" if opening == b"[" else b"\n]\n")
    output.flush()


@click.command()
@click.argument("sql")
@version_option
@click.option(
    "--memory-mb", type=click.IntRange(32, 2**24), metavar="N", help="For sorting, grouping and joining. Default: 2048."
)
@data_options
def query(sql: str, version: str | None, memory_mb: int | None, offline: bool, home: Path, as_json: bool) -> None:
    """Run a SELECT statement, in DuckDB's SQL. Each stream is a table, and STREAM_episodes lists its episodes.

    \b
    Example:
      peerloom data query "SELECT action, count(*) FROM moves GROUP BY action" --home studio
    """
    from peerloom.datavault.sql import MEMORY_MB, Query
    from peerloom.node.studio.dataset import prepare

    with open_studio(home) as studio:
        try_edges(studio, offline, "The query reads what the studio already holds.")
        prepare(studio, version, offline=True)
        with (
            contextlib.nullcontext(lambda share: None) if as_json else progress_bar("Reading") as progress,
            Query(studio.catalog, sql, version, memory_mb=memory_mb or MEMORY_MB, progress=progress) as result,
        ):
            if as_json:
                return _print_json(result)
            table = _table(result.columns, result)
    click.echo(table)

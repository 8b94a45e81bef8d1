"""Runs SQL that someone else typed, as in the dashboard's query box, with limits on time, memory and rows.

DuckDB does not count all of its memory, and cannot stop in the middle of a function. So the query runs in a child
process, which is killed when it passes a limit.
"""

import contextlib
import faulthandler
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.netflow.base.processes import detached, python_command
from peerloom.netflow.base.wire import Message
from peerloom.node.studio import Studio
from peerloom.node.studio.dataset import prepare

_WATCH_EVERY_S = 0.02
_LIBRARIES_MB = 256  # What the child takes before it holds a sample, with room to spare.


class QueryLimits(Message):
    seconds: float = 30.0
    memory_mb: int = 512
    rows: int = 1000
    result_bytes: int = 4 * 2**20  # Of the rows, as JSON.


class QueryResult(Message):
    columns: list[str]
    rows: list[list[Any]]  # As JSON has them.
    is_truncated: bool  # The query had more rows than the limits allow.


class _Request(Message):
    home: str
    sql: str
    version: str | None
    limits: QueryLimits


def limited_query(
    home: Path | str, sql: str, version: str | None = None, limits: QueryLimits | None = None
) -> QueryResult:
    """Query what the studio already holds. It blocks, and raises UsageError for a mistake or a limit that is passed."""
    limits = limits or QueryLimits()
    request: bytes | None = msgspec.json.encode(
        _Request(str(home), sql.encode(errors="replace").decode(), version, limits)
    )
    command, deadline = python_command(f"{__name__}:main"), time.monotonic() + limits.seconds
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, **detached()) as child:
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = child.communicate(request, timeout=_WATCH_EVERY_S)
                    break
                request = None
                if time.monotonic() > deadline:
                    raise UsageError(f"the query was stopped after {limits.seconds:g} seconds")
                with contextlib.suppress(psutil.NoSuchProcess):
                    if psutil.Process(child.pid).memory_info().rss > (limits.memory_mb + _LIBRARIES_MB) * 10**6:
                        raise UsageError(
                            f"the query needs more memory than the {limits.memory_mb:,} MB that it may use"
                        )
        finally:
            child.kill()
    if child.returncode:
        raise PeerloomError(f"the process that ran the query ended with code {child.returncode}")
    answer = msgspec.json.decode(output, type=QueryResult | str)
    if isinstance(answer, str):
        raise UsageError(answer)
    return answer


def _answer(request: _Request) -> QueryResult:
    from peerloom.datavault.sql import Query, json_of  # Only the child loads DuckDB.

    limits, rows, size = request.limits, list[Any](), 0
    with Studio(request.home) as studio:
        prepare(studio, request.version, offline=True)
        with Query(studio.catalog, request.sql, request.version, memory_mb=limits.memory_mb) as query:
            for row in map(json_of, query):
                if len(rows) == limits.rows or (size := size + len(row)) > limits.result_bytes:
                    return QueryResult(query.columns, rows, True)
                rows.append(msgspec.Raw(row))
            return QueryResult(query.columns, rows, False)


def main() -> NoReturn:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=_Request)
    faulthandler.dump_traceback_later(2 * request.limits.seconds, exit=True)  # In case the parent has been killed.
    try:
        answer: QueryResult | str = _answer(request)
    except PeerloomError as error:
        answer = str(error)
    sys.stdout.buffer.write(msgspec.json.encode(answer))
    sys.stdout.flush()
    os._exit(0)

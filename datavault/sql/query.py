"""One SELECT statement on a dataset version. Each stream is a table, and STREAM_episodes lists its episodes.

Shards are opened one at a time as DuckDB asks for rows, and only the columns that it asks for are decoded. Shards that
arrive while a query runs are not part of it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import pyarrow as pa
import pyarrow.dataset

from peerloom.datavault.batch import Batch, merged
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.datasets.catalog import Version
from peerloom.datavault.sql.columns import CONTEXT, StreamColumns
from peerloom.datavault.sql.engine import MEMORY_MB, connect, explained, with_builds_ordered
from peerloom.datavault.tables.rows import Progress
from peerloom.netflow.base.errors import PeerloomError, UsageError

Scan = Callable[[Sequence[str]], Iterator[Any]]  # Gives record batches with the columns that are named.

json_of = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode  # For the values of a result.


class _Scanner(NamedTuple):
    reader: Any

    def to_reader(self) -> Any:
        return self.reader


class _Table(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """DuckDB tells an Arrow dataset which columns a query reads, and leaves simple filters to it."""

    def __init__(self, schema: Any, scan: Scan, failures: list[BaseException]) -> None:
        self._schema, self._scan, self._failures = schema, scan, failures

    @property
    def schema(self) -> Any:
        return self._schema

    def scanner(self, columns: Sequence[str] | None = None, filter: Any = None) -> _Scanner:
        """Arrow's own scanner would read ahead in another thread, with no limit on memory."""
        columns = self._schema.names if columns is None else columns
        spelled = "" if filter is None else str(filter)  # An expression has no other way to list its columns.
        names = [name for name in self._schema.names if name in columns or name in spelled]

        def batches() -> Iterator[Any]:
            try:
                for batch in self._scan(names):
                    table = pa.table(batch)
                    yield from (table if filter is None else table.filter(filter)).select(columns).to_batches()
            except (PeerloomError, KeyboardInterrupt) as error:  # DuckDB would pass on only its text.
                self._failures.append(error)
                raise

        return _Scanner(pa.RecordBatchReader.from_batches(pa.schema(map(self._schema.field, columns)), batches()))


def _distinct(names: Iterable[str]) -> list[str]:
    """SQL ignores letter case. As in DuckDB, a name that is taken gets `_1`, `_2` and so on."""
    chosen: dict[str, str] = {}
    for name in names:
        free, number = name, 0
        while free.lower() in chosen:
            free = f"{name}_{(number := number + 1)}"
        chosen[free.lower()] = free
    return list(chosen.values())


class Query:
    """A running query, whose rows come as they are asked for. Whatever is wrong with it raises UsageError.

    It can read nothing but the dataset. DuckDB does not count all of its memory and cannot always be interrupted, so
    SQL from someone else goes through `peerloom.node.studio.queries.limited_query`.
    """

    def __init__(
        self,
        catalog: Catalog,
        sql: str,
        version: Version = None,
        *,
        memory_mb: int = MEMORY_MB,
        progress: Progress = lambda share: None,
    ) -> None:
        self._catalog, self._progress = catalog, progress
        self._version = None if version is None else catalog.version(version)
        self._last_seq = catalog.last_seq()
        self._failures: list[BaseException] = []
        self._connection = connect(memory_mb)
        streams = [StreamColumns(stream) for stream in catalog.streams()]
        tables = [(each.stream.name, each.sample_schema, functools.partial(self._samples, each)) for each in streams]
        tables += [
            (f"{each.stream.name}_episodes", each.episode_schema, functools.partial(self._episodes, each))
            for each in streams
        ]
        self._table_names = _distinct(table[0] for table in tables)
        with self._running():
            for name, (_, schema, scan) in zip(self._table_names, tables, strict=True):
                self._connection.register(name, _Table(schema, scan, self._failures))
            self._connection.execute(with_builds_ordered(self._connection, sql))
            self.columns = _distinct(column[0] for column in self._connection.description)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        with self._running():
            yield from iter(self._connection.fetchone, None)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with explained():
                yield
        except PeerloomError as error:
            self.close()
            if str(error).startswith("Catalog Error: Table with name"):  # DuckDB would suggest its own, as pg_views.
                error = UsageError(f"{str(error).splitlines()[0]} The tables are: {', '.join(self._table_names)}")
            raise (self._failures or [error])[0] from None

    def _samples(self, columns: StreamColumns, names: Sequence[str]) -> Iterator[Any]:
        catalog, version = self._catalog, self._version
        fields = {field.name for field in columns.stream.fields}.intersection(names)
        count = len(catalog.listing(columns.stream.name, version=version))

        def opened() -> Iterator[Batch]:
            for done, entry in enumerate(catalog.batches(columns.stream.name, version=version, fields=fields)):
                if entry.seq > self._last_seq:
                    break
                self._progress(done / count)
                yield entry.batch

        for batch in merged(opened()):
            yield from columns.samples(batch, names, catalog, version)

    def _episodes(self, columns: StreamColumns, names: Sequence[str]) -> Iterator[Any]:
        with_context = not CONTEXT.keys().isdisjoint(names)
        for page in self._catalog.summaries(columns.stream.name, self._version, self._last_seq, with_context):
            yield from columns.episodes(page, names)

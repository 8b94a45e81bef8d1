"""A `where` condition: SQL on the columns of a stream's table, which says of each sample whether it is picked."""

import logging
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from peerloom.datavault.batch import Batch, Cut, merged
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.datasets.catalog import Version
from peerloom.datavault.datasets.cleaning import cuts_of
from peerloom.datavault.schema import Stream
from peerloom.datavault.schema.values import Array
from peerloom.datavault.sql.columns import StreamColumns
from peerloom.datavault.sql.engine import connect, explained, expressions, parse, with_builds_ordered
from peerloom.netflow.base.errors import UsageError

log = logging.getLogger(__name__)

_PATIENCE_SAMPLES = 1000  # If none of so many is picked, the trainer says why it has nothing to learn from.
_CHANCE_OR_CLOCK = re.compile(
    r"random|(gen_random_)?uuid(v\d)?|now|today|ago|(get_)?current_(local)?(date|time\w*)|localtime\w*|transaction_\w+"
)


class SampleFilter:
    """A sample for which the condition is NULL is not picked. A mistake in the condition raises UsageError at once.

    `for_training` refuses a condition that could answer differently when a shard is read again. It also leaves out a
    sample on which the condition fails, as a cast may, since one player's values must not stop the trainer.
    """

    def __init__(self, stream: Stream, where: str, *, for_training: bool = False) -> None:
        self._columns, self._where, self._for_training = StreamColumns(stream), where, for_training
        self._connection, self._lock, self._has_warned = connect(), threading.Lock(), False
        self._patience = _PATIENCE_SAMPLES  # It falls until a sample is picked.
        self._table = f'"{stream.name}"'
        try:
            with explained():
                self._check()
        except UsageError as error:
            raise UsageError(f"where = {where!r:.200}: {error}") from None
        self.needs_ending = not self._columns.of_ending.isdisjoint(self._names)

    def mask(self, batch: Batch, catalog: Catalog, version: Version = None) -> Array:
        """Whether each row is picked."""
        with self._lock, explained():
            parts = self._columns.samples(batch, self._names, catalog, version)
            picked = np.concatenate([np.empty(0, bool), *map(self._evaluate, parts)])
            before, self._patience = self._patience, 0 if picked.any() else self._patience - len(picked)
            if self._for_training and before > 0 > self._patience:
                log.warning("where = %r has picked none of the first %d samples", self._where, _PATIENCE_SAMPLES)
            return picked

    def picked(self, ordered: Iterable[Batch], catalog: Catalog, version: Version = None) -> Iterator[Batch]:
        """The picked samples of batches that are in episode order. An episode that keeps any also keeps its ending."""
        last = b""
        for batch in merged(ordered):
            mask, cuts = self.mask(batch, catalog, version), list[Cut]()
            for number, (segment, span) in enumerate(batch.spans()):
                last = segment.episode if mask[span].any() else last
                if last == segment.episode:
                    cuts += cuts_of(number, mask[span], segment.end is not None)
            if cuts:
                yield batch.select(cuts)

    def _check(self) -> None:
        connection, schema = self._connection, self._columns.sample_schema
        nodes = list(expressions(parse(connection, f"SELECT {self._where}")))  # Alone, so its brackets are balanced.
        if any(node["class"] in ("SUBQUERY", "WINDOW", "STAR") for node in nodes):
            raise UsageError("it judges one sample at a time, so it has no subquery, window function or *")
        words = {name.lower() for node in nodes for name in node.get("column_names", ())}
        # `x.abs()` calls a function on the column x, which the parser takes for the function's schema.
        words |= {node.get(key, "").lower() for node in nodes for key in ("schema", "catalog")}
        self._names = [name for name in schema.names if name.lower() in words] or ["_offset"]
        calls = {node["function_name"].lower() for node in nodes if "function_name" in node}
        others = calls | (words - {name.lower() for name in schema.names})
        if self._for_training and (unstable := sorted(filter(_CHANCE_OR_CLOCK.fullmatch, others))):
            raise UsageError(
                f"{unstable[0]} would pick other samples each time that a shard is read; "
                "use a fixed date, or hash(_episode) % 10 = 0 for a tenth of the episodes"
            )
        condition = f"({self._where}\n)"
        self._sql, self._lenient_sql = (
            with_builds_ordered(connection, f"SELECT {each} IS TRUE AS picked FROM {self._table}")
            for each in (condition, f"TRY{condition}")
        )
        connection.register(
            self._columns.stream.name, pa.table([pa.nulls(1, each.type) for each in schema], schema=schema)
        )
        connection.execute(f"SELECT 1 FROM {self._table} WHERE {condition} LIMIT 0")  # It refuses an aggregate.
        kind = connection.execute(f"SELECT {condition} FROM {self._table}").description[0][1]
        if kind != duckdb.sqltypes.BOOLEAN:
            raise UsageError(f"it must be true or false, and is {kind}")
        connection.execute(self._sql).fetchall()  # Only running it shows that a constant does not fit its column.

    def _evaluate(self, part: Any) -> Array:
        self._connection.register(self._columns.stream.name, part)
        try:
            return np.asarray(self._connection.execute(self._sql).fetchnumpy()["picked"])
        except (duckdb.DataError, duckdb.InvalidInputException) as error:
            if not self._for_training:
                raise
            if not self._has_warned:  # The error's text would put a sample's value into the log.
                log.warning(
                    "where = %r leaves out the samples on which it fails: %s", self._where, type(error).__name__
                )
                self._has_warned = True
            return np.asarray(self._connection.execute(self._lenient_sql).fetchnumpy()["picked"])
        finally:
            self._connection.unregister(self._columns.stream.name)  # So that no sample stays behind, to be erased.

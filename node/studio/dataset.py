"""Reads a studio's samples from Python, as NumPy arrays."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import trio

from peerloom.datavault.batch import Batch
from peerloom.datavault.datasets import Catalog, RecordedEpisode
from peerloom.datavault.datasets.episodes import episodes_of
from peerloom.datavault.mirror.mirror import MirrorFullError
from peerloom.datavault.schema import readable
from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.node.studio import Studio


def catch_up(studio: Studio) -> None:
    """Exchange shards and history with the edges, and index them. Raises UnreachableError if that cannot be done.

    With a full disk, it raises MirrorFullError once all but the new shards have been exchanged.
    """

    async def sync() -> None:
        async with studio.visit() as peer:
            await studio.vault.sync(peer)

    if studio.trust_store.current.edges:
        trio.run(sync)
    studio.catalog.refresh()
    studio.vault.require_all_shards()


def prepare(studio: Studio, version: str | None, offline: bool) -> None:
    """Make sure that reading a version gives all of it, and nothing that has been erased."""
    try:
        studio.catalog.refresh() if offline else catch_up(studio)
    except (UnreachableError, MirrorFullError) as error:
        raise UnreachableError(f"{error}; the `offline` option reads what the studio already holds") from error
    if unread := studio.catalog.unread(version):
        raise UnreachableError(
            f"{unread} shards of this dataset cannot be read here; check that the archive can be reached, "
            "and run `peerloom vault check`"
        )


def picker(
    catalog: Catalog, stream: str, version: str | None, where: str | None
) -> Callable[[Iterable[Batch]], Iterable[Batch]]:
    """A function that keeps the samples that `where` picks, of batches in episode order. A mistake raises at once."""
    if where is None:
        return iter
    from peerloom.datavault.sql import SampleFilter  # DuckDB is slow to load.

    return functools.partial(SampleFilter(catalog.stream(stream), where).picked, catalog=catalog, version=version)


class Dataset:
    """One version of a studio's data, or else the current dataset. It may be opened while the trainer runs.

    It first catches up with the edges, which may know of new samples and new erasures, unless `offline` is set.
    A `where` is a condition in SQL, such as "_build >= '1.4' AND won".
    """

    def __init__(self, home: Path | str, version: str | None = None, *, offline: bool = False) -> None:
        self._studio = Studio(home)
        self._version = version
        try:
            prepare(self._studio, version, offline)
        except BaseException:
            self.close()
            raise

    def batches(
        self, stream: str, size: int = 1024, fields: Sequence[str] | None = None, *, where: str | None = None
    ) -> Iterator[dict[str, Array]]:
        """Columns of `size` samples, and of fewer in the last batch. Each episode's samples are together, in order."""
        if size < 1:
            raise UsageError(f"a batch has at least one sample, not {size}")
        declared = self._studio.catalog.stream(stream)
        chosen = declared.fields if fields is None else [declared.field(name) for name in fields]
        parts: list[dict[str, Array]] = []

        def joined() -> dict[str, Array]:
            return {each.name: readable(each, np.concatenate([part[each.name] for part in parts])) for each in chosen}

        room = size
        for batch in self._ordered(stream, where):
            start = 0
            while start < batch.rows:
                taken = min(room, batch.rows - start)
                parts.append({each.name: batch.columns[each.name][start : start + taken] for each in chosen})
                start, room = start + taken, room - taken
                if not room:
                    yield joined()
                    parts, room = [], size
        if parts:
            yield joined()

    def episodes(self, stream: str, *, where: str | None = None) -> Iterator[RecordedEpisode]:
        """With `where`, an episode has only the samples that the condition picks, and is left out if it has none."""
        return episodes_of(self._ordered(stream, where), self._studio.catalog.stream(stream))

    def query(self, sql: str) -> Iterator[dict[str, Any]]:
        """The rows of a SELECT statement, as they come. The tables are those of `peerloom data query`."""
        from peerloom.datavault.sql import Query

        with Query(self._studio.catalog, sql, self._version) as result:
            yield from (dict(zip(result.columns, row, strict=True)) for row in result)

    def _ordered(self, stream: str, where: str | None) -> Iterable[Batch]:
        catalog = self._studio.catalog
        return picker(catalog, stream, self._version, where)(catalog.ordered(stream, self._version))

    def close(self) -> None:
        self._studio.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

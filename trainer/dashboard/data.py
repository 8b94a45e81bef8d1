"""What the dashboard shows of recorded data.

Nothing is cached here, and each answer applies erasures first. A page drops what it holds when `/data/changes` says
that a shard has left.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import trio
from starlette.requests import Request
from starlette.routing import Route

from peerloom.datavault.datasets.distributions import evenly_spaced, stream_distributions
from peerloom.netflow.base.cid import cid_text
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Label, Message
from peerloom.node.http.dashboard.web import api_route, reading_route
from peerloom.node.studio import Studio
from peerloom.node.studio.queries import limited_query
from peerloom.trainer.dashboard.episodes import EpisodeView, newest_episodes

T = TypeVar("T")

EPISODES_ON_PAGE = 8
_LISTED_MAX = 20  # Of quarantined shards.
_LOG_ENTRIES = 200
_GROWTH_POINTS = 200
_EXACT_MAX = 2**53  # JavaScript rounds larger integers.


class _Dataset(Message):
    version: Label | None = None


class _Stream(Message):
    stream: Label
    version: Label | None = None
    page: Count = 0


class _Episode(Message):
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}\\Z")]
    version: Label | None = None
    start: Count = 0


class _Query(Message):
    sql: Annotated[str, msgspec.Meta(max_length=2**16)]
    version: Label | None = None


def _cell(value: object) -> object:
    if isinstance(value, list | dict) or (isinstance(value, int) and abs(value) > _EXACT_MAX):
        return msgspec.json.encode(value).decode()
    return value


class _Data:
    def __init__(self, studio: Studio) -> None:
        self._studio, self._catalog = studio, studio.catalog
        self._last_removal = 0
        self._querying = trio.Lock()

    def changes(self, asked: _Dataset) -> object:
        for seq, _ in self._catalog.removed(self._last_removal):
            self._last_removal = seq
        return {"seq": self._catalog.last_seq(), "last_removal": self._last_removal}

    def overview(self, asked: _Dataset) -> object:
        catalog, status = self._catalog, self._catalog.status()
        refused = catalog.quarantined()[-_LISTED_MAX:]
        return {
            "streams": [self._totals(stream.name, asked.version) for stream in catalog.streams()],
            "dropped_samples": status["dropped_samples"],
            "quarantined_shards": status["quarantined_shards"],
            "latest_quarantined": [{"cid": cid_text(cid), "detail": detail} for cid, _, detail in reversed(refused)],
            "log": [each | {"models": each["models"][:_LISTED_MAX]} for each in catalog.log(_LOG_ENTRIES)],
        }

    def fields(self, asked: _Stream) -> object:
        return stream_distributions(self._catalog, asked.stream, asked.version)

    def episodes(self, asked: _Stream) -> object:
        skipped = asked.page * EPISODES_ON_PAGE
        found = newest_episodes(self._catalog, asked.stream, asked.version, skipped, EPISODES_ON_PAGE + 1)
        return {"episodes": found[:EPISODES_ON_PAGE], "has_more": len(found) > EPISODES_ON_PAGE}

    def episode(self, asked: _Episode) -> object:
        return EpisodeView(self._catalog, bytes.fromhex(asked.id), asked.version).summary()

    def samples(self, asked: _Episode) -> object:
        return EpisodeView(self._catalog, bytes.fromhex(asked.id), asked.version).window(asked.start)

    async def query(self, request: Request) -> object:
        asked = msgspec.json.decode(await request.body(), type=_Query)
        if self._querying.locked():
            raise UsageError("another query is still running; try again when it has ended")
        async with self._querying:
            result = await self._studio.seams.offload(limited_query, self._studio.home, asked.sql, asked.version)
        return msgspec.structs.replace(result, rows=[list(map(_cell, row)) for row in result.rows])

    def _totals(self, stream: str, version: str | None) -> dict[str, Any]:
        """With the samples that had arrived by each time. Only the studio's own times exist: shards carry none."""
        shards, mirror = self._catalog.listing(stream, version=version), self._studio.vault.mirror
        totals = list(itertools.accumulate(samples for _, _, samples in shards))
        points = evenly_spaced(list(zip((cid for _, cid, _ in shards), totals, strict=True)), _GROWTH_POINTS)
        since = mirror.listing.since([cid for cid, _ in points])
        skew = self._studio.seams.now() - mirror.clock.claimed()
        times = itertools.accumulate((since[cid] + skew for cid, _ in points if cid in since), max)
        growth = list(zip(times, (total for cid, total in points if cid in since), strict=True))
        return {"name": stream, "samples": totals[-1] if totals else 0, "shards": len(shards), "growth": growth}


def data_routes(studio: Studio) -> list[Route]:
    data = _Data(studio)

    def refreshed(read: Callable[[T], object], asked: T) -> object:
        studio.catalog.refresh()
        return read(asked)

    def route(path: str, kind: type[T], read: Callable[[T], object]) -> Route:
        return reading_route(f"/data{path}", kind, functools.partial(refreshed, read), studio.seams.offload)

    return [
        route("", _Dataset, data.overview),
        route("/changes", _Dataset, data.changes),
        route("/fields", _Stream, data.fields),
        route("/episodes", _Stream, data.episodes),
        route("/episode", _Episode, data.episode),
        route("/samples", _Episode, data.samples),
        api_route("/data/query", data.query, ["POST"]),
    ]

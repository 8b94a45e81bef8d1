"""The studio's part of the dashboard: the model log, drift, and the promote and roll back buttons."""

import math
from typing import Any

import msgspec
import trio
from starlette.requests import Request
from starlette.routing import Route

from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.base.wire import Count, Label, Message
from peerloom.node.http.dashboard.web import api_route
from peerloom.node.releases.model_spec import models_of
from peerloom.trainer.data.drift import measure_drift
from peerloom.trainer.role import Trainer

_DRIFT_EVERY_S = 5.0
_LOG_ENTRIES = 6


class _Order(Message):
    model: Label
    release: Count  # The one on the page, so that a click never acts on a version that the person has not seen.


def routes(trainer: Trainer, nursery: trio.Nursery) -> list[Route]:
    studio, registry = trainer.studio, trainer.registry
    drift: dict[str, Any] = {}
    measured_at, measuring = -math.inf, trio.Lock()

    def measure() -> None:
        for name, spec in models_of(studio.trust_store.current).items():
            try:
                drift[name] = measure_drift(studio.catalog, name, spec) if spec.stream else None
            except UnreachableError:  # A shard is in an archive that is offline.
                drift[name] = None

    async def models(request: Request) -> object:
        nonlocal measured_at
        async with measuring:
            if trio.current_time() > measured_at + _DRIFT_EVERY_S:
                await studio.seams.offload(measure)
                measured_at = trio.current_time()
        released = registry.status()
        return [
            {
                "name": name,
                "drift": drift.get(name),
                "log": registry.log(name, limit=_LOG_ENTRIES) if name in released else [],
            }
            for name in dict.fromkeys([*models_of(studio.trust_store.current), *released])
        ]

    async def order(request: Request) -> object:
        model, release = msgspec.structs.astuple(msgspec.json.decode(await request.body(), type=_Order))
        if registry.log(model, limit=1)[0]["release"] != release:
            raise UsageError(f"{model} has had another release since the page was drawn; look again")
        act = registry.promote if request.url.path.endswith("/promote") else registry.rollback
        return await act(trainer.peer, model)

    return [api_route("/models", models), *(api_route(path, order, ["POST"]) for path in ("/promote", "/rollback"))]

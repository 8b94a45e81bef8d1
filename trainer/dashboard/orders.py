"""The dashboard's buttons. A page first asks what an order would change, and gives it once a person has agreed."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.routing import Route

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Label, Message
from peerloom.node.http.dashboard.web import api_route
from peerloom.node.releases.model_spec import models_of
from peerloom.trainer.registry.orders import OrderKind
from peerloom.trainer.role import Trainer


class _Order(Message):
    model: Label
    kind: OrderKind
    version: Label | None = None
    release: Count = 0  # The one that the preview was of, so that nobody withdraws a version that they have not seen.


def order_routes(trainer: Trainer) -> list[Route]:
    studio, registry = trainer.studio, trainer.registry

    async def preview(request: Request) -> object:
        order = msgspec.json.decode(await request.body(), type=_Order)
        return await studio.seams.offload(registry.preview, order.model, order.kind, order.version)

    async def give(request: Request) -> dict[str, Any]:
        model, kind, version, release = msgspec.structs.astuple(msgspec.json.decode(await request.body(), type=_Order))
        spec, peer = models_of(studio.trust_store.current).get(model), trainer.peer
        # A policy that learns by playing has a new release before anyone has read the question.
        is_exempt = version is not None and spec is not None and spec.task_entry.learns_by_playing
        if registry.log(model, limit=1)[0]["release"] != release and not is_exempt:
            raise UsageError(f"{model} has had another release since you were asked, so nothing was changed")
        match kind:
            case "promote" | "promote_all":
                return await registry.promote(peer, model, version, everyone=kind == "promote_all")
            case "rollback":
                return await registry.rollback(peer, model, version)
            case "pin":
                return await registry.pin(peer, model, version)
        return await registry.unpin(peer, model)

    return [api_route("/orders/preview", preview, ["POST"]), api_route("/orders", give, ["POST"])]

"""The studio's part of the dashboard's API. The pages that call it are in `node/http/dashboard/static/`."""

import trio
from starlette.routing import Route

from peerloom.trainer.dashboard.data import data_routes
from peerloom.trainer.dashboard.models import model_routes
from peerloom.trainer.dashboard.orders import order_routes
from peerloom.trainer.role import Trainer


def routes(trainer: Trainer, nursery: trio.Nursery) -> list[Route]:
    return [*data_routes(trainer.studio), *model_routes(trainer), *order_routes(trainer)]

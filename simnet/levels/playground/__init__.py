"""The dashboard's playground, where a designer prompts a generator, and edits, plays and rates what it makes.

Nothing is held here between requests: the page sends what it shows, so a link or a saved file is enough to go on.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import trio
from starlette.requests import Request
from starlette.routing import Route

from peerloom.node.http.dashboard.web import api_route, file_route
from peerloom.simnet.levels.playground.generators import Generators
from peerloom.simnet.levels.playground.play import Game, replay
from peerloom.simnet.levels.playground.results import GenerateRequest, PlaygroundResults, RateRequest, Saved
from peerloom.trainer.role import Trainer

_STATIC = Path(__file__).with_name("static")


def routes(trainer: Trainer, nursery: trio.Nursery) -> list[Route]:
    offload, generators = trainer.studio.seams.offload, Generators(trainer)
    results = PlaygroundResults(trainer.studio, generators)

    def posted(path: str, kind: type, work: Callable[[Any], object]) -> Route:
        async def handle(request: Request) -> object:
            return await offload(work, msgspec.json.decode(await request.body(), type=kind))

        return api_route(f"/playground/{path}", handle, ["POST"])

    async def describe(request: Request) -> object:
        return await offload(generators.describe)

    return [
        file_route("/playground", _STATIC / "index.html", "page:Playground" if generators.specs() else None),
        *(file_route(f"/playground/{file.name}", file) for file in _STATIC.iterdir()),
        api_route("/playground/generators", describe),
        posted("generate", GenerateRequest, results.generate),
        posted("open", Saved, results.open),
        posted("rate", RateRequest, results.rate),
        posted("play", Game, replay),
    ]

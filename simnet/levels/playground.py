"""The dashboard's playground: type a prompt, play the dungeon, and rate it.

Any generator's levels can be drawn, edited and rated. Only the dungeon's can be played, since the rules run here. A
rating joins the stream as an import by the player "playground", so it is stored, used and erased like any other.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import msgspec
import trio
from starlette.requests import Request
from starlette.routing import Route

from peerloom.datavault.schema import Field
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Label, Message
from peerloom.node.http.dashboard.web import api_route, file_route
from peerloom.node.imports import import_file
from peerloom.node.models import Session
from peerloom.node.models.generators.drawing import colours_of
from peerloom.node.models.generators.generator import Sampler
from peerloom.node.releases.model_spec import ModelSpec, models_of
from peerloom.simnet.demo.dungeon.game import CELLS, SIDE, TURNS_MAX, Move
from peerloom.simnet.levels.examples import TILES
from peerloom.simnet.levels.judge import DrawnDungeon, judge
from peerloom.trainer.role import Trainer

PLAYER = "playground"
_STATIC = Path(__file__).with_name("static")


class _LevelRequest(Message):
    model: Label
    prompt: str = ""
    seed: int | None = None
    keep: list[str] | None = None
    inputs: dict[str, float] = msgspec.field(default_factory=dict)


class _Game(Message):
    rows: list[str]
    seed: Count
    moves: Annotated[list[Move], msgspec.Meta(max_length=TURNS_MAX)]


class _Rating(Message):
    model: Label
    grid: list[list[int]]
    prompt: str
    inputs: dict[str, float]
    outcome: dict[str, bool | int | float]


def replay(game: _Game) -> dict[str, Any]:
    """Where the moves lead. The page keeps them, so nothing is held here between turns."""
    if [len(row) for row in game.rows] != [SIDE] * SIDE or not judge(game.rows)[0]:
        raise UsageError("this level cannot be played")
    dungeon = DrawnDungeon(game.rows, game.seed)
    for move in game.moves:
        if not dungeon.over:
            dungeon.step(move)
    marks = {dungeon.door: "D"} | ({} if dungeon.has_key else {dungeon.key: "K"})
    marks |= {dungeon.hero: "@"} | dict.fromkeys(dungeon.enemies, "E")
    drawing = "".join(marks.get(cell, "." if cell in dungeon.floor else "#") for cell in CELLS)
    state = {name: getattr(dungeon, name) for name in ("has_key", "won", "caught", "over")}
    rows = [drawing[start : start + SIDE] for start in range(0, len(drawing), SIDE)]
    return {"rows": rows, "turns_left": TURNS_MAX - dungeon.turns, **state}


class _Playground:
    def __init__(self, trainer: Trainer) -> None:
        self._studio, self._registry = trainer.studio, trainer.registry
        self._samplers: dict[str, Sampler] = {}

    def specs(self) -> dict[str, ModelSpec]:
        return {name: spec for name, spec in models_of(self._studio.trust_store.current).items() if spec.generator}

    def generate(self, request: _LevelRequest) -> dict[str, Any]:
        spec, sampler = self._spec(request.model), self._sampler(request.model)
        level, legend = sampler.level(request.prompt, request.seed, request.keep, request.inputs), sampler.legend
        is_dungeon = (legend.shape, legend.tiles) == ((SIDE, SIDE), tuple(TILES))
        playable, description = judge(list(level.rows)) if is_dungeon else (None, [])
        rating = self._rating_field(spec)
        return level.document() | {
            "playable": playable,
            "description": description,
            "phrases": legend.known_phrases,
            "traits": legend.traits,
            "ground": legend.tiles[0],
            "pieces": legend.pieces,
            "colours": colours_of(legend),
            "stars": rating and {"field": rating.name, "min": rating.min, "max": rating.max},
        }

    def rate(self, rating: _Rating) -> dict[str, Any]:
        spec = self._spec(rating.model)
        row: dict[str, Any] = {**rating.inputs, **rating.outcome, spec.targets[0]: rating.grid, "_end": "terminated"}
        if spec.generator and spec.generator.prompt:
            room = self._studio.catalog.stream(spec.stream).field(spec.generator.prompt).storage.itemsize
            row[spec.generator.prompt] = rating.prompt.encode()[:room].decode(errors="ignore")
        with tempfile.TemporaryDirectory(dir=self._studio.home) as folder:
            (path := Path(folder, "rating.jsonl")).write_text(json.dumps(row))
            return {"samples": import_file(self._studio, path, spec.stream, player=PLAYER).samples}

    def _spec(self, name: str) -> ModelSpec:
        if (spec := self.specs().get(name)) is None:
            raise UsageError(f"the project has no generator {name!r}")
        return spec

    def _rating_field(self, spec: ModelSpec) -> Field | None:
        """The first field of the generator's feedback that holds a few whole numbers."""
        outcome = {each.name: each for each in self._studio.catalog.stream(spec.stream).outcome}
        for field in (outcome[name] for name in (spec.generator.feedback if spec.generator else ())):
            if "int" in field.dtype and field.min is not None and field.max is not None and field.max - field.min <= 10:
                return field
        return None

    def _sampler(self, name: str) -> Sampler:
        if (stable := self._registry.status().get(name, {}).get("stable")) is None:
            raise UsageError(f"no version of {name!r} has been released yet; the overview shows how training is going")
        if name not in self._samplers or self._samplers[name].version != stable:
            self._samplers[name] = Sampler(Session(self._registry.version(name, stable)), stable)
        return self._samplers[name]


def routes(trainer: Trainer, nursery: trio.Nursery) -> list[Route]:
    playground = _Playground(trainer)

    def posted(path: str, kind: type, work: Any) -> Route:
        async def handle(request: Request) -> object:
            return await trainer.studio.seams.offload(work, msgspec.json.decode(await request.body(), type=kind))

        return api_route(f"/playground/{path}", handle, ["POST"])

    async def generators(request: Request) -> object:
        return list(playground.specs())

    return [
        file_route("/playground", _STATIC / "playground.html", "page:Playground" if playground.specs() else None),
        *(file_route(f"/playground.{kind}", _STATIC / f"playground.{kind}") for kind in ("js", "css")),
        api_route("/playground/generators", generators),
        posted("generate", _LevelRequest, playground.generate),
        posted("play", _Game, replay),
        posted("rate", _Rating, playground.rate),
    ]

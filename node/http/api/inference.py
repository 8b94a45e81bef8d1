"""Models over HTTP: answers, the version in force, and its file for an engine's own runtime."""

import contextlib
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
import trio

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.node.http.api.arrays import input_shapes, shaped_columns, shaped_sample, unpadded
from peerloom.node.http.api.game_host import GameHost
from peerloom.node.http.api.messages import (
    Act,
    Generate,
    Generated,
    Infer,
    Inferred,
    ModelState,
    Recalled,
    Record,
    Remember,
    Remembered,
)
from peerloom.node.models import Model, NoModelError, Signature, VersionStore, read_assignments, to_onnx
from peerloom.node.models.generators.generator import Generator
from peerloom.node.models.version import SEED, TEMPERATURE
from peerloom.node.releases.model_spec import model_names, model_streams

PLAYERS_MAX = 4096  # For each model. Past it, the carried state that was used longest ago is dropped.


class UnknownModelError(UsageError):
    """Neither the charter nor a release names the model."""


class _FallbackNeededError(Exception):
    """The game's own fallback should answer."""


def _use_game_fallback(**_: object) -> NoReturn:
    raise _FallbackNeededError


@functools.lru_cache(maxsize=64)
def _signature(folder: Path, version: str) -> Signature:
    return VersionStore(folder).get(version).signature


class Models:
    def __init__(self, host: GameHost) -> None:
        self._host = host
        self._offload = host.peer.seams.offload
        self._handles: dict[tuple[str, bool], Model] = {}
        self._generators: dict[str, Generator] = {}
        self._turns: dict[str, trio.Lock] = defaultdict(trio.Lock)
        # For each handle, the episode that each player last named, least recent first. None is the unnamed player.
        self._players: dict[Model, OrderedDict[str | None, str | None]] = {}

    async def infer(self, name: str, request: Infer) -> Inferred:
        if (request.inputs is None) == (request.columns is None):
            raise UsageError("give either `inputs`, for one sample, or `columns`, for many")
        players, episodes = _players_of(request)
        model = await self._model(name, request.fallback)
        async with self._turns[name]:  # Calls that overlapped would hold one version for ever.
            for player, episode in zip(players, episodes, strict=True):
                handle, named = self._for_player(model, player), self._players[model]
                if request.reset or episode not in (None, named[player]):
                    handle.reset()
                    named[player] = episode
            return await self._offload(self._answer, model if request.players is not None else handle, request)

    def end_episode(self, request: Record) -> None:
        """Drop the state that was carried under this episode's name, or by its player under none."""
        streams = model_streams(self._host.peer.trust_store.current) if self._players else {}
        for model, named in self._players.items():
            if streams.get(model.name, "") in ("", request.stream):
                for player, episode in named.items():
                    if episode == request.episode if episode else player == request.player:
                        (model if player is None else model.for_player(player)).reset()

    async def remember(self, name: str, request: Remember) -> Remembered:
        if (request.sample is None) == (request.columns is None):
            raise UsageError("give either `sample`, for one, or `columns`, for many")
        model = self._for_player(await self._model(name), request.player)
        add = model.remember if request.columns is None else model.remember_batch
        values = {key: unpadded(value) for key, value in (request.sample or request.columns or {}).items()}
        return Remembered(await self._offload(functools.partial(add, **values)))

    async def recall(self, name: str, player: str | None) -> Recalled:
        columns = await self._offload(self._for_player(await self._model(name), player).recall)
        return Recalled({name: column.tolist() for name, column in columns.items()})

    async def generate(self, name: str, request: Generate) -> Generated:
        generator = self._generators.setdefault(name, Generator(await self._model(name)))
        arguments = request.prompt, request.seed, request.keep, request.inputs
        return Generated(**(await self._offload(lambda: generator.sampler().level(*arguments))).document())

    async def state(self, name: str, newer_than: str | None, timeout_s: float) -> ModelState:
        model = await self._model(name)
        with trio.move_on_after(timeout_s):
            while _in_force(model) in (None, newer_than):
                await self._host.swapped.next.wait()
        if (version := _in_force(model)) is None:
            return ModelState(None, [], [], {})
        signature = await self._offload(_signature, self._host.models_folder, version)
        inputs, outputs = msgspec.to_builtins([signature.inputs, signature.outputs])
        return ModelState(version, inputs, outputs, signature.state)

    async def onnx(self, name: str) -> tuple[str, bytes]:
        """The version's hash, and one self-contained file. The store checks the hash as it reads."""
        version = _in_force(await self._model(name))
        if version is None:
            raise NoModelError(f"no version of {name!r} has arrived yet")
        store = VersionStore(self._host.models_folder)
        return version, await self._offload(lambda: to_onnx(store.get(version)))

    async def set_running(self, versions: dict[str, str | None]) -> None:
        for name in versions:
            await self._model(name)
        for name, version in versions.items():
            self._host.loader.set_engine_version(name, version)

    async def _model(self, name: str, fallback: bool = False) -> Model:
        if (name, fallback) not in self._handles:
            known = [*model_names(self._host.peer.trust_store.current), *read_assignments(self._host.models_folder)]
            if name not in known:
                raise UnknownModelError(f"there is no model {name[:80]!r}; {suggest(name, known)}")
            model = await self._offload(self._host.loader.model, name, _use_game_fallback if fallback else None)
            self._handles.setdefault((name, fallback), model)
        return self._handles[name, fallback]

    def _for_player(self, model: Model, player: str | None) -> Model:
        players = self._players.setdefault(model, OrderedDict())
        players.setdefault(player)
        players.move_to_end(player)
        if len(players) - (None in players) > PLAYERS_MAX:
            del players[oldest := next(each for each in players if each is not None)]
            model.reset(oldest)
        return model if player is None else model.for_player(player)

    def _answer(self, model: Model, request: Infer) -> Inferred:
        one, many, settings = model.__call__, model.batch, {}
        if isinstance(request, Act):
            one, many, settings = model.act, model.act_batch, {TEMPERATURE: request.temperature, SEED: request.seed}
        with model.hold():  # So that the version named is the one that answered.
            shapes = {}
            with contextlib.suppress(MalformedError):  # The version in memory still answers.
                if version := _in_force(model):
                    shapes = input_shapes(_signature(self._host.models_folder, version))
            outputs: dict[str, Any] | None
            try:
                if request.inputs is not None:
                    outputs = one(**shaped_sample(request.inputs, shapes) | settings)
                else:
                    outputs = many(request.players, **shaped_columns(request.columns or {}, shapes) | settings)
                outputs = {name: np.asarray(value).tolist() for name, value in (outputs or {}).items()}
            except _FallbackNeededError:
                outputs = None
            return Inferred(None if outputs is None else _in_force(model), outputs, model.status()["reason"])


def _players_of(request: Infer) -> tuple[Sequence[str | None], Sequence[str | None]]:
    """Whose state a request uses, and the episode that it names for each."""
    if request.players is None:
        if request.episodes is not None:
            raise UsageError("`episodes` needs `players`")
        return [request.player], [request.episode]
    if request.columns is None or request.player is not None or len(request.players) > PLAYERS_MAX:
        raise UsageError(f"`players` names up to {PLAYERS_MAX:,} players for `columns`, and goes with no `player`")
    if request.episodes is None:
        return request.players, [request.episode] * len(request.players)
    if len(request.episodes) != len(request.players) or request.episode is not None:
        raise UsageError("`episodes` needs one name for each of `players`, and goes with no `episode`")
    return request.players, request.episodes


def _in_force(model: Model) -> str | None:
    """The loaded version's hash. Unlike `model.version`, it is not None after a call that the fallback answered."""
    return model.version or (model.loaded.hash if model.loaded else None)

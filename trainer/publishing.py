"""Releasing a model that was trained elsewhere: from a studio's own training loop, or from a file."""

import contextlib
import difflib
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import trio

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.peer import Peer
from peerloom.node.cli.common import with_studio
from peerloom.node.releases.model_spec import models_of
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate, Judge
from peerloom.trainer.registry import Decision, Registry, Terms
from peerloom.trainer.registry.rollout.times import seconds_of

if TYPE_CHECKING:
    import torch

    from peerloom.trainer.export import Exporter

log = logging.getLogger(__name__)

T = TypeVar("T")

# Tracing takes seconds, so each name keeps its exporter until another module, or another way to call it, comes.
_exporters: dict[str, tuple[object, "Exporter"]] = {}


def publish(
    module: "torch.nn.Module",
    name: str,
    *,
    home: Path | str,
    example: Mapping[str, Any],
    outputs: Sequence[str],
    state: Mapping[str, str] | None = None,
    samples: Mapping[str, Any] | None = None,
    scores: Mapping[str, float] | None = None,
    settings: Mapping[str, Any] | None = None,
    dataset_version: str = "",
    everyone: bool = False,
    at: datetime | str | float | None = None,
    force: bool = False,
) -> Decision:
    """Export `module`, check it against torch, and release it as the model `name` of the studio in `home`.

    `example` holds a batch of each input, and `outputs` names what the module returns. `state` maps an input to the
    output that feeds it on the next call. `samples` are held-out inputs: with a few thousand, the diff is small and
    nodes can notice drift; without, the diff is lossless. `everyone` skips the stages, `at` sets the time of
    activation, and `force` skips the offline gate and allows a new name like a known one. A version that fails the
    gate is not an error: see the result.
    """
    from peerloom.trainer.export import Exporter

    terms = Terms(everyone, None if at is None else seconds_of(at), force=force)
    arrays = None if samples is None else {key: _array(value) for key, value in samples.items()}
    shapes = [(key, np.shape(value)[1:], str(getattr(value, "dtype", ""))) for key, value in dict(example).items()]
    call = id(module), shapes, tuple(outputs), dict(state or {})
    if name not in _exporters or _exporters[name][0] != call:
        _exporters[name] = call, Exporter(module, example, outputs, state=state)
    exporter = _exporters[name][1]
    candidate = Candidate(exporter.export(arrays), arrays, dict(scores or {}), dict(settings or {}), dataset_version)
    # In a thread of its own, so that it also works where an event loop is running, as in a notebook.
    with ThreadPoolExecutor(1) as thread:
        decision = thread.submit(publish_candidate, Path(home), name, candidate, terms).result()
    for sentence in decision.state["left_behind"]:
        log.warning("model %r: %s", name, sentence)
    return decision


def _check_name(name: str, known: Sequence[str], force: bool) -> None:
    """A new name makes a new model, which skips the gate and the stages, and which every device downloads."""
    if name in known:
        return
    hint = suggest(name, known)
    if name.casefold() in map(str.casefold, known):
        raise UsageError(f"there is no model {name!r}; {hint}")
    if not force and any(_is_slip(name.casefold(), each.casefold()) for each in known):
        raise UsageError(f"there is no model {name!r}; {hint} To add one so named, declare [models.{name}] or force it")
    if hint.startswith("did you mean"):
        log.warning("%r is a new model, which the project file does not declare; %s", name, hint)


def _is_slip(typed: str, meant: str) -> bool:
    """Whether one character is added, lost, changed or moved. A new number, or a short name, may well be meant."""
    longer = max(len(typed), len(meant))
    shared = sum(block.size for block in difflib.SequenceMatcher(None, typed, meant).get_matching_blocks())
    return longer >= 5 and shared == longer - 1 and [*filter(str.isdigit, typed)] == [*filter(str.isdigit, meant)]


def publish_candidate(home: Path, name: str, candidate: Candidate, terms: Terms) -> Decision:
    async def work(studio: Studio, peer: Peer, registry: Registry) -> Decision:
        declared = models_of(studio.trust_store.current)
        _check_name(name, [*declared, *registry.models()], terms.force)
        spec = declared.get(name)
        if spec is None or not spec.task or spec.evaluate or terms.force:
            return await registry.submit(peer, name, candidate, None, terms)
        await studio.vault.sync(peer)

        @functools.cache
        def judge() -> Judge:
            from peerloom.trainer.tasks import load_task
            from peerloom.trainer.user_code import project_folder_of

            catalog = studio.catalog
            catalog.refresh()
            return load_task(name, spec, catalog.stream(spec.stream), project_folder_of(studio)).judge(catalog)

        return await registry.submit(peer, name, candidate, lambda version: judge()(version), terms)

    return with_registry(home, work)


def with_registry(home: Path, work: Callable[[Studio, Peer, Registry], Awaitable[T]]) -> T:
    """Run `work` as the studio, then leave the edges with all that the registry has. The trainer may be running."""

    async def connect(peer: Peer) -> None:
        with contextlib.suppress(PeerloomError):
            await peer.refresh_trust()

    async def visit(studio: Studio, peer: Peer) -> T:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connect, peer)  # Meanwhile. It finds two edges that answer, and those are asked first.
            result = await work_and_deliver(studio, peer)
            nursery.cancel_scope.cancel()
        return result

    async def work_and_deliver(studio: Studio, peer: Peer) -> T:
        with contextlib.closing(Registry(studio)) as registry:
            result = await work(studio, peer, registry)
            try:
                await registry.deliver(peer)
            except (UnreachableError, RefusedError) as error:  # `work` has raised if its own release was not taken.
                log.info("the edges will be brought up to date later: %s", error)
                if unsent := registry.unsent():
                    log.warning("no edge has the newest release of %s, so no game has it: %s", ", ".join(unsent), error)
            except PeerloomError as error:
                log.warning("%s", error)
            return result

    return with_studio(home, visit)


async def deliver(studio: Studio, peer: Peer) -> None:
    """After a change of key or a recovery: sign every model's live state again, and send it."""
    with contextlib.closing(Registry(studio)) as registry:
        await registry.deliver(peer)


def _array(value: Any) -> Any:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)

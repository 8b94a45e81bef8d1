"""One run: build the network, let faults and play happen, heal, wait for it to settle, and judge it."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import trio

from peerloom.datavault.settings import convert
from peerloom.netflow.base.errors import PeerloomError, first_cause
from peerloom.simnet.faults import follow_schedule, strike
from peerloom.simnet.invariants import INVARIANTS, Invariant
from peerloom.simnet.result import Result, RunRecorder
from peerloom.simnet.scenario import Fault, FaultKind, Scenario, load_scenario
from peerloom.simnet.transport import run_simulation
from peerloom.simnet.world.game import SimGame
from peerloom.simnet.world.host import Site
from peerloom.simnet.world.network import Network
from peerloom.simnet.world.studio import COMMAND_ERRORS
from peerloom.simnet.world.trace import Trace
from peerloom.simnet.world.workload import MADE_UP_MODEL, keep_playing, made_up_version

_WATCH_EVERY_S = 5.0
_JOINS_PER_S = 100
_STORY_S_MAX = 6 * 3600.0


class SimNet(Network):
    """The network as it is passed to a story, the async function with which a test drives a run."""

    def fault(
        self, kind: FaultKind, on: str | Sequence[str] = "edges", amount: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """`async with net.fault("partition", "edge-1"): ...` strikes every node that `on` names."""
        convert({"kind": kind, "amount": amount}, Fault, "fault")
        return strike(self, kind, self.select(on), amount)

    async def sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)

    async def until(self, condition: Callable[[], object], timeout_s: float = 600.0) -> None:
        """Let virtual time pass until `condition()` is true. Raises AssertionError if it never is."""
        deadline = trio.current_time() + timeout_s
        while not condition():
            if trio.current_time() > deadline:
                raise AssertionError(f"the condition was still false after {timeout_s:g} virtual seconds")
            await trio.sleep(0.1)


Story = Callable[[SimNet], Awaitable[object]]


def simulate(
    scenario: str | Path | Scenario = Scenario(),  # noqa: B008
    story: Story | None = None,
    *,
    seed: int = 0,
    invariants: Iterable[type[Invariant]] = INVARIANTS,
    **changes: Any,
) -> Result:
    """Run a scenario, with `changes` to its keys. A `story` takes the place of the made-up play and releases."""
    if not isinstance(scenario, Scenario):
        scenario = load_scenario(scenario)
    changes = {key: str(value) if isinstance(value, Path) else value for key, value in changes.items()}
    scenario = convert(msgspec.to_builtins(msgspec.structs.asdict(scenario) | changes), Scenario, "")
    _allow_many_files()
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="peerloom-sim-") as folder:
        try:
            result = run_simulation(_run, Path(folder), scenario, story, seed, list(invariants), seed=seed)
        except ExceptionGroup as group:
            error = first_cause(group)
            raise error from error.__cause__
    result.wall_seconds = round(time.monotonic() - started, 2)
    return result


def _allow_many_files() -> None:
    """Each node keeps a few files open."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


async def _run(
    folder: Path, scenario: Scenario, story: Story | None, seed: int, kinds: list[type[Invariant]]
) -> Result:
    async with trio.open_nursery() as nursery:
        net = SimNet(Site(folder, seed, Trace(), nursery), scenario)
        invariants, recorder = [kind(net) for kind in kinds], RunRecorder(net)
        for host in net.hosts:
            host.disk.settle(host.home)
            await host.start()
        nursery.start_soon(recorder.run)
        nursery.start_soon(_watch, net, invariants)
        await trio.sleep(3)  # The edges connect, and form their mesh.
        for _ in range(scenario.games):
            await net.add_game()
            await trio.sleep(1 / _JOINS_PER_S)
        for fault in scenario.faults:
            net.select(fault.on)

        async with trio.open_nursery() as trouble:
            trouble.start_soon(follow_schedule, net, scenario.faults)
            with trio.move_on_after(_STORY_S_MAX if story else scenario.seconds) as limit:
                await (story or _made_up_story)(net)
            if story and limit.cancelled_caught:
                raise AssertionError(f"the story was still waiting after {_STORY_S_MAX:.0f} virtual seconds")
            trouble.cancel_scope.cancel()
        net.site.trace.note("simnet", "healed")
        await _settle(net, invariants)
        result = recorder.result()
        nursery.cancel_scope.cancel()
    return result


async def _made_up_story(net: SimNet) -> None:
    scenario = net.scenario

    async def release() -> None:
        async def commit() -> None:
            net.studio.node.catalog.commit("by the scenario")

        for number in itertools.count() if scenario.release_every_s else ():
            with contextlib.suppress(*COMMAND_ERRORS):
                await net.studio.regain_control()
                version = made_up_version(number, scenario.diff_bytes)
                await net.studio.publish(MADE_UP_MODEL, version, everyone=number % 2 == 1)
                await net.studio.call(commit)
            await trio.sleep(scenario.release_every_s or 0)

    async with trio.open_nursery() as nursery:
        net.on_game.append(lambda game: nursery.start_soon(keep_playing, game, scenario))
        try:
            for game in net.games:
                nursery.start_soon(keep_playing, game, scenario)
            await release()
            await trio.sleep_forever()
        finally:
            net.on_game.pop()


def _judge_always(net: SimNet, invariants: list[Invariant]) -> None:
    for invariant in invariants:
        for detail in invariant.always():
            net.site.trace.violate(invariant.name, detail)


async def _watch(net: SimNet, invariants: list[Invariant]) -> None:
    while True:
        await trio.sleep(_WATCH_EVERY_S)
        _judge_always(net, invariants)


async def _settle(net: SimNet, invariants: list[Invariant]) -> None:
    deadline, pause_s = trio.current_time() + net.scenario.settle_s, 2.0
    unflushed = dict.fromkeys(net.games)

    async def flush(game: SimGame) -> None:
        while not await game.flush():
            await trio.sleep(1)
        del unflushed[game]

    async def attend() -> None:
        while True:
            with contextlib.suppress(*COMMAND_ERRORS):
                await net.studio.regain_control()
            await trio.sleep(_WATCH_EVERY_S)

    def complaints() -> Iterator[tuple[str, str]]:
        yield from (("converged", f"{host.name} is down") for host in net.hosts if not host.up)
        yield from (("converged", f"{game.name} cannot flush") for game in unflushed)
        for invariant in invariants if all(host.up for host in net.hosts) else ():
            try:
                yield from ((invariant.name, detail) for detail in invariant.eventually())
            except PeerloomError as error:
                yield invariant.name, str(error)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(attend)
        for game in net.games:
            nursery.start_soon(flush, game)
        while True:
            await trio.sleep_until(min(deadline, trio.current_time() + pause_s))
            pause_s = min(pause_s * 1.5, 60)
            if trio.current_time() >= deadline or next(complaints(), None) is None:
                break
        nursery.cancel_scope.cancel()
    for name, detail in complaints() if trio.current_time() >= deadline else ():
        net.site.trace.violate(name, detail)
    _judge_always(net, invariants)

"""Plays a model's `evaluate` function with any version and seed, and survives whatever the game does. This blocks."""

import contextlib
import time
from pathlib import Path

import trio
from msgspec.structs import replace

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.models import Version
from peerloom.node.models.store import pack_version
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.playing.player import GameOrder, GameResult, main
from peerloom.trainer.playing.process import ChildEndedError, ChildProcess

_START_S = 120.0  # To start Python and import the game, on a busy machine.
_GRACE_S = 5.0  # The child keeps the time limit itself, unless native code that hangs is holding the GIL.
_POLL_S = 0.25


class BrokenFunctionError(UsageError):
    """The `evaluate` function cannot be loaded, so no version can be judged."""


class Playtest:
    """The game's process starts with the first game, and again after each one that fails."""

    def __init__(self, name: str, spec: ModelSpec, project_folder: Path) -> None:
        if spec.evaluate is None:
            raise UsageError(f'{name!r} has no game to play; add evaluate = "module:function" to [models.{name}]')
        self.name, self.settings = name, spec.playtest
        self._reference, self._folder = spec.evaluate, project_folder.absolute()
        self._child: ChildProcess | None = None
        self._sent: set[str] = set()  # The versions that the child has.
        self._results: dict[tuple[str, int], GameResult] = {}

    def play(self, version: Version, seed: int) -> GameResult:
        """A game that has been played is not played again."""
        if (version.hash, seed) not in self._results:
            self._results[version.hash, seed] = self._play(version, seed)
        return self._results[version.hash, seed]

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child, self._sent = None, set()

    def _play(self, version: Version, seed: int) -> GameResult:
        child, timeout_s = self._child or self._start(), self.settings.timeout_s
        weights = b"" if version.hash in self._sent else b"".join(pack_version(version))
        self._sent.add(version.hash)
        child.send(encode(GameOrder(version.hash, seed, weights)))
        try:
            answer = _wait(child, timeout_s + _GRACE_S)
            hang = GameResult(seed, None, "hang", f"the game did not end within {timeout_s:g} s")
            result = hang if answer is None else decode(answer, GameResult)
        except ChildEndedError as error:
            result = GameResult(seed, None, "crash", str(error))
        output = child.take_output()
        if result.score is None:
            self.close()
        return replace(result, output=output) if result.problem else result

    def _start(self) -> ChildProcess:
        arguments = self.name, self._reference, str(self._folder), str(self.settings.timeout_s)
        child = self._child = ChildProcess(f"{main.__module__}:main", *arguments, folder=self._folder)
        try:
            answer = _wait(child, max(_START_S, self.settings.timeout_s))
            problem = "its import did not end" if answer is None else answer.decode()
        except ChildEndedError as error:
            problem = f"{error} as it was imported. {child.take_output()[-500:]}".strip()
        if problem:
            self.close()
            raise BrokenFunctionError(f"evaluate = {self._reference!r} cannot be played: {problem}")
        return child


def _wait(child: ChildProcess, timeout_s: float) -> bytes | None:
    """A daemon that is told to stop does not wait for the games to end."""
    deadline, message = time.monotonic() + timeout_s, None
    while message is None and time.monotonic() < deadline:
        with contextlib.suppress(RuntimeError):  # This is not one of trio's worker threads.
            trio.from_thread.check_cancelled()
        message = child.receive(_POLL_S)
    return message

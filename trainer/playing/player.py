"""The child process that calls a model's `evaluate` function, one game at a time.

Each game gets a new `Model`, and every generator of random numbers that the process shares is seeded first, so a seed
repeats a game.
"""

import math
import random
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message, decode, encode
from peerloom.node.models import Model, Version
from peerloom.node.models.session import onnx_runtime
from peerloom.node.models.slot import ModelSlot
from peerloom.node.models.store import unpack_version
from peerloom.trainer import user_code
from peerloom.trainer.playing.process import ParentConnection
from peerloom.trainer.playing.slots import empty_slot, load_into
from peerloom.trainer.playing.watching import CallWatcher, watched_model

_DETAIL_LETTERS_MAX = 300


class GameOrder(Message):
    version: str
    seed: int
    weights: bytes = b""  # The packed version, the first time that this process is to play it.


class GameResult(Message):
    """A game that has no score has failed. One that has a score may still have had a stuck bot."""

    seed: int
    score: float | None = None
    problem: Literal["crash", "hang", "stuck"] | None = None
    detail: str = ""
    output: str = ""  # With a problem: the end of what the game printed, and where in its code it was.


def main(name: str, reference: str, folder: str, timeout_s: str) -> None:
    """The first message is why the function cannot be loaded, or empty. Then each order gets one result."""
    parent = ParentConnection()
    onnx_runtime()  # Before the game can import it with telemetry on.
    try:
        play = user_code.load(reference, Path(folder))
    except UsageError as error:
        parent.send(str(error).encode(errors="replace"))
        return
    parent.send(b"" if callable(play) else f"{reference!r} is not a function".encode())
    slots: dict[str, tuple[Version, ModelSlot]] = {}
    while (message := parent.receive()) is not None:
        order = decode(message, GameOrder)
        if order.weights:
            slots[order.version] = unpack_version(order.weights, "the version"), empty_slot(name)
        (version, slot), watcher = slots[order.version], CallWatcher()
        _seed_all(order.seed)
        if order.weights or b"Random" in version.graph or b"Multinomial" in version.graph:
            load_into(slot, version)  # An operator that draws is seeded as it is loaded.
        model = watched_model(slot, watcher)
        model.seed(order.seed)
        timer = threading.Timer(float(timeout_s), _give_up, (parent, watcher, order.seed, float(timeout_s)))
        timer.start()
        result = _play(play, model, watcher, order.seed)
        timer.cancel()
        timer.join()
        parent.send(encode(result))


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    onnx_runtime().set_seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _play(play: Callable[[Model, int], Any], model: Model, watcher: CallWatcher, seed: int) -> GameResult:
    try:
        returned = play(model, seed)
    except BaseException as error:  # The game may raise anything, or call sys.exit.
        traceback.print_exception(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        return GameResult(seed, None, "crash", _brief(f"{type(error).__name__}: {error}"))
    try:
        score = math.nan if isinstance(returned, str | bytes) else float(returned)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        score = math.nan
    if not abs(score) < 1e100:  # Also NaN. Squares must stay finite.
        return GameResult(seed, None, "crash", _brief(f"the score must be one finite number, and is {returned!r}"))
    why = watcher.why_stuck()
    return GameResult(seed, score, "stuck" if why else None, why or "")


def _give_up(parent: ParentConnection, watcher: CallWatcher, seed: int, timeout_s: float) -> None:
    """The game's time is up. The parent kills this process when it has read the result."""
    traceback.print_stack(sys._current_frames()[threading.main_thread().ident or 0])
    detail = f"the game did not end within {timeout_s:g} s"
    if watcher.silent_s < timeout_s / 4 and watcher.calls:
        why = watcher.why_stuck() or f"the bot was still playing, after {watcher.calls:,} calls"
        parent.send(encode(GameResult(seed, None, "stuck", f"{detail}: {why}")))
    else:
        parent.send(encode(GameResult(seed, None, "hang", f"{detail}, and stopped calling the model")))


def _brief(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())[:_DETAIL_LETTERS_MAX]

"""The sidecar of a game that uses the C library.

It is a Python game's sidecar, and also does what such a game does in its own process: it reads the network file, finds
the home, and prepares models. It greets the game before it imports the network code, since the game waits for that.
While another instance of the game has the home, it only watches what that one's sidecar stores.
"""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec
import psutil

from peerloom.datavault.schema import schema_of
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.home import Home
from peerloom.netflow.trust_store import read_network_file
from peerloom.node.daemon.native import pipe
from peerloom.node.daemon.native.memory import answer_memory
from peerloom.node.daemon.native.onnx_files import OnnxFiles
from peerloom.node.daemon.native.pipe import Item, NativeState, pack_message, read_state
from peerloom.node.daemon.native.values import value_items
from peerloom.node.game.home import copy_network_file, game_home
from peerloom.node.game.stand_in import is_read_only, stand_in_for
from peerloom.node.releases.model_spec import model_names
from peerloom.node.spool.erasure_key import erasure_code
from peerloom.node.spool.outside import erasures_accepted, knows_player
from peerloom.node.spool.pipe import LOG_NAME, GameMessage, SidecarMessage, open_log, run_on_pipe
from peerloom.node.spool.records import secrets_lost, spool_folder
from peerloom.node.spool.writer import DISK_FULL, READ_ONLY

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0


def _send(output: int, data: bytes) -> None:
    rest = memoryview(data)
    with contextlib.suppress(OSError):  # The game has gone, which the reader will find.
        while rest:
            rest = rest[os.write(output, rest) :]


class NativeSidecar:
    """One thread reads the game's states, one answers what needs no network, and the main one runs the device."""

    def __init__(self, state: NativeState, output: int) -> None:
        """Raises PeerloomError or OSError for options that cannot work."""
        self._state, self._output, self._options = state, output, state.options
        self._network_file = Path(os.fsdecode(state.network)).absolute()
        self._shipped = read_network_file(self._network_file)
        self._schema, self._declared = schema_of(self._shipped), model_names(self._shipped)
        self._game_home = game_home(os.fsdecode(state.home) if state.home else None, self._shipped.network)
        self._read_only = is_read_only(self._game_home)
        self._writable = stand_in_for(self._game_home, self._shipped.network) if self._read_only else self._game_home
        self.home: Home = self._writable or self._game_home  # Where this process runs, and the models are.
        self._files = OnnxFiles(self.home.path / "models")
        self._done = SidecarMessage()
        self._answer: tuple[int, int, str | bytes] = (0, pipe.OK, "")
        self._changed, self._reporting, self._work_due = threading.Condition(), threading.Lock(), threading.Event()
        self._heard: NativeState | None = None
        self._gone = False
        self._reported = b""
        self._has_network_file = False
        self._prepare_home()

    def greeting(self) -> Iterator[Item]:
        home = self._game_home.path
        paths: list[Path | str] = [self._network_file, home, spool_folder(home)]
        paths.append(self._writable.path if self._writable else "")
        yield pipe.GREETING
        yield from (os.fsencode(path) for path in paths)
        yield from (self._read_only, secrets.token_bytes(32))
        yield from (self._options.spool_bytes, self._options.gather_bytes, *pipe.schema_items(self._schema))
        yield from value_items(self.home.path / "models")

    def run(self, source: BinaryIO) -> None:
        """Returns once the game has left."""
        for work in (lambda: self._listen(source), self._keep_answering):
            threading.Thread(target=_or_exit, args=[work], daemon=True).start()
        from peerloom.node.sidecar.process import serve

        while not (self._state.locked == os.fsencode(self.home.path) and self._prepare_home()):
            if self._gone or self._state.leave_within_ms or not psutil.pid_exists(self._state.pid):
                return
            if (asked := self._state.erasures) > self._done.erasures and erasures_accepted(self._game_home.path):
                self._say(SidecarMessage(erasures=asked))
            self._hear(_INTERVAL_S)
        self._heard = None
        serve(self.home, self._hear, self._say)

    def _prepare_home(self) -> bool:
        """False while the disk has no room for the home's network file, or refuses it."""
        if not self._has_network_file:
            try:
                self.home.create()
                copy_network_file(self.home, self._shipped)
                self._has_network_file = True
            except OSError as error:
                if error.errno not in (*DISK_FULL, *READ_ONLY):
                    raise
        return self._has_network_file

    def _listen(self, source: BinaryIO) -> None:
        while not self._gone:
            state = read_state(source)
            with self._changed:
                self._state, self._gone = state or self._state, state is None
                self._changed.notify_all()
            self._work_due.set()

    def _hear(self, timeout_s: float | None = None) -> GameMessage | None:
        with self._changed:
            self._changed.wait_for(lambda: self._gone or self._state != self._heard, timeout_s)
            if self._gone and self._state == self._heard:
                return None
            self._heard = self._state
            return self._heard.as_game_message(self._schema.version, os.getpid())

    def _say(self, done: SidecarMessage) -> None:
        self._done = msgspec.structs.replace(done)
        self._work_due.set()  # There may be a new version.
        self._report()

    def _keep_answering(self) -> None:
        while True:
            self._work_due.clear()
            state = self._state
            if state.question and state.questions > self._answer[0]:
                self._answer = (state.questions, *self._reply(state.question, state.player, state.details))
            self._files.refresh(state.models)
            self._report()
            self._work_due.wait(_INTERVAL_S)

    def _reply(self, question: str, player: str | None, details: bytes | None) -> tuple[int, str | bytes]:
        home = self._game_home.path
        if details is not None:
            try:
                return answer_memory(home, question, player, details)
            except (PeerloomError, OSError) as error:
                return pipe.SYSTEM_ERROR if isinstance(error, OSError) else pipe.BAD_VALUE, str(error)
        try:
            if question == "code":
                return pipe.OK, erasure_code(home, player)
            if lost := secrets_lost(home):
                return pipe.SYSTEM_ERROR, lost
            return pipe.OK if player is None or knows_player(home, player) else pipe.NOT_FOUND, ""
        except (PeerloomError, OSError) as error:
            return pipe.SYSTEM_ERROR, str(error)

    def _model_problems(self) -> Iterator[str]:
        yield self._files.problem
        for name, offer in self._files.offers.items():
            yield offer.problem
            if offer.assignment is None and name not in self._declared:
                yield f"network.json declares no model {name!r}; {suggest(name, self._declared)}"

    def _report(self) -> None:
        with self._reporting:
            done, offers, device = self._done, self._files.offers, self.home.read_status().get("device", {})
            problem = next(filter(None, (device.get("problem"), *self._model_problems())), "")
            items: list[Item] = [pipe.REPORT, done.flushes, done.withheld, done.erasures]
            items += [bool(device.get("erasing")), problem, *self._answer, len(offers)]
            for name, (request, assignment, version, _) in offers.items():
                items += [name, request, version, os.fsencode(self._files.path(version)) if version else b""]
                items += [assignment.version, assignment.unit] if assignment else ["", ""]
            items += value_items(self.home.path / "models")
            if (message := pack_message(items)) != self._reported:
                self._reported = message
                _send(self._output, message)


def _or_exit(work: Callable[[], None]) -> None:
    """A sidecar with a dead thread would look alive. One that exits is restarted."""
    try:
        work()
    except Exception:
        log.exception("the sidecar stops")
        os._exit(1)


def main() -> NoReturn:
    if os.name == "posix":
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # The game's own files and sockets must close when it closes them.

    def talk(source: BinaryIO, output: int) -> None:
        try:
            if (state := read_state(source)) is None:
                return
            sidecar = NativeSidecar(state, output)
        except (PeerloomError, OSError) as error:
            problem = f"cannot use {error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
            return _send(output, pipe.MARK + pack_message([pipe.REFUSAL, problem]))
        greeting = pack_message(sidecar.greeting())
        with open_log(sidecar.home.path / LOG_NAME) as file:  # Until now, the game has seen what is printed.
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        _send(output, pipe.MARK + greeting)
        sidecar.run(source)

    run_on_pipe(talk)

"""Keeps a sidecar running beside the game.

Two threads do all that can block. One starts the sidecar and listens to it. The other speaks to it, and runs the
game's background tasks. Both sleep nearly all the time, so they rarely take the GIL from the game.
"""

import contextlib
import io
import logging
import os
import queue
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.netflow.base.processes import detached, python_command
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.node.spool.options import DeviceOptions
from peerloom.node.spool.pipe import LOG_NAME, GameMessage, SidecarMessage, line, open_log

log = logging.getLogger(__name__)

FROZEN_NAME = "peerloom-micro"
_MAINTAIN_INTERVAL_S = 1.0
_HEALTHY_AFTER_S = 10.0

# A child forked while the sidecar is being started would hold the sidecar's ends of the pipes open.
_spawning = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release)


def sidecar_command(home: Path, executable: Path | str | None) -> list[str]:
    """`executable` is a PyInstaller build of the micro daemon, for a game that has no Python to start."""
    if executable is None and not getattr(sys, "frozen", False):
        return python_command("peerloom.node.sidecar.process:main", str(home))
    path = Path(
        executable or Path(sys.executable).with_name(FROZEN_NAME + Path(sys.executable).suffix * (os.name == "nt"))
    )
    if not path.is_file():
        raise UsageError(f"there is no sidecar at {path}: ship {FROZEN_NAME} with the game, and pass it as `sidecar`")
    return [str(path.absolute()), "sidecar", str(home)]


class Supervisor:
    def __init__(
        self,
        command: Sequence[str],
        home: Path,
        options: DeviceOptions,
        *,
        maintain: Callable[[], dict[str, Any]],
        on_models: Callable[[], None],
    ) -> None:
        """`maintain` runs each second and after a `nudge`, and returns the game's status."""
        self.restarts = 0
        self.unmatched: tuple[str, ...] = ()  # As the sidecar last said it.
        self._command, self._log_file, self._maintain, self._on_models = command, home / LOG_NAME, maintain, on_models
        self._wanted, self._done = GameMessage(options, os.getpid()), SidecarMessage()
        self._process: subprocess.Popen[bytes] | None = None
        self._state = threading.Condition()
        self._launched = False
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._leaving, self._gone = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=target, name=f"peerloom{target.__name__}", daemon=True)
            for target in (self._speak, self._supervise)
        ]

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    def start(self) -> None:
        """Start the background tasks. The sidecar waits for `launch`."""
        for thread in self._threads:
            thread.start()

    def launch(self) -> None:
        with self._state:
            self._launched = True
            self._state.notify_all()

    def nudge(self) -> None:
        """Have `maintain` run now. Unlike `wake`, it does not ask the sidecar to seal."""
        self._nudges.put(None)

    def wake(self) -> None:
        self._ask("wakes")

    def set_ticket(self, ticket: bytes | None) -> None:
        self._wanted.ticket = ticket
        self.wake()

    def flush(self, timeout_s: float | None) -> bool:
        asked = self._ask("flushes")
        self._wait(lambda: max(self._done.flushes, self._done.withheld) >= asked, timeout_s)
        return self._done.flushes >= asked

    def erase(self, timeout_s: float | None) -> bool:
        asked = self._ask("erasures")
        self._wait(lambda: self._done.erasures >= asked, timeout_s)
        return self._done.erasures >= asked

    @property
    def erasing(self) -> bool:
        return self._done.erasures < self._wanted.erasures

    def stop(self, within_s: float) -> None:
        """Let the sidecar send for `within_s` at most. It loses nothing by being killed."""
        within_s = min(within_s, threading.TIMEOUT_MAX)
        if within_s > 0 and self._launched:
            self._wanted.leave_within_s = within_s
            self._leaving.set()
            self.nudge()
            self._threads[1].join(within_s)
        with self._state:
            self._leaving.set()
            self._gone.set()
            if self._process is not None:
                self._process.kill()
            self._state.notify_all()
        self.nudge()
        for thread in self._threads:
            thread.join()

    def _ask(self, what: str) -> int:
        with self._state:
            number: int = getattr(self._wanted, what) + 1
            setattr(self._wanted, what, number)
        self.nudge()
        return number

    def _wait(self, condition: Callable[[], bool], timeout_s: float | None) -> None:
        timeout_s = None if timeout_s is None or timeout_s > threading.TIMEOUT_MAX else timeout_s
        with self._state:
            self._state.wait_for(lambda: condition() or self._gone.is_set(), timeout_s)

    def _speak(self) -> None:
        said: tuple[object, bytes] | None = None
        due = 0.0
        while not self._gone.is_set():
            try:
                status = self._maintain()
                if time.monotonic() >= due or self._wanted.flushes > self._done.flushes or self._leaving.is_set():
                    self._wanted.status, due = status, time.monotonic() + _MAINTAIN_INTERVAL_S
            except (OSError, PeerloomError) as error:
                log.debug("background tasks are put off: %s", error)
            process, message = self._process, line(self._wanted)
            if process is not None and process.stdin is not None and (process, message) != said:
                with contextlib.suppress(OSError, ValueError):  # It died, and its successor will be told.
                    process.stdin.write(message)
                said = process, message
            with contextlib.suppress(queue.Empty):
                self._nudges.get(timeout=_MAINTAIN_INTERVAL_S)
                while True:
                    self._nudges.get_nowait()

    def _supervise(self) -> None:
        self._wait(lambda: self._launched, None)
        backoff = Backoff(0.2, 30.0)
        while not self._gone.is_set():
            started = time.monotonic()
            try:
                cause = f"it ended with code {self._run_once()}"
            except OSError as error:
                cause = str(error)
            if time.monotonic() - started > _HEALTHY_AFTER_S:
                backoff.reset()
            if self._leaving.is_set():
                return
            if backoff.failures == 2:
                log.warning("Peerloom's sidecar keeps stopping (%s); see %s", cause, self._log_file)
            if self._leaving.wait(backoff.delay_s(random.SystemRandom())):
                return
            self.restarts += 1

    def _run_once(self) -> int | None:
        environment = {
            **os.environ,
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYINSTALLER_RESET_ENVIRONMENT": "1",  # A frozen game's libraries are not the sidecar's.
        }
        with open_log(self._log_file) as errors, _spawning:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            process = subprocess.Popen(self._command, bufsize=0, env=environment, **pipes, **detached())
        with process:
            with self._state:
                self._process = process
                if self._gone.is_set():
                    process.kill()
            self.nudge()
            try:
                self._listen(process)
            finally:
                process.kill()
                self._process = None
        return process.returncode

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        models = None
        for text in io.BufferedReader(cast(io.RawIOBase, process.stdout)):
            try:
                done = msgspec.json.decode(text, type=SidecarMessage)
            except msgspec.DecodeError:
                continue  # Something printed while the sidecar's interpreter started.
            with self._state:
                for name in ("flushes", "withheld", "erasures"):  # A new sidecar counts from zero.
                    setattr(self._done, name, max(getattr(self._done, name), getattr(done, name)))
                self.unmatched = done.unmatched
                self._state.notify_all()
            if done.models != models:
                models = done.models
                self._on_models()

"""Peerloom inside a Python game. The game's process copies samples and runs models; a sidecar process does the rest."""

import atexit
import contextlib
import errno
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from peerloom.datavault.schema import Schema, schema_of
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.trust_store import read_network_file
from peerloom.node.game import Capture, DeviceOptions, Episode
from peerloom.node.game.home import HomeInUseError, copy_network_file, game_home, game_lock
from peerloom.node.game.stand_in import is_read_only, stand_in_for
from peerloom.node.game.supervisor import Supervisor, sidecar_command
from peerloom.node.models import Model, ModelLoader
from peerloom.node.models.outputs import NamedOutputs
from peerloom.node.releases.model_spec import model_names, model_streams, models_of
from peerloom.node.spool.memory import DeviceMemory
from peerloom.node.spool.players import player_id
from peerloom.node.spool.records import secrets_lost
from peerloom.node.spool.writer import DISK_FULL, READ_ONLY

if TYPE_CHECKING:
    from peerloom.node.models.generators.generator import Generator

log = logging.getLogger(__name__)

_DEFAULTS = DeviceOptions()
_BLOCKED_BECAUSE = {
    "read_only": "it is read-only",
    "home_in_use": "another instance of the game is using it",
    "disk_full": "the disk is full",
}


class MicroNode:
    """Any thread may use it. Only `flush`, `forget` and `close` wait."""

    def __init__(
        self,
        network: Path | str,
        home: Path | str | None = None,
        consent: bool = False,
        *,
        build: str = "",
        ticket: str | bytes | None = None,
        spool_bytes: int = _DEFAULTS.spool_bytes,
        outbox_bytes: int = _DEFAULTS.outbox_bytes,
        seal_after_s: float = _DEFAULTS.seal_after_s,
        sidecar: Path | str | None = None,
    ) -> None:
        """`network` is the `network.json` that ships with the game, and `home` a folder of the player's."""
        options = DeviceOptions(spool_bytes, outbox_bytes, seal_after_s)
        self._shipped = read_network_file(Path(network))
        self._home = game_home(home, self._shipped.network)
        self._generators: dict[str, Generator] = {}
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._closed = self._locked = self._claimed = False
        self._named: set[str] = set()
        not_policies = {name for name, spec in models_of(self._shipped).items() if not spec.task_entry.is_policy}
        self._game_lock = contextlib.ExitStack()
        try:
            read_only = is_read_only(self._home)
            # Where the sidecar runs and the models are.
            self._sidecar_home = (read_only and stand_in_for(self._home, self._shipped.network)) or self._home
            command = sidecar_command(self._sidecar_home.path, sidecar)
            obstacle = self._claim_home(wait=True)
            blocked = "read_only" if read_only else obstacle
            self._loader = ModelLoader(self._sidecar_home.path / "models", build, not_policies=not_policies)
            self._loader.streams = model_streams(self._shipped)
            self.policy_calls = self._loader.policy_calls  # Tells the Gymnasium wrapper that a bot is playing.
            self._capture = Capture(
                self.home,
                self.schema,
                consent=consent or False,
                build=build,
                loader=self._loader,
                options=options,
                blocked=blocked,
            )
        except OSError as error:
            self._game_lock.close()
            raise UsageError(f"cannot use {self._home.path} as a home: {error.strerror}") from error
        except BaseException:
            self._game_lock.close()
            raise
        if blocked:
            log.warning("nothing is recorded in %s while %s", self.home, _BLOCKED_BECAUSE[blocked])
        self._flushed = self._capture.position
        self._supervisor = Supervisor(
            command, self._sidecar_home.path, options, maintain=self._maintain, on_models=self._loader.refresh
        )
        self._capture.on_turn, self._capture.on_backlog = self._supervisor.nudge, self._supervisor.wake
        self.set_ticket(ticket)
        if not obstacle:
            self._supervisor.launch()
        self._supervisor.start()
        atexit.register(self.close)

    @property
    def home(self) -> Path:
        return self._home.path

    @property
    def schema(self) -> Schema:
        """The schema in the shipped `network.json`, which the game's code was written for."""
        return schema_of(self._shipped)

    @property
    def consent(self) -> bool:
        """Without consent nothing is recorded, and nothing recorded earlier is sent."""
        return self._capture.consent

    @consent.setter
    def consent(self, given: bool) -> None:
        self._check_open()
        self._capture.consent = given
        self._supervisor.wake()

    def set_ticket(self, ticket: str | bytes | None) -> None:
        """Upload under this ticket from the studio's login, from now on."""
        self._supervisor.set_ticket(ticket.encode() if isinstance(ticket, str) else ticket)

    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode:
        """Start a run of play. A server names the `player`, so that they can be forgotten; the name stays here."""
        self._check_open()
        episode = self._capture.episode(stream, player, bot)
        self._loader.episodes.begin(episode, stream, None if player is None else str(player))
        return episode

    def model(
        self, name: str, fallback: Callable[..., Any] | None = None, *, outputs: NamedOutputs | None = None
    ) -> Model:
        """The newest verified version. `fallback` takes the same arguments, and answers while there is none.

        With `outputs`, names or shapes by name, only a version that gives them is used.
        """
        model = self._loader.model(name, fallback, outputs)
        if model.version is None and name not in self._named:
            self._named.add(name)
            if name not in (declared := model_names(self._shipped)):
                log.warning("network.json declares no model %r; %s", name, suggest(name, declared))
        return model

    def generator(self, name: str) -> "Generator":
        """The newest verified version of a model whose task is `levels`."""
        from peerloom.node.models.generators.generator import Generator

        return self._generators.get(name) or self._generators.setdefault(name, Generator(self._loader.model(name)))

    def value(self, name: str, default: Any = None) -> Any:
        """What the studio has set under this name, or what this device's arm of an experiment gets. It never waits.

        `default` answers while there is nothing, or only a value of another type. Episodes count for an experiment
        once the game has read its value.
        """
        return self._loader.values.get(name, default)

    def flush(self, timeout: float | None = 30.0) -> bool:
        """True once all that was recorded, in open episodes too, is acknowledged. Sending goes on after a timeout."""
        self._check_open()
        if self._capture.blocked:
            return False
        deadline = None if timeout is None else time.monotonic() + timeout

        async def send() -> bool:
            written = self._capture.position
            if flushed := self._supervisor.flush(None if deadline is None else max(0.0, deadline - time.monotonic())):
                self._flushed = written
            return flushed

        try:
            self._capture.flush(send).send(None)  # `send` blocks and never awaits, so this needs no event loop.
        except StopIteration as done:
            return bool(done.value)
        raise AssertionError("the flush awaited something")

    def forget(self, timeout: float | None = 30.0, *, player: str | None = None) -> bool:
        """Erase all that this device, or one named player on it, has contributed, and the device's memory of them.

        True once the network has accepted it. After a timeout the request stands, through restarts too. A name that
        has never played here gives False, and a logged warning.
        """
        self._check_open()
        if not isinstance(timeout, Real | None):  # `forget("ada")` must not erase everyone.
            raise UsageError(f"timeout must be a number of seconds; name a player as forget(player={timeout!r})")
        try:
            if self._sidecar_home is not self._home:  # A stand-in for a read-only home holds the memory.
                DeviceMemory(self._sidecar_home.path).erase(None if player is None else player_id(player))
            accepted, found = (self._forget_from_outside if self._capture.blocked else self._forget)(timeout, player)
        except OSError as error:
            log.warning("the request to be forgotten could not be stored, and must be made again: %s", error)
            return False
        if lost := secrets_lost(self.home):
            log.warning("%s", lost)
        elif not found:
            log.warning("forget found no player of that name; letter case counts")
        return accepted and found and not lost

    def erasure_code(self, player: str | None = None) -> str | None:
        """A code to show the player, with which the studio can erase their play after this home is gone.

        None, with a logged warning, if the home cannot give one now.
        """
        from peerloom.node.spool.erasure_key import erasure_code

        self._check_open()
        try:
            return erasure_code(self.home, player)
        except OSError as error:
            log.warning("there is no erasure code: %s", error)
            return None

    def status(self) -> dict[str, Any]:
        """The sidecar's last report, with this process's own figures up to date."""
        return {**self._sidecar_home.read_status(), **self._own_status()}

    def close(self, timeout: float = 5.0) -> None:
        """Give what was recorded up to `timeout` seconds to go out. The rest is sent the next time the game runs."""
        if os.getpid() != self._pid or not self._closing.acquire(blocking=False):
            return
        self._closed = True
        atexit.unregister(self.close)
        with self._game_lock:
            self._capture.close()
            unsent = self._capture.consent and self._capture.position != self._flushed
            self._supervisor.stop(timeout if unsent or self._supervisor.erasing else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the node is closed")
        if os.getpid() != self._pid:
            raise UsageError("this node belongs to the parent process; open one with a home of its own after the fork")

    def _forget(self, timeout_s: float | None, player: str | None) -> tuple[bool, bool]:
        """Whether the network has accepted the erasure, and whether the player is known."""
        request = self._capture.ask_erasure(player)
        accepted = self._supervisor.erase(timeout_s)
        return accepted, player is None or request not in self._supervisor.unmatched or DeviceMemory(self.home).knows(
            player
        )

    def _forget_from_outside(self, timeout_s: float | None, player: str | None) -> tuple[bool, bool]:
        """For an instance that does not have the home. The owner's sidecar erases, or ours once we take over."""
        from peerloom.node.spool.outside import knows_player, request_erasure

        if self._capture.blocked == "read_only":
            raise OSError(errno.EROFS, "the home is read-only")
        timeout_s = math.inf if timeout_s is None else timeout_s
        accepted = request_erasure(self.home, player, timeout_s, lambda _: False if self._closed else None)
        return accepted, player is None or knows_player(self.home, player)  # Last, since the network may know more.

    def _claim_home(self, *, wait: bool = False) -> str:
        """Lock the sidecar's home and give it the network file. Returns why the lock failed, or "".

        The game starts either way. `_maintain` tries again.
        """
        home = self._sidecar_home
        try:
            if not self._locked:
                home.create()
                if is_read_only(home):
                    return "read_only"
                self._game_lock.enter_context(game_lock(home, wait=wait))
                self._locked = True
            copy_network_file(home, self._shipped)
            self._claimed = True
        except HomeInUseError:
            return "home_in_use"
        except OSError as error:
            if error.errno not in (*DISK_FULL, *READ_ONLY):
                raise
            if not self._locked:
                return "disk_full" if error.errno in DISK_FULL else "read_only"
        return ""

    def _maintain(self) -> dict[str, Any]:
        if not self._closed:
            if not self._claimed and self._claim_home():
                self._loader.refresh()  # Another instance's sidecar may have stored a new version.
            elif self._supervisor.pid is None:
                if self._capture.blocked and self._sidecar_home is self._home:
                    self._capture.unblock()
                self._supervisor.launch()
            self._capture.maintain()
        return self._own_status()

    def _own_status(self) -> dict[str, Any]:
        sidecar = {"pid": self._supervisor.pid, "restarts": self._supervisor.restarts}
        return {"capture": self._capture.status(), "models": self._loader.status(), "sidecar": sidecar}

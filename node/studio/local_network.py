"""A whole network as real processes on loopback, for development. Its homes are ordinary ones."""

import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

import psutil

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.processes import detached
from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite
from peerloom.netflow.links.sockets.address import Address, parse_address
from peerloom.netflow.trust_store import TrustStore, read_network_file
from peerloom.node.http.dashboard.access import dashboard_link
from peerloom.node.studio import Studio, create_network
from peerloom.node.studio.authority import LOCAL_MARKER

_PORTS = range(20_000, 32_000)  # Below the ranges from which systems give ports to outgoing connections.
_START_TIMEOUT_S = 180.0
_STOP_TIMEOUT_S = 20.0


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _free_address(studio: Studio) -> str:
    taken = {parse_address(address).port for edge in studio.trust_store.current.edges for address in edge.addresses}
    ports = random.SystemRandom().sample(_PORTS, 200)
    return str(Address.of("127.0.0.1", next(port for port in ports if port not in taken and _is_free(port))))


def _prepare_edge(studio: Studio, home: Home) -> None:
    name = home.path.name
    member = studio.member(name)
    if member is not None and home.identity_file.exists():
        if not all(_is_free(parse_address(address).port) for address in member.addresses):
            studio.move(name, [_free_address(studio)])
        return
    if member is not None:
        studio.revoke(name)  # Its home is gone, and its key with it.
    accept_invite(home.path, studio.invite(name, "edge", [_free_address(studio)]))


def _has_reported(home: Home, process: subprocess.Popen[bytes]) -> bool:
    """In a Windows venv, `process` is only a launcher, and the daemon is its child."""
    if (pid := home.read_status().get("pid")) is None:
        return False
    try:
        return process.pid in (pid, psutil.Process(pid).ppid())
    except psutil.Error:  # The report is from an earlier run.
        return False


class LocalNetwork:
    """Entering it starts the daemons and waits for them. Leaving it stops them, and so does this process's death."""

    def __init__(self, project: Path, folder: Path, edges: int | None = None, *, trainer: bool = True) -> None:
        """`edges` defaults to the number that the folder already has, or three."""
        self.network_file = folder / "network.json"
        self.studio = Home(folder / "studio")
        self._project, self._folder, self._trainer = project, folder, trainer
        count = edges or len(list(folder.glob("edge-*/network.json"))) or 3
        self.edges = [Home(folder / f"edge-{number + 1}") for number in range(count)]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._prepare()
        try:
            self.start(*self.edges, *([self.studio] if self._trainer else []))
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def dashboard_link(self) -> str:
        return dashboard_link(self.studio if self._trainer else self.edges[0])

    def start(self, *homes: Home) -> None:
        """Start these homes' daemons, and wait until each has reported."""
        for home in homes:
            command = [sys.executable, "-P", "-m", "peerloom.node.cli", "run", "--with-parent", f"--home={home.path}"]
            with self.log_file(home).open("ab") as log:
                self.processes[home.path.name] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, **detached()
                )
        deadline = time.monotonic() + _START_TIMEOUT_S
        for home in homes:
            process = self.processes[home.path.name]
            while not _has_reported(home, process):
                if process.poll() is not None or time.monotonic() > deadline:
                    last = self.log_file(home).read_text(errors="replace").strip().rpartition("\n")[2]
                    raise UsageError(f"{home.path.name} did not start. {last}\nIts log is {self.log_file(home)}")
                time.sleep(0.02)

    def stop(self, *homes: Home) -> None:
        """Stop these homes' daemons, or all."""
        names = [home.path.name for home in homes] or list(self.processes)
        processes = [self.processes.pop(name) for name in names]
        for process in processes:
            if sys.platform != "win32":  # There it would kill. The end of its input, below, also stops a daemon.
                process.terminate()
        for process in processes:
            try:
                process.communicate(timeout=_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    @staticmethod
    def log_file(home: Home) -> Path:
        return home.path / "daemon.log"

    def _prepare(self) -> None:
        for home in (self.studio, *self.edges):
            if home.network_file.exists() and home.running():
                raise UsageError(f"{home.path} is in use: is another `peerloom up` running in {self._folder}?")
        if self.network_file.exists() and not self.studio.network_file.exists():
            raise UsageError(f"{self._folder} has a network.json but no studio; choose another folder")
        fresh = not self.studio.network_file.exists()
        with create_network(self._project, self.studio.path) if fresh else Studio(self.studio.path) as studio:
            (studio.home / LOCAL_MARKER).touch()
            for home in self.edges:
                if home.network_file.exists():  # The studio's home may have been restored.
                    studio.trust_store.offer(read_network_file(home.network_file).bundle)
            studio.update(self._project)
            for home in self.edges:
                _prepare_edge(studio, home)
            for home in self.edges:
                TrustStore(home.network_file, studio.seams.disk, studio.trust_store.current)
            studio.copy_for_local_games()

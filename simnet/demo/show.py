"""Runs the demo's processes, and gathers what they report."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.peer import Peer
from peerloom.node.cli.common import with_studio
from peerloom.node.studio import Studio
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.simnet.demo.arena import ALLY, practise
from peerloom.simnet.demo.dungeon import MODEL, PROJECT_FILE
from peerloom.trainer.publishing import deliver
from peerloom.trainer.registry import Registry

CLIENTS = 4
# Each part of the demo ends early once two versions in a row are this good, and there are enough to look at.
_GOOD_WIN_RATES = {MODEL: 0.5, ALLY: 0.87}
_ENOUGH_RELEASES = 3
_ALLY_TABLE = """task = "reinforcement"
stream = "play"
inputs = ["view", "key", "door", "has_key", "last_move"]
target = "move"
reward = "reward"
start_from = "bot"
actors = "arena:practise"
"""
_SETTLING_S = 60.0


class DemoError(PeerloomError):
    """The demo could not finish."""


@dataclass
class Scene:
    """The state of the demo at one moment."""

    seconds: float = 0.0
    phase: str = "starting three edges and a trainer"
    dashboard: str = ""
    clients: list[dict[str, Any]] = field(default_factory=list)  # Each one's last report.
    edges: list[dict[str, Any]] = field(default_factory=list)  # Each one's status.
    releases: list[dict[str, Any]] = field(default_factory=list)  # The bot's log and then the ally's, oldest first.

    @property
    def samples(self) -> int:
        return sum(client.get("samples", 0) for client in self.clients)

    @property
    def players_score(self) -> float:
        """The share of their own games that the scripted players have won."""
        games, wins = (sum(client.get(key, 0) for client in self.clients) for key in ("games", "wins"))
        return float(wins / max(games, 1))

    @property
    def scores(self) -> dict[str, float]:
        """The win rate of each version that has reached the first client, oldest first."""
        return dict(self.clients[0].get("scores", {})) if self.clients else {}

    @property
    def latest(self) -> str | None:
        return self.releases[-1]["stable"] if self.releases else None

    @property
    def clients_on_latest(self) -> int:
        return sum(self.latest is not None and client.get("version") == self.latest for client in self.clients)


class _Client:
    def __init__(self, network_file: Path, number: int) -> None:
        self.home = network_file.parent / f"game-{number}"
        command = [sys.executable, "-P", "-m", "peerloom.simnet.demo.client", network_file, self.home, number]
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self.report: dict[str, Any] = {}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def end_play(self) -> None:
        print(file=self.process.stdin, flush=True)

    def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self._reader.join()
        self.process.wait()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.report = json.loads(line)


def run_demo(folder: Path, seconds: float, watch: Callable[[Scene], None]) -> Scene:
    """Play for at most `seconds`, then stop the trainer and let every client reach its last version."""
    started, scene = time.monotonic(), Scene()
    watch(scene)
    with contextlib.ExitStack() as stack:
        project = folder / PROJECT_FILE.name
        folder.mkdir(parents=True, exist_ok=True)
        project.write_text(f"{PROJECT_FILE.read_text()}\n[models.{ALLY}]\n")
        (folder / "arena.py").write_text(f"from {practise.__module__} import practise\n")
        network = stack.enter_context(LocalNetwork(project, folder))
        scene.dashboard = network.dashboard_link
        studio = stack.enter_context(Studio(network.studio.path))
        registry = stack.enter_context(contextlib.closing(Registry(studio)))
        clients = [
            stack.enter_context(contextlib.closing(_Client(network.network_file, number + 1)))
            for number in range(CLIENTS)
        ]

        def follow(phase: str, done: Callable[[], bool], until_s: float) -> None:
            scene.phase = phase
            while True:
                running = network.processes | {client.home.name: client.process for client in clients}
                for name, process in running.items():
                    if process.poll() is not None:
                        raise DemoError(f"{name} stopped with status {process.returncode}; see {folder / name}")
                scene.seconds = time.monotonic() - started
                scene.clients = [client.report for client in clients]
                scene.edges = [edge.read_status() for edge in network.edges]
                logs = ((model, registry.log(model)[::-1]) for model in (MODEL, ALLY) if model in registry.models())
                scene.releases = [entry | {"model": model} for model, entries in logs for entry in entries]
                watch(scene)
                if done() or scene.seconds > until_s:
                    return
                time.sleep(0.25)

        def is_good(model: str) -> bool:
            own = [release["stable"] for release in scene.releases if release["model"] == model]
            scores = [scene.scores[version] for version in own if version in scene.scores]
            return len(scores) >= _ENOUGH_RELEASES and min(scores[-2:]) >= _GOOD_WIN_RATES[model]

        async def add_ally(studio: Studio, peer: Peer) -> None:
            """As `peerloom network update` does."""
            await studio.learn_charter(peer)
            project.write_text(project.read_text() + _ALLY_TABLE)
            studio.update(project)
            await studio.learn_charter(peer)

        def settled() -> bool:
            flushed = all(client.get("flushed") for client in scene.clients)
            return flushed and scene.clients_on_latest == CLIENTS and scene.latest in scene.scores

        follow("four players play, and the bot learns to copy them", lambda: is_good(MODEL), seconds * 0.6)
        with_studio(network.studio.path, add_ally)
        follow("the ally starts as the bot, and improves by playing", lambda: is_good(ALLY), seconds)
        for client in clients:
            client.end_play()
        network.stop(network.studio)
        with_studio(network.studio.path, deliver)  # The trainer may have signed a release, and not yet sent it.
        if not scene.scores:
            raise DemoError(f"no model arrived within {seconds:.0f} s; see {network.log_file(network.studio)}")
        follow("play is over, and the last version spreads", settled, scene.seconds + _SETTLING_S)
    scene.seconds = time.monotonic() - started
    return scene

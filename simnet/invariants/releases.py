"""What nodes run."""

from collections.abc import Iterator

from peerloom.netflow.errors import MalformedError
from peerloom.node.models import Assignment, VersionStore
from peerloom.simnet.invariants.base import Invariant
from peerloom.simnet.world.game import SimGame
from peerloom.simnet.world.network import Network


class OnlySigned(Invariant):
    """Each version that a game is given is in the studio's log and hashes to its name, and no release goes back.

    It looks at every change as it happens. It does not judge which cohort a game is in.
    """

    name = "only_signed"

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self._found: list[str] = []
        net.on_game.append(lambda game: setattr(game, "on_assigned", self._assigned))

    def always(self) -> list[str]:
        return self._found

    def _assigned(self, game: SimGame, model: str, before: Assignment | None) -> None:
        now = game.assignments[model]
        if not self.net.studio.has_signed(model, now.version):
            self._found.append(f"{game.name} runs version {now.version[:12]} of {model}, which the studio never signed")
        if before and now.release < before.release:
            self._found.append(f"{game.name} went back from release {before.release} of {model} to {now.release}")
        try:
            VersionStore(game.home / "models").get(now.version)
        except MalformedError:
            self._found.append(f"{game.name} holds weights for {model} that do not hash to {now.version[:12]}")


class Converged(Invariant):
    """Every edge and game has the studio's newest charter and releases."""

    name = "converged"

    def eventually(self) -> Iterator[str]:
        studio = self.net.studio
        for host in (*self.net.edges, *self.net.games):
            if host.peer.trust.trust.order != studio.peer.trust.trust.order:
                yield f"{host.name} has an old charter"
        for model, entry in studio.newest().items():
            for edge in self.net.edges:
                board = edge.node.board.status()
                if board["models"].get(model, {}).get("release") != entry["release"] or board["payloads_missing"]:
                    yield f"{edge.name} lacks release {entry['release']} of {model}"
            for game in self.net.games if entry["live"] else ():
                runs = game.assignments.get(model)
                if runs is None or runs.release != entry["release"] or runs.version not in entry["live"]:
                    yield f"{game.name} does not run release {entry['release']} of {model}"

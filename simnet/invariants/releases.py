"""What nodes run."""

import itertools
from collections.abc import Iterator

from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models import Assignment, VersionStore
from peerloom.simnet.invariants.base import Invariant
from peerloom.simnet.world.game import SimGame
from peerloom.simnet.world.network import Network
from peerloom.simnet.world.workload import MADE_UP_MODEL


class OnlySigned(Invariant):
    """Each version that a game is given is in the studio's log and hashes to its name, and no release goes back.

    It looks at every change as it happens. It does not judge which cohort a game is in. Nobody rolls the scenario's
    made-up model back, so for that one a newer release must not have an older stable version either.
    """

    name = "only_signed"

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self._found: list[str] = []
        self._stable: dict[int, str] = {}  # The made-up model's stable version in each release that an edge has held.
        net.on_game.append(lambda game: setattr(game, "on_assigned", self._assigned))

    def always(self) -> Iterator[str]:
        yield from self._found
        for edge in (edge for edge in self.net.edges if edge.up):
            if held := edge.node.relay.status()["models"].get(MADE_UP_MODEL):
                self._stable[held["release"]] = held["stable"][:12]
        published = [event["version"] for event in self.net.site.trace.events if event["event"] == "publish"]
        for (_, before), (number, after) in itertools.pairwise(sorted(self._stable.items())):
            if published.index(after) < published.index(before):
                yield f"release {number} of {MADE_UP_MODEL} put an older version live again"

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
        if studio.superseded:
            yield "the trainer is superseded"
        for host in (*self.net.edges, *self.net.games):
            if host.peer.trust_store.current.order != studio.peer.trust_store.current.order:
                yield f"{host.name} has an old charter"
        for model, entry in studio.newest().items():
            for edge in self.net.edges:
                board = edge.node.relay.status()
                if board["models"].get(model, {}).get("release") != entry["release"] or board["payloads_missing"]:
                    yield f"{edge.name} lacks release {entry['release']} of {model}"
            for game in self.net.games if entry["live"] else ():
                runs = game.assignments.get(model)
                if runs is None or runs.release != entry["release"] or runs.version not in entry["live"]:
                    yield f"{game.name} does not run release {entry['release']} of {model}"

"""A real edge process, and many micro nodes' peers in this process to load it with."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.environments import ROOT


class OneEdge:
    def __init__(self, network: LocalNetwork) -> None:
        self.network_file = network.network_file
        self.home = network.edges[0]
        self.process = psutil.Process(network.processes[self.home.path.name].pid)
        self._trust_store = TrustStore(network.network_file, Disk())
        self.key = self._trust_store.current.edges[0].key

    def new_peer(self) -> Peer:
        return Peer(self._trust_store, Seams())

    def peer_status(self) -> dict:
        return self.home.read_status()["peer"]


@contextlib.contextmanager
def one_edge() -> Iterator[OneEdge]:
    project = ROOT / "simnet" / "demo" / "dungeon" / "peerloom.toml"
    with tempfile.TemporaryDirectory() as folder, LocalNetwork(project, Path(folder), 1, trainer=False) as network:
        yield OneEdge(network)

"""A simulated edge."""

import contextlib
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.store import packs
from peerloom.netflow.home import Home
from peerloom.netflow.invite import identity
from peerloom.node.edge.role import Edge
from peerloom.simnet.transport import Machine
from peerloom.simnet.world.host import Host


class SimEdge(Host):
    node: Edge  # That of the latest start.

    @property
    def key(self) -> bytes:
        return identity(Home(self.home)).public

    def shards(self) -> dict[bytes, bytes]:
        """The intact shards on its disk, by CID. The packs are read, so nothing is taken on the index's word."""
        return {found.blob.cid: found.blob.data for _, found in self._stored_shards()}

    def wipe(self) -> None:
        """Lose everything but the invite. The edge must be down."""
        for folder in ("vault", "releases"):
            shutil.rmtree(self.home / folder, ignore_errors=True)
        self.note("wiped")

    def rot(self, count: int = 1) -> None:
        """Flip one bit in each of some shards on its disk."""
        stored = self._stored_shards()
        for path, found in self.rng.sample(stored, min(count, len(stored))):
            with path.open("r+b") as file:
                place = file.seek(found.offset + self.rng.randrange(packs.HEADER_BYTES + len(found.blob.data)))
                byte = file.read(1)[0]
                file.seek(place)
                file.write(bytes([byte ^ 1 << self.rng.randrange(8)]))
            self.note("rot", shard=found.blob.cid[4:10].hex())

    @contextlib.asynccontextmanager
    async def cloned(self, machine: Machine) -> AsyncIterator["SimEdge"]:
        clone = SimEdge(self.site, machine)
        await self.copy_home(clone.home)
        async with clone.running():
            yield clone

    def _stored_shards(self) -> list[tuple[Path, packs.Found]]:
        files = sorted((self.home / "vault").rglob("*.pack"))
        return [(path, found) for path in files for found in packs.scan(path) if found.blob.kind == BlobKind.SHARD]

    def _open(self, resources: contextlib.ExitStack) -> None:
        self.node = resources.enter_context(contextlib.closing(Edge(self.home, self.seams)))
        self.peer = self.node.peer

    async def _launch(self, nursery: trio.Nursery) -> None:
        await nursery.start(self.node.run)

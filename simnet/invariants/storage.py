"""What is on the edges' disks."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import zstandard

from peerloom.datavault.batch import Batch
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.policy import policy_of
from peerloom.datavault.shard import open_shard
from peerloom.datavault.store import packs
from peerloom.netflow.base.errors import MalformedError
from peerloom.simnet.invariants.base import Invariant
from peerloom.simnet.world.ledger import build_of
from peerloom.simnet.world.network import Network

_DISTINCT_BYTES_MIN = 12  # A sample with fewer could turn up by chance.
_SAMPLES_SOUGHT = 64


def opened_on_edges(net: Network) -> dict[bytes, Batch]:
    """Every shard that some edge holds and that the studio's keys open, by CID."""
    return _opened(net, {cid: data for edge in net.edges for cid, data in edge.shards().items()})


def opened_in(net: Network, folder: Path) -> dict[bytes, Batch]:
    """As `opened_on_edges`, for the packs under a folder, such as the studio's mirror or its archive."""
    blobs = (found.blob for path in sorted(folder.rglob("*.pack")) for found in packs.scan(path))
    return _opened(net, {blob.cid: blob.data for blob in blobs if blob.kind == BlobKind.SHARD})


def _opened(net: Network, shards: dict[bytes, bytes]) -> dict[bytes, Batch]:
    studio, opened = net.studio.node, {}
    for cid, data in shards.items():
        with contextlib.suppress(MalformedError):
            opened[cid] = open_shard(data, studio.trust_store.current.network, studio.keys.data)
    return opened


class EnoughCopies(Invariant):
    """Each genuine shard is intact on as many edges as the policy asks. Surplus copies are not a fault."""

    name = "copies"

    def eventually(self) -> Iterator[str]:
        target = min(policy_of(self.net.studio.peer.trust_store.current).copies, len(self.net.edges))
        copies = Counter(cid for edge in self.net.edges for cid in edge.shards())
        if short := [cid for cid in opened_on_edges(self.net) if copies[cid] < target]:
            yield f"{len(short)} shards have fewer than {target} copies, such as {short[0][4:10].hex()}"


def _unpacked(content: bytes) -> Iterator[bytes]:
    """The bytes, and whatever zstd frames lie in them, since compression alone would hide a sample from a search."""
    yield content
    for frame in re.finditer(re.escape(zstandard.FRAME_HEADER), content):
        with contextlib.suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().stream_reader(memoryview(content)[frame.start() :]).read(4096)


class NoPlaintext(Invariant):
    """No file of an edge holds the build label that every sample carries, a game's address, or a sample itself.

    Only some samples are sought.
    """

    name = "no_plaintext"

    def eventually(self) -> Iterator[str]:
        rows = (row for game in self.net.games for _, row in game.ledger.recorded)
        telling = itertools.islice((row for row in rows if len(set(row)) >= _DISTINCT_BYTES_MIN), _SAMPLES_SOUGHT)
        sought = dict.fromkeys(telling, "a sample") | {build_of("").encode(): "a sample's build label"}
        addresses = {game.machine.host.encode() for game in self.net.games}
        for edge in self.net.edges:
            for path in sorted(path for path in edge.home.rglob("*") if path.is_file()):
                for content in _unpacked(path.read_bytes()):
                    found = [what for needle, what in sought.items() if needle in content]
                    if addresses.intersection(re.findall(rb"198\.1[89]\.\d+\.\d+", content)):
                        found.append("a game's address")
                    if found:
                        yield f"{edge.name} holds {found[0]} in the clear, in {path.name}"

"""What the dataset holds, against what the games recorded."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import schema_of
from peerloom.simnet.invariants.base import Invariant
from peerloom.simnet.invariants.storage import opened_in, opened_on_edges
from peerloom.simnet.world.ledger import Sample, samples_in
from peerloom.simnet.world.network import Network


def _by_game(batches: Iterable[Batch]) -> dict[str, Counter[Sample]]:
    found: dict[str, Counter[Sample]] = defaultdict(Counter)
    for batch in batches:
        for game, sample in samples_in(batch):
            found[game][sample] += 1
    return found


def dataset(net: Network, version: str | None = None) -> Iterator[Batch]:
    studio = net.studio.node
    for stream in schema_of(studio.trust_store.current).streams:
        yield from (entry.batch for entry in studio.catalog.batches(stream, version=version))


class ExactlyOnce(Invariant):
    """The studio's dataset and the edges hold each acknowledged sample, and the dataset none more often than recorded.

    The archive stands in for the edges. Order, outcomes and text are not compared.
    Where a stream drops repeats, one of a kind is enough.
    """

    name = "exactly_once"

    def eventually(self) -> Iterator[str]:
        streams = schema_of(self.net.studio.peer.trust_store.current).streams
        stored = opened_on_edges(self.net) | opened_in(self.net, self.net.studio.archive_folder)
        in_dataset, on_edges = _by_game(dataset(self.net)), _by_game(stored.values())
        for game in self.net.games:
            ledger = game.ledger
            owed = Counter({key: 1 if streams[key[0]].drop_repeats else n for key, n in ledger.acknowledged.items()})
            for place, found in (("the dataset", in_dataset), ("the edges", on_edges)):
                if lost := (owed - found[game.name]).total():
                    yield f"{lost} acknowledged samples of {game.name} are missing from {place}"
            extra = in_dataset[game.name] - ledger.recorded
            if doubled := sum(n for sample, n in extra.items() if sample not in ledger.forgotten):
                yield f"the dataset has {doubled} more samples of {game.name} than it recorded"


class Erased(Invariant):
    """What a game asked to have forgotten is on no edge, in no version of the dataset, and nowhere at the studio.

    It reads the packs of the mirror and the archive, and asks the trainer which shards its samples came from.
    """

    name = "erased"

    def eventually(self) -> Iterator[str]:
        if not any(game.ledger.forgotten for game in self.net.games):
            return
        versions = [entry["version"] for entry in self.net.studio.node.catalog.log() if entry.get("version")]
        places = {"an edge": _by_game(opened_on_edges(self.net).values()), "the dataset": _by_game(dataset(self.net))}
        folders = {"the mirror": self.net.studio.home / "vault", "the archive": self.net.studio.archive_folder}
        places |= {name: _by_game(opened_in(self.net, folder).values()) for name, folder in folders.items()}
        places |= {f"dataset version {name}": _by_game(dataset(self.net, name)) for name in dict.fromkeys(versions)}
        for holder, shards in self.net.studio.erased_but_held().items():
            yield f"the trainer still has samples of {len(shards)} erased shards, in {holder}"
        for place, found in places.items():
            for game in self.net.games:
                if left := game.ledger.forgotten.intersection(found[game.name] - game.ledger.recorded):
                    yield f"{place} still has {len(left)} forgotten samples of {game.name}"

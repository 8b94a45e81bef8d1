"""A home whose spool a test seals and opens by hand, with no network."""

import contextlib
import random
import sqlite3
import tomllib
from collections import Counter
from types import SimpleNamespace

from peerloom.datavault.schema import RowCodec, evolve, parse_streams
from peerloom.datavault.shard import open_shard
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.wire import encode
from peerloom.node.game import Capture, DeviceOptions
from peerloom.node.sidecar.outbox import Outbox
from peerloom.node.spool.privacy import PrivacyRequests
from tests.support.networks import Keys, make_trust

PROJECT = """
name = "device"

[streams.steps.fields]
serial = { dtype = "uint32" }
pair = { dtype = "float32", shape = [2] }

[streams.steps.outcome]
won = { dtype = "bool" }

[streams.frames.fields]
frame = { dtype = "uint8", shape = [2, 64, 64] }

[streams.idle]
drop_repeats = true
fields = { serial = "uint32" }

[models.echo]
[models.served]
"""
SCHEMA = evolve(None, parse_streams(tomllib.loads(PROJECT)["streams"]))
SECTIONS = {"schema": encode(SCHEMA)}


def steps(episode, serials):
    return [episode.record(serial=serial, pair=[serial, 0.5]) for serial in serials]


def damage(home, table, start=0):
    """Zero the first page of one of the outbox's tables from `start`, also for a connection that has it open."""
    path = home / "spool" / "outbox.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        [[page]] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table])
        [[format]] = db.execute("PRAGMA user_version")
        db.execute(f"PRAGMA user_version = {format}")  # Other connections then drop their caches.
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096 + start)
        file.write(bytes(4096 - start))


def episodes_in(batches):
    """Whole episodes, in order of first appearance. It checks that each one's offsets run on without a gap."""
    episodes = {}
    for batch in batches:
        for segment, span in batch.spans():
            episode = episodes.setdefault(segment.episode, SimpleNamespace(values=[], contexts=[], end=None))
            assert (segment.offset, episode.end) == (len(episode.values), None)
            episode.values += next(iter(batch.columns.values()))[span].tolist()
            episode.contexts += [segment.context] * segment.rows
            episode.end = segment.end
            episode.final = RowCodec(batch.stream.fields).unpack_some(segment.final)
            episode.outcome = RowCodec(batch.stream.outcome).unpack_some(segment.outcome)
    return list(episodes.values())


class Rig:
    def __init__(self, home, schema=SCHEMA, **options):
        self.home, self.schema, self.options = home, schema, DeviceOptions(**options)
        self.rng = random.Random(1)
        self.keys = Keys.generate(self.rng)
        self.trust = make_trust(self.keys, sections={"schema": encode(schema)})
        self.outbox = Outbox(home, Disk(), self.rng)
        self.counts = Counter()

    def capture(self, **settings):
        return Capture(self.home, self.schema, **{"consent": True, "options": self.options} | settings)

    def restart(self):
        self.outbox.close()
        self.outbox = Outbox(self.home, Disk(), self.rng)

    def seal(self, bytes_max=2**25):
        privacy = PrivacyRequests(self.home, Disk())
        for request, erasure in privacy.erasures().items():
            self.outbox.erase(erasure, request.name)
            privacy.settle(request)
        builder = self.outbox.gather(bytes_max)
        self.counts += self.outbox.seal(builder, self.trust, 0.0)
        return builder.exhausted

    def batches(self):
        while not self.seal():
            pass
        shards = self.outbox.next_shards(10**6, 2**40).values()
        return [open_shard(shard, self.trust.network, self.keys.data) for shard in shards]

    def episodes(self):
        return episodes_in(self.batches())

    def summary(self):
        return [(episode.values, episode.end) for episode in self.episodes()]

    def spooled(self):
        return b"".join(path.read_bytes() for path in sorted((self.home / "spool").glob("*.spool")))

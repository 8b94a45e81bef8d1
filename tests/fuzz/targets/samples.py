"""Samples on their way: the HTTP API's requests, the spool, and shards, which anyone can seal."""

import contextlib
import io
import itertools
import random
import tomllib

import msgspec
import zstandard
from xxhash import xxh3_64_intdigest

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.datasets.stats import stream_stats
from peerloom.datavault.schema import RowCodec, parse_streams
from peerloom.datavault.shard import envelope, open_shard, read_header, seal_bytes
from peerloom.datavault.shard.body import decode_body, encode_body
from peerloom.datavault.tables.delimited.writing import write_csv
from peerloom.datavault.tables.jsonl import write_jsonl
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.game.stream_layout import StreamLayout
from peerloom.node.http.api import messages, recording, routes
from peerloom.node.sidecar.batch_builder import BatchBuilder
from peerloom.node.sidecar.sealing.sealer import Sealer
from peerloom.node.spool import records
from peerloom.node.spool.reader import START, SpoolReader
from peerloom.simnet.transport.hpke import seeded_sender
from tests.fuzz.target import Target, target
from tests.fuzz.targets.network import KEYS, TRUST
from tests.support.samples import content, new_studio

STREAMS = """
[streams.play]
drop_replays = 2
[streams.play.fields]
x = { dtype = "float32", min = 0, max = 1e6 }
grid = { dtype = "uint8", shape = [2, 2], classes = 4 }
on = { dtype = "bool", default = false }
say = { dtype = "text", max_bytes = 8, default = "" }
at = { dtype = "timestamp", default = 0 }
[streams.play.outcome]
score = "float32"
note = { dtype = "text", max_bytes = 4 }
"""
STREAM = parse_streams(tomllib.loads(STREAMS)["streams"])["play"]
CODEC = RowCodec(STREAM.fields)
SAMPLES = [{"x": n / 2, "grid": [[n % 4, 1], [2, 3]], "on": n > 1, "say": "é" * n, "at": 1.8e9} for n in range(4)]
ROWS = b"".join(map(CODEC.pack, SAMPLES))
OUTCOME = {"score": 1.5, "note": "won"}
ENDING = CODEC.pack_some(SAMPLES[1]), RowCodec(STREAM.outcome).pack_some(OUTCOME)
CONTEXT = Context("1.0", False, {"bot": "ab" * 32}, {"bot": "cd" * 32}, ("bot",), {"bot": bytes(16)})
SEGMENTS = [Segment(bytes(16), 0, 3, CONTEXT, "terminated", *ENDING), Segment(b"e" * 16, 5, 1)]
BATCH = Batch(STREAM, 1, CODEC.unpack(ROWS), SEGMENTS)


def _body_seed():
    """A body as its table of contents and its columns, before compression."""
    plain = zstandard.decompress(encode_body(BATCH))
    end = 4 + int.from_bytes(plain[:4], "little")
    return encode([plain[4:end], plain[end:]])


def _body(data):
    contents, columns = decode(data, tuple[bytes, bytes])
    return zstandard.compress(len(contents).to_bytes(4, "little") + contents + columns, 1)


def _plaintext(body):
    return len(body).to_bytes(4, "little") + body


def _sealed(plaintext, trust, token=bytes(32)):
    header = envelope._MARK + bytes([envelope.SHARD_FORMAT]) + erasure_tag(token)
    info = envelope._info(trust.network, header)
    return header + seal_bytes(
        plaintext, data_key=trust.root.data_key, info=info, sender=seeded_sender(random.Random(0))
    )


@target
def shard_envelope(_):
    def parse(data):
        shard = data if data.startswith(envelope._MARK) else _sealed(data, TRUST)
        return read_header(shard), open_shard(shard, TRUST.network, KEYS.data)

    plaintext = _plaintext(encode_body(BATCH)) + bytes(8)
    yield Target(parse, [plaintext, _sealed(plaintext, TRUST)], MalformedError)


@target
def shard_body(_):
    def parse(data):
        batch = decode_body(_body(data))
        assert content([decode_body(encode_body(batch))]) == content([batch])

    yield Target(parse, [_body_seed()], MalformedError)


@target
def shard_in_dataset(folder):
    """Whatever a shard holds, the studio indexes or quarantines it, exports the dataset, and erases it."""
    tokens = (number.to_bytes(32) for number in itertools.count())

    def parse(data):
        token, catalog = next(tokens), studio.catalog
        with contextlib.suppress(MalformedError):
            data = _body(data)
        studio.vault.add_shards([_sealed(_plaintext(data), studio.trust_store.current, token)])
        try:
            catalog.refresh()
            write_jsonl(io.BytesIO(), STREAM, catalog.ordered("play"))
            write_csv(io.BytesIO(), STREAM, catalog.ordered("play"), ",")
            return catalog.endings("play"), list(catalog.episodes("play")), stream_stats(catalog, "play")
        finally:
            studio.vault.add_tokens([token])

    with new_studio(folder, STREAMS) as studio:
        yield Target(parse, [_body_seed()], ())


@target
def spool(folder):
    """An input is a list of records, each with its slot, kind, payload and whether its checksum holds; then a tail."""
    rng = random.Random(0)

    def parse(data):
        written, tail = [records.MAGIC], data
        with contextlib.suppress(MalformedError):
            listed, tail = decode(data, tuple[list[tuple[int, int, bytes, bool]], bytes])
            for slot, kind, payload, sound in listed:
                label = slot % 256 << 8 | kind % 256
                written += [records.HEAD.pack(label, len(payload), sound * xxh3_64_intdigest(payload, label)), payload]
        (folder / records.segment_name(1, b"\0")).write_bytes(b"".join([*written, tail]))
        gathering = BatchBuilder({}, START, rng)
        gathering.take(SpoolReader(folder, Disk()).records(START), 2**20)
        for player, batch in gathering.batches():
            with contextlib.suppress(MalformedError):  # The outbox drops and counts what cannot be sealed.
                assert all(map(read_header, sealer.seal(batch, player, TRUST, 1.8e9)))

    begin = encode(records.Begin(bytes(16), b"", 1, encode(STREAM), encode(CONTEXT)))
    end = encode(records.End("terminated", *ENDING))
    kinds = records.BEGIN, records.ROWS, records.CONTEXT, records.BLANK, records.END, records.BEGIN, records.SESSION
    payloads = begin, ROWS, encode(Context()), b"", end, begin, b""
    seed = encode([[(1, kind, payload, True) for kind, payload in zip(kinds, payloads, strict=True)], bytes(20)])
    with contextlib.closing(Disk().database(folder / "secrets.db")) as db:
        sealer = Sealer(db, rng)
        yield Target(parse, [seed], ())


@target
def http_record(_):
    layout = StreamLayout(STREAM, 1)

    def parse(data):
        request = routes._parse(data, "json" if data.startswith(b"{") else "msgpack", messages.Record)
        assert len(recording.pack(request, layout).rows) % CODEC.size == 0

    columns = {"x": [1, 2], "grid": bytes(8), "at": ["2027-01-04", 0]}
    bodies = {"samples": SAMPLES[1:3], "final": SAMPLES[0]}, {"columns": columns}
    bodies = [{"stream": "play", "outcome": OUTCOME, "end": "terminated", **body} for body in bodies]
    yield Target(parse, [*map(encode, bodies), *map(msgspec.json.encode, bodies)], UsageError)

"""A real studio with no edges, and batches to put into it."""

import hashlib
import itertools
import random

import numpy as np
from hypothesis import strategies as st

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.schema import Field, RowCodec, Stream, schema_of
from peerloom.datavault.schema.fields import DTYPES
from peerloom.datavault.shard import seal_shard
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.cid import cid_of
from peerloom.node.studio import create_network

PLAY = """
[streams.play.fields]
x = { dtype = "float32", min = 0, max = 1e6 }
[streams.play.outcome]
score = "float32"
"""
_homes = itertools.count()


def write_streams(folder, streams):
    path = folder / "peerloom.toml"
    path.write_text(f'name = "samples"\n{streams}', encoding="utf-8")
    return path


def new_studio(folder, streams=PLAY):
    return create_network(write_streams(folder, streams), folder / f"studio-{next(_homes)}")


def episode_id(name):
    return hashlib.sha256(str(name).encode()).digest()[:16]


def play(studio, episode, values, offset=0, end=None, score=None, **segment):
    """One segment of the stream in PLAY."""
    schema = schema_of(studio.trust_store.current)
    stream = schema.streams["play"]
    codec = RowCodec(stream.fields)
    outcome = RowCodec(stream.outcome).pack_some({} if score is None else {"score": score})
    columns = codec.unpack(codec.pack_many({"x": list(values)}))
    segments = [Segment(episode_id(episode), offset, len(values), end=end, outcome=outcome, **segment)]
    return Batch(stream, schema.version, columns, segments)


def sealed(studio, batch, token=None):
    trust, rng = studio.trust_store.current, studio.seams.rng
    tag = erasure_tag(token or rng.randbytes(32))
    return seal_shard(
        batch, network=trust.network, data_key=trust.root.data_key, tag=tag, sender=studio.seams.hpke_sender
    )


def add(studio, *batches, token=None):
    """Put a shard of each batch into the vault and the catalog, and return their CIDs."""
    shards = [sealed(studio, batch, token) for batch in batches]
    studio.vault.add_shards(shards)
    studio.catalog.refresh()
    return [cid_of(shard) for shard in shards]


def xs(studio, version=None):
    return [x for batch in studio.catalog.ordered("play", version) for x in batch.columns["x"].tolist()]


@st.composite
def streams(draw, dtypes=DTYPES):
    shapes = st.lists(st.integers(1, 5), max_size=3).map(tuple)
    kinds = draw(st.lists(st.tuples(st.sampled_from(dtypes), shapes), min_size=1, max_size=4))
    return Stream(
        "play",
        tuple(
            Field(f"f{number}", dtype, shape, max_bytes=12 if dtype == "text" else None)
            for number, (dtype, shape) in enumerate(kinds)
        ),
    )


def random_batch(stream, lengths, seed):
    """Any bit patterns: noise, zeros and ones, or slow drift, so that each transform is chosen somewhere."""
    rng, rows = np.random.default_rng(seed), sum(lengths)
    columns = {}
    for field in stream.fields:
        data = rng.integers(0, [2, 256, 2][style := rng.integers(3)], (rows, field.size), np.uint8)
        data = data.cumsum(axis=0, dtype=np.uint8) if style == 2 else data
        columns[field.name] = np.frombuffer(data.tobytes(), field.storage).reshape(rows, *field.shape)
    ids = random.Random(seed)
    return Batch(stream, 1, columns, [Segment(ids.randbytes(16), 0, length, end="truncated") for length in lengths])


def content(batches):
    """What batches hold, however they are cut."""
    rows, endings = [], []
    for batch in batches:
        for segment, span in batch.spans():
            for offset, row in enumerate(range(span.start, span.stop), start=segment.offset):
                values = [column[row : row + 1].tobytes() for column in batch.columns.values()]
                rows.append((segment.episode, offset, segment.context, values))
            if segment.end:
                stop = segment.offset + segment.rows
                endings.append((segment.episode, stop, segment.end, segment.final, segment.outcome))
    return rows, endings

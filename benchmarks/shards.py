"""Bytes that a sample takes on the wire: whole shards from the Sealer, with header, HPKE and padding.

CartPole and Ms. Pac-Man are played at random and recorded by Minari in each of its layouts; its smallest counts,
even where that is lossy JPEG. We seal the same episodes, with their final observations, outcomes and a model
version, and cut them as a device does at 60 samples a second: at the size limit or after its default wait.

Hanabi is sealed as one device's backlog, beside one Parquet file with zstd (the smallest of levels 3, 12 and 19).
Small shards spend more on their fixed costs, so the last row gives each game a shard, and a Parquet file, of its own.
Every shard is opened again and compared.
"""

import gzip
import io
import itertools
import json
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row, run_script, shared_data
from benchmarks.support.minari_peer import MINARI, minari_python
from peerloom.datavault.batch import Batch, Context, Segment, concatenate
from peerloom.datavault.schema import Field, RowCodec, Stream
from peerloom.datavault.shard import open_shard
from peerloom.node.capture import DeviceOptions
from peerloom.node.sealing.players import player_id
from peerloom.node.sealing.sealer import Sealer
from peerloom.node.studio import Studio, create_network

UNIT = "bytes a sample"
_SAMPLES_PER_S = 60
_rng = random.Random(0)
_VERSIONS = {"bot": _rng.randbytes(32).hex()}
_CONTEXT = Context("1.0.0", versions=_VERSIONS, assigned=_VERSIONS, units={"bot": _rng.randbytes(16)})


def _sealed_size(studio: Studio, batches: Iterable[Batch]) -> int:
    sealer, trust, size = Sealer(studio.seams.disk.database(Path(":memory:")), _rng), studio.trust.trust, 0
    for batch in batches:
        shards = sealer.seal(batch, player_id(None), trust, 0)
        opened = concatenate([open_shard(shard, trust.network, studio.keys.data) for shard in shards])
        assert all(np.array_equal(opened.columns[name], column) for name, column in batch.columns.items())
        size += sum(map(len, shards))
    return size


def _gymnasium(studio: Studio, name: str, env_id: str, steps: int, target: float) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        sizes = run_script(minari_python(), "minari_sizes.py", env_id, steps, folder)
        play = dict(np.load(Path(folder) / "play.npz"))
    frames = play["observation"]
    fields = (
        Field("observation", frames.dtype.name, frames.shape[1:]),
        Field("action", "uint8"),
        Field("reward", "float64"),
    )
    stream = Stream("play", fields, (Field("total_reward", "float64"), Field("steps", "uint32")))
    segments, outcomes = [], RowCodec(stream.outcome)
    rewards = np.split(play["reward"], np.cumsum(play["length"])[:-1])
    for reward, final, terminated in zip(rewards, play["final"], play["terminated"], strict=True):
        outcome = outcomes.pack_some({"total_reward": reward.sum(), "steps": len(reward)})
        end = "terminated" if terminated else "truncated"
        segments.append(
            Segment(_rng.randbytes(16), 0, len(reward), _CONTEXT, end, {"observation": final.tobytes()}, outcome)
        )
    batch = Batch(stream, 1, {each.name: play[each.name].astype(each.storage, copy=False) for each in fields}, segments)
    ours = _sealed_size(studio, batch.split(round(_SAMPLES_PER_S * DeviceOptions().seal_after_s)))
    layout = min(sizes, key=sizes.get)
    return Row(f"shards: {name}", UNIT, ours / batch.rows, f"{MINARI}, {layout}", sizes[layout] / batch.rows, target)


def _parquet_size(batch: Batch, levels: Iterable[int]) -> int:
    """The smallest file that has the fields, in their own dtypes, and a number for the episode."""
    columns = {
        name: pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1]) if column.ndim > 1 else column
        for name, column in batch.columns.items()
    }
    games = np.repeat(np.arange(len(batch.segments), dtype=np.int32), [segment.rows for segment in batch.segments])
    sizes = []
    for level, dictionary in itertools.product(levels, (True, False)):
        options = {"compression": "zstd", "compression_level": level, "use_dictionary": dictionary}
        pq.write_table(pa.table(columns | {"game": games}), file := io.BytesIO(), store_schema=False, **options)
        sizes.append(file.tell())
    return min(sizes)


def _hanabi(studio: Studio, file: Path) -> list[Row]:
    stream, rows = studio.catalog.stream("moves"), [json.loads(line) for line in gzip.open(file)]  # noqa: SIM115
    codec, lengths = (
        RowCodec(stream.fields),
        [len(list(game)) for _, game in itertools.groupby(rows, lambda row: row["game"])],
    )
    segments = [Segment(_rng.randbytes(16), 0, length, _CONTEXT, "terminated") for length in lengths]
    whole = Batch(stream, 1, codec.unpack(b"".join(map(codec.pack, rows))), segments)
    games = list(itertools.islice(whole.each_segment(), 200))
    peer, results = f"Parquet with zstd, pyarrow {pa.__version__}", []
    for name, batches, levels in (("Hanabi", [whole], (3, 12, 19)), ("Hanabi, one game at a time", games, (3,))):
        count = sum(batch.rows for batch in batches)
        theirs = sum(_parquet_size(batch, levels) for batch in batches)
        results.append(Row(f"shards: {name}", UNIT, _sealed_size(studio, batches) / count, peer, theirs / count, 2))
    return results


def run() -> list[Row]:
    hanabi = shared_data("hanabi")
    with (
        tempfile.TemporaryDirectory() as folder,
        create_network(hanabi / "peerloom.toml", Path(folder) / "s") as studio,
    ):
        return [
            _gymnasium(studio, "CartPole", "CartPole-v1", 12_000, 3),
            _gymnasium(studio, "Ms. Pac-Man", "ALE/MsPacman-v5", 1_500, 20),
            *_hanabi(studio, hanabi / "train.jsonl.gz"),
        ]

"""Bytes that a sample takes on the wire: whole shards from the Sealer, with header, HPKE and padding.

CartPole, Ms. Pac-Man and ViZDoom (a 3D game, at 320×240) are played at random. We seal the episodes with their final
observations, outcomes and a model version, and cut them as a device does at 60 samples a second: at the size limit or
after its default wait. Each peer gets all the play as one file, which is not encrypted or padded. Vectors go beside
Parquet with zstd, in the smallest of its layouts and encodings. Frames go beside lossless x264 (RGB, `veryslow`) and
FFV1 (range coder, large contexts), which hold the frames alone.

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
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row, run_script, shared_data
from peerloom.datavault.batch import Batch, Context, Segment, concatenate
from peerloom.datavault.schema import Field, RowCodec, Stream
from peerloom.datavault.shard import open_shard
from peerloom.node.game import DeviceOptions
from peerloom.node.sidecar.sealing.sealer import Sealer
from peerloom.node.spool.players import player_id
from peerloom.node.studio import Studio, create_network
from tests.support.environments import peer_python

UNIT = "bytes a sample"
_SAMPLES_PER_S = 60
_PARQUET = f"Parquet with zstd, pyarrow {pa.__version__}"
_LEVELS = (3, 12, 19)
_VIDEO_PACKAGES = ["av==19.2.*", "vizdoom==1.3.*", "gymnasium==1.4.0", "ale-py==0.12.1"]
_rng = random.Random(0)
_VERSIONS = {"bot": _rng.randbytes(32).hex()}
_CONTEXT = Context("1.0.0", versions=_VERSIONS, assigned=_VERSIONS, units={"bot": _rng.randbytes(16)})


def _sealed_size(studio: Studio, batches: Iterable[Batch]) -> int:
    sealer, trust, size = Sealer(studio.seams.disk.database(Path(":memory:")), _rng), studio.trust_store.current, 0
    for batch in batches:
        shards = sealer.seal(batch, player_id(None), trust, 0)
        opened = concatenate([open_shard(shard, trust.network, studio.keys.data) for shard in shards])
        assert all(np.array_equal(opened.columns[name], column) for name, column in batch.columns.items())
        size += sum(map(len, shards))
    return size


def _played(studio: Studio, play: Mapping[str, np.ndarray]) -> tuple[Batch, float]:
    """The play as one batch, and our bytes for each of its samples."""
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
    return batch, _sealed_size(studio, batch.split(round(_SAMPLES_PER_S * DeviceOptions().seal_after_s))) / batch.rows


def _gymnasium(studio: Studio, name: str, env_id: str, steps: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        videos = run_script(peer_python(_VIDEO_PACKAGES), "random_play.py", env_id, steps, folder)
        batch, ours = _played(studio, dict(np.load(Path(folder) / "play.npz")))
    peers = videos or {_PARQUET: _parquet_size(batch, _LEVELS)}
    return [Row(f"shards: {name}", UNIT, ours, peer, size / batch.rows, 2) for peer, size in peers.items()]


def _parquet_size(batch: Batch, levels: Iterable[int]) -> int:
    """The smallest file that has the fields, in their own dtypes, and a number for the episode."""
    games = np.repeat(np.arange(len(batch.segments), dtype=np.int32), [segment.rows for segment in batch.segments])
    lists, flat = {"game": games}, {"game": games}
    for name, column in batch.columns.items():
        lists[name] = pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1]) if column.ndim > 1 else column
        flat |= {f"{name}{place}": values for place, values in enumerate(column.reshape(batch.rows, -1).T)}
    floats = [name for name, column in flat.items() if column.dtype.kind == "f"]
    layouts = [(columns, {"use_dictionary": dictionary}) for columns in (lists, flat) for dictionary in (True, False)]
    layouts.append((flat, {"use_dictionary": False, "use_byte_stream_split": floats}))
    sizes = []
    for level, (columns, encoding) in itertools.product(levels, layouts):
        options = {"compression": "zstd", "compression_level": level, "write_statistics": False, **encoding}
        pq.write_table(pa.table(columns), file := io.BytesIO(), store_schema=False, **options)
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
    results = []
    for name, batches, levels in (("Hanabi", [whole], _LEVELS), ("Hanabi, one game at a time", games, (3,))):
        count = sum(batch.rows for batch in batches)
        theirs = sum(_parquet_size(batch, levels) for batch in batches)
        results.append(Row(f"shards: {name}", UNIT, _sealed_size(studio, batches) / count, _PARQUET, theirs / count, 2))
    return results


def run() -> list[Row]:
    hanabi = shared_data("hanabi")
    with (
        tempfile.TemporaryDirectory() as folder,
        create_network(hanabi / "peerloom.toml", Path(folder) / "s") as studio,
    ):
        return [
            *_gymnasium(studio, "CartPole", "CartPole-v1", 12_000),
            *_gymnasium(studio, "Ms. Pac-Man", "ale_py:ALE/MsPacman-v5", 1_500),
            *_gymnasium(studio, "ViZDoom", "vizdoom.gymnasium_wrapper:VizdoomDefendCenter-v1", 600),
            *_hanabi(studio, hanabi / "train.jsonl.gz"),
        ]

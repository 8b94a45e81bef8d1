"""Made-up play and made-up models, for any schema."""

from typing import Any

import numpy as np
import trio

from peerloom.datavault.schema import Field, Stream, schema_of
from peerloom.netflow.base.protobuf import nested
from peerloom.node.models import Version
from peerloom.node.models.checks import with_probes
from peerloom.node.models.version import Port, Signature
from peerloom.simnet.scenario import Scenario
from peerloom.simnet.world.game import SimGame

MADE_UP_MODEL = "made-up"
_WIDTH = 32
_CODED_BYTES_PER_WEIGHT = 3.4  # Of a float32 that was drawn anew, in a lossless diff. Measured.
_UNCHANGED_PARTS = 3  # So that a diff is well below a snapshot.


def _value(field: Field, rng: np.random.Generator) -> Any:
    if field.max_items:
        return [_value(field.item, rng) for _ in range(rng.integers(min(field.max_items, 64) + 1))]
    if field.is_text:
        return np.full(field.shape, rng.bytes(8).hex()[: field.storage.itemsize]).tolist()
    if field.dtype == "timestamp":
        return rng.integers(0, 2**31, field.shape)
    if field.storage.kind == "b":
        return rng.random(field.shape) < 0.5
    if field.storage.kind == "f":
        low = max(field.min, -6e4) if field.min is not None else min(field.max or 0, 0) - 1
        high = min(field.max, low + 6e4) if field.max is not None else low + 2
        return (low + (high - low) * rng.uniform(0.01, 0.99, field.shape)).astype(field.storage)
    limits = np.iinfo(field.storage)
    least, greatest = (0, field.classes - 1) if field.classes else (limits.min, limits.max)
    least = least if field.min is None else max(least, int(np.ceil(field.min)))
    greatest = greatest if field.max is None else min(greatest, int(np.floor(field.max)))
    return rng.integers(least, greatest, field.shape, field.storage, endpoint=True)


def play_episode(game: SimGame, stream: Stream, samples: int) -> None:
    """Record random values that fit the stream."""
    rng = np.random.default_rng(game.rng.getrandbits(64))
    with game.episode(stream.name) as episode:
        for _ in range(samples):
            episode.record(**{field.name: _value(field, rng) for field in stream.fields})
        episode.outcome(**{field.name: _value(field, rng) for field in stream.outcome})


async def keep_playing(game: SimGame, scenario: Scenario) -> None:
    while scenario.episode_every_s:
        await trio.sleep(game.rng.expovariate(1 / scenario.episode_every_s))
        if game.up and (streams := list(schema_of(game.peer.trust_store.current).streams.values())):
            play_episode(game, game.rng.choice(streams), scenario.episode_samples)
            if game.rng.random() < 0.3:  # The rest wait to be sealed by age.
                game.start_soon(game.flush)


def _graph() -> bytes:
    """y = x @ w. Field numbers are those of onnx.proto."""

    def field(number: int, *parts: bytes) -> bytes:
        return b"".join(nested(number, list(parts)))

    floats = field(2, field(1, b"\x08\x01"))
    node = field(1, field(1, b"x"), field(1, b"w"), field(2, b"y"), field(4, b"MatMul"))
    graph = field(7, node, field(2, b"made-up"), field(11, field(1, b"x"), floats), field(12, field(1, b"y"), floats))
    return b"\x08\x09" + graph + field(8, b"\x10\x12")


def made_up_version(seed: int, diff_bytes: int = 2000) -> Version:
    """A linear model from `x` to `y`. Any two with one `diff_bytes` differ by a diff of about that size."""
    changed = max(1, round(diff_bytes / _CODED_BYTES_PER_WEIGHT / _WIDTH))
    weights = np.random.default_rng(0).normal(size=(changed * (1 + _UNCHANGED_PARTS), _WIDTH)).astype(np.float32)
    weights[:changed] = np.random.default_rng([1, seed]).normal(size=(changed, _WIDTH))
    signature = Signature((Port("x", "float32", (len(weights),)),), (Port("y", "float32", (_WIDTH,)),))
    return with_probes(Version(_graph(), {"w": weights}, signature))[0]

"""Steam through the network, beside implicit's ALS; and a made-up catalog of 50,000 items, offline."""

import gzip
import itertools
import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, run_script, shared_data
from benchmarks.support.trained_network import trained_network
from peerloom.node.models import Session
from peerloom.trainer.diffs import make_diff
from tests.support.environments import peer_python
from tests.support.live_ops import ITEMS, genre_players, top_ten_share
from tests.support.training import OfflineStudio, Played, columns_of


def steam_players(part: str) -> list[Played]:
    with gzip.open(shared_data("steam") / f"{part}.jsonl.gz", "rt") as lines:
        players = itertools.groupby(map(json.loads, lines), lambda row: row.pop("player"))
        return [(columns_of(list(rows)), {}) for _, rows in players]


def call_ms(call: Callable[[list[int]], object], players: Sequence[Played]) -> tuple[float, float]:
    """The median and the 99th percentile, in this thread's CPU time."""
    times = []
    for columns, _ in players:
        history, start = columns["item"][:-1].tolist(), time.thread_time()
        call(history)
        times.append(1000 * (time.thread_time() - start))
    return float(np.median(times)), float(np.quantile(times, 0.99))


def steam() -> list[Row]:
    train, test = steam_players("train"), steam_players("test")
    with trained_network(ITEMS.format(classes=", classes = 1053")) as (_, learn):
        model = learn(train)
        ours = 100 * np.mean([each["item"][-1] in model(item=each["item"][:-1])["items"][:10] for each, _ in test])
        median_ms, slow_ms = call_ms(lambda history: model(item=history), test)
    with tempfile.TemporaryDirectory() as folder:
        lists = [[columns["item"].tolist() for columns, _ in players] for players in (train, test)]
        (path := Path(folder) / "players.json").write_text(json.dumps([*lists, 1053]))
        peer = run_script(peer_python(["implicit"]), "implicit_als.py", path)
    print(f"a call: median {median_ms:.3f} ms, 99th percentile {slow_ms:.3f} ms; implicit: {peer}")
    name, als = "recommendation: Steam, the last item among the first ten", f"implicit {peer['version']} ALS"
    peers = [
        ("EASE, as stated", 0.44, 1),
        (als, peer["default"]["share"], 2),
        (f"{als}, tuned", peer["tuned"]["share"], 1),
    ]
    return [
        *(Row(name, "%", ours, label, 100 * share, target, higher_is_better=True) for label, share, target in peers),
        Row("recommendation: Steam, a call", "ms", median_ms, "the limit", 1, 1),
    ]


def large_catalog(items: int = 50_000) -> list[Row]:
    """Twice as many players as items, and then a twentieth more."""
    players, others = genre_players(2 * items, items, 100), genre_players(items // 10, items, 100, seed=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        OfflineStudio(Path(folder), ITEMS.format(classes=f", classes = {items}")) as room,
    ):
        room.add(players, shard_rows=16384)
        learner, start = room.learner(), time.process_time()
        first = room.finish(learner).version
        train_s = time.process_time() - start
        room.add(others, shard_rows=16384)
        tracemalloc.start()
        second = room.finish(learner).version
        peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    session, test = Session(second), genre_players(1000, items, 100, seed=2)
    median_ms, slow_ms = call_ms(lambda history: session.run_batch({"item": [history]}), test)
    snapshot, diff = (len(make_diff(base, second).payload) for base in (None, first))
    print(
        f"{items:,} items, {learner.loader.samples:,} samples: training {train_s:.1f} s and {peak_mb:.0f} MB; "
        f"model {second.size_bytes:,} bytes, snapshot {snapshot:,}, diff {diff:,}; "
        f"a call {median_ms:.3f} ms (99th percentile {slow_ms:.3f}); top ten {top_ten_share(second, test):.1%}"
    )
    return [Row(f"recommendation: {items:,} items, a call", "ms", median_ms, "the limit", 1, 1)]


def run() -> list[Row]:
    return large_catalog() + steam()

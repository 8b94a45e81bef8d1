import dataclasses
import itertools
import math
import random

import numpy as np
import pytest

from peerloom.datavault.batch import Batch, Context, Segment, concatenate
from peerloom.datavault.datasets import intake
from peerloom.datavault.datasets.stats import stream_stats
from peerloom.datavault.schema import Field, Stream
from peerloom.node import Dataset
from peerloom.node.studio import Studio
from tests.support.samples import PLAY, add, episode_id, new_studio, play, sealed, write_streams, xs


def dropped(studio):
    return studio.catalog.status()["dropped_samples"]


def test_a_resent_episode_is_dropped_and_an_equal_one_is_kept(studio):
    first = play(studio, "a", [1, 2], end="terminated", score=3)
    add(studio, first, first, play(studio, "b", [1, 2], end="terminated"), concatenate([play(studio, "c", [5])] * 2))
    assert xs(studio) == [1, 2, 1, 2, 5]
    assert dropped(studio) == {"duplicate": 3}
    assert [ending.outcome for ending in studio.catalog.endings("play")] == [{"score": 3}, {}]
    assert studio.catalog.status()["streams"]["play"]["episodes"] == 3


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_pieces_in_any_order_give_each_sample_once_and_in_order(studio, seed):
    rng, pieces = random.Random(seed), []
    for episode in range(4):
        cuts = sorted({0, 30, *rng.sample(range(30), 4)})
        spans = [*itertools.pairwise(cuts), (30, 30), *(sorted(rng.sample(range(31), 2)) for _ in range(3))]
        for start, stop in spans:
            values = range(100 * episode + start, 100 * episode + stop)
            pieces.append(play(studio, episode, values, start, "terminated" if start == 30 else None))
    rng.shuffle(pieces)
    add(studio, *(concatenate(pieces[start : start + 3]) for start in range(0, len(pieces), 3)))
    episodes = {episode.id: episode for episode in studio.catalog.episodes("play")}
    for number in range(4):
        episode = episodes[episode_id(number)]
        assert episode.columns["x"].tolist() == list(range(100 * number, 100 * number + 30))
        assert (episode.offsets.tolist(), episode.end) == (list(range(30)), "terminated")
    assert len(studio.catalog.endings("play")) == 4


def test_unfit_samples_are_quarantined_one_by_one(studio):
    add(studio, play(studio, "a", [1, math.nan, 2, -1, 3, math.inf], end="terminated", score=math.nan))
    (episode,) = studio.catalog.episodes("play")
    assert (episode.columns["x"].tolist(), episode.offsets.tolist()) == ([1, 2, 3], [0, 2, 4])
    assert (episode.end, episode.outcome) == ("terminated", {})
    assert dropped(studio) == {"non_finite": 2, "out_of_range": 1, "unfit_ending": 1}


def test_what_only_a_changed_client_can_send_is_quarantined(tmp_path):
    fields = '[streams.play.fields]\nmove = { dtype = "int8", classes = 3 }\n'
    fields += 'say = { dtype = "text", max_bytes = 2 }\nup = "bool"'
    with new_studio(tmp_path, fields) as studio:
        columns = {
            "move": np.array([0, 3, -1, 1, 1, 1], np.int8),
            "say": np.array([b"a", b"", b"", b"\xff", b"\0a", b""], "S2"),
            "up": np.array([1, 0, 0, 0, 0, 7], np.uint8).view(bool),
        }
        add(studio, Batch(studio.catalog.stream("play"), 1, columns, [Segment(episode_id(0), 0, 6)]))
        assert dropped(studio) == {"out_of_range": 3, "invalid_text": 2}
        assert [episode.columns["say"].tolist() for episode in studio.catalog.episodes("play")] == [["a"]]


def test_shards_that_do_not_open_or_break_the_schema_are_quarantined(studio, monkeypatch):
    monkeypatch.setattr(intake, "GAPS_MAX", 2)
    good = play(studio, "a", [1])
    studio.vault.add_shards([sealed(studio, good)[:-1] + b"?" * 2])
    wrong_type = Batch(Stream("play", (Field("x", "int32"),)), 1, {"x": np.ones(1, np.int32)}, good.segments)
    unknown = dataclasses.replace(good, stream=Stream("other", good.stream.fields))
    add(studio, wrong_type, unknown, play(studio, "b", [1, -1] * 3), good)
    assert xs(studio) == [1]
    assert studio.catalog.status()["quarantined_shards"] == {"does_not_open": 1, "breaks_schema": 2, "mostly_unfit": 1}
    assert "changed from int32 to float32" in studio.catalog.quarantined()[1][2]


def test_a_small_shard_cannot_ask_for_much_memory_by_declaring_short_text(tmp_path):
    with new_studio(tmp_path, '[streams.play.fields]\nsay = { dtype = "text", max_bytes = 65536 }') as studio:
        stream, rows = Stream("play", (Field("say", "text", max_bytes=1),)), 2**20
        add(studio, Batch(stream, 1, {"say": np.zeros(rows, "S1")}, [Segment(episode_id(0), 0, rows)]))
        assert "max_bytes and max_items, it takes" in studio.catalog.quarantined()[0][2]


def test_old_shards_read_under_a_new_schema(tmp_path):
    old = '[streams.play.fields]\nx = "float32"\nsay = { dtype = "text", max_bytes = 2, default = "hi" }\n'
    with new_studio(tmp_path, old) as studio:
        early, late = (play(studio, name, [1], end="truncated", final={"say": b"yo"}) for name in "ab")
        add(studio, early)
        wider = old.replace("= 2", "= 5") + 'mode = { dtype = "int8", shape = [2], default = [3, 4] }'
        studio.update(write_streams(tmp_path, wider))
        add(studio, late, play(studio, "c", [2]))
        batches = [entry.batch for entry in studio.catalog.batches("play")]
        assert [batch.schema_version for batch in batches] == [1, 1, 2]
        assert concatenate(batches).columns["mode"].tolist() == [[3, 4]] * 3
        assert [episode.final.get("say") for episode in studio.catalog.episodes("play")] == ["yo", "yo", None]
        assert stream_stats(studio.catalog, "play")["fields"]["mode"]["mean"] == 3.5


@pytest.mark.parametrize("change", ["schema", "key"])
def test_a_shard_from_ahead_of_this_process_is_taken_once_it_catches_up(studio, tmp_path, change):
    with Studio(studio.home) as other:
        wider = write_streams(tmp_path, PLAY.replace("min = 0", "min = -5"))
        other.update(wider) if change == "schema" else other.rotate_key(["data"])
        studio.vault.add_shards([sealed(other, play(other, "a", [-1 if change == "schema" else 1]))])
    studio.catalog.refresh()
    assert len(studio.catalog.quarantined()) == 1
    studio.trust_store.reload()
    studio.catalog.refresh()
    assert (len(xs(studio)), studio.catalog.quarantined()) == (1, [])


def test_a_stream_can_drop_episodes_that_copy_another_however_they_are_cut(tmp_path):
    with new_studio(tmp_path, "[streams.play]\ndrop_replays = 4\n" + PLAY) as studio:
        add(studio, play(studio, "original", [1, 2, 3, 4, 5]), play(studio, "honest", [1, 2, 3, 9]))
        add(studio, play(studio, "short", [1, 2, 3]), play(studio, "copy", [1, 2, 3, 4, 5], end="terminated"))
        add(studio, play(studio, "cut", [1]), play(studio, "cut", [2, 3, 4], 1), play(studio, "cut", [5], 4))
        assert xs(studio) == [1, 2, 3, 4, 5, 1, 2, 3, 9, 1, 2, 3, 1]
        assert dropped(studio) == {"replayed": 9}


def test_the_python_reader_and_the_summary(studio):
    bot = Context(build="1.0", bot=True)
    add(studio, play(studio, "a", [1, 2, 3], end="terminated", score=8), play(studio, "empty", [], end="abandoned"))
    studio.catalog.commit("")
    add(studio, play(studio, "b", [4, 5], context=bot))
    with Dataset(studio.home) as now, Dataset(studio.home, "v1") as before:
        assert [batch["x"].tolist() for batch in now.batches("play", size=2)] == [[1, 2], [3, 4], [5]]
        assert [(len(episode), episode.end) for episode in before.episodes("play")] == [
            (3, "terminated"),
            (0, "abandoned"),
        ]
    stats = stream_stats(studio.catalog, "play")
    assert stats["fields"]["x"] == {"type": "float32", "min": 1, "max": 5, "mean": 3, "std": pytest.approx(2**0.5)}
    assert (stats["samples"], stats["episodes"], stats["bot_samples"], stats["builds"]) == (5, 3, 2, {"": 3, "1.0": 2})
    assert (stats["ends"], stats["outcome"]["score"]["mean"]) == ({"terminated": 1, "abandoned": 1, "open": 1}, 8)

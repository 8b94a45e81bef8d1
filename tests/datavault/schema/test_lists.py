"""List fields: their declaration and values, and their way through the spool, a shard and the catalog."""

import tomllib

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.datasets.stats import stream_stats
from peerloom.datavault.schema import Field, FieldError, RowCodec, Stream, evolve, parse_streams, readable
from peerloom.datavault.shard.body import decode_body, encode_body
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.node import Dataset
from peerloom.node.game.stream_layout import StreamLayout
from peerloom.node.http.api.messages import Record
from peerloom.node.http.api.recording import pack
from peerloom.node.spool.trimming import RowTrimmer
from tests.node.rig import Rig
from tests.support.samples import add, episode_id, new_studio

UNITS = Field("units", "float32", (2,), max_items=3)


def streams_of(fields, rest=""):
    return parse_streams(tomllib.loads(f"[play.fields]\n{fields}\n{rest}"))


def lists_in(batch, name):
    return [each.tolist() for each in readable(batch.stream.field(name), batch.columns[name])]


def batch_of(stream, samples, episode=1, **ending):
    codec = RowCodec(stream.fields)
    columns = codec.unpack(b"".join(map(codec.pack, samples)))
    return Batch(stream, 1, columns, [Segment(episode_id(episode), 0, len(samples), end="terminated", **ending)])


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("max_items = 0", "1 or more"),
        ("max_items = 4_000_000", "a sample may take"),
        ("max_items = 2, default = 0", r"such as \[\]"),
        ("max_items = 2, default = [1, 2, 3]", "has 3 items"),
        ("max_items = 2, max = 1, default = [2]", "within the field's range"),
    ],
)
def test_an_impossible_list_is_refused(keys, problem):
    with pytest.raises(UsageError, match=problem):
        streams_of(f'x = {{ dtype = "uint8", {keys} }}')


@pytest.mark.parametrize(("after", "problem"), [("max_items = 1", "smaller max_items"), ("shape = []", "changed from")])
def test_a_list_cannot_shrink_or_stop_being_one(after, problem):
    old = evolve(None, streams_of('x = { dtype = "uint8", max_items = 2 }'))
    with pytest.raises(UsageError, match=problem):
        evolve(old, streams_of(f'x = {{ dtype = "uint8", {after} }}'))


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (np.zeros((4, 2), np.float32), "has 4 items, and max_items is 3"),
        (np.zeros((2, 3), np.float32), r"list of items of shape \[2\], not have shape \[2, 3\]"),
        ([1, 2], "list of items"),
        ([[1, 2], [3]], "uneven"),
        ([[1, "a"]], "takes numbers"),
        (None, "blank"),
        (1.0, "single value"),
    ],
)
def test_a_value_that_is_no_such_list_is_refused(value, problem):
    with pytest.raises(FieldError, match=problem):
        RowCodec([UNITS]).pack({"units": value})
    with pytest.raises(FieldError, match=f"of row 1 .*{problem}"):
        RowCodec([UNITS]).pack_many({"units": [[], value]})


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=3), st.lists(st.text("aé", max_size=2), max_size=2))))
def test_lists_come_back_from_the_spool_and_from_a_shard(rows):
    stream = Stream("play", (UNITS, Field("x", "uint8"), Field("tags", "text", max_bytes=4, max_items=2)))
    columns = {"units": [[[n, -n] for n in row] for row, _ in rows], "x": [7] * len(rows), "tags": [t for _, t in rows]}
    codec, trimmer = RowCodec(stream.fields), RowTrimmer(stream.fields)
    packed = codec.pack_many(columns)
    assert packed == b"".join(codec.pack({name: columns[name][row] for name in columns}) for row in range(len(rows)))
    spooled = trimmer.trim(packed)
    assert len(spooled) == sum(9 + 8 * len(row) + 4 * len(tags) for row, tags in rows)
    segments = [Segment(bytes(16), 0, len(rows))]
    opened = decode_body(encode_body(Batch(stream, 1, codec.unpack(trimmer.pad(spooled)), segments)))
    assert [lists_in(opened, "units"), lists_in(opened, "tags")] == [columns["units"], columns["tags"]]
    if rows:
        with pytest.raises(MalformedError):
            trimmer.pad(spooled[:-1])


def test_a_shard_with_a_list_that_is_too_long_is_malformed():
    stream = Stream("play", (UNITS,))
    body = zstandard.decompress(encode_body(batch_of(stream, [{"units": []}])))
    assert body.endswith(bytes(4))
    with pytest.raises(MalformedError, match="more than 3 items"):
        decode_body(zstandard.compress(body[:-4] + (4).to_bytes(4, "little") + bytes(32)))
    for final in ((4).to_bytes(4, "little") + bytes(32), bytes(5)):
        with pytest.raises(MalformedError, match="not a list of up to 3"):
            decode_body(encode_body(batch_of(stream, [], final={"units": final})))


def test_unused_room_costs_nothing_in_the_spool_or_in_a_shard(tmp_path):
    rng = np.random.default_rng(0)
    samples = [rng.random((rng.integers(5), 6), np.float32) for _ in range(500)]
    sizes = []
    for most in (4, 1000):
        streams = streams_of(f'units = {{ dtype = "float32", shape = [6], max_items = {most} }}')
        rig = Rig(tmp_path / str(most), evolve(None, streams))
        with rig.capture().episode("play") as episode:
            for units in samples:
                episode.record(units=units)
        spooled = len(rig.spooled().rstrip(b"\0"))
        [batch] = rig.batches()
        assert lists_in(batch, "units") == [units.tolist() for units in samples]
        sizes.append((spooled, len(encode_body(batch))))
    assert np.allclose(*sizes, atol=8, rtol=0)
    assert sizes[1][1] < sum(units.nbytes for units in samples)


def test_over_http_a_list_is_nested_or_flat_or_bytes():
    layout = StreamLayout(Stream("play", (UNITS,)), 1)
    forms = [[], [[1, 2]], [1, 2], np.float32([1, 2]).tobytes(), "AACAPwAAAEA="]
    expected = layout.codec.pack_many({"units": [[], *[[[1, 2]]] * 4]})
    assert pack(Record("play", samples=[{"units": each} for each in forms]), layout).rows == expected
    assert pack(Record("play", columns={"units": forms}), layout).rows == expected


def test_lists_are_anonymized_and_their_repeats_dropped(tmp_path):
    lists = 'who = { dtype = "identifier", max_items = 3 }\nat = { dtype = "timestamp", max_items = 2 }'
    schema = evolve(None, streams_of(lists, f"[play.outcome]\n{lists}\n[play]\ndrop_repeats = true"))
    rig = Rig(tmp_path, schema)
    with rig.capture().episode("play") as episode:
        episode.record_batch(who=[["ada", "bo"], ["ada", "bo"], ["ada"], []], at=[[7201], [], [], [3600, 3601]])
        episode.outcome(who=["bo"], at=[3700])
    [batch] = rig.batches()
    (ada, bo), *rest = lists_in(batch, "who")
    assert (rest, lists_in(batch, "at")) == ([[ada], []], [[7200], [], [3600, 3600]])
    codec = RowCodec(batch.stream.outcome)
    assert codec.pack_some({"who": ["bo"]})["who"] != batch.segments[0].outcome["who"]
    outcome = codec.unpack_some(batch.segments[0].outcome)
    assert [readable(field, outcome[field.name]).tolist() for field in batch.stream.outcome] == [[bo], [3600]]


def test_the_dataset_reads_older_shorter_lists_and_judges_only_the_items_present(tmp_path):
    fields = 'hp = {{ dtype = "int8", min = 1, max_items = {0} }}\n'
    fields += 'tags = {{ dtype = "text", max_bytes = {0}, max_items = {0} }}'
    old = streams_of(fields.format(2), "[play.outcome]\n" + fields.format(2))["play"]
    added = 'bag = { dtype = "uint8", max_items = 2, default = [9] }'
    today = f"[streams.play.fields]\n{fields.format(4)}\n{added}\n[streams.play.outcome]\n{fields.format(4)}"
    samples = [{"hp": [3], "tags": ["a", "bc"]}, {"hp": [1, 0], "tags": []}, {"hp": [], "tags": []}]
    outcome = RowCodec(old.outcome).pack_some({"hp": [5, 0], "tags": ["ab", "c"]})
    with new_studio(tmp_path, today) as studio:
        add(studio, batch_of(old, samples, outcome=outcome))
        stats = stream_stats(studio.catalog, "play")["fields"]["hp"]
        assert (stats["min"], stats["length_mean"], stats["length_max"]) == (3, 0.5, 1)
        assert studio.catalog.endings("play")[0].outcome["tags"].tolist() == ["ab", "c"]
    with Dataset(studio.home, offline=True) as dataset:
        [episode], [columns] = dataset.episodes("play"), dataset.batches("play")
    for found in (episode.columns, columns):
        lists = {name: [each.tolist() for each in column] for name, column in found.items()}
        assert lists == {"hp": [[3], []], "tags": [["a", "bc"], []], "bag": [[9], [9]]}
    assert {name: value.tolist() for name, value in episode.outcome.items()} == {"tags": ["ab", "c"]}

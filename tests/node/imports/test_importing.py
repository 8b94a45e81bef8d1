import contextlib
import gzip
import json
import re
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.datavault.shard import open_shard
from peerloom.datavault.tables import Dialect, RowError
from peerloom.datavault.tables.delimited.reading import read_csv
from peerloom.datavault.tables.jsonl import read_jsonl
from peerloom.datavault.tables.rows import CONTEXT_KEYS, ENDING_KEYS
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports import Roles, batching, forget, import_file
from peerloom.node.studio import Studio
from tests.support.samples import new_studio, xs

STREAMS = """
[streams.play.fields]
x = { dtype = "float32", min = 0, max = 1e6 }
pos = { dtype = "int16", shape = [2], default = 0 }
say = { dtype = "text", default = "" }
[streams.play.outcome]
won = "bool"
"""


@pytest.fixture
def studio(tmp_path):
    with new_studio(tmp_path, STREAMS) as studio:
        yield studio


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    with new_studio(tmp_path_factory.mktemp("untouched"), STREAMS) as studio:
        yield studio


def load(studio, name, data, **options):
    path = studio.home.parent / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return import_file(studio, path, "play", **options)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def episodes(studio):
    return [(episode.columns["x"].tolist(), episode.end) for episode in studio.catalog.episodes("play")]


@pytest.mark.parametrize(
    "text",
    [
        'x,pos,say\n1.5,"[1,-2]",é\n2000,"[3,4]",\n',
        "\ufeffMoves, March\r\n\r\nSay; X ;POS\r\né;1,5;[1, -2]\r\n;;\r\nSay; X ;POS\r\n;2.000,00;(3 4)\r\n",
        "sep=\t\nx\tpos_0\tpos_1\tsay\t\n1.5\t1\t−2\té\t\n2e3\t3.0\t+4\t\t",
        'x, pos[1], pos[2], say\r1.5, 1, -2, "é"\r"2,000", 3, 4, ""\r',
    ],
)
def test_a_csv_as_people_save_it_gives_the_same_samples(studio, text):
    load(studio, "a.CSV", text)
    (episode,) = studio.catalog.episodes("play")
    expected = {"x": [1.5, 2000], "pos": [[1, -2], [3, 4]], "say": ["é", ""]}
    assert {name: column.tolist() for name, column in episode.columns.items()} == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"x": 1}\n\n{"x": "two"}\n', "line 3: field 'x' cannot hold 'two'"),
        ("a.jsonl", '{"x": 1}\n{"x": 1, "pos": [1, 70000]}', "line 2: field 'pos' cannot hold 70000"),
        ("a.jsonl", '{"x": 1}\n{"pos": [1, 2]}', "line 2: field 'x' is missing"),
        ("a.jsonl", '{"x": 1}\n{"x": NaN}', "line 2: field 'x' holds nan, which is not finite"),
        ("a.jsonl", '{"x": 1e999}', "line 1: field 'x'"),
        (
            "a.jsonl",
            lines({"x": 1, "game": 1}, {"x": -2, "game": 2}, {"x": -1, "game": 1}),
            "line 2: field 'x' holds -2",
        ),
        ("a.jsonl", '{"x": 1}\n{"x": 1', "line 2: it is not valid JSON"),
        ("a.jsonl", '[{"x": 1}]', "line 1: it starts a JSON array"),
        ("a.jsonl", '{"x": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"x": 1, "done": "maybe"}', "line 1: field 'done' ends episodes"),
        ("a.jsonl", '{"x": 1, "game": 1}\n{"x": 1}', "line 2: field 'game' names the episode, and is blank"),
        ("a.jsonl", '{"x": 1}\n{"x": 1, "game": 1}', "line 1: field 'game' names the episode, and is blank"),
        ("a.jsonl", '{"x": 1, "won": 2}', "line 1: field 'won' cannot hold 2"),
        ("a.jsonl.gz", gzip.compress(b'{"x": 1}\n' * 9)[:-9], "damaged or cut short"),
        ("a.csv", 'x,say\n1,"a\nb"\n,c\n', "line 4: field 'x' is blank"),
        ("a.csv", "x,say\n1,a,b\n", "line 2: it has 3 cells, and the header has 2"),
        ("a.csv", 'x,say\n1,"a\n2,b\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "x;say\n1,500;a\n", "line 2: field 'x' holds '1,500', which may be thousands or a fraction"),
        ("a.csv", "x,pos_0,pos_1\n1,1.000,2\n", "may be thousands"),
        ("a.csv", "x,x\n1,2\n", "'x' names two columns"),
        ("a.csv", "1,2\n3,4\n", "no header line names a field"),
        ("a.csv", "x,say\n1,a\n1,é\n".encode("cp1252"), "line 3: it is not UTF-8 text"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a-v0", "", "not a Minari dataset"),
        ("a.xlsx", "", "does not tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_named_and_nothing_is_imported(untouched, name, data, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(untouched, name, data)
    assert untouched.vault.events() == []


def test_nothing_is_imported_even_when_shards_were_already_sealed(untouched, monkeypatch):
    monkeypatch.setattr(batching, "_HELD_BYTES_MAX", 1)
    with pytest.raises(UsageError, match="line 3"):
        load(untouched, "a.jsonl", lines({"x": 1}, {"x": 2}, {}))
    with pytest.raises(UsageError, match=r"no column 'nme'.*did you mean 'name'"):
        load(untouched, "a.jsonl", lines({"x": 1, "name": "a"}), roles=Roles(player="nme"))
    assert untouched.vault.events() == []


def test_numbers_written_as_text_and_dates_in_any_clear_spelling(tmp_path):
    with new_studio(tmp_path, '[streams.play.fields]\nx = "float32"\nat = "timestamp"') as studio:
        dates = ["2024-03-31", "20240331", "31.03.2024 00:30", "3/31/2024 12:30 AM", "31 Mar 2024", "1711843200"]
        load(studio, "a.csv", "x,at\n" + "".join(f"1,{date}\n" for date in dates))
        load(studio, "a.jsonl", lines(*({"x": "1.0", "at": date} for date in dates)))
        assert [set(episode.columns["at"]) for episode in studio.catalog.episodes("play")] == [{1711843200}] * 2
        for date, why in [("01/02/2024", "the day or the month may come first"), ("45382.5", "count of days")]:
            with pytest.raises(UsageError, match=why):
                load(studio, "b.csv", f"x,at\n1,{date}\n")


def test_options_settle_what_a_file_cannot_say(studio):
    load(studio, "a.csv", "x;say\n1,500;é\n".encode("utf-16"), dialect=Dialect("utf-16", ","))
    load(studio, "a.jsonl", lines({"x": -1}, {"x": 2}), quarantine_unfit=True)
    assert (xs(studio), studio.catalog.status()["dropped_samples"]) == ([1.5, 2], {"out_of_range": 1})


@pytest.mark.parametrize("held_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("columns", "roles", "expected"),
    [
        ({}, Roles(), [([0, 1, 2, 3], "truncated")]),
        ({"Game ID": "abab"}, Roles(), [([0, 2], "truncated"), ([1, 3], "truncated")]),
        ({"game": "abab"}, Roles(episode=""), [([0, 1, 2, 3], "truncated")]),
        ({"done": [0, 1, 0, 0]}, Roles(), [([0, 1], "terminated"), ([2, 3], "abandoned")]),
        ({"done": [0, 1, 0, 1], "truncated": [0, 1, 0, 0]}, Roles(), [([0, 1], "truncated"), ([2, 3], "terminated")]),
        ({"n": "aaab", "over": [1, 0, 1, 1]}, Roles("n", "over"), [(x, "terminated") for x in ([0], [1, 2], [3])]),
        ({"game": "aaaa", "user": "abab"}, Roles(), [([0, 2], "truncated"), ([1, 3], "truncated")]),
    ],
)
def test_columns_tell_episodes(studio, monkeypatch, columns, roles, expected, held_bytes):
    monkeypatch.setattr(batching, "_HELD_BYTES_MAX", held_bytes)
    rows = [{"x": number} | {name: values[number] for name, values in columns.items()} for number in range(4)]
    load(studio, "a.jsonl", lines(*rows), roles=roles)
    assert episodes(studio) == expected


def test_parquet_of_other_types_and_with_nulls(studio, tmp_path):
    table = {"X": [1, 2, 3], "pos": [[1, 2], [3, 4], None], "won": [None, None, True], "Done": [False, False, True]}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    import_file(studio, tmp_path / "a.parquet", "play")
    (episode,) = studio.catalog.episodes("play")
    assert (episode.columns["pos"].tolist(), episode.outcome) == ([[1, 2], [3, 4], [0, 0]], {"won": True})
    pq.write_table(pa.table({"x": [1, 2], "pos": [[1, 2], [3, 70000]]}), tmp_path / "b.parquet")
    with pytest.raises(UsageError, match="row 2: field 'pos' cannot hold 70000"):
        import_file(studio, tmp_path / "b.parquet", "play")


def test_minaris_extra_observation_is_the_final_one(studio, tmp_path):
    (data := tmp_path / "theirs-v0" / "data").mkdir(parents=True)
    arrays = {"observations/x": [1, 2, 3], "actions": np.ones((2, 2)), "rewards": [0, 1], "terminations": [False, True]}
    with h5py.File(data / "main_data.hdf5", "w") as file:
        for path, values in arrays.items():
            file[f"episode_0/{path}"] = values
    assert import_file(studio, data.parent, "play").ignored == ["action"]
    assert [episode.final for episode in studio.catalog.episodes("play")] == [{"x": 3}]
    assert episodes(studio) == [([1, 2], "terminated")]


def test_a_file_is_imported_once_and_an_equal_move_in_another_counts(studio):
    assert load(studio, "a.jsonl", lines({"x": 1})).samples == 1
    assert load(studio, "b.jsonl", lines({"x": 1})).already_held == 1
    load(studio, "c.jsonl", lines({"x": 1}, {"x": 2}))
    assert xs(studio) == [1, 1, 2]


def test_an_import_is_anonymized_and_thinned_like_play(tmp_path):
    streams = '[streams.play]\ndrop_repeats = true\nfields = { x = "uint8", rival = "identifier", at = "timestamp" }'
    with new_studio(tmp_path, streams) as studio:
        rows = [
            {"x": x, "rival": "secret-rival", "at": "2024-03-31T18:30:00Z", "user": "secret-ann"} for x in (1, 1, 2)
        ]
        assert load(studio, "a.jsonl", lines(*rows)).idle_repeats == 1
        (event,) = studio.vault.events()
        batch = open_shard(studio.vault.read(event.cid), studio.trust_store.current.network, studio.keys.data)
        assert (batch.columns["x"].tolist(), set(batch.columns["at"])) == ([1, 2], {1711908000})
        assert "secret" not in repr(batch)
        assert not any(b"secret-" in path.read_bytes() for path in studio.home.rglob("*") if path.is_file())


def test_a_player_is_erased_from_every_import_with_only_the_keys_and_the_vault(studio, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_HELD_BYTES_MAX", 1)
    load(studio, "a.jsonl", lines(*({"x": x, "player": name} for x, name in enumerate(["ann", 7, "ann", None]))))
    studio.rotate_key()
    load(studio, "b.jsonl", lines({"x": 9}), player="ann")
    version = studio.catalog.commit("")
    shutil.copytree(studio.home, tmp_path / "new", ignore=shutil.ignore_patterns("datasets", "imports.db*"))
    with Studio(tmp_path / "new") as new:
        assert [forget(new, name) > 0 for name in ("nobody", "ann", "ann")] == [False, True, False]
        assert xs(new, version) == [1, 3]
        forget(new, "7")
        assert [episode.columns["x"].tolist() for episode in new.catalog.episodes("play")] == [[3]]


words = st.sampled_from(
    ["x", "pos", "pos_0", "_offset", "1", "-", ".", ",", ";", '"', "\n", "[", "]", "{", "}", ":", "e", " "]
)
values = st.recursive(
    st.one_of(
        st.none(), st.integers(-1, 2), st.floats(), st.sampled_from(["", "a", "{}", "[", "00" * 16, "truncated"])
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["x", "won"]), inner),
    max_leaves=2,
)
keys = st.sampled_from(["X", "pos", "won", "done", "user", "_episode", "_offset", *CONTEXT_KEYS, *ENDING_KEYS])


@settings(max_examples=250)
@given(st.lists(words, max_size=20).map("".join), st.lists(st.dictionaries(keys, values, max_size=3), max_size=2))
def test_any_text_is_read_or_refused_by_line(untouched, text, objects):
    stream = untouched.catalog.stream("play")
    text_lines = text.splitlines(keepends=True)
    for rows in (
        read_csv(iter(text_lines), stream, None),
        read_csv(iter(["x,pos\n", *text_lines]), stream, None),
        read_jsonl(text_lines),
        read_jsonl(lines(*({"x": 1} | each for each in objects)).splitlines()),
    ):
        batcher = batching.RowBatcher(stream, 1, Roles(), episode_id=lambda number: bytes(16), held=lambda id: [])
        with contextlib.suppress(RowError):
            assert sum(batch.rows for _, batch in batcher.batches(rows)) == batcher.counts["samples"]

import csv
import gzip
import json
import os
import shutil
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import RowCodec
from peerloom.datavault.tables import exporting, write_batches
from peerloom.datavault.tables.cells import escape, unescape
from peerloom.datavault.tables.formats import format_of
from peerloom.datavault.tables.minari import writing
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports import import_file, packing
from tests.support.samples import add, content, episode_id, new_studio, play

EVERYTHING = """
[streams.play.fields]
frame = { dtype = "uint8", shape = [2, 3, 2] }
big = "uint64"
"löw" = "int64"
half = { dtype = "float16", shape = [2] }
speed = "float32"
exact = "float64"
up = "bool"
keys = { dtype = "bool", shape = [2] }
say = { dtype = "text", max_bytes = 40 }
tags = { dtype = "text", shape = [2], max_bytes = 9 }
at = { dtype = "timestamp", resolution_s = 1 }
action = { dtype = "uint8", classes = 4 }
reward = "float32"
[streams.play.outcome]
won = "bool"
note = "text"
"""
TEXTS = ["=1+1", "'=1", " +1", "-", "@a", 'a,"b"\r\nc', "", "  ", "é🎲", "007", "\tx", "'"]
NAMES = ["out.jsonl", "out.jsonl.gz", "out.csv", "out.tsv", "out.parquet", "out-v0"]


def sample(number):
    return {
        "frame": np.arange(12).reshape(2, 3, 2) + number, "big": 2**64 - 1 - number, "löw": -(2**63),
        "half": [0.1, 1e4],
        "speed": 0.1 * number, "exact": [1.234, 5e-324, -0.0, 1e300][number % 4], "up": number % 2, "keys": [1, 0],
        "say": TEXTS[number], "tags": ["=a", "b c"], "at": 1_700_000_000 + number, "action": number % 4, "reward": -1.5,
    }  # fmt: skip


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with new_studio(tmp_path_factory.mktemp("source"), EVERYTHING) as studio:
        stream = studio.catalog.stream("play")
        codec, first, second = RowCodec(stream.fields), episode_id(1), episode_id(2)
        context = Context("=1.10", True, {"bot": "ab"}, {"bot": "cd"}, ("bot",), {"bot": b"unit"})
        outcome = RowCodec(stream.outcome).pack_some({"won": True, "note": "=x"})
        segments = [
            Segment(first, 0, 3),
            Segment(second, 0, 2, context),
            Segment(first, 4, 3, context),
            Segment(episode_id(3), 0, 3, end="abandoned"),
            Segment(episode_id(4), 0, 1, end="truncated", final=codec.pack_some({"speed": 2, "reward": 3})),
            Segment(first, 7, 0, context, "terminated", codec.pack_some(sample(0)), outcome),
        ]
        add(studio, Batch(stream, 1, codec.unpack(b"".join(codec.pack(sample(row)) for row in range(12))), segments))
        yield studio


def export(studio, path):
    write_batches(path, format_of(path), studio.catalog.stream("play"), studio.catalog.ordered("play"))
    return path


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_an_export_imports_equal(source, tmp_path, monkeypatch, name, in_parts):
    if in_parts:
        monkeypatch.setattr(exporting, "_PART_BYTES", 250)
        monkeypatch.setattr(writing, "_WRITE_BYTES", 250)
    else:
        monkeypatch.setattr(packing, "_BLOCK_ROWS_MIN", 1)
    path = export(source, tmp_path / name)
    with new_studio(tmp_path, EVERYTHING) as studio:
        assert import_file(studio, path, "play").samples == 12
        assert content(studio.catalog.ordered("play")) == content(source.catalog.ordered("play"))
    again = import_file(source, path, "play")
    assert (again.samples, again.already_held) == (0, 12)


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_stream_exports_and_imports(tmp_path, name):
    with new_studio(tmp_path) as studio:
        assert import_file(studio, export(studio, tmp_path / name), "play").samples == 0


def test_other_programs_read_the_exports(source, tmp_path):
    lines = [
        json.loads(line) for line in gzip.decompress(export(source, tmp_path / "a.jsonl.gz").read_bytes()).splitlines()
    ]
    table = pq.read_table(export(source, tmp_path / "a.parquet")).to_pylist()
    fields = [field.name for field in source.catalog.stream("play").fields]
    assert [key for key in lines[0] if not key.startswith("_")] == fields
    assert [[row[name] for name in fields] for row in table] == [[row[name] for name in fields] for row in lines]
    assert lines[0]["frame"] == sample(0)["frame"].tolist()
    assert [row["_offset"] for row in lines[:7]] == [row["_offset"] for row in table[:7]] == [0, 1, 2, 4, 5, 6, 0]
    assert (lines[5]["_end"], lines[5]["_outcome"]) == ("terminated", {"won": True, "note": "=x"})


OUTCOMES = """
[streams.play.fields]
score = "int8"
[streams.play.outcome]
score = "float32"
player = "text"
won = { dtype = "bool", default = false }
loot = { dtype = "uint8", max_items = 3 }
"""


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_outcomes_have_columns_of_their_own_that_an_import_reads(tmp_path, name):
    first = {"score": 0.5, "player": "ann", "won": True, "loot": [1, 2]}
    rows = [{"score": 1}, {"score": 2, "_end": "terminated", "_outcome": first}, {"score": 3, "_end": "truncated"}]
    keys = [{"_episode": episode_id(episode).hex(), "_offset": offset} for episode, offset in ("a0", "a1", "b0")]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row | key) for row, key in zip(rows, keys, strict=True)))
    with new_studio(tmp_path, OUTCOMES) as studio:
        import_file(studio, tmp_path / "a.jsonl", "play")
        path = export(studio, tmp_path / name)
    table = duckdb.sql(f"SELECT * EXCLUDE (_outcome) REPLACE (loot::int[] AS loot) FROM '{path}'")
    assert table.select("_outcome_score, nullif(player, ''), won, loot").fetchall() == [
        (None, None, None, None),
        (0.5, "ann", True, [1, 2]),
        (None, None, False, None),
    ]
    pq.write_table(table.to_arrow_table(), tmp_path / "plain.parquet")
    for each in (path, tmp_path / "plain.parquet"):
        with new_studio(tmp_path, OUTCOMES) as studio:
            assert import_file(studio, each, "play").players == 0
            outcomes = [episode.outcome for episode in studio.catalog.episodes("play")]
        assert [{key: value.tolist() for key, value in each.items()} for each in outcomes] == [first, {"won": False}]


def test_small_shards_keep_their_schema_versions_and_their_order(tmp_path):
    with new_studio(tmp_path) as studio:
        batches = [replace(play(studio, x, [x]), schema_version=version) for x, version in enumerate([1, 1, 2, 1])]
    write_batches(tmp_path / "a.parquet", "parquet", batches[0].stream, batches)
    table = pq.read_table(tmp_path / "a.parquet", columns=["x", "_schema"])
    assert table.to_pydict() == {"x": [0, 1, 2, 3], "_schema": [1, 1, 2, 1]}


def test_no_text_cell_of_a_csv_starts_a_formula(source, tmp_path):
    with export(source, tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.reader(file.readlines()[1:], quoting=csv.QUOTE_NONNUMERIC))
    texts = [cell for row in table for cell in row if isinstance(cell, str)]
    assert "'=1+1" in texts
    assert not [text for text in texts if text.lstrip(" ").startswith(tuple("=+-@\t\r"))]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
def test_a_real_spreadsheet_keeps_a_formula_as_text(source, tmp_path):
    export(source, tmp_path / "ours.csv")
    (tmp_path / "bare.csv").write_text("say\n=1+1\n")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(
        ["soffice", profile, "--headless", "--convert-to", "fods", "ours.csv", "bare.csv"], cwd=tmp_path, check=True
    )
    assert "table:formula" in (tmp_path / "bare.fods").read_text()
    assert "table:formula" not in (tmp_path / "ours.fods").read_text()


@given(st.text("'=+-@ \ta1"))
def test_escaping_is_reversible(text):
    assert unescape(escape(text)) == text


def test_a_failed_export_leaves_the_old_file_and_no_other(source, tmp_path):
    def failing():
        yield from source.catalog.ordered("play")
        raise UsageError("cut short")

    (tmp_path / "a.csv").write_text("old")
    for name in ("a.csv", "a-v0"):
        with pytest.raises(UsageError, match="cut short"):
            write_batches(tmp_path / name, format_of(tmp_path / name), source.catalog.stream("play"), failing())
    with pytest.raises(UsageError, match="already exists"):
        export(source, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "old"}


def test_an_export_keeps_the_permissions_of_the_file_that_it_replaces(source, tmp_path):
    path = tmp_path / f"{'long' * 62}.csv"
    path.touch(0o600)
    assert len(export(source, path).read_text().splitlines()) > 12
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_export_to_standard_output_adds_to_the_file_that_it_goes_to(source, capfd):
    os.write(1, b"earlier\n")
    write_batches(Path("/dev/stdout"), "jsonl", source.catalog.stream("play"), source.catalog.ordered("play"))
    first, *rest = capfd.readouterr().out.splitlines()
    assert (first, len(rest)) == ("earlier", 12)

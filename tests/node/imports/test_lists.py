"""List fields in other tools' files."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.schema import RowCodec
from peerloom.datavault.tables import Dialect, write_batches
from peerloom.datavault.tables.formats import format_of
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports import import_file
from peerloom.node.imports.scaffold.draft import project_text
from peerloom.node.imports.scaffold.from_file import file_draft
from peerloom.node.studio import create_network
from tests.support.samples import add, content, episode_id, new_studio

LISTS = """
units = { dtype = "float32", shape = [2], max_items = 500 }
cards = { dtype = "uint8", classes = 9, max_items = 3 }
tags = { dtype = "text", max_bytes = 9, max_items = 2, default = [] }
"""
PLAY = f"[streams.play.fields]{LISTS}[streams.play.outcome]{LISTS}"


def sample(n):
    return {"units": [[n, 0.1]] * (n % 4), "cards": [8, 0, 1][: n % 3], "tags": ["=a", 'é,"'][: (n + 1) % 3]}


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *(map(json.dumps, row.values()) for row in rows)])
    return path


def imported(studio, path, name):
    import_file(studio, path, "play")
    return [each.tolist() for episode in studio.catalog.episodes("play") for each in episode.columns[name]]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet", "out-v0"])
def test_an_export_holds_no_padding_and_imports_equal(tmp_path, name):
    path = tmp_path / name
    with new_studio(tmp_path, PLAY) as source, new_studio(tmp_path, PLAY) as studio:
        stream = source.catalog.stream("play")
        codec = RowCodec(stream.fields)
        endings = [codec.pack_some(sample(n)) for n in (0, 5)]
        segments = [Segment(episode_id(n), 0, 100, end="terminated", final=e, outcome=e) for n, e in enumerate(endings)]
        add(source, Batch(stream, 1, codec.unpack(b"".join(codec.pack(sample(n)) for n in range(200))), segments))
        write_batches(path, format_of(path), stream, source.catalog.ordered("play"))
        size = (path / "data" / "main_data.hdf5" if path.is_dir() else path).stat().st_size
        assert size < 200 * stream.row_bytes / 8
        assert import_file(studio, path, "play").samples == 200
        assert content(studio.catalog.ordered("play")) == content(source.catalog.ordered("play"))
    if name == "out.parquet":
        assert pq.read_table(path)["cards"].to_pylist()[:3] == [[], [8], [8, 0]]


def test_csv_cells_as_people_write_them(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('units,cards\n"(1, 2), (3, 4)",1 2\n,3\n[[1.5 2.] [3. 4.]],\n1 2; 3 4,"1,2,3"\n')
    with new_studio(tmp_path, PLAY) as studio:
        assert imported(studio, path, "cards") == [[1, 2], [3], [], [1, 2, 3]]
        assert imported(studio, path, "units") == [[[1, 2], [3, 4]], [], [[1.5, 2], [3, 4]], [[1, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        ('"1,5 2,5",1', "comma may start a fraction"),
        ("(1 2 3) (4 5 6),1", "must be a JSON list"),
        ("1 2,1 2 3 4", "has 4 items, and max_items is 3"),
        ("1 2,9", "9 classes"),
        ("nan 2,1", "not finite"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_line(tmp_path, cells, problem):
    (tmp_path / "a.csv").write_text(f"units,cards\n1 2,1\n{cells}\n")
    with new_studio(tmp_path, PLAY) as studio, pytest.raises(UsageError, match=f"line 3.*{problem}"):
        import_file(studio, tmp_path / "a.csv", "play")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_scaffold_from_ragged_lists_imports_them(tmp_path, name):
    rows = [
        {
            "shots": [[0.5, n]] * (n % 3),
            "units": [{"hp": k, "pos": {"x": k / 2}} for k in range(n % 6)],
            "friend_ids": [10 + n] * (n % 2),
            "action": max(0, n % 6 - 1),
        }
        for n in range(40)
    ]
    path = write(tmp_path / name, rows)
    draft = file_draft(path, "play", Dialect())
    assert {field.name: field.describe() for field in draft.stream.fields} == {
        "shots": "list of up to 4 float32[2]",
        "units.hp": "list of up to 16 int32",
        "units.pos.x": "list of up to 16 float32",
        "friend_ids": "list of up to 2 identifier",
        "action": "int32",
    }
    assert (sorted(draft.inputs), draft.stream.field("action").classes) == (["shots", "units.hp", "units.pos.x"], 16)
    (tmp_path / "peerloom.toml").write_text(project_text("ragged", draft, "bot"))
    with create_network(tmp_path / "peerloom.toml", tmp_path / "studio") as studio:
        assert imported(studio, path, "shots") == [row["shots"] for row in rows]
        assert imported(studio, path, "units.pos.x") == [[unit["pos"]["x"] for unit in row["units"]] for row in rows]

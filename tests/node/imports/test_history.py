"""A log that is imported again and again as it grows."""

import gzip
import hashlib
import json
import random
import shutil
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peerloom.node.imports import forget, import_file, importing
from peerloom.node.imports.erasure import derive
from peerloom.node.imports.history import ImportStart
from tests.support.processes import cli_json, export, up
from tests.support.samples import PLAY, new_studio, write_streams, xs


@pytest.fixture
def studio(tmp_path):
    with new_studio(tmp_path) as studio:
        yield studio


def log(values):
    return [{"x": x, "game": x // 3, "done": x % 3 == 2, "user": "ab"[x // 3 % 2]} for x in values]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("\n".join(",".join(map(str, cells)) for cells in [rows[0], *(row.values() for row in rows)]))
    else:
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def load(studio, name, rows, **options):
    return import_file(studio, write(studio.home.parent / name, rows), "play", **options)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_however_a_log_grows_each_row_is_stored_once(studio, name):
    before = 0
    for count in sorted([*random.Random(name).choices(range(1, 60), k=6), 60, 60]):
        report = load(studio, name, log(range(count)))
        assert (report.samples, report.already_held) == (count - before, before)
        before = count
    assert sorted(xs(studio)) == list(range(60))


def test_an_episode_that_was_running_goes_on_as_a_new_one_with_its_ending(studio):
    load(studio, "a.csv", log(range(4)))
    load(studio, "a.csv", log(range(6)))
    stored = [(each.columns["x"].tolist(), each.end) for each in studio.catalog.episodes("play")]
    assert stored == [([0, 1, 2], "terminated"), ([3], "abandoned"), ([4, 5], "terminated")]


def test_a_rotated_log_is_known_and_the_new_one_of_its_name_is_not(studio):
    load(studio, "a.csv", log([0, 1, 2]))
    assert load(studio, "a.1.csv", log([0, 1, 2, 3])).samples == 1
    assert load(studio, "a.csv", log([0, 1, 1, 2])).samples == 4  # The same episode numbers, and some equal rows.
    assert load(studio, "copy.csv", log([0, 1, 2, 4])).samples == 1  # It went on differently from the same start.
    assert sorted(xs(studio)) == [0, 0, 1, 1, 1, 2, 2, 3, 4]


def test_what_was_excluded_comes_back_only_with_the_same_file(studio):
    load(studio, "a.csv", log(range(3)))
    studio.catalog.exclude([cid for _, cid, _ in studio.catalog.listing("play")], "")
    load(studio, "a.csv", log(range(6)))
    assert xs(studio) == [3, 4, 5]
    load(studio, "a.csv", log(range(3)))
    assert sorted(xs(studio)) == list(range(6))


def test_an_erased_player_stays_out(studio):
    load(studio, "a.csv", log(range(6)))
    forget(studio, "a")
    assert load(studio, "a.csv", log(range(6))).erased == 3
    assert load(studio, "a.csv", log(range(12))).erased == 3
    assert xs(studio) == [3, 4, 5, 9, 10, 11]
    assert load(studio, "b.jsonl", log([0])).samples == 0
    assert load(studio, "b.jsonl", log([0]), include_erased=True).samples == 1


def test_an_import_that_died_before_its_shards_were_stored_does_not_count(studio):
    with mock.patch.object(importing, "record_import", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load(studio, "a.csv", log(range(3)))
    load(studio, "a.csv", log(range(6)))
    assert xs(studio) == list(range(6))


def test_a_file_has_the_same_episode_ids_in_any_studio(studio, tmp_path):
    with new_studio(tmp_path) as other:
        load(studio, "a.csv", log(range(9)))
        load(other, "b.csv", log(range(9)))
        ours, theirs = ({episode.id for episode in each.catalog.episodes("play")} for each in (studio, other))
    assert (ours, len(ours)) == (theirs, 3)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_file_that_0_2_0_imported_is_known(studio, tmp_path, name):
    path = write(tmp_path / name, log(range(6)))
    source = hashlib.sha256(hashlib.sha256(path.read_bytes()).digest()).digest() + b"('play', None, None, None, None)"
    start = ImportStart(0, lambda number: derive(studio, b"episode", b"%s%d" % (source, number))[:16])
    with mock.patch.multiple(importing.FileHistory, record=mock.DEFAULT, _find_start=lambda _: start):
        import_file(studio, path, "play")
    forget(studio, "a")
    assert [load(studio, name, log(range(count))).samples for count in (6, 12, 12, 18)] == [0, 3, 0, 3]


@pytest.mark.slow
def test_a_restored_studio_learns_from_the_edges_what_it_had_imported(tmp_path):
    home = tmp_path / "net" / "studio"
    with up(write_streams(tmp_path, PLAY), tmp_path / "net", "--no-trainer"):
        shutil.copytree(home, tmp_path / "backup")
        cli_json("data", "import", write(tmp_path / "a.csv", log(range(3))), "--stream", "play", "--home", home)
        shutil.rmtree(home)
        shutil.copytree(tmp_path / "backup", home)
        cli_json("data", "import", write(tmp_path / "a.csv", log(range(6))), "--stream", "play", "--home", home)
        assert sorted(row["x"] for row in export(home, "play")) == list(range(6))

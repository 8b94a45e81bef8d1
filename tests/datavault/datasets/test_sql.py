import datetime
import json
import signal
import tempfile
import threading

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from peerloom.datavault.batch import Context, concatenate
from peerloom.datavault.shard import transforms
from peerloom.datavault.sql import Query, SampleFilter
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.node import Dataset
from peerloom.node.cli import cli
from peerloom.node.imports import import_file
from peerloom.node.studio.queries import QueryLimits, limited_query
from tests.support.samples import add, episode_id, new_studio, play, write_streams, xs

TYPES = """
[streams.play.fields]
hp = "uint8"
"pos.x" = "float16"
grid = { dtype = "int8", shape = [2, 2] }
say = "text"
seen = "timestamp"
score = "int16"
[streams.play.outcome]
score = "float32"
won = { dtype = "bool", default = false }
loot = { dtype = "uint16", shape = [2] }
"""


def rows(studio, sql, version=None, **options):
    with Query(studio.catalog, sql, version, **options) as query:
        return list(query)


def run(studio, *words):
    return CliRunner().invoke(cli, ["data", *map(str, words), "--home", str(studio.home)])


@pytest.fixture
def played(studio):
    """The ending of "a" comes before its beginning, and that of "b" has no samples. "c" has not ended."""
    new = Context(build="1.10", versions={"bot": "abc"})
    add(studio, play(studio, "a", [3, 4], 2, "terminated", 7, context=new), play(studio, "b", [10, 20]))
    studio.catalog.commit("", "early")
    add(studio, play(studio, "a", [1, 2], context=Context(build="1.3")), play(studio, "b", [], 2, "truncated", 1))
    add(studio, play(studio, "c", [100], context=Context(build="1.4", bot=True)))
    return studio


def test_each_sample_has_its_context_and_its_episodes_ending(played):
    assert rows(played, "SELECT x, _offset, _build, _versions['bot'], score, _end FROM play ORDER BY x") == [
        (1, 0, "1.3", None, 7, "terminated"),
        (2, 1, "1.3", None, 7, "terminated"),
        (3, 2, "1.10", "abc", 7, "terminated"),
        (4, 3, "1.10", "abc", 7, "terminated"),
        (10, 0, "", None, 1, "truncated"),
        (20, 1, "", None, 1, "truncated"),
        (100, 0, "1.4", None, None, None),
    ]
    assert rows(played, "SELECT sum(x), count(score) FROM play", "early") == [(37, 2)]


def test_each_episode_is_a_row_that_joins_its_samples(played):
    assert rows(played, "SELECT _episode, _samples, score, _end, _build, _bot FROM play_episodes ORDER BY 2") == [
        (episode_id("c").hex(), 1, None, None, "1.4", True),
        (episode_id("b").hex(), 2, 1, "truncated", "", False),
        (episode_id("a").hex(), 4, 7, "terminated", "1.10", False),
    ]
    joined = "SELECT sum(x) FROM play JOIN play_episodes e USING (_episode) WHERE e.score > 5 AND x > 1"
    assert rows(played, joined) == [(9,)]
    assert rows(played, "SELECT _samples, score FROM play_episodes ORDER BY score", "early") == [(2, 7), (2, None)]


def test_builds_compare_as_versions(played):
    assert rows(played, "SELECT x FROM play p WHERE p._build >= '1.4' ORDER BY x") == [(3,), (4,), (100,)]
    assert rows(played, "SELECT sum(x) FROM play WHERE _build NOT BETWEEN '1.2' AND '1.9'") == [(37,)]


def test_fields_and_outcomes_have_their_types(tmp_path):
    row = {"hp": 3, "pos.x": 0.5, "grid": [[1, 2], [3, 4]], "say": "é'", "seen": "2024-03-01T18:00:00Z", "score": -1}
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"_outcome": {"score": 2.5, "loot": [8, 9]}}))
    with new_studio(tmp_path, TYPES) as studio:
        import_file(studio, tmp_path / "a.jsonl", "play")
        select = 'SELECT hp - 5, "pos.x", grid[2][1] * 100, say, seen, score, _outcome_score, won, loot FROM play'
        expected = (-2, 0.5, 300, "é'", datetime.datetime(2024, 3, 1, 18), -1, 2.5, False, [8, 9])
        assert rows(studio, select + " WHERE seen >= '2024-03-01' AND \"pos.x\" < 1") == [expected]
        (printed,) = json.loads(run(studio, "query", "FROM play", "--json").stdout)
        assert printed.items() >= {"grid": [[1, 2], [3, 4]], "seen": "2024-03-01T18:00:00", "_versions": {}}.items()


@pytest.mark.parametrize("lists", ["", "units = { dtype = 'uint8', shape = [2], max_items = 3, default = [] }\n"])
def test_a_query_decodes_only_its_columns_under_any_schema_version(tmp_path, monkeypatch, lists):
    first = "[streams.play.fields]\ntags = { dtype = 'text', max_items = 2 }\na = 'int8'\nb = 'int8'\n"
    outcome = "[streams.play.outcome]\ndrops = { dtype = 'int8', max_items = 4 }\n"
    (tmp_path / "a.jsonl").write_text(
        '{"tags": ["x", "yz"], "a": 1, "b": 2, "drops": [5]}\n{"tags": [], "a": 3, "b": 4}'
    )
    with new_studio(tmp_path, first + outcome) as studio:
        import_file(studio, tmp_path / "a.jsonl", "play")
        studio.update(write_streams(tmp_path, first + lists + outcome))
        assert rows(studio, "SELECT tags, drops FROM play") == [(["x", "yz"], [5]), ([], [5])]
        assert not lists or rows(studio, "SELECT units FROM play") == [([],), ([],)]
        decoded, revert = set(), transforms.revert
        monkeypatch.setattr(transforms, "revert", lambda *args: decoded.add(args[1].name) or revert(*args))
        assert (rows(studio, "SELECT count(*) FROM play"), decoded) == ([(2,)], set())
        assert (rows(studio, "SELECT sum(b) FROM play"), decoded) == ([(6,)], {"count", "b"})


def test_samples_that_wait_on_disk_are_encrypted(studio, tmp_path, monkeypatch):
    a, b = play(studio, "a", [1]), play(studio, "b", [123456.7])
    add(studio, concatenate([a, b]), play(studio, "a", [2], 1))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: (tmp_path / "waiting").open("w+b"))
    assert xs(studio) == [1, 2, pytest.approx(123456.7)]
    data = (tmp_path / "waiting").read_bytes()
    assert data
    assert b.columns["x"].tobytes() not in data


def test_shards_that_arrive_during_a_query_are_not_part_of_it(played):
    late = [play(played, "late", [5])]
    counts = (
        "SELECT (SELECT count(*) FROM play), (SELECT count(x) FROM play), (SELECT sum(_samples) FROM play_episodes)"
    )
    assert rows(played, counts, progress=lambda share: late and add(played, late.pop())) == [(7, 7, 7)]
    assert not late


def test_a_shard_that_cannot_be_read_fails_the_query(played, monkeypatch):
    def read(cid):
        raise UnreachableError("the archive is offline")

    monkeypatch.setattr(played.vault.mirror.blobs, "find_each", lambda cids: [None] * len(cids))
    monkeypatch.setattr(played.vault, "read", read)
    assert rows(played, "SELECT max(score) FROM play_episodes") == [(7,)]
    with pytest.raises(UnreachableError, match=r"^the archive is offline$"):
        rows(played, "SELECT count(*) FROM play")


@pytest.mark.parametrize(
    "sql",
    [
        "FROM read_text('{}/private.csv')",
        "FROM '{}/private.csv'",
        "FROM glob('{}/*')",
        "COPY play TO '{}/leak.csv'",
        "ATTACH '{}/leak.db'",
        "SELECT 1; COPY play TO '{}/leak.csv'",
        "SET temp_directory = '{}/leak'",
        "FROM enable_logging(storage = 'file', storage_path = '{}/leak')",
        "INSTALL '{}/leak.duckdb_extension'",
        "FROM sqlite_scan('{}/leak.db', 'shards')",
    ],
)
def test_a_query_reads_and_writes_nothing_else(studio, tmp_path, sql):
    (tmp_path / "private.csv").write_text("a\n1\n")
    with pytest.raises(
        UsageError, match=r"nothing but the dataset|one SELECT|locked|does not exist|not in the catalog"
    ):
        rows(studio, sql.format(tmp_path))
    assert not list(tmp_path.glob("leak*"))


def test_a_query_that_outgrows_its_memory_fails_and_spills_nothing(studio, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(UsageError, match="never spilled"):
        rows(studio, "SELECT count(DISTINCT 'sample ' || i) FROM range(1500000) t(i)", memory_mb=40)
    assert not list((tmp_path / "here").iterdir())


def test_the_command_prints_a_table_or_a_list_of_rows(played):
    sql = "SELECT _build, count(*) n, sum(_offset) n, avg(x) / 3 third FROM play GROUP BY 1 ORDER BY 1 DESC LIMIT 2"
    assert run(played, "query", sql).stdout.splitlines() == [
        "_build  n  n_1     third",
        "------  -  ---  --------",
        "1.4     1    0  33.33333",
        "1.3     2    1       0.5",
    ]
    assert json.loads(run(played, "query", sql, "--json").stdout)[1] == {
        "_build": "1.3",
        "n": 2,
        "n_1": 1,
        "third": 0.5,
    }
    assert json.loads(run(played, "query", "FROM play WHERE x > 99", "--version", "early", "--json").stdout) == []
    assert "--json prints all" in run(played, "query", "FROM range(999)").stdout
    assert "\x1b" not in run(played, "query", "SELECT chr(27) || '[2J'").stdout
    odd = "SELECT histogram(_bot), now(), 1.50, 'nan'::float, interval 1 day, 'a'::blob, {'a': [1]} FROM play"
    assert json.loads(run(played, "query", odd, "--json").stdout)[0]["histogram(_bot)"] == {"False": 6, "True": 1}


def test_ctrl_c_stops_a_query(played):
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    endless = "SELECT sum(x * i) FROM play, range(1000000000000) t(i)"
    with pytest.raises(KeyboardInterrupt):
        rows(played, endless, progress=lambda share: timer.ident or timer.start())


def test_a_limited_query_gives_some_rows_and_explains_mistakes(played):
    result = limited_query(played.home, "SELECT x FROM play ORDER BY x", limits=QueryLimits(seconds=120, rows=2))
    assert (result.columns, result.rows, result.is_truncated) == (["x"], [[1], [2]], True)
    with pytest.raises(UsageError, match=r"(?s)scroe.*score"):
        limited_query(played.home, "SELECT scroe FROM play", limits=QueryLimits(seconds=120))


@pytest.mark.parametrize(
    ("sql", "limits", "problem"),
    [
        ("SELECT levenshtein(repeat('a', 1000000), repeat('b', 1000000))", QueryLimits(seconds=2), "after 2 seconds"),
        ("SELECT repeat('x', 500000000)", QueryLimits(seconds=120, memory_mb=64), "more memory"),
    ],
)
def test_a_limited_query_is_stopped(studio, sql, limits, problem):
    with pytest.raises(UsageError, match=problem):
        limited_query(studio.home, sql, limits=limits)


def test_where_picks_the_same_samples_everywhere(played, tmp_path):
    where = "score > 0 AND x % 4 != 0"
    with Dataset(played.home) as dataset:
        assert [row["x"] for row in dataset.query(f"SELECT x FROM play WHERE {where} ORDER BY x")] == [1, 2, 3, 10]
        assert [batch["x"].tolist() for batch in dataset.batches("play", 3, where=where)] == [[1, 2, 3], [10]]
        episodes = [(each.offsets.tolist(), each.outcome["score"]) for each in dataset.episodes("play", where=where)]
        assert episodes == [([0, 1, 2], 7), ([0], 1)]
        assert [each.id for each in dataset.episodes("play", where="_bot")] == [episode_id("c")]
    assert "Exported 4 samples" in run(played, "export", "play", "-o", tmp_path / "a.jsonl", "--where", where).stdout
    exported = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [(row["x"], row.get("_end")) for row in exported] == [
        (1, None),
        (2, None),
        (3, "terminated"),
        (10, "truncated"),
    ]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.sampled_from(["x", "_offset", "score"]), st.sampled_from(["<", "=", ">=", "!="]), st.integers(0, 10))
def test_a_filter_agrees_with_a_query(played, column, comparison, value):
    where = f"{column} {comparison} {value}"
    with Dataset(played.home) as dataset:
        picked = np.concatenate([[], *(batch["x"] for batch in dataset.batches("play", where=where))])
    assert sorted(picked) == [x for (x,) in rows(played, f"SELECT x FROM play WHERE {where} ORDER BY x")]


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("scroe > 1", r"(?s)scroe.*score"),
        ("x >", "syntax error"),
        ("", "Parser Error"),
        ("x", "must be true or false"),
        ("x = 'left'", "convert"),
        ("_build = 1.4", "in quotes"),
        ("x > avg(x)", "aggregate"),
        ("x > (SELECT avg(x) FROM play)", "one sample at a time"),
        ("x > lag(x) OVER ()", "one sample at a time"),
        ("true) OR (true", "syntax error"),
        ("true; SELECT 1", "one SELECT"),
        ("random() < 0.5", "random would pick other samples"),
        ("current_date > '2024-01-01'", "current_date would pick other samples"),
    ],
)
def test_a_mistake_in_where_is_explained_before_any_sample_is_read(studio, where, problem):
    with pytest.raises(UsageError, match=problem):
        SampleFilter(studio.catalog.stream("play"), where, for_training=True)


def test_a_sample_on_which_where_fails_stops_an_export_and_not_training(studio):
    batch, where = play(studio, "a", [1, 1000, 2]), "x::tinyint > 1 -- a comment"
    assert SampleFilter(batch.stream, where, for_training=True).mask(batch, studio.catalog).tolist() == [0, 0, 1]
    with pytest.raises(UsageError, match="out of range"):
        SampleFilter(batch.stream, where).mask(batch, studio.catalog)


@pytest.mark.parametrize(("where", "warnings"), [("x < 0", 1), ("x = 1", 0)])
def test_training_warns_once_of_a_condition_that_picks_nothing(studio, caplog, where, warnings):
    condition = SampleFilter(studio.catalog.stream("play"), where, for_training=True)
    for value in (1, 2, 3):
        condition.mask(play(studio, "a", [value] * 600), studio.catalog)
    assert caplog.text.count("picked none") == warnings


def test_a_table_that_does_not_exist_is_answered_with_those_that_do(studio):
    with pytest.raises(UsageError, match=r"moves does not exist! The tables are: play, play_episodes$"):
        rows(studio, "FROM moves")

"""`peerloom init` writes a file that `peerloom up` takes."""

import json
import tomllib

import gymnasium
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.tables import Dialect
from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli import cli
from peerloom.node.gym import stream_of
from peerloom.node.imports.scaffold import from_file
from peerloom.node.imports.scaffold.draft import project_text
from peerloom.node.imports.scaffold.from_file import file_draft
from peerloom.node.studio.project import read_project

ROWS = [
    {"game": 1, "chat": "hi", "steam_id": 765, "at": "2024-05-01", "hand": [1, 2], "speed": 0.5, "action": 3},
    {"game": 1, "chat": "gg", "steam_id": 766, "at": "2024-05-02", "hand": [3, 4], "speed": 2.25, "action": 0},
]
SPREADSHEET = """Moves of May;;

game;chat;steam_id;at;hand;speed;action
1;hi;765;2024-05-01;[1, 2];0,5;3
;;;;;;
1;gg;766;2024-05-02;[3, 4];2,25;0
"""


def init(tmp_path, *arguments):
    return CliRunner().invoke(cli, ["init", "--output", str(tmp_path / "peerloom.toml"), *map(str, arguments)])


def test_the_blank_file_works_and_so_do_its_comments(tmp_path):
    assert init(tmp_path, "--name", 'a "game"\n').exit_code == 0
    path = tmp_path / "peerloom.toml"
    assert (read_project(path).name, list(read_project(path).models)) == ('a "game"\n', ["bot"])
    assert "already exists" in init(tmp_path).output
    head, rollout = path.read_text().split("# [models.bot.rollout]")
    path.write_text(head + "[models.bot.rollout]" + rollout.replace("# ", ""))
    assert read_project(path).models["bot"].rollout.metric == "won"


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "MiniGrid-Empty-5x5-v0"])
def test_from_an_environment(tmp_path, name):
    assert init(tmp_path, name).exit_code == 0
    project = read_project(tmp_path / "peerloom.toml")
    assert (project.streams["play"], project.models["bot"].target) == (stream_of(gymnasium.make(name)), "action")


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_from_a_sample_file(tmp_path, kind):
    path = tmp_path / f"moves.{kind}"
    path.write_text(SPREADSHEET if kind == "csv" else "\n".join(map(json.dumps, ROWS)))
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path)
    assert list(json.loads(init(tmp_path, "--sample", path, "--json").stdout)["left_out"]) == ["game", "chat"]
    project = read_project(tmp_path / "peerloom.toml")
    described = [field.describe() for field in project.streams["play"].fields]
    assert described == ["identifier", "timestamp", "uint8[2]", "float32", "int32"]
    assert (project.models["bot"].inputs, project.streams["play"].field("action").classes) == (("hand", "speed"), 4)


def test_a_column_that_is_left_out_says_why(tmp_path):
    (tmp_path / "moves.csv").write_text("day,speed,x,action\n01/02/2024,n/a,1,3.0\n02/02/2024,2,,0.0\n")
    draft = file_draft(tmp_path / "moves.csv", "play", Dialect())
    assert "2024-03-31" in draft.left_out["day"]
    assert "'n/a'" in draft.left_out["speed"]
    assert [(field.name, field.default, field.classes) for field in draft.stream.fields] == [
        ("x", 0, None),
        ("action", None, 4),
    ]


def test_text_that_looks_like_a_list_or_a_huge_number_is_still_text(tmp_path):
    (tmp_path / "moves.csv").write_text("x,chat,hash,rival_id\n1,[AFK] hi,5457e8319,12e3\n2,gg,ab,12e999\n")
    draft = file_draft(tmp_path / "moves.csv", "play", Dialect())
    assert ([field.dtype for field in draft.stream.fields], list(draft.left_out)) == (
        ["int32", "identifier"],
        ["chat", "hash"],
    )


def drafted(tmp_path, columns):
    pq.write_table(pa.table(columns), tmp_path / "sample.parquet")
    return file_draft(tmp_path / "sample.parquet", "play", Dialect())


@pytest.mark.parametrize(
    ("column", "first", "dtype"),
    [
        ("workerid_num", 101, "identifier"),
        ("playerId", 7, "identifier"),
        ("account", 7, "identifier"),
        ("rival", 76561198000000000, "identifier"),
        ("rival_id", 101.0, None),
        ("when", 1557859032, "timestamp"),
        ("when", 1557859032.5, "timestamp"),
        ("datetime", 1557859032612.0, None),
        ("tick", 1557859032612000000, None),
        ("date", 20240301, None),
        ("when", 45352.4, None),
        ("grid", 101, "int32"),
        ("time_left", 101.5, "float32"),
        ("user_x", 101, "int32"),
    ],
)
def test_no_id_or_time_becomes_a_plain_number(tmp_path, column, first, dtype):
    draft = drafted(tmp_path, {column: [first, first + 1], "speed": [0.5, 1], "action": [0, 1]})
    assert {field.name: field.dtype for field in draft.stream.fields}.get(column) == dtype
    assert (column in draft.inputs) == (dtype in ("int32", "float32"))


def test_dates_and_quoted_numbers_are_known_as_an_import_knows_them(tmp_path):
    draft = drafted(tmp_path, {"day": ["31.03.2024 18:30", "1 Apr 2024"], "speed": ["0.5", "2"], "action": ["0", "2"]})
    assert [(each.dtype, each.classes) for each in draft.stream.fields] == [
        ("timestamp", None),
        ("float32", None),
        ("int32", 3),
    ]


def test_the_future_is_no_input(tmp_path):
    counting = [1, 2, 3, 4, 5, 6]
    columns = dict.fromkeys(("speed", "score", "action", "rewards", "next.reward", "nextX", "action_logp"), counting)
    columns |= {"game": list("aaabbb"), "finalScore": [9, 9, 9, 4, 4, 4], "points": [9, 9, 9, 4, 4, 4]}
    draft = drafted(tmp_path, columns | {"bonus": [0, 0, 1, 0, 0, 0], "won": [None, None, True, None, None, False]})
    assert (draft.inputs, [field.name for field in draft.stream.outcome]) == (["speed", "score"], ["finalScore", "won"])


@pytest.mark.parametrize(
    ("observation", "action", "others"),
    [
        ("observation.state", "action", ["next.reward", "frame_index", "task_index", "index", "timestamp"]),
        ("obs", "actions", ["new_obs", "rewards", "action_prob", "weights_seq_no", "t"]),
        ("observations", "actions", ["next_observations", "rewards", "infos/qpos"]),
    ],
    ids=["LeRobot", "RLlib", "D4RL"],
)
def test_other_tools_observations_are_the_inputs(tmp_path, observation, action, others):
    draft = drafted(tmp_path, dict.fromkeys([observation, action, *others], (0.5, 1.5, 2.5)))
    assert (draft.inputs, draft.targets) == ([observation], [action])


def test_nested_values_are_dotted_fields(tmp_path):
    rows = [{"observation": {"pos": [0.5, n], "hp": n}, "action": {"jump": n, "aim": n / 2}} for n in (0, 1)]
    (tmp_path / "moves.jsonl").write_text("\n".join(map(json.dumps, rows)))
    draft = file_draft(tmp_path / "moves.jsonl", "play", Dialect())
    assert (draft.inputs, draft.targets) == (["observation.pos", "observation.hp"], ["action.jump", "action.aim"])


def test_few_rows_are_read_where_they_are_wide(tmp_path, monkeypatch):
    monkeypatch.setattr(from_file, "_VALUES_MAX", 7)
    (tmp_path / "moves.jsonl").write_text('{"frame": [[1, 2], [3, 4]]}\n' * 2 + "not read")
    assert file_draft(tmp_path / "moves.jsonl", "play", Dialect()).stream.fields[0].describe() == "uint8[2, 2]"


def test_mistakes_are_named_and_write_nothing(tmp_path):
    assert "Did you mean: `CartPole`" in init(tmp_path, "--gym", "CartPol-v1").output
    assert "not a valid name" in init(tmp_path, "--stream", "1st").output
    assert not (tmp_path / "peerloom.toml").exists()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4), st.lists, max_leaves=4
)


@given(
    st.lists(st.dictionaries(st.sampled_from(["action", "a b", "x", "é\n"]), VALUES), max_size=3).map(
        lambda rows: ("jsonl", "\n".join(map(json.dumps, rows)))
    )
    | st.tuples(st.just("csv"), st.text('ab1,;."[] \n\r\0', max_size=30))
)
def test_any_sample_gives_a_project_or_a_message(tmp_path_factory, sample):
    path = tmp_path_factory.mktemp("sample") / f"moves.{sample[0]}"
    path.write_text(sample[1])
    try:
        draft = file_draft(path, "play", Dialect())
    except UsageError:
        return
    declared = tomllib.loads(project_text("game", draft, "bot"))["streams"]["play"]["fields"]
    assert list(declared) == [field.name for field in draft.stream.fields]

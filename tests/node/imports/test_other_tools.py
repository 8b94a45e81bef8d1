"""Files with the columns and the nesting that other tools give them."""

import json

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.schema import RowCodec, Stream
from peerloom.datavault.tables import write_batches
from peerloom.netflow.base.errors import UsageError
from peerloom.node.gym.spaces import Leaf, field_of
from peerloom.node.imports import Roles, import_file
from tests.support.samples import new_studio

STEPS = """
[streams.play.fields]
observation = "int32"
action = { dtype = "int32", default = 0 }
reward = { dtype = "float32", default = 0 }
"""
NESTED = """
[streams.play.fields]
"observation.hp" = { dtype = "int32", default = 0 }
"observation.bag.keys" = { dtype = "int32", shape = [2], default = 0 }
"action.1" = { dtype = "int32", default = 0 }
map = { dtype = "text", default = "meadow" }
"""
FELL, TIMED_OUT, EITHER = [0, 0, 0, 1, 0, 0], [0, 1, 0, 0, 0, 1], [0, 1, 0, 1, 0, 1]
COUNT = list(range(6))


def stored(studio, *names):
    return [(*(each.columns[name].tolist() for name in names), each.end) for each in studio.catalog.episodes("play")]


@pytest.mark.parametrize(
    ("names", "endings", "end"),
    [
        ("observations actions rewards", {"terminals": FELL, "timeouts": TIMED_OUT}, None),
        ("observations actions rewards", {"terminations": FELL, "truncations": TIMED_OUT}, None),
        ("obs actions rewards", {"terminateds": FELL, "truncateds": TIMED_OUT}, None),
        ("obs actions rewards", {"terminateds": FELL, "dones": EITHER}, None),
        ("observation action next.reward", {"next.done": [[n] for n in EITHER], "next.truncated": TIMED_OUT}, None),
        ("observation action reward", {"terminated": FELL, "truncated": TIMED_OUT}, "terminated"),
        ("observation action reward", {"terminated": FELL, "truncated": TIMED_OUT}, "truncated"),
        ("observation action reward", {"over": EITHER, "timeouts": TIMED_OUT}, "over"),
    ],
)
def test_ends_timeouts_and_rewards_are_known(tmp_path, names, endings, end):
    pq.write_table(pa.table(dict.fromkeys(names.split(), COUNT) | endings), tmp_path / "a.parquet")
    with new_studio(tmp_path, STEPS) as studio:
        assert import_file(studio, tmp_path / "a.parquet", "play", roles=Roles(end=end)).ignored == []
        ends = {0: "truncated", 2: "terminated", 4: "truncated"}
        assert stored(studio, "observation", "action", "reward") == [(*[[n, n + 1]] * 3, ends[n]) for n in ends]


@pytest.mark.parametrize(
    "labels", [{"episode_index": [0, 1] * 3}, {"eps_id": [8, 9] * 3}, {"eps_id": [8] * 6, "agent_id": list("ab" * 3)}]
)
def test_episode_columns_are_known(tmp_path, labels):
    pq.write_table(pa.table({"obs": COUNT} | labels), tmp_path / "a.parquet")
    with new_studio(tmp_path, STEPS) as studio:
        assert import_file(studio, tmp_path / "a.parquet", "play").defaulted == ["action", "reward"]
        assert stored(studio, "observation") == [([0, 2, 4], "truncated"), ([1, 3, 5], "truncated")]


def test_a_games_own_timeouts_end_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("observation,timeouts,done\n0,1,0\n1,2,1\n")
    with new_studio(tmp_path, STEPS + 'timeouts = "uint8"') as studio:
        import_file(studio, tmp_path / "a.csv", "play")
        assert stored(studio, "timeouts") == [([1, 2], "terminated")]
        with pytest.raises(UsageError, match="did you mean 'timeouts'"):
            import_file(studio, tmp_path / "a.csv", "play", roles=Roles(end="timeots"))


def test_d4rls_own_file(tmp_path):
    with h5py.File(tmp_path / "hopper-v2.hdf5", "w") as file:
        file.update(dict.fromkeys(["observations", "actions", "infos/qpos"], COUNT))
        file.update(rewards=[[n] for n in COUNT], terminals=FELL, timeouts=TIMED_OUT)
        file["metadata/policy/bias"] = [0.5]
    with new_studio(tmp_path, STEPS) as studio:
        assert import_file(studio, tmp_path / "hopper-v2.hdf5", "play").ignored == ["infos.qpos"]
        assert stored(studio, "reward") == [([0, 1], "truncated"), ([2, 3], "terminated"), ([4, 5], "truncated")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_nested_values_fill_dotted_fields_and_blanks_take_defaults(tmp_path, name):
    seen = {"hp": 7, "bag": {"keys": [1, 2]}}
    rows = [{"observation": seen, "action": [4, 5], "map": None}, {"observation": None, "action": [6, 7], "map": "sea"}]
    quoted = json.dumps(seen).replace('"', '""')
    (tmp_path / "a.csv").write_text(f'observation,action,map\n"{quoted}","[4, 5]",\n,"[6, 7]",sea\n')
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with new_studio(tmp_path, NESTED) as studio:
        import_file(studio, tmp_path / name, "play")
        expected = ([7, 0], [[1, 2], [0, 0]], [5, 7], ["meadow", "sea"], "truncated")
        assert stored(studio, "observation.hp", "observation.bag.keys", "action.1", "map") == [expected]


def test_nesting_that_could_be_misread_is_refused(tmp_path):
    with new_studio(tmp_path, NESTED) as studio:
        for row, message in [
            ({"observation": {"hp": 1}, "observation.hp": 2}, "given twice"),
            ({"observation": "{'hp': 1}"}, "must be JSON"),
        ]:
            (tmp_path / "a.jsonl").write_text(json.dumps(row))
            with pytest.raises(UsageError, match=f"line 1: .*{message}"):
                import_file(studio, tmp_path / "a.jsonl", "play")


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Discrete(5, start=-2), 0, {"type": "Discrete", "start": -2, "n": 5}),
        (spaces.Discrete(5, start=-2), 4, {"type": "Discrete", "start": -2, "n": 7}),  # Stored before it was narrowed.
        (spaces.MultiBinary(3), [0, 1, 1], {"type": "MultiBinary", "n": 3}),
        (spaces.MultiDiscrete([2, 5]), [1, 4], {"type": "MultiDiscrete", "nvec": [5, 5], "start": [0, 0]}),
        (spaces.Box(0, 255, (1,), "uint8"), [1], {"type": "Box", "dtype": "uint8"}),
    ],
)
def test_a_minari_export_keeps_the_kind_of_each_space(tmp_path, space, value, expected):
    stream = Stream("play", (field_of(Leaf("action", (), space)),))
    codec = RowCodec(stream.fields)
    batch = Batch(stream, 1, codec.unpack(codec.pack({"action": value})), [Segment(bytes(16), 0, 1, end="truncated")])
    write_batches(tmp_path / "a-v0", "minari", stream, [batch])
    written = json.loads(json.loads((tmp_path / "a-v0/data/metadata.json").read_text())["action_space"])
    assert {key: written[key] for key in expected} == expected

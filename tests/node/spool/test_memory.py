import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.spool.memory import SAMPLES_MAX, DeviceMemory
from peerloom.node.spool.players import DEVICE_PLAYER, player_id


def files(home):
    return [path for path in home.rglob("*") if path.is_file()]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1400), min_size=1, max_size=12))
def test_it_keeps_the_newest_samples_in_a_file_of_bounded_size(tmp_path_factory, batches):
    home, first = tmp_path_factory.mktemp("home"), 2**62
    for start, stop in zip(np.cumsum([0, *batches]), np.cumsum(batches), strict=False):
        assert DeviceMemory(home).remember(DEVICE_PLAYER, "next", {"item": np.arange(first + start, first + stop)})
    recalled = DeviceMemory(home).recall(DEVICE_PLAYER, "next").get("item", [])
    assert list(recalled) == list(range(first, first + sum(batches)))[-SAMPLES_MAX:]
    (file,) = files(home)
    assert file.read_bytes().count(b"\n") <= 4 * SAMPLES_MAX
    assert file.stat().st_mode & 0o077 == 0


def test_a_torn_write_loses_only_its_own_sample(tmp_path):
    memory = DeviceMemory(tmp_path)
    memory.remember(DEVICE_PLAYER, "next", {"item": [1, 2]})
    (file,) = files(tmp_path)
    file.write_bytes(file.read_bytes()[:-2] + b"\0\xff\0")
    memory.remember(DEVICE_PLAYER, "next", {"item": [3]})
    assert memory.recall(DEVICE_PLAYER, "next")["item"].tolist() == [1, 3]


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"a": 1},
        {"a": ["x"]},
        {"a": [None]},
        {"a": [np.nan]},
        {"a": [1], "b": [1, 2]},
        {"a": [[1], []]},
        {"a": [[0] * 1025]},
    ],
)
def test_bad_values_are_refused_and_nothing_is_stored(tmp_path, columns):
    with pytest.raises(UsageError, match="remember"):
        DeviceMemory(tmp_path).remember(DEVICE_PLAYER, "next", columns)
    assert not files(tmp_path)


def test_erasing_leaves_no_file_and_a_home_that_cannot_be_written_raises_nothing(tmp_path):
    memory = DeviceMemory(tmp_path)
    for name in (None, "ada"):
        memory.remember(player_id(name), "../next", {"item": [1]})
    memory.erase(player_id("ada"))
    assert len(files(tmp_path)) == 1
    memory.erase(None)
    assert not files(tmp_path)
    (tmp_path / "file").touch()
    assert not DeviceMemory(tmp_path / "file").remember(DEVICE_PLAYER, "next", {"item": [1]})

"""What the local API makes of a request, with no daemon."""

import contextlib
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.schema import FieldError, evolve, parse_streams
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import UsageError
from peerloom.node.http.api.body_limits import TooLargeError, check_value_count, count_msgpack_values
from peerloom.node.http.api.messages import Record
from peerloom.node.http.api.recording import NamedEpisodes, pack
from peerloom.node.http.api.retries import RetryLog
from tests.node.rig import Rig

FIELDS = {
    "serial": "uint32",
    "reward": {"dtype": "float32", "default": 0},
    "pos_x": {"dtype": "float32", "default": 0},
    "slot1": {"dtype": "uint8", "default": 0},
    "move": {"dtype": "uint8", "default": 0},
    "grid": {"dtype": "uint8", "shape": [2, 2], "default": 0},
}
SCHEMA = evolve(None, parse_streams({"steps": {"fields": FIELDS, "outcome": {"score": "int32"}}}))


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, SCHEMA)


@pytest.fixture
def send(rig):
    with contextlib.closing(RetryLog(rig.home, Disk())) as log:
        episodes = NamedEpisodes(rig.capture(), log)

        def send(sequence=None, serials=(), **body):
            body = {"samples": [{"serial": serial} for serial in serials]} | body
            layout = episodes.layout(request := Record("steps", "match", sequence, **body))
            return episodes.write(request, layout, pack(request, layout))

        yield send


def test_an_ended_name_starts_a_new_episode_and_a_retry_has_no_effect(rig, send):
    for serial in (1, 2, 1):
        for repeated in (False, True):
            assert send(1, [serial]).repeated == repeated
            assert send(2, end="terminated").repeated == repeated
    assert rig.summary() == [([1], "terminated"), ([2], "terminated"), ([1], "terminated")]


def test_other_samples_under_a_used_sequence_of_an_open_episode_are_refused(rig, send):
    send(1, [1])
    with pytest.raises(UsageError, match="is at sequence 1"):
        send(1, [2])
    send(2, [2])
    assert rig.summary() == [([1, 2], None)]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("rewrad", "reward"), ("rewards", "reward"), ("Reward", "reward"), ("posX", "pos_x"), ("mvoe", "move")],
)
def test_a_misspelt_field_is_an_error_though_it_has_a_default(rig, send, typed, meant):
    episode = rig.capture().episode("steps")
    for call in (
        lambda: episode.record(serial=1, **{typed: 1}),
        lambda: episode.record_batch(serial=[1], **{typed: [1]}),
        lambda: episode.end(final={typed: 1}),
        lambda: send(samples=[{"serial": 1, typed: 1}]),
        lambda: send(columns={"serial": [1], typed: [1]}),
    ):
        with pytest.raises(FieldError, match=f"'{meant}'.*'{typed}' a misspelling"):
            call()
    with pytest.raises(FieldError, match="'scroe' a misspelling"):
        episode.outcome(scroe=1)
    assert rig.summary() == []


def test_other_undeclared_names_are_only_dropped(rig, send):
    others = ["pos_y", "slot2", "last_move", "total_reward", "player_name", "game", "turn", "done"]
    assert send(samples=[{"serial": 1} | dict.fromkeys(others, 1)]).ignored == sorted(others)
    assert send(samples=[{"serial": 2, "reward": 1, "rewards": 5}]).ignored == ["rewards"]
    assert rig.summary() == [([1, 2], None)]


LONG = [0] * 3999 + ["x" * 50_000]


@pytest.mark.parametrize(
    "body",
    [
        {"samples": [{"serial": LONG}]},
        {"columns": {"serial": LONG}},
        {"columns": {"grid": LONG}},
        {"columns": {"grid": LONG[::-1]}},
        {"columns": {"grid": [[[0, 0], [0, 0]]] * 999 + [[[0, 0], LONG[-2:]]]}},
    ],
)
def test_one_long_text_among_numbers_is_refused_in_little_memory(send, body):
    tracemalloc.start()
    try:
        with pytest.raises(FieldError):
            send(**body)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", [{}, [], [[[]]], b""])
@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_millions_of_values_are_refused_before_they_are_parsed(codec, value):
    with pytest.raises(TooLargeError):
        check_value_count(codec.encode({"samples": [value] * 4_300_000}), msgpack=codec is msgspec.msgpack)


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_bytes_count_as_one_value_whatever_is_in_them(codec):
    check_value_count(codec.encode({"frame": b"\x80[{," * 2**21}), msgpack=codec is msgspec.msgpack)


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=7)
VALUES = st.recursive(
    SCALARS | st.binary(max_size=300),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(max_size=3), inner, max_size=20),
)


@given(VALUES)
def test_the_count_of_messagepack_values_is_that_of_the_parsed_body(value):
    def count(value):
        if isinstance(value, dict):
            return 4 + sum(2 + count(each) for each in value.values())
        return 4 + sum(1 + count(each) for each in value) if isinstance(value, list) else 4 * isinstance(value, bytes)

    assert count_msgpack_values(msgspec.msgpack.encode(value)) == count(value)

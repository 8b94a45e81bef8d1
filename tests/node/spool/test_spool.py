"""The spool under restarts, damage and erasure."""

import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from peerloom.datavault.shard import read_header
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.spool.privacy import PrivacyRequests
from peerloom.node.spool.records import HEAD, MAGIC
from tests.node.rig import Rig, steps

MARK = 0x5EC2E700


def marked(serial):
    return struct.pack("<I", serial)


def rewrite(rig, change):
    path = max((rig.home / "spool").glob("*.spool"))
    data = bytearray(path.read_bytes())
    change(data)
    with path.open("r+b") as file:
        file.write(data)


ACTIONS = ["record", "record", "record", "end", "forget", "seal some", "seal", "restart sidecar", "restart game"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.sampled_from("ab")), max_size=30))
def test_any_history_keeps_each_sample_once_unless_its_player_was_forgotten(tmp_path_factory, history):
    rig = Rig(tmp_path_factory.mktemp("home"), spool_bytes=2**18)
    capture, playing, expected, erased = rig.capture(), {}, {"a": [], "b": []}, []
    for serial, (action, player) in enumerate(history, start=MARK):
        if action == "record":
            steps(playing.setdefault(player, capture.episode("steps", player)), [serial])
            expected[player].append(serial)
        elif action == "end" and player in playing:
            playing.pop(player).end()
        elif action == "forget":
            capture.ask_erasure(player)
            erased, expected[player] = erased + expected[player], []
        elif action.startswith("seal"):
            rig.seal(1 if action == "seal some" else 2**20)
        elif action == "restart sidecar":
            rig.restart()
        elif action == "restart game":
            playing.clear()
            capture.close() if player == "a" else None
            capture = rig.capture()
    stored = [serial for episode in rig.episodes() for serial in episode.values]
    assert sorted(stored) == sorted(expected["a"] + expected["b"])
    assert not rig.counts["spool_damaged"] + rig.counts["spool_orphaned"]
    assert not any(marked(serial) in rig.spooled() for serial in erased + stored)
    rig.outbox.close()


def test_forgetting_offline_leaves_no_trace_and_spares_the_others(tmp_path):
    rig = Rig(tmp_path)
    capture = rig.capture()
    ada, bob = capture.episode("steps", "ada"), capture.episode("steps", "bob")
    steps(ada, [MARK])
    rig.seal()
    [sealed] = rig.outbox.next_shards(9, 2**20).values()
    steps(ada, [MARK + 1])
    steps(bob, [MARK + 2])
    capture.ask_erasure("ada")
    steps(ada, [MARK + 3])
    [erasure] = PrivacyRequests(tmp_path, Disk()).erasures().values()
    rig.outbox.erase(erasure)  # It runs again below, as after a crash.
    assert [marked(MARK + n) in rig.spooled() for n in range(4)] == [False, False, True, True]
    assert not any(sealed[-64:] in path.read_bytes() for path in (tmp_path / "spool").iterdir())
    assert sorted(rig.summary()) == [([MARK + 2], None), ([MARK + 3], None)]
    assert [erasure_tag(token) for token in rig.outbox.next_tokens(9).values()] == [read_header(sealed).tag]


def test_forgetting_strips_an_ending_that_a_full_spool_had_no_room_for(tmp_path):
    rig = Rig(tmp_path, spool_bytes=2**18)
    capture = rig.capture()
    with capture.episode("steps") as episode:
        steps(episode, [0])
        steps(capture.episode("steps"), range(20_000))
        episode.outcome(won=True)
    capture.ask_erasure()
    rig.seal()
    capture.maintain()
    assert capture.catch_up()
    assert [episode for episode in rig.episodes() if episode.values or episode.outcome] == []


def test_a_failed_commit_seals_nothing_twice(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    steps(rig.capture().episode("steps"), range(5))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(rig.outbox, "_store", lambda changes: 1 / 0)
        rig.seal()
    assert rig.summary() == [(list(range(5)), None)]


def test_a_record_that_the_game_did_not_finish_is_left_out(tmp_path):
    rig = Rig(tmp_path)
    steps(rig.capture().episode("steps"), [0, MARK])
    rewrite(rig, lambda data: data.__setitem__(data.index(marked(MARK)), 1))
    assert rig.summary() == [([0], None)]
    with rig.capture().episode("steps") as episode:
        steps(episode, [2])
    assert rig.summary() == [([0], "truncated"), ([2], "terminated")]


def test_a_flipped_bit_costs_one_sample_and_leaves_no_gap(tmp_path):
    rig = Rig(tmp_path)
    with rig.capture().episode("steps") as episode:
        steps(episode, [0, MARK, 2])
    rewrite(rig, lambda data: data.__setitem__(data.index(marked(MARK)), 1))
    assert rig.summary() == [([0], "truncated"), ([2], "terminated")]
    assert rig.counts["spool_damaged"] == 1


@given(
    st.lists(st.tuples(st.integers(0, 8), st.binary(max_size=40), st.booleans()), max_size=6), st.binary(max_size=60)
)
def test_no_bytes_in_a_segment_stop_later_play(tmp_path_factory, records, tail):
    rig = Rig(tmp_path_factory.mktemp("home"), spool_bytes=2**18)
    junk = b"".join(
        HEAD.pack(kind, len(payload), xxh3_64_intdigest(payload, kind) * sound) + payload
        for kind, payload, sound in records
    )
    (rig.home / "spool" / "000000000001-00.spool").write_bytes(MAGIC + junk + tail)
    with contextlib.closing(rig.capture()) as capture, capture.episode("steps") as episode:
        capture.ask_erasure("someone") if len(tail) % 2 else None
        steps(episode, [1])
    assert rig.summary() == [([1], "terminated")]
    rig.outbox.close()


def test_a_spool_of_a_later_format_is_kept_and_named(tmp_path):
    rig = Rig(tmp_path)
    (tmp_path / "spool" / "000000000001-00.spool").write_bytes(MAGIC[:-1] + b"\x09")
    with pytest.raises(MalformedError, match="format 9"):
        rig.seal()


async def test_a_flush_makes_room_for_an_ending_and_then_sends_it(tmp_path):
    rig, rounds = Rig(tmp_path, spool_bytes=2**18), []
    capture = rig.capture()
    with capture.episode("steps") as episode:
        steps(episode, [0])
        steps(capture.episode("steps"), range(20_000))

    async def send():
        rounds.append(rig.summary()[0])
        capture.maintain()
        return True

    assert await capture.flush(send)
    assert rounds == [([0], None), ([0], "terminated")]

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.netflow.base.errors import MalformedError
from peerloom.trainer.data.buffers import BalancedBuffers, Pace, Phase

ROW = np.dtype([("id", "<i8"), ("key", "<u2"), ("noise", "u1", (24,))])
STORES = pytest.mark.parametrize("memory", [2**20, 300], ids=["in memory", "spilled"])


def rows_of(keys, first=0):
    rows = np.zeros(len(keys), ROW)
    rows["id"], rows["key"] = np.arange(first, first + len(keys)), keys
    rows["noise"] = np.random.default_rng(first).integers(256, size=(len(keys), 24))
    return rows


def add(buffers, keys, first=0, source=0):
    rows = rows_of(keys, first)
    buffers.add(rows, rows["key"], source)
    return rows


def drain(buffers):
    ids = []
    while len(buffers):
        ids += buffers.draw(16)[0]["id"].tolist()
    return ids


@STORES
def test_a_batch_takes_the_same_number_from_each_buffer_and_never_again(tmp_path, memory):
    buffers = BalancedBuffers(tmp_path, ROW, 4, 50, memory_bytes=memory)
    given_rows = add(buffers, np.arange(200) % 4)
    seen = []
    for _ in range(10):
        rows, keys = buffers.draw(20)
        assert np.bincount(keys).tolist() == [5, 5, 5, 5]
        assert (rows["key"] == keys).all()
        assert (rows == given_rows[rows["id"]]).all()
        seen += rows["id"].tolist()
    assert sorted(seen) == list(range(200))
    assert len(buffers.draw(20)[0]) == 0


def test_every_sample_is_as_likely_to_be_drawn(tmp_path):
    counts = np.zeros(7)
    for seed in range(1500):
        buffers = BalancedBuffers(tmp_path, ROW, 1, 10, seed=seed)
        add(buffers, np.zeros(7, int))
        counts[buffers.draw(5)[0]["id"]] += 1
    assert np.abs(counts / 1500 - 5 / 7).max() < 0.04


@STORES
def test_a_common_class_is_thinned_and_a_rare_one_still_gets_in(tmp_path, memory):
    buffers = BalancedBuffers(tmp_path, ROW, 2, 20, memory_bytes=memory)
    for part in range(10):
        add(buffers, [0] * 99 + [1], first=100 * part)
    assert buffers.levels.tolist() == [20, 10]
    assert buffers.thinned == 970
    ids = drain(buffers)
    assert len(set(ids)) == 30
    assert max(each for each in ids if each % 100 != 99) > 900


ACTIONS = st.lists(
    st.one_of(
        st.tuples(st.just("add"), st.lists(st.integers(0, 2), max_size=12)),
        st.tuples(st.sampled_from(["draw", "erase"]), st.integers(1, 12)),
        st.tuples(st.sampled_from(["save", "crash", "crash while saving"]), st.none()),
    ),
    max_size=25,
)


class NoSync:
    @staticmethod
    def write(path, parts):
        path.write_bytes(b"".join(parts))


@STORES
@settings(max_examples=80)
@given(actions=ACTIONS)
def test_a_crash_returns_exactly_to_the_last_snapshot(tmp_path_factory, memory, actions):
    folder = tmp_path_factory.mktemp("buffers")

    def reopened(state=None):
        buffers = BalancedBuffers(folder, ROW, 3, 300, memory_bytes=memory, disk=NoSync)
        if state:
            buffers.restore(state)
        return buffers

    buffers, held, state, saved = reopened(), set(), None, set()
    for number, (action, argument) in enumerate(actions):
        if action == "add":
            held |= set(add(buffers, np.array(argument, int), 100 * number, source=number)["id"].tolist())
        elif action == "draw":
            drawn = buffers.draw(argument)[0]["id"].tolist()
            assert len(set(drawn)) == len(drawn)
            assert held >= set(drawn)
            held -= set(drawn)
        elif action == "erase":
            buffers.erase(np.array([argument]))
            held = {each for each in held if each // 100 != argument}
        elif action == "save":
            state, saved = buffers.snapshot(), set(held)
            buffers.rotate()
        else:
            if action == "crash while saving":
                buffers.snapshot()
            buffers.close()
            buffers, held = reopened(state), set(saved)
    assert sorted(drain(buffers)) == sorted(held)
    buffers.close()


@STORES
def test_erased_rows_leave_the_disk_even_if_they_were_drawn(tmp_path, memory):
    buffers = BalancedBuffers(tmp_path, ROW, 2, 100, memory_bytes=memory)
    secret = add(buffers, [1, 1, 1], source=7)
    add(buffers, [0] * 90, first=100, source=8)
    buffers.snapshot()

    def on_disk():
        return any(row.tobytes() in path.read_bytes() for path in tmp_path.iterdir() for row in secret["noise"])

    assert on_disk()
    buffers.draw(6)
    buffers.erase(np.array([7]))
    buffers.snapshot()
    buffers.rotate()
    assert not on_disk()
    assert len(drain(buffers)) == 87


@STORES
def test_the_copy_on_disk_rotates(tmp_path, memory):
    buffers = BalancedBuffers(tmp_path, ROW, 1, 200, memory_bytes=memory * 10, disk=NoSync)
    for turn in range(100):
        add(buffers, np.zeros(200 - len(buffers), int), first=1000 * turn)
        buffers.snapshot()
        buffers.rotate()
        buffers.draw(40)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3.3 * 200 * ROW.itemsize


def test_memory_stays_bounded_for_frames_that_do_not_compress(tmp_path):
    frames = np.frombuffer(np.random.default_rng(0).bytes(20 * 8192), np.dtype([("frame", "u1", (2, 64, 64))]))
    tracemalloc.start()
    try:
        buffers = BalancedBuffers(tmp_path, frames.dtype, 2, 2000, memory_bytes=2**20, disk=NoSync)
        for _ in range(200):
            buffers.add(frames, np.arange(20) % 2, 0)
        buffers.snapshot()
        assert buffers.draw(20)[0][0] in frames
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20 < len(buffers) * frames.itemsize / 6
    finally:
        tracemalloc.stop()
        buffers.close()


@STORES
@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_copy_is_refused(tmp_path, memory, damage):
    buffers = BalancedBuffers(tmp_path, ROW, 1, 100, memory_bytes=memory)
    add(buffers, np.zeros(50, int))
    state, path = buffers.snapshot(), min(tmp_path.iterdir())
    path.unlink() if damage == "deleted" else path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(MalformedError, match="damaged"):
        BalancedBuffers(tmp_path, ROW, 1, 100, memory_bytes=memory).restore(state)


def test_training_starts_when_all_are_full_and_goes_on_at_ninety_percent():
    pace = Pace(100, wait_s=1000)
    pace.note(np.array([100, 99]), 0)
    phases = [pace.advance(np.array([100, level]), 0.1) for level in (99, 100, 90, 89, 95, 100)]
    assert phases == ["filling", "full", "full", "filling", "filling", "full"]


@pytest.mark.parametrize(
    ("rates", "expected"), [([50, 50], Phase.FULL), ([50, 5], Phase.SHORT), ([50, 0], Phase.SHORT)]
)
def test_training_waits_only_if_waiting_would_fill_the_buffers(rates, expected):
    pace, levels = Pace(1000, wait_s=60), np.zeros(2, int)
    for now in range(25):
        levels = np.minimum(levels + rates, 1000)
        pace.note(np.array(rates), now)
        if pace.advance(levels, now) is not Phase.FILLING:
            break
    assert pace.phase is expected
    assert now >= 19 if expected is Phase.FULL else now <= 3


def test_pacing_takes_no_more_memory_the_longer_that_the_buffers_stay_full():
    pace, levels = Pace(100, wait_s=60), np.full(1000, 100)
    tracemalloc.start()
    for now in range(1000):
        pace.note(levels, now)
        pace.advance(levels, now)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert pace.phase is Phase.FULL
    assert held_bytes < 50 * levels.nbytes


def test_waiting_ends_when_an_import_does_and_begins_again_when_players_come():
    pace = Pace(1000, wait_s=120)
    pace.note(np.array([900]), 0)
    assert [pace.advance(np.array([900]), now) for now in (0, 5, 11)] == ["filling", "filling", "short"]
    for now in range(12, 30):
        pace.note(np.array([100]), now)
        pace.advance(np.array([0]), now)
    assert pace.phase is Phase.FILLING

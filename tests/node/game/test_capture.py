"""Episodes, from `record` to the opened shard."""

import errno
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from peerloom.datavault.schema import FieldError
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.node.game import DeviceOptions, episode_writer
from tests.node.rig import Rig, steps


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_an_overwritten_array_comes_back_bit_for_bit(rig):
    frames = np.random.default_rng(0).integers(0, 256, (40, 2, 64, 64), np.uint8)
    reused = np.empty((2, 64, 64), np.uint8)
    with rig.capture().episode("frames") as episode:
        for frame in frames:
            reused[:] = frame
            episode.record(frame=reused)
    assert np.array_equal(rig.episodes()[0].values, frames)


@pytest.mark.parametrize("count", [0, 1, 100_000])
def test_episode_sizes(rig, count):
    with rig.capture().episode("steps") as episode:
        steps(episode, range(count))
        episode.outcome(won=True)
    [stored] = rig.episodes()
    assert (stored.values, stored.end, stored.outcome) == (list(range(count)), "terminated", {"won": True})


def test_a_batch_equals_its_samples(rig):
    with rig.capture().episode("steps") as episode:
        episode.record_batch(serial=np.arange(9000), pair=np.zeros((9000, 2)))
        episode.record_batch(serial=[], pair=[])
        with pytest.raises(FieldError, match="'serial' of row 1"):
            episode.record_batch(serial=[1, -1], pair=np.zeros((2, 2)))
        steps(episode, [9000])
    assert rig.summary() == [(list(range(9001)), "terminated")]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"serial": 1}, "pair"),
        ({"serial": 1, "pair": [1, 2, 3]}, "pair"),
        ({"serial": 2**32, "pair": [1, 2]}, "serial"),
    ],
)
def test_a_bad_sample_names_its_field_and_leaves_the_episode_intact(rig, values, named):
    with rig.capture().episode("steps") as episode:
        steps(episode, [0])
        with pytest.raises(FieldError, match=named):
            episode.record(**values)
        with pytest.raises(FieldError, match="pair"):
            episode.end(final={"pair": 1})
        steps(episode, [1])
    assert rig.summary() == [([0, 1], "terminated")]


def test_an_undeclared_field_is_dropped_with_one_warning(rig):
    capture = rig.capture()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with capture.episode("steps") as episode:
                episode.record(serial=1, pair=[0, 0], player_name="Adaline")
    assert [("player_name" in str(warning.message), warning.filename) for warning in caught] == [(True, __file__)]
    assert b"Adaline" not in rig.spooled()


def test_endings(rig):
    capture = rig.capture()
    with capture.episode("steps") as episode:
        steps(episode, [0])
        episode.end(truncated=True, final={"pair": [7, 8]})
    with pytest.raises(UsageError, match="has ended"):
        steps(episode, [9])
    with pytest.raises(KeyError), capture.episode("steps") as episode:  # noqa: PT012
        steps(episode, [1])
        raise KeyError
    steps(episode := capture.episode("steps"), [2])
    episode.outcome(won=False)
    capture.close()
    assert rig.episodes()[2].outcome == {"won": False}
    assert rig.summary() == [([0], "truncated"), ([1], "abandoned"), ([2], "abandoned")]
    assert rig.episodes()[0].final["pair"].tolist() == [7, 8]


def test_the_next_session_abandons_what_a_dead_game_left_open(rig):
    steps(rig.capture().episode("steps"), [0, 1])
    assert rig.summary() == [([0, 1], None)]
    rig.restart()
    rig.capture()
    assert rig.summary() == [([0, 1], "abandoned")]


def test_each_sample_carries_its_context(rig):
    loader = SimpleNamespace(epoch=0, context=lambda: {"fallback": ("echo",)})
    with rig.capture(build="1.4", loader=loader).episode("steps") as episode:
        steps(episode, [0])
        loader.epoch, loader.context = 1, lambda: {"versions": {"echo": "ab"}}
        steps(episode, [1])
        episode.bot = True
        steps(episode, [2])
    contexts = [(c.build, c.fallback, c.versions, c.bot) for c in rig.episodes()[0].contexts]
    assert contexts == [
        ("1.4", ("echo",), {}, False),
        ("1.4", (), {"echo": "ab"}, False),
        ("1.4", (), {"echo": "ab"}, True),
    ]
    assert rig.batches()[0].schema_version == 1


def test_consent_can_change_in_the_middle_of_an_episode(rig):
    capture = rig.capture(consent=False)
    with capture.episode("steps") as episode:
        assert steps(episode, [0]) == [False]
        assert rig.spooled() == b""
        for consent, serial in [(True, 1), (False, 2), (True, 3)]:
            capture.consent = consent
            assert steps(episode, [serial]) == [consent]
    assert rig.summary() == [([1], "truncated"), ([3], "terminated")]
    assert capture.status()["dropped"] == {"no_consent": 2}
    with pytest.raises(UsageError, match="True or False"):
        capture.consent = "false"


def test_idle_repeats_are_dropped_within_an_episode_only(rig):
    capture = rig.capture()
    for _ in range(2):
        with capture.episode("idle") as episode:
            episode.record(serial=1)
            episode.record_batch(serial=[1, 1, 2, 2, 1])
    assert rig.summary() == [([1, 2, 1], "terminated")] * 2
    assert capture.status()["dropped"] == {"idle_repeat": 6}


def test_threads_and_players_record_at_once(rig):
    capture = rig.capture()

    def play(number):
        with capture.episode("steps", player=f"player {number % 2}") as episode:
            steps(episode, range(number * 5000, (number + 1) * 5000))

    threads = [threading.Thread(target=play, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        capture.maintain()
        rig.seal()
    assert sorted(rig.summary()) == [(list(range(n * 5000, (n + 1) * 5000)), "terminated") for n in range(4)]
    assert all(len({serial // 5000 % 2 for serial in batch.columns["serial"]}) <= 1 for batch in rig.batches())
    assert not rig.counts["spool_damaged"]


def test_a_full_spool_drops_and_counts_and_recovers(tmp_path):
    rig, seams = Rig(tmp_path, spool_bytes=2**18), Seams()
    seams.now = lambda: 0.0
    capture = rig.capture(seams=seams)
    with capture.episode("steps") as episode:
        kept = sum(steps(episode, range(20_000)))
        assert len(rig.spooled()) <= 2**18
        assert capture.status()["dropped"] == {"spool_full": 20_000 - kept}
        rig.seal()
        capture.maintain()
        steps(episode, [20_000])
    assert rig.summary() == [(list(range(kept)), "truncated"), ([20_000], "terminated")]


def test_a_full_disk_drops_and_counts(rig):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    seams = Seams()
    seams.disk.write = refuse
    capture = rig.capture(seams=seams)
    with capture.episode("steps") as episode:
        assert steps(episode, range(3)) == [False] * 3
        del seams.disk.write
        capture.maintain()
        steps(episode, [3])
    assert capture.status()["dropped"] == {"disk_full": 3}
    assert rig.summary() == [([3], "terminated")]


def test_a_disk_that_something_else_fills_stops_writes_to_the_mapped_spool(rig):
    seams = Seams()
    capture = rig.capture(seams=seams)
    steps(episode := capture.episode("steps"), [0])
    capture.maintain()
    seams.disk.free_bytes = lambda path: 4096
    capture.maintain()
    before = rig.spooled()
    assert (steps(episode, [1]), rig.spooled(), capture.status()["dropped"]) == ([False], before, {"disk_full": 1})
    del seams.disk.free_bytes
    capture.maintain()
    steps(episode, [2])
    assert rig.summary() == [([0], "truncated"), ([2], None)]


def test_the_spool_leaves_room_to_seal_in(rig):
    seams = Seams()
    seams.disk.free_bytes = lambda path: 2**21 - len(rig.spooled())
    capture = rig.capture(seams=seams)
    steps(capture.episode("steps"), range(50_000))
    assert capture.status()["dropped"]["disk_full"]
    assert 0 < len(rig.spooled()) <= 2**21 / 3


def test_episodes_that_are_never_ended_do_not_pile_up(rig, monkeypatch):
    monkeypatch.setattr(episode_writer, "OPEN_EPISODES_MAX", 2)
    capture = rig.capture()
    for serial in range(4):
        steps(capture.episode("steps"), [serial])
    assert rig.summary() == [([0], "abandoned"), ([1], "abandoned"), ([2], None), ([3], None)]


def test_mistakes_are_named(rig):
    with pytest.raises(UsageError, match="did you mean 'steps'"):
        rig.capture().episode("step")
    with pytest.raises(UsageError, match="spool_bytes"):
        DeviceOptions(spool_bytes=100)

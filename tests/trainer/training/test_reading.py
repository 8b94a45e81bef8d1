import numpy as np
import pytest

from peerloom.trainer.data import held_out
from peerloom.trainer.data.examples import EPISODE, KEY, RETURN, joined
from peerloom.trainer.data.held_out import HeldOut
from peerloom.trainer.data.reading import ExampleReader
from tests.support.toy import games, project


def examples_in(room):
    return room.task().examples


def read_all(room):
    examples = examples_in(room)
    reader = ExampleReader(examples, room.catalog)
    rows = joined([rows for seq, _ in reader.listing() for rows in reader.read(seq)], examples.dtype)
    return rows[np.argsort(rows["step"] if rows["step"].ndim == 1 else rows["step"][:, -1])]


@pytest.mark.parametrize("shard_rows", [1, 2, 7, 100])
def test_history_crosses_shards_and_never_an_episodes_edge(offline_studio, shard_rows):
    room = offline_studio(project("history = 4", inputs='["step"]'))
    room.add(games(3, steps=5), shard_rows=shard_rows)
    expected = [[max(step - back, step // 5 * 5) for back in (3, 2, 1, 0)] for step in range(15)]
    assert read_all(room)["step"].tolist() == expected


def test_rows_after_a_gap_are_left_out_until_their_history_is_known(offline_studio):
    room = offline_studio(project("history = 3", inputs='["step"]'))
    (game,) = games(1)
    game[0]["seen"][4] = np.nan
    room.add([game])
    assert read_all(room)["step"][:, -1].tolist() == [0, 1, 2, 3, 7, 8, 9]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_each_sample_gets_its_outcome_once_in_any_order_of_shards(offline_studio, order):
    room = offline_studio(project(task="prediction", inputs='["step"]', target='"won"'))
    shards = list(room.batch(games(2)).split(6))
    room.store(shards[index] for index in order)
    rows = read_all(room)
    assert rows["step"].tolist() == list(range(20))
    assert rows["won"].tolist() == [True] * 10 + [False] * 10


def test_an_episode_with_no_outcome_teaches_no_prediction(offline_studio):
    room = offline_studio(project(task="prediction", inputs='["step"]', target='"won"'))
    first, (second, _), third = games(3)
    room.store(list(room.batch([first, (second, {}), third]).split(25))[:1])
    assert read_all(room)["step"].tolist() == list(range(10))


def test_returns_are_discounted_across_shards_within_an_episode(offline_studio):
    room = offline_studio(project('reward = "reward"\ndiscount = 0.5', task="reward", inputs='["step"]'))
    room.add(games(2, steps=4), shard_rows=3)
    assert read_all(room)[RETURN].tolist() == [1.875, 1.75, 1.5, 1.0] * 2


@pytest.mark.parametrize(("setting", "count"), [("", 10), ("bots = true", 30), ("history = 2", 10)])
def test_a_bots_play_is_left_out_unless_asked_for(offline_studio, setting, count):
    room = offline_studio(project(setting, inputs='["step"]'))
    room.add(games(1))
    room.add(games(2, seed=1), bot=True)
    assert len(read_all(room)) == count


def test_buffers_are_keyed_by_classes_and_bins_together(offline_studio):
    room = offline_studio(project(inputs='["step"]', buffers='by = ["move", "step"]\nbins = { step = [3, 8] }'))
    room.add(games(1))
    rows = read_all(room)
    assert rows[KEY].tolist() == (rows["move"] * 3 + [0, 0, 0, 1, 1, 1, 1, 1, 2, 2]).tolist()
    assert examples_in(room).key_name(7) == "move=2, 3<=step<8"


def test_the_held_out_sample_is_by_episode_and_the_same_in_any_order(offline_studio, monkeypatch):
    monkeypatch.setattr(held_out, "ROWS_MAX", 100)
    room = offline_studio(project(inputs='["step"]', training="held_out = 0.3"))
    room.add(games(200))
    examples, rows = examples_in(room), read_all(room)
    held = examples.is_held_out(rows)
    assert 0.2 < held.mean() < 0.4
    assert not set(rows[EPISODE][held]) & set(rows[EPISODE][~held])
    kept = []
    for order in (rows[held], rows[held][::-1]):
        sample = HeldOut(examples)
        for part in np.array_split(order, 17):
            sample.add(part)
        kept.append(sample.rows["step"].tolist())
    assert kept[0] == kept[1]
    assert len(kept[0]) == 100

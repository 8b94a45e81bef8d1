import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.data.examples import RETURN
from peerloom.trainer.data.held_out import held_out_of
from tests.support.toy import games, project
from tests.trainer.training.test_reading import read_all


def test_a_sample_that_is_not_picked_still_counts_in_history_and_returns(offline_studio):
    settings = 'where = "step % 2 = 0"\nhistory = 2\nreward = "reward"\ndiscount = 0.5'
    room = offline_studio(project(settings, task="reward", inputs='["step"]'))
    room.add(games(2, steps=4), shard_rows=3)
    rows = read_all(room)
    assert rows["step"].tolist() == [[0, 0], [1, 2], [4, 4], [5, 6]]
    assert rows[RETURN].tolist() == [1.875, 1.5] * 2


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_a_condition_on_the_outcome_waits_for_it_and_picks_each_sample_once(offline_studio, order):
    room = offline_studio(project('where = "won IS NOT FALSE AND _offset != 3"', inputs='["step"]'))
    shards = list(room.batch(games(3)).split(6))  # The third game's ending is in a fifth shard, which never comes.
    for index in order:
        room.store([shards[index]])
    assert read_all(room)["step"].tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_only_picked_samples_of_people_are_held_out(offline_studio):
    room = offline_studio(project('where = "move = 1"', inputs='["step"]', training="held_out = 0.5"))
    room.add(games(20))
    room.add(games(20, seed=1), bot=True)
    rows = held_out_of(room.task().examples, room.catalog).rows
    assert set(rows["move"]) == {1}
    assert rows["step"].max() < 200


def test_a_new_condition_starts_a_new_model(offline_studio):
    task = offline_studio(project('where = "won"')).task()
    assert task.change_between(task.settings(1) | {"where": "null"}, task.settings(1)).needs_new_model


def test_a_mistake_is_reported_when_the_project_is_applied(offline_studio):
    with pytest.raises(UsageError, match=r"(?s)models\.bot: where = 'wno'.*won"):
        offline_studio(project('where = "wno"'))

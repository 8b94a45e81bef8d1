import numpy as np
import pytest

from peerloom.trainer.data.examples import EPISODE, joined
from peerloom.trainer.data.reading import ExampleReader
from tests.support.toy import games, project, train
from tests.support.training import OfflineStudio

MATCHES, SEATS, STEPS = 40, 2, 3


def matches_project(field, table="fields"):
    heading = f"[streams.play.{table}]\n"
    text = project('split_by = "match"', inputs='["step"]', training="held_out = 0.4")
    return text.replace(heading, f"{heading}match = {field}\n", 1)


def split(room):
    """The layout, the rows in the order of play, and which are held out."""
    examples = room.task().examples
    reader = ExampleReader(examples, room.catalog)
    rows = joined([rows for seq, _ in reader.listing() for rows in reader.read(seq)], examples.dtype)
    rows = rows[np.argsort(rows["step"])]
    return examples, rows, examples.is_held_out(rows)


def matches(value):
    played = games(MATCHES * SEATS, steps=STEPS)
    return [
        (columns | {"match": [value(number // SEATS)] * STEPS}, {"match": value(number // SEATS)})
        for number, (columns, _) in enumerate(played)
    ]


@pytest.mark.parametrize(
    ("field", "table", "value"),
    [
        ('{ dtype = "uint32" }', "fields", int),
        ('{ dtype = "text", max_bytes = 8 }', "fields", "m{}".format),
        ('{ dtype = "int64" }', "outcome", int),
    ],
)
def test_the_seats_of_a_match_are_held_out_together_in_every_studio(tmp_path, field, table, value):
    sides = []
    for seed in range(2):
        with OfflineStudio(tmp_path / str(seed), matches_project(field, table), seed) as room:
            played = [(columns, outcome if table == "outcome" else {}) for columns, outcome in matches(value)]
            room.add(played, shard_rows=50 + seed)
            _, rows, held = split(room)
        by_match = held.reshape(MATCHES, SEATS * STEPS)
        assert (by_match == by_match[:, :1]).all()
        assert 0.2 < held.mean() < 0.6
        assert len(room.task().score({"move": rows["move"]}, rows).episodes) == MATCHES
        sides.append(held.tolist())
    assert sides[0] == sides[1]


@pytest.mark.parametrize(
    ("field", "nothing"), [('{ dtype = "int32", default = -1 }', -1), ('{ dtype = "text", max_bytes = 8 }', "")]
)
def test_episodes_with_no_value_stand_alone(offline_studio, field, nothing):
    room = offline_studio(matches_project(field))
    room.add([(columns, {}) for columns, _ in matches(lambda match: nothing)])
    examples, rows, _ = split(room)
    assert (examples.groups(rows) == rows[EPISODE]).all()


def test_an_episode_keeps_the_side_that_version_0_2_0_gave_it(offline_studio):
    room = offline_studio(project(inputs='["step"]', training="held_out = 0.4"))
    room.add(games(20, steps=1))
    assert np.flatnonzero(split(room)[2]).tolist() == [0, 7, 8, 12]


def test_a_change_of_split_by_starts_a_new_model(offline_studio):
    text = matches_project('{ dtype = "uint32" }')
    room = offline_studio(text.replace('split_by = "match"', ""))
    room.add([(columns, {}) for columns, _ in matches(int)])
    train(room, room.learner()).close()
    room.change(text)
    assert room.learner().status()["start"] == "adopted a change of split_by, which needs a new model"

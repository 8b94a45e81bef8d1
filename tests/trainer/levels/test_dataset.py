import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from peerloom.datavault.batch import Context, Cut
from peerloom.node.releases.model_spec import models_of
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.levels.glossary import Glossary
from peerloom.trainer.tasks.levels.judging import Referee, agrees, referee_for
from tests.trainer.levels.conftest import PROJECT, columns, is_rich, rated, sketches


def caught_up(dataset):
    dataset.follow()
    while dataset.work():
        pass
    return dataset


def open_dataset(room):
    spec = models_of(room.studio.trust_store.current)["levels"]
    return caught_up(
        LevelDataset(
            "levels", spec, room.catalog, referee_for(spec, room.stream, room.folder), Glossary("", room.folder)
        )
    )


def test_only_playable_examples_are_kept_once_each_and_within_the_limit(room):
    dataset = open_dataset(room)
    playable = len(dataset.examples)
    assert 200 < playable == 600 - dataset.unplayable_examples < 500
    room.add([(columns(sketches(600)), {})])
    assert len(caught_up(dataset).examples) == playable
    room.change(PROJECT + "examples_max = 100")
    dataset = open_dataset(room)
    assert len(dataset.examples) + dataset.unplayable_examples == 100


def test_a_rating_that_comes_in_a_later_shard_finds_its_level(room):
    dataset, grid = open_dataset(room), np.zeros((1, 4, 4), np.uint8)
    examples = len(dataset.examples)
    grid[0, 0, 0] = 2
    batch = room.batch([(columns(grid, "very rich"), {"rating": 5})])
    playing = replace(batch.segments[0], context=Context(versions={"levels": "abc"}))
    batch = dataclasses.replace(batch, segments=[playing])
    room.store([batch.select([Cut(0, 0, 1, False)])])
    assert (len(caught_up(dataset).examples), len(dataset.played)) == (examples, 0)
    room.store([batch.select([Cut(0, 1, 1, True)])])
    (level,) = np.concatenate(caught_up(dataset).fresh)
    assert (level["grid"] == grid).all()
    assert level["playable"]
    assert not agrees(level[None])[0]


def test_the_reward_model_depends_on_context_and_leaves_with_an_erased_player(room):
    tokens = room.add(rated(100, rich=True, skill=1.0))
    room.add(rated(100, rich=False, skill=0.0))
    room.add(rated(300, rich=False, skill=1.0), bot=True)
    dataset = open_dataset(room)

    def gain_of_riches(skill):
        rows = dataset.examples.copy()
        rows["context"][:, 1] = 2 * skill - 1
        liking, rich = dataset.reward_model.liking(rows), is_rich(rows["grid"])
        return liking[rich].mean() - liking[~rich].mean()

    assert gain_of_riches(1) > 1 > -1 > gain_of_riches(0)
    room.studio.vault.add_tokens(tokens)
    room.catalog.refresh()
    assert len(caught_up(dataset).played) == len(np.concatenate(dataset.fresh)) == 100
    assert len(dataset.erased) == 1
    assert gain_of_riches(1) < 0.5


@pytest.mark.parametrize("verdict", [True, (True, "rich"), (True, [3]), (True, [""]), (True, list("abcdefghi"))])
def test_a_judge_that_answers_wrongly_is_named_and_passes_nothing(room, verdict):
    legend = referee_for(models_of(room.studio.trust_store.current)["levels"], room.stream, room.folder).legend
    referee = Referee(lambda rows: verdict, legend)
    assert not referee.judge(referee.rows(sketches(2)))["playable"].any()
    assert "must return (playable, phrases)" in referee.error

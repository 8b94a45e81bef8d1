import numpy as np
import pytest
import torch

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import HIDDEN
from peerloom.trainer.tasks.levels import critic
from peerloom.trainer.tasks.levels.features import Features
from peerloom.trainer.tasks.levels.judging import Referee, agrees
from peerloom.trainer.tasks.levels.survey import survey

TILES = tuple('.~"SG')  # Sand, water, grass, start and goal.


def steps_from_start(rows, walkable):
    tiles = {(y, x): tile for y, row in enumerate(rows) for x, tile in enumerate(row)}
    queue = [cell for cell, tile in tiles.items() if tile == "S"]
    steps = dict.fromkeys(queue, 0)
    for y, x in queue:
        for cell in {(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)} & tiles.keys() - steps.keys():
            steps[cell] = steps[y, x] + 1
            queue += [cell] * (tiles[cell] in walkable)
    return steps


def islands(count, shape, rng):
    grids = rng.choice(3, (count, shape[0] * shape[1]), p=[0.45, 0.3, 0.25])
    grids[:, :2] = 3, 4
    return rng.permuted(grids, axis=1).reshape(count, *shape)


def referee_for(walkable, shape=(5, 7)):
    def judge(rows):
        path = steps_from_start(rows, walkable).get(divmod("".join(rows).find("G"), shape[1]))
        return path is not None, {"path": path}

    return Referee(judge, Legend(shape, TILES))


@pytest.mark.parametrize("shape", [(5, 7), (1, 9), (14, 15)])
def test_distances_are_those_of_a_breadth_first_search(shape):
    legend, grids = Legend(shape, TILES), islands(8, shape, np.random.default_rng(0))
    features = Features(legend)
    features.passable[1 - HIDDEN], features.landmarks[3 - HIDDEN, 0] = 0, 1
    sources = features.landmarks.shape[1] + 1
    planes = features(torch.from_numpy(grids)).cells[:, :, -3 * sources :].reshape(8, *shape, 3, sources)
    for grid, found in zip(grids, planes.numpy(), strict=True):
        steps = {cell: 4 * found[cell][1, 0] for cell in np.ndindex(shape) if found[cell][0, 0]}
        assert steps == steps_from_start(legend.rows(grid), '."G')


@pytest.mark.parametrize("walkable", ['."', ".~", '~"'])
def test_the_survey_finds_landmarks_and_what_can_be_walked_on_with_nothing_declared(walkable):
    referee, rng = referee_for(walkable + "SG"), np.random.default_rng(0)
    rows = referee.judge(referee.rows(islands(600, (5, 7), rng)), learn_phrases=True)
    examples = rows[rows["playable"]]
    spoiled = critic.spoil(np.resize(examples["grid"], (900, 5, 7)), critic.usual_places(examples["grid"], 5), rng)
    features = Features(referee.legend)
    survey(features, referee.legend, examples, referee.judge(referee.rows(spoiled)))
    assert features.passable[-HIDDEN:][:3].tolist() == [tile in walkable for tile in TILES[:3]]
    assert features.landmarks[-2:].any(dim=1).all()


def test_a_level_is_true_to_every_amount_near_its_own():
    referee = referee_for(".G", (1, 40))
    grids = np.zeros((4, 1, 40), np.uint8)
    grids[:, 0, 0], grids[range(4), 0, [30, 25, 27, 35]] = 3, 4
    rows = referee.judge(referee.rows(grids), learn_phrases=True)
    assert referee.legend.phrases == ("path about 30", "path about 25", "path about 28", "path about 35")
    rows["prompt"][:, 0] = 1
    assert agrees(rows).tolist() == [True, False, True, False]

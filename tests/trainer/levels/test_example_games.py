"""The judges of the games in `examples/`."""

import itertools
import tomllib

import numpy as np
import pytest

from peerloom.datavault.schema import parse_streams
from peerloom.node.releases.model_checks import parse_models
from peerloom.trainer import user_code
from peerloom.trainer.tasks.levels.judging import referee_for
from tests.support.environments import ROOT

EXAMPLES = ROOT / "examples"
MAZE = "####### #S....# #####.# #G....# #######"
SKY = "............ " * 3


@pytest.mark.parametrize(
    ("game", "level", "said"),
    [
        ("maze", MAZE, "'no loops'], {'path': 10}"),
        ("maze", MAZE.replace("#####.#", "#######"), "cut off"),
        ("maze", MAZE.replace("#####.#", "####..#"), "two cells wide"),
        ("maze", MAZE.replace("#####.#", "#.###.#"), "too near"),
        ("maze", MAZE.replace("#G....#", "#G....."), "outer wall"),
        ("platformer", SKY + "S.........F. ###...######", "'one gap', 'no spikes'], {'widest gap': 3, 'coins': 0}"),
        ("platformer", SKY + "S.........F. ###....#####", "cannot be jumped"),
        ("platformer", SKY + "S.....^...F. ###...######", "cannot be jumped"),
        ("platformer", "............ " + ".....#...... " * 2 + "S....#....F. ############", "cannot be jumped"),
        ("platformer", "..o......... " + SKY + "S.........F. ############", "out of reach"),
        ("strategy", "A.$.f.$.B", "'few mines', 'near mines'], {'march': 8}"),
        ("strategy", "A.$.~.$.B", "cut off"),
        ("strategy", "A$$....$B", "more mines"),
        ("strategy", "A$...$..B", "nearer one"),
        ("strategy", "A.$...$.B ....^^^^^", "more land"),
    ],
)
def test_a_judge_says_what_a_level_is_like_or_what_is_wrong(game, level, said):
    verdict = user_code.load("judge:judge", EXAMPLES / game)(level.split())
    assert said in repr(verdict)
    assert verdict[0] == ("{" in said)


@pytest.mark.parametrize("game", ["maze", "platformer", "strategy"])
def test_the_sketches_fit_the_project_file(game):
    project = tomllib.loads((EXAMPLES / game / "peerloom.toml").read_text())
    streams = parse_streams(project["streams"])
    referee = referee_for(parse_models(project["models"], streams)["levels"], streams["levels"], EXAMPLES / game)
    grids = np.array(list(itertools.islice(user_code.load("sketch_levels:grids", EXAMPLES)(game), 10)))
    assert referee.judge(referee.rows(grids), learn_phrases=True)["playable"].all()
    assert referee.legend.amounts

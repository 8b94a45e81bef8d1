import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.schema import RowCodec
from peerloom.node.studio.project import read_project
from peerloom.simnet.demo.dungeon import (
    MODEL,
    PROJECT_FILE,
    STREAM,
    Dungeon,
    Player,
    Tile,
    play,
    random_policy,
    scripted_policy,
    win_rate,
)

PROJECT = read_project(PROJECT_FILE)


@given(st.integers(0, 2**64), st.floats(0, 1))
def test_a_seed_fixes_a_game_whose_samples_fit_the_project_file(seed, skill):
    codec, games = RowCodec(PROJECT.streams[STREAM].fields), [Dungeon(seed), Dungeon(seed)]
    assert set(games[0].observe()) == set(PROJECT.models[MODEL].inputs)
    assert {Tile.WALL, Tile.ENEMY} <= set(games[0].tiles().ravel())
    first, second = ([codec.pack(sample) for sample in play(game, Player(skill, seed))] for game in games)
    assert first == second
    assert games[0].has_key or not games[0].won


def test_skill_matters_and_the_compass_alone_is_not_enough():
    def wins(skill):
        games = [Dungeon(seed) for seed in range(150)]
        return np.mean([bool(list(play(game, Player(skill, seed)))) and game.won for seed, game in enumerate(games)])

    assert wins(1.0) > 0.95 > 0.8 > wins(0.5) > wins(0.0)
    assert win_rate(random_policy, 50) < 0.1 < win_rate(scripted_policy, 150) < 0.75


def test_batched_scoring_plays_the_same_games():
    def batched(**columns):
        return {
            "move": [
                scripted_policy(**dict(zip(columns, row, strict=True)))["move"]
                for row in zip(*columns.values(), strict=True)
            ]
        }

    assert win_rate(batched, 40, batched=True) == win_rate(scripted_policy, 40)

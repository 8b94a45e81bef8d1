import itertools
import random
from collections import deque

import pytest

from peerloom.simnet.demo.dungeon import Player, play
from peerloom.simnet.levels.examples import example_levels
from peerloom.simnet.levels.judge import DrawnDungeon, judge, solve
from peerloom.simnet.levels.players import play_and_rate
from peerloom.trainer import user_code
from tests.support.environments import ROOT

BOXOBAN = ROOT / "examples" / "boxoban"


def dungeon(*rows):
    return [row.ljust(9, ".") for row in [*rows, *[""] * 9][:9]]


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        (dungeon("@..K..D"), (True, ["no enemies", "few walls", "short path"])),
        (
            dungeon("@#K#D", ".#.#", ".#.#", ".#.#", ".#.#", "", "EEEE"),
            (True, ["many enemies", "few walls", "long path"]),
        ),
        (dungeon("@..K..#D", "......###"), (False, ["no enemies", "few walls"])),
        (dungeon("@..K..D", ".E"), (False, ["few enemies", "few walls"])),
        (dungeon("@.K...D"), (False, ["no enemies", "few walls"])),
        (dungeon("@..K..D", "", "", "K"), (False, ["no enemies", "few walls"])),
        (dungeon(), (False, ["no enemies", "few walls"])),
    ],
)
def test_the_dungeons_judge(rows, verdict):
    assert judge(rows) == verdict


def test_a_careful_player_finishes_in_as_many_moves_as_the_solver_says():
    for rows in itertools.islice((rows for rows in example_levels() if "E" not in "".join(rows)), 50):
        game = DrawnDungeon(rows)
        assert (len(list(play(game, Player()))), game.won) == (solve(rows), True)


def test_simulated_players_rate_what_they_like_higher():
    rng, rows = random.Random(0), dungeon("@..K..D")
    liked, other = (sum(play_and_rate(rows, likes, 1, rng)["rating"] for _ in range(50)) for likes in ("few walls", ""))
    assert liked > other + 50


def fewest_pushes(rows):
    """Every step of the player, with no pruning."""
    cells = {complex(x, y): tile for y, row in enumerate(rows) for x, tile in enumerate(row) if tile != "#"}
    boxes, goals, (player,) = (frozenset(cell for cell, tile in cells.items() if tile == kind) for kind in "$.@")
    queue, seen = deque([(0, player, boxes)]), set()
    while queue:
        pushes, player, boxes = queue.popleft()
        if boxes == goals:
            return pushes
        if (player, boxes) not in seen:
            seen.add((player, boxes))
            for step in (1, -1, 1j, -1j):
                near, far = player + step, player + 2 * step
                if near in cells and near not in boxes:
                    queue.appendleft((pushes, near, boxes))
                elif near in boxes and far in cells and far not in boxes:
                    queue.append((pushes + 1, near, boxes - {near} | {far}))
    return None


def test_the_sokoban_solver_agrees_with_a_plain_search():
    solve_sokoban, rng, found = user_code.load("judge:solve", BOXOBAN), random.Random(2), []
    for _ in range(12):
        tiles = dict.fromkeys(rng.sample([6, 7, 8, 11, 12, 13], 4), "$")
        tiles.update(zip(rng.sample([cell for cell in range(20) if cell not in tiles], 6), "....@#", strict=True))
        rows = ["#" * 7, *("#" + "".join(tiles.get(5 * y + x, " ") for x in range(5)) + "#" for y in range(4)), "#" * 7]
        found.append(fewest_pushes(rows))
        assert solve_sokoban(rows, 10**6, shortest=True) == found[-1], rows
        assert (solve_sokoban(rows, 10**6) is None) == (found[-1] is None), rows
    assert 2 <= found.count(None) <= 10


def test_sokoban_needs_four_boxes_and_a_grid_does_not_wrap_round():
    judge_sokoban = user_code.load("judge:judge", BOXOBAN)
    assert judge_sokoban(["@$.", " $.", " $.", " $."])[0]
    assert not judge_sokoban(["@$.", " $.", " $.", "   "])[0]
    assert not judge_sokoban(["@ $", ".  ", " $.", " $.", " $."])[0]


def test_boxoban_text_becomes_grids():
    level = ["#" * 10, "#@$.     #\r\n", *["#" * 10] * 8]
    grids = list(user_code.load("convert:grids", BOXOBAN)(["; 0", *level, "", "; 1", *level]))
    assert [grid[1] for grid in grids] == [[1, 2, 3, 4, 0, 0, 0, 0, 0, 1]] * 2

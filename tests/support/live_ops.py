"""Simulated players for the live-operations tasks, and project files for them."""

import random
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr

from peerloom.node.models import Session, Version
from peerloom.simnet.demo.dungeon import Dungeon, Player
from peerloom.simnet.demo.dungeon.game import STRIDES, Move, distance
from tests.support.training import Played, columns_of

ITEMS = """name = "items"
[streams.played.fields]
item = {{ dtype = "int64"{classes} }}
hours = {{ dtype = "float32" }}
[models.next]
task = "recommendation"
stream = "played"
target = "item"
"""

STYLES = """name = "styles"
[streams.play.fields]
move = { dtype = "uint8", classes = 5 }
has_key = { dtype = "bool" }
progress = { dtype = "int8" } # How much nearer to the goal the move came.
enemy = { dtype = "uint8" } # The distance to the nearest one.
bumped = { dtype = "bool" }
[models.style]
task = "segments"
stream = "play"
inputs = ["move", "has_key", "progress", "enemy", "bumped"]
"""

SETTINGS = 40
ROUNDS = f"""name = "rounds"
[streams.rounds.fields]
level = {{ dtype = "uint8", classes = {SETTINGS} }}
won = {{ dtype = "bool" }}
aim = {{ dtype = "float32" }}
propensity = {{ dtype = "float32" }}
[models.challenge]
task = "difficulty"
stream = "rounds"
target = "level"
"""


def genre_players(count: int, items: int, genre_size: int, seed: int = 0) -> list[Played]:
    """Each plays about 20 items, mostly of two genres, and the popular ones of a genre more. Ids tell no genre."""
    genres, rng = np.random.default_rng(0).permutation(items).reshape(-1, genre_size), np.random.default_rng(seed + 1)
    shares = 1 / np.arange(2, genre_size + 2)
    liked = rng.integers(len(genres), size=(count, 2)).repeat(12, 1)
    liked = np.where(rng.random(liked.shape) < 0.1, rng.integers(len(genres), size=liked.shape), liked)
    chosen = rng.permuted(genres[liked, rng.choice(genre_size, liked.shape, p=shares / shares.sum())], axis=1)
    owned = [np.array(list(dict.fromkeys(row))) for row in chosen.tolist()]
    return [({"item": each, "hours": rng.exponential(5, len(each))}, {}) for each in owned]


def top_ten_share(version: Version, players: Sequence[Played]) -> float:
    """How often a player's last item is among the first ten, given the others."""
    session, hits = Session(version), 0
    for columns, _ in players:
        items = session.run_batch({name: each[None, :-1] for name, each in columns.items()})["items"]
        hits += columns["item"][-1] in items[0, :10]
    return hits / len(players)


def styled_game(style: int, seed: int, dungeons: int = 5) -> Played:
    """A few dungeons, played by a rusher, a camper, a wanderer or a daredevil, who keeps close to the enemies."""
    rng, samples = random.Random(seed), []
    habit = rng.uniform(0.5, 0.8)  # How often this player's style decides the move.
    for number in range(dungeons):
        game, player = Dungeon(seed * dungeons + number), Player(rng.uniform(0.8, 1), seed)
        while not game.over:
            move, has_key = player.move(game), game.has_key
            open_moves = [each for each in range(Move.WAIT) if game.hero + STRIDES[each] in game.floor]
            if style and rng.random() < habit and _enemy(game, game.hero) > 2:
                nearest = min(open_moves, key=lambda each: _enemy(game, game.hero + STRIDES[each]))
                move = (int(Move.WAIT), rng.randrange(Move.WAIT), nearest)[style - 1]
            goal, before = game.door if has_key else game.key, game.hero
            game.step(move)
            sample = {"move": move, "has_key": has_key, "enemy": _enemy(game, game.hero)}
            sample["progress"] = distance(before, goal) - distance(game.hero, goal)
            samples.append(sample | {"bumped": move != Move.WAIT and game.hero == before})
    return columns_of(samples), {}


def _enemy(game: Dungeon, cell: int) -> int:
    return min(distance(cell, enemy) for enemy in game.enemies)


def segments_of(version: Version, episodes: Sequence[Played]) -> np.ndarray:
    session = Session(version)
    answers = [session.run_batch({name: each[None] for name, each in columns.items()}) for columns, _ in episodes]
    return np.concatenate([answer["segment"] for answer in answers])


def adjusted_rand_index(first: Sequence[int], second: Sequence[int]) -> float:
    """Hubert and Arabie's: 1 for the same partition, and 0 by chance."""
    table = np.zeros((max(first) + 1, max(second) + 1))
    np.add.at(table, (first, second), 1)
    both, rows, columns, total = ((n * (n - 1) / 2).sum() for n in (table, table.sum(1), table.sum(0), table.sum()))
    return float((both - rows * columns / total) / ((rows + columns) / 2 - rows * columns / total))


History = dict[str, np.ndarray]  # Each field, by player and round.
Rule = Callable[[History], tuple[np.ndarray, np.ndarray]]  # Each player's next level, and its propensity.


class Learners:
    """Players who differ widely, and improve at rates of their own. The law of a win is not the model's logistic one.

    Each round has its own form and luck. `aim` is a noisy reading of the player's form, as accuracy would be.
    """

    HARDNESS = 8 * np.linspace(0, 1, SETTINGS) ** 1.2  # In standard deviations of a round's chance events.

    def __init__(self, count: int, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self._start, self._gain, self._pace = (
            rng.uniform(0.6, 6.4, count),
            rng.uniform(0, 2, count),
            rng.uniform(20, 60, count),
        )

    def skills(self, rounds: int) -> np.ndarray:
        return self._start + self._gain * -np.expm1(-rounds / self._pace)

    def play(self, rule: Rule, rounds: int) -> History:
        """The fields of the stream `rounds`, and each round's true `chance` of a win."""
        names, count = ("level", "won", "aim", "propensity", "chance"), len(self._start)
        history = {name: np.zeros((count, 0), np.bool_) for name in names}
        for number in range(rounds):
            level, propensity = rule(history)
            skill = self.skills(number)
            form, luck, noise = self.rng.normal(size=(3, count))
            won = skill + 0.4 * form + 0.84**0.5 * luck > self.HARDNESS[level]
            values = level, won, skill + 0.4 * form + 0.3 * noise, propensity, ndtr(skill - self.HARDNESS[level])
            history = {name: np.column_stack([history[name], each]) for name, each in zip(names, values, strict=True)}
        return history


def staircase(step: float, goal: float = 0.65) -> Rule:
    """Kaernbach's weighted up-down rule, from the middle: it settles where the share of wins is the goal."""

    def rule(history: History) -> tuple[np.ndarray, np.ndarray]:
        place = np.full(len(history["won"]), (SETTINGS - 1) / 2)
        for won in history["won"].T:
            place = (place + step * (won - goal)).clip(0, SETTINGS - 1)
        return place.round().astype(int), np.ones(len(place))

    return rule


def model_rule(answer: Callable[[History], History]) -> Rule:
    def rule(history: History) -> tuple[np.ndarray, np.ndarray]:
        answers = answer(history)
        return answers["choice"], answers["propensity"]

    return rule


def runs_of(history: History, rounds: slice = slice(None)) -> list[Played]:
    names = ("level", "won", "aim", "propensity")
    return [({name: history[name][player, rounds] for name in names}, {}) for player in range(len(history["won"]))]

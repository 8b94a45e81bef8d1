"""A game with a list of units and a mask: a hero holds a field among up to 32 allies and enemies.

Each turn the hero shoots one enemy that is in range and has no shield. The list keeps an engine's order: a new unit
goes at the end, and the last one takes a dead one's place.
"""

import numpy as np

from tests.support.training import Played

UNITS_MAX, TURNS, RANGE = 32, 60, 0.7
X, Y, HEALTH, ATTACK, ENEMY, SHIELD = range(6)
PROJECT = f"""
name = "skirmish"

[streams.play.fields]
hero = {{ dtype = "float32", shape = [4] }} # x, y, health, and the damage of this turn's shot.
units = {{ dtype = "float32", shape = [6], max_items = {UNITS_MAX} }}
legal = {{ dtype = "bool", shape = [{UNITS_MAX}] }}
target = {{ dtype = "uint8", classes = {UNITS_MAX} }}

[models.bot]
task = "imitation"
stream = "play"
inputs = ["hero", "units"]
target = "target"
mask = "legal"
"""


class Skirmish:
    def __init__(self, seed: int) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._crowd = rng.integers(4, UNITS_MAX + 1)  # The number of units that reinforcements tend to.
        self.hero = np.array([*rng.uniform(0.2, 0.8, 2), 1, 0.3], np.float32)
        self.units = np.array([self._recruit() for _ in range(self._crowd)], np.float32)

    @property
    def distances(self) -> np.ndarray:
        return np.hypot(*(self.units[:, :2] - self.hero[:2]).T)

    @property
    def legal(self) -> np.ndarray:
        can_shoot = (self.units[:, ENEMY] == 1) & (self.units[:, SHIELD] == 0) & (self.distances < RANGE)
        return np.pad(can_shoot, (0, UNITS_MAX - len(can_shoot)))

    def step(self, target: int | None) -> None:
        rng, hero, units = self._rng, self.hero, self.units.copy()
        if target is not None:
            units[target, HEALTH] -= hero[3]
            if units[target, HEALTH] <= 0:
                units[target] = units[-1]
                units = units[:-1]
        pull = 0.04 * units[:, ENEMY, None] * (hero[:2] - units[:, :2])
        units[:, :2] = (units[:, :2] + pull + rng.normal(0, 0.04, pull.shape)).clip(0, 1)
        units[:, SHIELD] = rng.random(len(units)) < 0.2
        if len(units) < self._crowd and rng.random() < 0.7:
            units = np.vstack([units, self._recruit()], dtype=np.float32)
        self.units = units
        harm = 0.05 * (units[:, ATTACK] * units[:, ENEMY])[self.distances < 0.15].sum()
        position = (hero[:2] + rng.normal(0, 0.05, 2)).clip(0, 1)
        self.hero = np.array([*position, np.clip(hero[2] - harm + 0.01, 0, 1), rng.uniform(0.1, 0.5)], np.float32)

    def _recruit(self) -> list[float]:
        rng = self._rng
        return [*rng.random(2), rng.uniform(0.1, 1), rng.uniform(0.1, 1), rng.random() < 0.8, 0]


def scripted_choice(game: Skirmish) -> int | None:
    """The enemy that threatens most: its attack over its distance, and three times that if the shot would kill it."""
    units, legal = game.units, game.legal[: len(game.units)]
    threat = units[:, ATTACK] / (game.distances + 0.2) * np.where(units[:, HEALTH] <= game.hero[3], 3, 1)
    return int(np.where(legal, threat, -1).argmax()) if legal.any() else None


def skirmishes(count: int, seed: int = 0) -> list[Played]:
    """The scripted player's games. A turn with nothing to shoot is no choice, and is not recorded."""
    games = []
    for number in range(seed * 10**6, seed * 10**6 + count):
        game, columns = Skirmish(number), {"hero": [], "units": [], "legal": [], "target": []}
        for _ in range(TURNS):
            if (target := scripted_choice(game)) is not None:
                for column, value in zip(columns.values(), (game.hero, game.units, game.legal, target), strict=True):
                    column.append(value)
            game.step(target)
        if columns["target"]:
            games.append((columns, {}))
    return games

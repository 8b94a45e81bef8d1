"""Fits how hard each setting is, and how fast players learn, to players' runs of rounds.

The chance of a win is logistic in the player's skill less the setting's hardness. Skill is never seen: it has a
posterior on a grid, in which older rounds count for less, and it rises along a learning curve. The inputs, such as the
health that was left, are further noisy readings of it. The loss is how badly each round is predicted from those before.

A game gives hard settings to good players, which would make those settings look easy. Two things undo that. A run's
first setting has a prior of its own, for what the game knew beforehand; and each round is weighted by the inverse of
its recorded propensity, as if the settings within reach had been drawn evenly.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.difficulty.graph import LAPSE, READING_MAX, TAILS, skill_grid
from peerloom.trainer.tasks.solved import Solution, Solver

GRID = 64
ITERATIONS, ITERATIONS_AT_ONCE = 60, 5
PROPENSITY_MIN = 0.05  # A smaller one counts as this, which bounds a round's weight.


class SkillModel(nn.Module):
    def __init__(self, settings: int, inputs: int) -> None:
        super().__init__()
        shapes = {"rises": (settings - 1,), "starts": (settings, 2), "shared": (6,), "readings": (4, 2, inputs)}
        self.free = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})

    def values(self) -> dict[str, Tensor]:
        """What the free parameters mean. At zero they are a fair first guess."""
        span, start, spread, kept, rate, rounds = self.free["shared"]
        rises = self.free["rises"].softmax(0) * 8 * span.clamp(max=2.5).exp()
        hardness = functional.pad(rises.cumsum(0), (1, 0))
        level, by_skill, by_hardness, noise = self.free["readings"]
        return {
            "hardness": hardness - hardness.mean(),
            "start": start + self.free["starts"][:, 0] * 2,
            "spread": 2 * (spread + self.free["starts"][:, 1]).clamp(-2, 3).exp(),
            "kept": 0.85 + 0.14 * (kept + 1).sigmoid(),  # A round's weight, as a share of that of the next one.
            "rate": rate / 10,  # The skill that a beginner gains in a round.
            "rounds": 5 + 95 * rounds.sigmoid(),  # After which that gain has fallen by a factor of e.
            "level": level,
            "by_skill": by_skill / 2,
            "by_hardness": by_hardness / 2,
            "noise": 0.05 + noise.exp(),
        }

    def forward(self, places: Tensor, won: Tensor, readings: Tensor) -> Tensor:
        """The log-likelihood of each round of each run, given the rounds before it."""
        value, rounds = self.values(), torch.arange(places.shape[1])
        grid = torch.from_numpy(skill_grid(value["hardness"].numpy(force=True), GRID))
        skill = grid + (value["rate"] * value["rounds"] * -torch.expm1(-rounds / value["rounds"]))[:, None]
        chance = LAPSE + (1 - 2 * LAPSE) * (skill[:, None] - value["hardness"][:, None]).sigmoid()
        evidence = torch.stack([1 - chance, chance]).log()[won, rounds, places]
        if readings.shape[2]:
            level = value["level"][won] + value["by_hardness"][won] * value["hardness"][places][..., None]
            noise = value["noise"][won]
            error = ((readings - level) / noise)[..., None] - (value["by_skill"][won] / noise)[..., None] * skill[
                :, None
            ]
            evidence = (
                evidence - (TAILS + 1) / 2 * (error.square() / TAILS).log1p().sum(2) - noise.log().sum(2)[..., None]
            )
        age = rounds[:, None] - rounds
        before = ((age > 0) * value["kept"] ** age.clamp(min=0)) @ evidence
        first = places[:, :1, None]
        belief = before - ((grid - value["start"][first]) / value["spread"][first]).square() / 2
        return (belief + evidence).logsumexp(2) - belief.logsumexp(2)

    def penalty(self) -> Tensor:
        """A weak prior, which gives a setting that nobody has played a hardness between those of its neighbours."""
        return sum(weight * self.free[name].square().sum() for name, weight in _PRIOR.items())  # type: ignore[return-value]


_PRIOR = {"rises": 2.0, "starts": 0.5, "shared": 0.5, "readings": 0.1}


def fit(places: Array, won: Array, inputs: Array, propensities: Array, settings: int) -> Solver:
    """Each array has a row for each run, and a column for each round. A place in the settings of -1 is padding."""
    played = places >= 0
    mean, scale = inputs[played].mean(0), inputs[played].std(0) + 1e-9
    weights = played / np.nan_to_num(propensities, nan=1.0).clip(PROPENSITY_MIN, 1)
    weights[:, 0] = 1  # The first setting has its own prior.
    weights = torch.tensor(weights / weights.sum(), dtype=torch.float32)
    readings = torch.tensor(((inputs - mean) / scale).clip(-READING_MAX, READING_MAX), dtype=torch.float32)
    runs = torch.tensor(places.clip(0)), torch.tensor(won, dtype=torch.int64), readings
    model = SkillModel(settings, inputs.shape[2])
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=ITERATIONS_AT_ONCE, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total: Tensor = model.penalty() * weights.square().sum() - (model(*runs) * weights).sum()
        total.backward()  # type: ignore[no-untyped-call]
        return total

    last = np.inf
    for _ in range(ITERATIONS // ITERATIONS_AT_ONCE):
        before, last = last, float(optimizer.step(loss).detach())  # type: ignore[no-untyped-call]
        if before - last < 2e-5:
            break
        yield
    arrays = {name: each.numpy(force=True) for name, each in model.values().items()} | {"mean": mean, "scale": scale}
    # A device has its whole history, so its prior is that of all players, whatever their first setting.
    start, spread = arrays["start"][places[:, 0]], arrays["spread"][places[:, 0]]
    arrays |= {"start": start.mean(), "spread": np.sqrt(start.var() + np.square(spread).mean())}
    return Solution({name: np.asarray(each, np.float32) for name, each in arrays.items()}, last)

"""The network here is untrained, and set to lay walls in a given share of cells, so all else is the policy's doing."""

import numpy as np
import pytest
import torch

from peerloom.node.models.generators.generator import prompt_numbers
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import HIDDEN, unmask
from peerloom.trainer.tasks.levels.judging import Referee
from peerloom.trainer.tasks.levels.network import TRIALS, LevelNetwork
from peerloom.trainer.tasks.levels.packaging import GUIDANCE
from peerloom.trainer.tasks.levels.policy import LevelPolicy

TILES = tuple(".#~@")


def judge(rows):
    shares = {name: "".join(rows).count(tile) / len(rows) ** 2 for name, tile in (("walls", "#"), ("water", "~"))}
    return True, [f"{'more' if share > 0.25 else 'less'} {name}" for name, share in shares.items()]


def policy_for(side, shares, success=(0, 0, 0, 0)):
    """Its examples never have more of both walls and water."""
    rng, referee = np.random.default_rng(0), Referee(judge, Legend((side, side), TILES, ("@",)))
    grids = [rng.choice(3, (side, side), p=[1 - sum(each), *each]) for each in rng.uniform(0.05, 0.45, (600, 2))]
    examples = referee.judge(referee.rows(np.array(grids)), learn_phrases=True)
    both = prompt_numbers(referee.legend, ["more walls", "more water"])
    torch.manual_seed(0)
    network = LevelNetwork(referee.legend, 8).requires_grad_(False)
    network.actions.zero_()
    network.overall[-1].bias[:] = torch.tensor([*np.log([*shares, 1]), *np.repeat(success, TRIALS)])
    policy = LevelPolicy(network, referee.legend, GUIDANCE)
    return policy.study(examples[(examples["description"] != both).any(axis=1)]), referee.legend


def terrain(policy, legend, phrases=(), count=30):
    prompt = torch.from_numpy(prompt_numbers(legend, phrases))

    def predict(rows, grids):
        cells, _ = policy(torch.from_numpy(grids), prompt.expand(len(rows), -1), torch.zeros(len(rows), 1))
        return cells.numpy() - 1e4 * (np.arange(len(TILES)) == 3), None

    return unmask(predict, np.full((count, *legend.shape), HIDDEN), [], np.random.default_rng(0))


@pytest.mark.parametrize("side", [8, 12])
@pytest.mark.parametrize(
    ("shares", "phrases"),
    [((0.6, 0.2, 0.2), ["more walls", "more water"]), ((0.5, 0.3, 0.2), ["less walls", "more water"])],
)
def test_amounts_follow_the_prompt_even_in_a_combination_that_no_example_has(side, shares, phrases):
    policy, legend = policy_for(side, shares)

    def obeyed(prompt):
        return np.mean([judge(legend.rows(grid))[1] == phrases for grid in terrain(policy, legend, prompt)])

    assert obeyed(phrases) > 0.8 > 0.3 > obeyed([])


def test_with_no_prompt_sparse_terrain_keeps_its_share_whatever_promises_success():
    grids = terrain(*policy_for(8, (0.9, 0.09, 0.01), success=(3, -1, 0, 0)), count=100)
    assert np.bincount(grids.ravel()) / grids.size == pytest.approx([0.9, 0.09, 0.01], rel=0.3)


def test_uneven_guidance_moves_sparse_terrain_and_adds_none():
    policy, legend = policy_for(8, (0.9, 0.09, 0.01))
    policy.network.actions[len(TILES) + TRIALS].normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    walls = terrain(policy, legend, count=100) == 1
    assert walls.mean() == pytest.approx(0.09, rel=0.25)
    assert walls.mean(axis=0).max() > 0.3


def test_scores_do_not_magnify_the_error_of_a_runtimes_sigmoid():
    """ONNX Runtime's may give anything from 0 to 1e-7 for a hopeless action, and an export must match the module."""
    inputs = torch.full((1, 8, 8), HIDDEN), torch.zeros((1, 8), dtype=torch.long), torch.zeros(1, 1)
    slim, none = (policy_for(8, (0.6, 0.2, 0.2), (0, 0, 0, logit))[0](*inputs)[0] for logit in (np.log(1e-7), -99))
    assert (slim - none).abs().max() < 1e-4 * none.abs().max()

"""The intervals that rollouts and experiments share."""

import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.schema import Field, Stream
from peerloom.trainer.registry.rollout.intervals import UNBOUNDED, GroupOutcomes, MetricRange, difference, t_quantile


def group(values, limits=UNBOUNDED):
    outcomes = GroupOutcomes(limits)
    for player, value in enumerate(values):
        outcomes.add(player.to_bytes(2), value)
    return outcomes


@pytest.mark.parametrize(("tail", "freedom", "exact"), [(0.025, 2, 4.303), (0.025, 10, 2.228), (0.0005, 40, 3.551)])
def test_t_quantiles_match_the_table(tail, freedom, exact):
    assert 0.999 < t_quantile(-statistics.NormalDist().inv_cdf(tail), freedom) / exact < 1.05


@pytest.mark.parametrize(
    ("field", "limits"),
    [
        (Field("m", "bool"), (0, 1)),
        (Field("m", "uint8", classes=5), (0, 4)),
        (Field("m", "uint16", max=500), (0, 500)),
        (Field("m", "float32", min=0), (0, math.inf)),
        (Field("m", "float32"), UNBOUNDED),
    ],
)
def test_a_range_comes_from_the_declaration(field, limits):
    assert MetricRange.of(Stream("play", (Field("x", "bool"),), (field,)), "m") == limits


def test_a_known_range_narrows_the_interval_of_a_few_devices():
    scores = [60, 71, 82], [190, 210, 225, 234, 243, 258, 278]
    unknown, from_zero, both = (
        difference(*(group(each, limits) for each in scores), 0.05 / 3)
        for limits in (UNBOUNDED, MetricRange(0), MetricRange(0, 300))
    )
    assert unknown.high > from_zero.high > both.high > 234 - 71
    assert -300 < both.low < 0 < both.high <= 300.001


def test_players_who_all_agree_do_not_prove_that_nothing_can_differ():
    few, many = (difference(*[group([0] * players, MetricRange(0, 1))] * 2, 0.05) for players in (10, 1000))
    assert few.high > 0.25
    assert 0.003 < many.high < 0.03


@given(st.lists(st.tuples(st.integers(0, 11), st.floats() | st.floats(-1, 1)), max_size=60), st.booleans())
def test_any_outcomes_give_a_finite_interval_around_the_difference_and_inside_the_range(episodes, is_bounded):
    limits = MetricRange(-1, 1) if is_bounded else UNBOUNDED
    groups, counted = (GroupOutcomes(limits), GroupOutcomes(limits)), ({}, {})
    for player, value in episodes:
        if groups[player % 2].add(bytes([player]), value):
            counted[player % 2].setdefault(player, []).append(value)
    if (found := difference(*groups, 1e-9)) is not None:
        control, candidate = (statistics.fmean(map(statistics.fmean, each.values())) for each in counted)
        slack = 1e-6 * max(abs(value) for each in counted for values in each.values() for value in values) + 1e-100
        assert all(map(math.isfinite, found))
        assert found.low - slack <= candidate - control <= found.high + slack
        assert not is_bounded or -2.001 < found.low <= found.high < 2.001


@pytest.mark.parametrize(
    ("draw", "limits", "gain"),
    [
        (lambda rng, skill, better: rng.random() < 0.6 * skill + 0.3 * better, MetricRange(0, 1), 0.3),
        (lambda rng, skill, better: rng.random() < 0.01 + 0.04 * better, MetricRange(0, 1), 0.04),
        (lambda rng, skill, better: rng.expovariate(1) * (1 + 2 * better), MetricRange(0), 2),
        (lambda rng, skill, better: rng.gauss(1e9, 1 + 9 * better), UNBOUNDED, 0),
    ],
    ids=["skill", "rare", "skewed", "noisier"],
)
def test_the_true_difference_stays_inside_however_often_one_looks(draw, limits, gain):
    missed = 0
    for seed in range(60):
        rng, groups = random.Random(seed), (GroupOutcomes(limits), GroupOutcomes(limits))
        skills = [rng.random() for _ in range(80)]
        for player in rng.choices(range(80), k=300):
            groups[player < 20].add(bytes([player]), draw(rng, skills[player], player < 20))
            if (found := difference(*groups, 0.05)) and not found.low <= gain <= found.high:
                missed += 1
                break
    assert missed <= 3

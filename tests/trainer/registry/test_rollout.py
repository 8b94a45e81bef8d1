"""The test that judges a stage, the changes of state, and the whole loop from outcomes to a rollback."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Port, Signature
from peerloom.node.releases.format import EARLIER_MAX
from peerloom.node.releases.spec import RolloutSpec
from peerloom.trainer.registry.rollout.comparison import Goal, StageVerdict, Tally
from peerloom.trainer.registry.rollout.state import ModelReleaseState, made_stable, rolled_back, staged
from peerloom.trainer.registry.rollout.times import seconds_of, time_text
from tests.support.releasing import PROJECT
from tests.support.rollouts import even, play_end_to_end, play_rules

SPEC = RolloutSpec(metric="won")


def test_a_worse_model_is_rolled_back_and_an_equal_one_is_not():
    assert {play_rules(seed, 0.15).outcome for seed in range(1000, 1010)} == {"rolled back"}
    assert {play_rules(seed, 0.0, pace=10).outcome for seed in range(1000, 1010)} == {"everyone"}


@pytest.mark.slow
def test_on_1000_devices_a_loss_of_5_points_is_told_from_none():
    slipped, passed = (
        sum(play_rules(seed, loss, chance=even, pace=10).outcome == "everyone" for seed in range(1000, 1100))
        for loss in (0.05, 0.0)
    )
    assert slipped <= 5
    assert passed >= 95


def test_a_small_network_lets_an_equal_model_through_within_three_time_limits():
    endings = [play_rules(seed, 0.0, players=30, pace=3) for seed in range(100)]
    assert sum(ending.outcome == "everyone" for ending in endings) >= 95
    assert max(ending.episodes for ending in endings) < 3.1 * 3


@pytest.mark.parametrize(
    ("goal", "gain", "verdict"),
    [
        (Goal.MATCH, 0, StageVerdict.NOT_WORSE),
        (Goal.MATCH, -0.07, StageVerdict.WORSE),
        (Goal.BEAT, 0, StageVerdict.NOT_BETTER),
        (Goal.BEAT, 0.07, StageVerdict.BETTER),
        (Goal.COME_NEAR, -0.07, StageVerdict.NOT_WORSE),
        (Goal.COME_NEAR, -0.2, StageVerdict.WORSE),
    ],
)
def test_the_goal_says_how_good_a_candidate_must_be(goal, gain, verdict):
    rng, tally = random.Random(0), Tally(SPEC, goal)
    for turn in range(25_000):
        tally.add((turn % 1000).to_bytes(2), turn % 2 == 1, rng.random() < 0.5 + gain * (turn % 2))
    assert tally.verdict(50, time_up=True, online=1000)[0] is verdict


@pytest.mark.parametrize(("loss", "outcome"), [(0.8, "rolled back"), (-0.8, "everyone")])
def test_outcomes_in_sealed_shards_decide_a_rollout(tmp_path, loss, outcome):
    project = PROJECT.replace('metric = "won"', 'metric = "won", stages = [50, 100], tolerance = 0.3')
    ending = play_end_to_end(tmp_path, 30, loss, project)
    assert ending.outcome == outcome


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, level: rng.random() < level,
        lambda rng, level: rng.random() < 0.03,
        lambda rng, level: rng.random() < 0.97,
        lambda rng, level: rng.lognormvariate(3 * level, 1.5),
        lambda rng, level: 0.1,
    ],
    ids=["skill", "rare wins", "rare losses", "long tail", "constant"],
)
def test_an_equal_model_survives_any_number_of_looks_in_a_small_uneven_network(draw):
    condemned = 0
    for seed in range(100):
        rng, tally = random.Random(seed), Tally(SPEC)
        levels, activity = [rng.random() for _ in range(40)], [rng.lognormvariate(0, 1) for _ in range(40)]
        for player in rng.choices(range(40), activity, k=400):
            tally.add(bytes([player]), player < 10, draw(rng, levels[player]))
        condemned += tally.verdict(50, time_up=True, online=40)[0] is StageVerdict.WORSE
    assert condemned <= 5


def test_one_player_counts_once_however_much_or_wildly_they_play():
    rng, tally = random.Random(0), Tally(SPEC)
    for turn in range(5000):
        tally.add(b"loser", True, rng.choice([0.0, 0.0, math.nan, math.inf, -1e308]))
        tally.add(bytes([turn % 200]), turn % 200 < 50, rng.random() < 0.5)
    assert tally.comparison.candidate_players == 51
    assert tally.comparison.low < 0 < tally.comparison.high


@pytest.mark.parametrize(("direction", "verdict"), [("higher", StageVerdict.NOT_WORSE), ("lower", StageVerdict.WORSE)])
def test_the_direction_says_which_way_is_worse(direction, verdict):
    rng, tally = random.Random(0), Tally(RolloutSpec(metric="seconds", direction=direction))
    for player in range(200):
        tally.add(bytes([player]), player % 4 == 0, rng.gauss(60 + 20 * (player % 4 == 0), 5))
    found, seen = tally.verdict(25, time_up=False, online=200)
    assert found is verdict
    assert seen.low < 20 < seen.high


def test_one_busy_player_does_not_widen_a_stage_in_a_large_network():
    tally = Tally(SPEC)
    for _ in range(30):
        tally.add(b"first", False, 1.0)
    assert tally.verdict(5, time_up=False, online=500)[0] is None
    assert tally.verdict(5, time_up=False, online=1)[0] is StageVerdict.NEEDS_PLAYERS
    assert tally.verdict(50, time_up=False, online=1)[0] is None


@given(st.lists(st.tuples(st.sampled_from(["stage", "everyone", "back", "back to"]), st.integers(0, 11)), max_size=40))
def test_any_orders_leave_a_coherent_plan(orders):
    state, rng = ModelReleaseState(), random.Random(0)

    def signature_of(version):
        return Signature((Port("x", "float32", (int(version) % 3,)),), (Port("y", "float32", (int(version) % 2,)),))

    for verb, number in orders:
        version = f"{number:064}"
        if verb == "stage":
            state = staged(state, version, SPEC, signature_of, 0.0, rng)
        elif verb == "everyone":
            state = made_stable(state, version, signature_of)
        else:
            stable = state.plan.stable
            try:
                state, withdrawn = rolled_back(state, signature_of, version if verb == "back to" else None)
            except UsageError:
                continue
            assert withdrawn != state.plan.stable
            assert withdrawn != stable or withdrawn not in (*state.plan.versions, *state.previous)
        plan = state.plan
        assert plan.trial is None or plan.trial.version != plan.stable
        assert len({int(each) % 6 for each in (plan.stable, *plan.earlier)}) == 1 + len(plan.earlier) <= 1 + EARLIER_MAX


@pytest.mark.parametrize("stages", [(0.05, 0.25, 1.0), (25, 5, 100), (5, 5, 100)])
def test_stages_rise_to_100(stages):
    with pytest.raises(ValueError, match="percentages"):
        RolloutSpec(stages=stages)


@pytest.mark.parametrize(
    "text",
    ["2030-06-01T18:00:00Z", " 2030-06-01 18:00", "2030-06-01t20:00+02:00", "2030-06-01 18:00 utc", "1906567200"],
)
def test_a_time_can_be_typed_in_several_ways(text):
    assert time_text(seconds_of(text)) == "2030-06-01T18:00:00.000Z"


@given(st.text() | st.from_regex(r"[-+]?[0-9T:Z. -]{1,24}[smhd]?", fullmatch=True))
def test_any_text_is_a_time_or_a_clear_error(text):
    try:
        assert math.isfinite(seconds_of(text))
    except UsageError as error:
        assert "is not a time" in str(error)  # noqa: PT017

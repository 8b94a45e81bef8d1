"""Experiments, from the conclusions that outcomes allow to whole networks of games."""

import random
from collections import Counter

import msgspec
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.signing import unverified_payload
from peerloom.node.models.values import read_values
from peerloom.node.releases.experiment import VALUES_RELEASE, OutcomeMetric
from peerloom.node.sidecar.releases.cohorts import arm_in_unit, arm_of
from peerloom.simnet import simulate
from peerloom.trainer.registry import Terms
from peerloom.trainer.registry.experiments.design import ExperimentDesign, encoded_values, parse_metric, parse_value
from peerloom.trainer.registry.experiments.records import ExperimentRecord
from peerloom.trainer.registry.experiments.report import describe_experiment
from tests.support.experiments import first_winner, new_results
from tests.support.networks import until
from tests.support.releasing import PROJECT, linear, open_world
from tests.trainer.registry.test_registry import lose_and_recover

WON, QUIT = OutcomeMetric("won"), OutcomeMetric("quit", "lower")


def played(results, *arms):
    """Each arm is its number of players, and their chances of each outcome."""
    rng = random.Random(0)
    for arm, (players, chances) in enumerate(arms):
        for player in range(players):
            results.add(player.to_bytes(4), arm, {name: rng.random() < chance for name, chance in chances.items()})
    return results


def test_equal_arms_seldom_give_a_winner_and_a_better_arm_does():
    assert sum(first_winner(seed, (0, 0, 0), 600, regulars=40)[0] is not None for seed in range(40)) <= 2
    assert {first_winner(seed, (0, 0, 0.25), 3000)[0] for seed in range(10)} == {2}


@pytest.mark.parametrize(
    ("direction", "chances", "expected"),
    [
        ("higher", (0.5, 0.6, 0.7), ("winner", 2)),
        ("lower", (0.5, 0.3, 0.4), ("winner", 1)),
        ("lower", (0.5, 0.6, 0.7), ("winner", 0)),
        ("higher", (0.5, 0.5, 0.3), ("no_gain", None)),
    ],
)
def test_the_conclusion_follows_the_deciding_metric(direction, chances, expected):
    results = new_results([30] * 3, OutcomeMetric("won", direction), effect=0.1)
    assert played(results, *((2000, {"won": chance}) for chance in chances)).conclusion() == expected


@pytest.mark.parametrize(("tolerance", "expected"), [(0, ("guardrail", None)), (0.2, ("winner", 1))])
def test_an_arm_cannot_win_past_a_guardrail(tolerance, expected):
    results = new_results([50, 50], guardrails=(OutcomeMetric("quit", "lower", tolerance),))
    arms = (1000, {"won": 0.3, "quit": 0.05}), (1000, {"won": 0.7, "quit": 0.2})
    assert played(results, *arms).conclusion() == expected


@pytest.mark.parametrize(("percents", "expected"), [([50, 50], "sample_ratio"), ([10, 7], "winner")])
def test_missing_players_keep_an_arm_from_winning(percents, expected):
    assert played(new_results(percents), (1000, {"won": 0.5}), (700, {"won": 0.7})).conclusion()[0] == expected


def test_the_estimate_hardly_moves_as_players_arrive_and_gives_the_time_at_their_pace():
    results = new_results([50, 50], effect=0.05)
    assert results.players_needed() is None
    before = results.players_needed(deviation=0.5)
    played(results, (300, {"won": 0.5}), (300, {"won": 0.5}))
    report = describe_experiment(ExperimentRecord("lives", VALUES_RELEASE, results.experiment), results, 0, 86400)
    assert report["estimate"]["players"] == pytest.approx(before, rel=0.05)
    assert 3130 < before < 2.1 * 3130, "a test of fixed size needs 3,130"
    assert report["summary"].endswith("600 have reported. At the pace so far, that is 10 days more.")


def test_devices_fall_into_arms_by_their_shares_and_independently_in_each_experiment():
    one = new_results([10, 30, 40]).experiment
    other, rng = msgspec.structs.replace(one, id=b"1" * 16), random.Random(0)
    units = [
        [(arm_of(each, secret) or ("", b""))[1] for each in (one, other)] for secret in map(rng.randbytes, [32] * 4000)
    ]
    shares = Counter(arm_in_unit(one, unit) for unit, _ in units)
    assert [shares[arm] / 40 for arm in (0, 1, 2, None)] == pytest.approx([10, 30, 40, 20], abs=2.5)
    assert sum(arm_in_unit(one, a) == arm_in_unit(other, b) == 2 for a, b in units) / 40 == pytest.approx(16, abs=2)
    assert {arm_in_unit(one, unit) for _, unit in units} == {None} == {arm_in_unit(one, one.id + b"\3")}


@pytest.mark.parametrize(
    ("typed", "encoded"),
    [("3", "3"), ("-.5", "-0.5"), ("True", "true"), ("hard", '"hard"'), ('"3"', '"3"'), ("nan", '"nan"'), ("", '""')],
)
def test_values_are_read_as_a_person_means_them(typed, encoded):
    assert encoded_values([parse_value(typed), None]) == [encoded, "null"]


@given(st.text() | st.from_regex(r'[-\[\]{}":,.0-9e]{1,12}|won(:lower|:higher)?(:[-0-9.einfa]{1,5})?', fullmatch=True))
def test_any_text_is_understood_or_refused_clearly(text):
    for parse in (
        parse_metric,
        lambda t: parse_metric(t, is_guardrail=True),
        lambda t: encoded_values([parse_value(t)]),
    ):
        try:
            assert parse(text)
        except UsageError as error:
            assert str(error)  # noqa: PT017


async def test_mistakes_are_refused_and_sign_nothing(tmp_path, autojump_clock):
    async with open_world(tmp_path, edges=1, daemon=False) as world:
        await world.submit(linear(1))
        for name, design, message in [
            ("lives", ExperimentDesign(WON, values=[3]), "2 to 8 arms"),
            ("lives", ExperimentDesign(WON), "--value"),
            ("lives", ExperimentDesign(WON, values=[3, "4,5"]), "different types"),
            ("lives", ExperimentDesign(WON, values=["a", "b" * 1000]), "limit is 1,000"),
            ("lives", ExperimentDesign(WON, values=[3, 4], percents=[60, 60]), "100 at most"),
            ("lives", ExperimentDesign(OutcomeMetric("wonn"), values=[3, 4]), "did you mean 'won'"),
            ("lives", ExperimentDesign(WON, values=[3, 4], guardrails=[QUIT]), "no outcome 'quit'"),
            ("my lives", ExperimentDesign(WON, values=[3, 4]), "cannot name a value"),
            ("bot", ExperimentDesign(WON, values=[3, 4]), "is a model"),
            ("bot", ExperimentDesign(WON, versions=["stable", "0000"]), "no version"),
        ]:
            with pytest.raises(UsageError, match=message):
                await world.order("start_experiment", name, design)
        with pytest.raises(UsageError, match="cannot name a model"):
            await world.submit(linear(1), VALUES_RELEASE)
        assert (world.registry.experiments.reports(stopped=True), len(world.registry.log("bot"))) == ([], 1)


async def test_versions_are_compared_while_new_ones_wait_and_games_of_0_2_0_see_only_the_stable_one(
    tmp_path, autojump_clock
):
    async with open_world(tmp_path, edges=1) as world:
        stable, bold, timid = (linear(seed) for seed in range(3))
        await world.submit(stable)
        for version in (bold, timid):
            await world.submit(version, terms=Terms(register_only=True))
        versions = [stable.hash, bold.hash, timid.hash]
        await world.order("start_experiment", "bot", ExperimentDesign(WON, versions=["stable", *versions[1:]]))
        devices = [await world.device() for _ in range(8)]
        await until(lambda: all(device.assignment() and device.assignment().unit for device in devices))
        before = [device.assignment() for device in devices]
        assert all(each.version == versions[each.unit[-1]] for each in before)
        assert len({each.version for each in before}) > 1
        await devices[0].stop()
        (devices[0].home / "models" / "assignments").unlink()
        devices[0] = await world.device(devices[0].name)
        await until(lambda: devices[0].assignment() == before[0])

        theirs = msgspec.msgpack.decode(unverified_payload(world.envelope()))
        assert (theirs["plan"]["stable"], theirs["plan"]["trial"]) == (stable.hash, None)
        assert list(theirs["signatures"]) == [stable.hash], "0.2.0 refuses a release with any other"

        assert (await world.submit(linear(4))).retry
        with pytest.raises(UsageError, match="experiment stop bot"):
            await world.submit(linear(4), terms=Terms(everyone=True))
        with pytest.raises(UsageError, match="no winner to keep"):
            await world.order("stop_experiment", "bot", "winner")
        await world.order("stop_experiment", "bot", "c")
        await until(lambda: all(device.runs(timid.hash) and not device.assignment().unit for device in devices))
        assert "keeping C" in world.registry.experiments.report("bot")["stopped"]["reason"]

        await world.order("start_experiment", "bot", ExperimentDesign(WON, versions=["stable", "stable"]))
        await world.order("pin", "bot")
        assert [each["stopped"]["action"] for each in world.registry.experiments.reports(stopped=True)] == [
            "pin",
            "experiment",
        ]


async def test_devices_in_no_arm_get_the_value_that_is_set_and_a_recovered_studio_knows_it(tmp_path, autojump_clock):
    async with open_world(tmp_path, edges=1) as world:
        devices = [await world.device() for _ in range(8)]

        def lives():
            return {(each := read_values(device.home / "models").get("lives")) and each.json for device in devices}

        await world.order("set_value", "lives", 2)
        await world.order("start_experiment", "lives", ExperimentDesign(WON, values=[4, 4], percents=[25, 25]))
        await until(lambda: lives() == {"2", "4"})
        await lose_and_recover(world)
        with pytest.raises(UsageError, match="is in an experiment"):
            await world.order("set_value", "lives", 9)
        await world.order("stop_experiment", "lives")
        await until(lambda: lives() == {"2"})
        assert (world.registry.experiments.values(), world.registry.status()) == ({"lives": 2}, {})
        await world.order("set_value", "lives", None)
        await until(lambda: lives() == {None})


def test_sealed_outcomes_name_a_winner_erasure_takes_them_back_and_the_trainer_acts_on_a_guardrail(tmp_path):
    project = tmp_path / "peerloom.toml"
    project.write_text(PROJECT.replace("[models.judged]", 'quit = { dtype = "bool" }\n[models.judged]'))

    async def play(game):
        for _ in range(5):
            lives, has_ads = game.value("lives", 1), game.value("ads", False)
            with game.episode("play") as episode:
                episode.record(x=game.rng.random())
                episode.outcome(won=lives == 5, quit=has_ads)
        await game.flush()

    async def story(net):
        registry, peer, (old_build, *games) = net.studio.registry, net.studio.peer, net.games
        report = registry.experiments.report
        await registry.start_experiment(peer, "lives", ExperimentDesign(WON, values=[None, 5]))
        await registry.start_experiment(peer, "ads", ExperimentDesign(WON, values=[False, True], guardrails=[QUIT]))
        await net.until(lambda: all(game.value("ads") is not None for game in games))
        with old_build.episode("play") as episode:
            episode.record(x=0.0)
            episode.outcome(won=True)
        await old_build.flush()
        async with trio.open_nursery() as nursery:
            for game in games:
                nursery.start_soon(play, game)
        await net.until(lambda: sum(arm["episodes"] for arm in report("lives")["arms"]) == 5 * len(games))
        assert (report("lives")["players"], report("lives")["winner"]) == (len(games), "B")

        await net.until(lambda: not any(game.value("ads", False) for game in games))
        assert "by the trainer, since B (true) breaches a guardrail: quit is 1" in report("ads")["stopped"]["reason"]

        await games[0].forget()
        await net.until(lambda: report("lives")["players"] == len(games) - 1)
        await registry.stop_experiment(peer, "lives", "winner")
        await net.until(lambda: all(game.value("lives", 1) == 5 for game in net.games))
        assert not any(game.loader.context()["units"] for game in net.games)

    result = simulate(story=story, project=project, games=25, edges=1)
    assert result.ok, result.violations

"""Releases and models in Chromium, through onnxruntime-web."""

import dataclasses
import time

import numpy as np
import pytest
import trio
from playwright.sync_api import Error

from peerloom.node.models import Model, Session
from peerloom.node.releases import protocol
from peerloom.node.releases.protocol import Payload
from peerloom.node.sidecar.releases.cohorts import choices
from peerloom.trainer.playing.slots import empty_slot, load_into
from peerloom.trainer.registry.admission import Terms
from peerloom.trainer.registry.signer import release_in
from tests.clients.browser.site import run, status, until
from tests.node.models.examples import counter, drawing_policy, list_echo, mlp, nudged, scaled_sum, with_weights
from tests.node.releases.test_attacks import STRANGER, release_of, update_of
from tests.support.processes import wait_for
from tests.support.releasing import linear

FALLBACK = {"y": "fallback"}


def with_bot(site, page=None, name="bot", **options):
    page = site.open(page, models=True, **options)
    run(page, "window.bot = node.model(argument, {fallback: () => ({y: 'fallback'})})", name)
    return page


def comes_to_run(page, version):
    until(page, f"bot.version === {version!r}" if version else "bot.version === null")


def ask(page, **inputs):
    return run(page, "return bot.run(argument)", inputs)


def test_it_follows_snapshots_diffs_and_rollbacks_and_starts_offline_with_its_last_version(site, world):
    page = with_bot(site, consent=True)
    assert ask(page, x=[0] * 48) == FALLBACK
    samples = {"x": np.random.default_rng(0).normal(size=(400, 48)).astype(np.float32)}
    large = mlp((48, 512, 512, 5))  # Two chunks.
    first = world.release(large)
    comes_to_run(page, first)
    run(page, "window.letGo = bot.hold()")
    second = world.release(nudged(large, 0.001))
    world.do(world.order, "deliver")
    assert run(page, "return [await bot.wait({newerThan: bot.version, timeoutS: 0.2}), bot.version]") == [False, first]
    run(page, "letGo()")
    comes_to_run(page, second)

    expected = Session(world.registry.version("bot")).run_batch({"x": samples["x"][:9]})
    script = """const answers = await bot.batch(argument.map(x => ({x, ignored: 1})));
        return [answers.map(each => each.action), answers.map(each => [...each.probabilities])];"""
    actions, probabilities = run(page, script, samples["x"][:9].tolist())
    assert actions == expected["action"].tolist()
    assert np.allclose(probabilities, expected["probabilities"], atol=1e-4)
    until(page, "!(await node.status()).releases.stale")

    async def adoption():
        return [edge.part.status()["releases"]["adoption"]["bot"] for edge in world.edges]

    wait_for(lambda: {second: 1} in world.do(adoption))

    world.do(world.order, "rollback", "bot")
    comes_to_run(page, first)
    with world.stopped():
        site.quit()
        page = with_bot(site)
        comes_to_run(page, first)
    world.do(world.order, "rollback", "bot", "fallback")
    comes_to_run(page, None)
    assert ask(page, x=[0] * 48) == FALLBACK


def test_state_drift_failures_and_changed_ports(site, world):
    page = with_bot(site)
    comes_to_run(page, world.release(scaled_sum(2, samples={"x": np.linspace(0, 1, 64)})))
    assert [ask(page, x=x) for x in (1, 100, 100, 100, 1)] == [{"y": 2}, {"y": 200}, {"y": 200}, FALLBACK, {"y": 2}]
    assert [ask(page, **inputs) for inputs in ({}, {"x": "1"}, {"x": [1]}, {"x": np.nan})] == [FALLBACK] * 4
    assert run(page, "return bot.status()")["reason"] == "inference failed: output 'y' holds NaN or infinity"
    with pytest.raises(Error, match="model 'bot' cannot answer: input 'x' is missing"):
        run(page, "await node.model('bot').run({})")

    wider = world.release(scaled_sum(3, names=("x", "z")))
    until(page, f"bot.status().assigned === {wider!r}")
    assert [ask(page, x=1), ask(page, x=1, z=1)] == [{"y": 2}, {"y": 6}]
    renamed = world.release(counter())
    until(page, f"bot.status().assigned === {renamed!r}")
    assert ask(page, x=1, z=1) == {"y": 6}
    assert "does not give the output 'y'" in run(page, "return bot.status()")["reason"]

    fresh = with_bot(site)
    comes_to_run(fresh, renamed)
    script = """const calls = [bot.run({x: [1]}), bot.run({x: [2]}), node.model("bot").run({x: [5]})];
        bot.reset();
        return (await Promise.all([...calls, bot.run({x: [1]})])).map(answer => answer.total[0]);"""
    assert run(fresh, script) == [1, 3, 5, 1]


@pytest.mark.parametrize("policy", [drawing_policy, mlp])
def test_act_draws_what_python_draws_from_the_same_seeds(site, world, policy):
    page, version, x = with_bot(site), policy(), [0.5, 0.0, -0.5, 0.25]
    assert run(page, "return bot.act({x: argument}, {seed: 1})", x) == FALLBACK
    comes_to_run(page, world.release(version))
    load_into(slot := empty_slot("bot"), version)
    expected = Model(slot).act_batch(x=[x] * 60, seed=-7, temperature=2)["action"].tolist()
    script = """const many = Array(60).fill({x: argument}), unseeded = new Set();
        for (const sample of many) unseeded.add((await bot.act(sample)).action);
        const [one, plain] = [await bot.act(many[0], {seed: -7, temperature: 2}), await bot.run(many[0])];
        const answers = await bot.actBatch(many, {seed: -7, temperature: 2});
        return [answers.map(each => each.action), one.action, plain.action, Object.keys(one), unseeded.size > 1];"""
    likeliest = Model(slot)(x=x)["action"]
    assert run(page, script, x) == [expected, expected[0], likeliest, ["action", "probabilities"], True]
    with pytest.raises(Error, match="temperature must be"):
        run(page, "await bot.act({x: argument}, {temperature: -1})", x)


def test_state_ends_with_its_episode_for_a_handle_and_for_each_player_of_a_batch(site, world):
    page = with_bot(site)
    comes_to_run(page, world.release(counter()))
    script = """const step = async () => (await bot.run({x: [1]})).total[0], seen = [await step()];
        for (let game = 0; game < 2; game++) {
            const episode = node.episode("play");
            seen.push(await step(), await step());
            episode.end();
        }
        const [ann, other] = [node.episode("play", {player: "ann"}), node.episode("play")];
        const players = ["ann", other];
        const both = async () => (await bot.batch([{x: [1]}, {x: [10]}], {players})).map(each => each.total[0]);
        seen.push(await both(), await both());
        ann.end();
        node.episode("play", {player: "ann"});
        return [...seen, await both(), await bot.act({x: [1]})];"""
    assert run(page, script) == [1, 1, 2, 1, 2, [1, 10], [2, 20], [1, 30], FALLBACK]


def test_it_refuses_forged_replayed_corrupt_and_broken_releases(site, world):
    def serve(*script):
        """Every edge sends these to a page that now opens."""

        async def feed(caller, request, send):
            for each in script:
                await send(each)
            await trio.sleep_forever()

        async def payload(caller, wanted):
            return Payload(b"other bytes")

        for edge in world.edges:
            edge.peer.serve_feed(protocol.FOLLOW, feed)
            edge.peer.serve(protocol.PAYLOAD, payload)
        page.reload()
        with_bot(site, page)

    world.release(linear(0))
    old, good = world.envelope(), world.release(linear(1))
    page = with_bot(site)
    comes_to_run(page, good)
    not_finite = with_weights(linear(2), w=np.full((16, 16), np.nan, np.float32))
    wrong_answers = dataclasses.replace(linear(3), probes=linear(4).probes)
    for update, sign in (
        (release_of(world, linear(9), STRANGER, number=3), "counters.release_untrusted"),
        (update_of(world, old), "counters.release_replayed"),
        (update_of(world, release_of(world, linear(9), number=3).release), "counters.release_payload_corrupt"),
        (release_of(world, not_finite, number=4), "models.bot.reason?.includes('not finite')"),
        (release_of(world, wrong_answers, number=5), "models.bot.reason?.includes('known answers')"),
    ):
        serve(update)
        until(page, f"(await node.status()).{sign}")
        comes_to_run(page, good)

    world.studio.rotate_key(["release"])
    with world.stopped():
        pass
    comes_to_run(page, world.release(linear(5)))  # Its number is lower, and its key's epoch higher.


@pytest.mark.slow
def test_a_trial_is_reported_with_the_samples_and_a_schedule_is_kept(site, world):
    stable = world.release(linear(0), "judged")
    trial = world.release(linear(1), "judged")
    page = with_bot(site, name="judged", consent=True)
    secret = until(
        page,
        """new Promise(async done => {
            const opening = indexedDB.open((await indexedDB.databases())[0].name);
            opening.onsuccess = () => {
                const request = opening.result.transaction("meta").objectStore("meta").get("cohort secret");
                request.onsuccess = () => done(request.result && [...request.result]);
            };
        })""",
    )
    version, unit = choices(release_in(world.envelope("judged")).plan, bytes(secret), due=False)[0]
    assert version in (stable, trial)
    comes_to_run(page, version)
    assert run(page, "node.episode('play').record({serial: 1}); return node.flush({timeoutS: 120})")
    context = world.episodes("play")[0].context
    assert (context.versions, context.assigned, context.units) == tuple({"judged": x} for x in (version, version, unit))

    at = time.time() + 2
    comes_to_run(page, world.release(linear(2), "judged", terms=Terms(at=at)))
    assert time.time() > at - 0.5


@pytest.mark.slow
def test_a_page_with_no_storage_plays_on_and_gets_models(site, world):
    (site.folder / "framed.html").write_text('<iframe sandbox="allow-scripts" src="blank.html"></iframe>')
    frame = with_bot(site, site.tab("/framed.html").frames[1], consent=True)
    assert not run(frame, "return node.episode('play').record({serial: 1})")
    assert run(frame, "return [await node.flush(), await node.forget(), node.erasureCode()]") == [False, False, None]
    assert status(frame)["capture"]["dropped"] == {"no_storage": 1}
    comes_to_run(frame, world.release(scaled_sum(2)))
    assert ask(frame, x=4) == {"y": 8}


def test_a_list_is_padded_and_counted(site, world):
    page = with_bot(site)
    comes_to_run(page, world.release(list_echo()))
    script = """const lists = [[[1, 2], [3, 4]], [], Uint8Array.of(5, 6), [[1, 2], [1, 2], [1, 2], [1, 2]]];
        const answers = await bot.batch(lists.slice(0, 3).map(units => ({units})));
        return [answers.map(each => [each.count, ...each.padded]), await bot.run({units: lists[3]})];"""
    assert run(page, script) == [[[2, 1, 2, 3, 4, 0, 0], [0] * 7, [1, 5, 6, 0, 0, 0, 0]], FALLBACK]

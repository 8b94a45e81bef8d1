"""The built-in scenarios, and promises that only a whole network can keep."""

import errno
import itertools
from collections import Counter

import pytest
import trio

from peerloom.datavault.schema import schema_of
from peerloom.simnet import made_up_version
from peerloom.simnet.invariants.samples import dataset
from peerloom.simnet.world.ledger import samples_in
from peerloom.simnet.world.workload import play_episode


async def play_and_flush(game, samples=5):
    play_episode(game, schema_of(game.peer.trust_store.current).stream("play"), samples)
    assert await game.flush()


@pytest.mark.parametrize("seed", [0, 1])
def test_chaos(simnet, seed):
    assert simnet("chaos", seed=seed).samples > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["steady", "churn", "partition", "hostile"])
def test_the_other_built_in_scenarios(simnet, name):
    assert simnet(name).samples > 0


@pytest.mark.parametrize(
    ("lie", "counter"),
    [("replay", "release_replayed"), ("forge", "release_untrusted"), ("withhold", "release_edge_silent")],
)
def test_a_lie_about_releases_is_counted_and_changes_nothing(simnet, lie, counter):
    async def story(net):
        game = net.games[0]
        await net.studio.publish("bot", made_up_version(1))
        await net.sleep(2)
        async with net.fault(lie, "edge-1"):
            await net.studio.publish("bot", made_up_version(2))
            await net.until(lambda: game.assignments["bot"].release == 2)
            async with net.fault("stop", "edge-2"):
                await net.until(lambda: game.counters[counter])
                assert game.assignments["bot"].release == 2

    simnet(story=story, edges=2, games=1)


def test_a_release_that_met_a_full_disk_is_not_undone_by_a_restart(simnet):
    async def story(net):
        game = net.games[0]
        await net.studio.publish("bot", made_up_version(1))
        await net.until(lambda: game.assignments)
        async with net.fault("full_disk", "games"):
            await net.studio.publish("bot", made_up_version(2))
            await net.until(lambda: game.counters["release_not_saved"])
        await net.until(lambda: game.assignments["bot"].release == 2)
        async with net.fault("partition", "games"):
            await game.restart()
            await net.sleep(10)
            assert game.assignments["bot"].release == 2

    simnet(story=story, edges=1, games=1)


def test_play_after_an_erasure_is_kept_when_a_power_cut_took_the_spool(simnet):
    async def story(net):
        game = net.games[0]
        for _ in range(3):  # Each run of the game has a segment of its own.
            await game.restart()
            await play_and_flush(game)
        async with game.down():
            for segment in (game.home / "spool").glob("0*"):
                segment.unlink()
        play_episode(game, schema_of(game.peer.trust_store.current).stream("play"), 5)
        assert await game.forget()
        await play_and_flush(game)

    assert simnet(story=story, edges=1, games=1, settle_s=20).samples == 5


def test_the_trainer_waits_out_a_disk_error(simnet, monkeypatch):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    async def story(net):
        with monkeypatch.context() as patch:
            patch.setattr(net.studio.node.catalog, "refresh", refuse)
            await net.sleep(3)
        await play_and_flush(net.games[0])

    assert simnet(story=story, edges=1, games=1).samples == 5


def test_ten_edges_survive_the_loss_of_any_two(simnet):
    def survives(store, losses):
        return all(
            set().union(*kept) == set().union(*store) for kept in itertools.combinations(store, len(store) - losses)
        )

    async def story(net):
        for _ in range(30):
            await play_and_flush(net.games[0])
        assert survives([set(edge.shards()) for edge in net.edges], 1)
        await net.sleep(10)
        store = [set(edge.shards()) for edge in net.edges]
        assert len(set().union(*store)) == 30
        assert survives(store, 2)
        assert not survives(store, 3)
        most = max(
            itertools.combinations(net.edges, 2), key=lambda pair: len(pair[0].shards().keys() & pair[1].shards())
        )
        async with net.fault("wipe", [edge.name for edge in most]):
            await net.sleep(60)  # Past the grace period, so the eight make up the copies.
            assert set(Counter(cid for edge in net.edges for cid in edge.shards()).values()) == {3}

    simnet(story=story, edges=10, games=1)


def test_a_flood_starves_nobody(simnet):
    async def story(net):
        async with net.fault("flood", "edge-1", amount=16):
            await net.sleep(1)
            for game in net.games:
                with trio.fail_after(2):
                    await play_and_flush(game)

    assert simnet(story=story, edges=1, games=6, games_per_address=6).counters["shards_acknowledged"] > 50


def test_a_rollback_does_not_bring_the_forgotten_back(simnet):
    async def story(net):
        leaver, stayer = net.games

        def held():
            return Counter(game for batch in dataset(net) for game, _ in samples_in(batch))

        for game in net.games:
            await play_and_flush(game)
        await net.until(lambda: held().total() == 10)
        old = net.studio.node.catalog.commit("with both")
        await play_and_flush(stayer)
        async with net.fault("power_cut", ["edge-1", "studio"]):
            assert await leaver.forget()
            async with net.fault("kill", ["edge-2", "edge-3", "game-1"]):
                pass
        await net.until(lambda: held() == {"game-2": 10})
        newest = net.studio.node.catalog.commit("later")
        net.studio.node.catalog.rollback(old)
        assert held() == {"game-2": 5}
        net.studio.node.catalog.rollback(newest)

    simnet(story=story, games=2)

"""Homes that go back in time or run twice, in a whole network."""

from peerloom.simnet import made_up_version
from tests.simnet.test_scenarios import play_and_flush


def test_the_restores_scenario(simnet):
    events = {event["event"] for event in simnet("restores", seed=1, seconds=100).trace.events}
    assert {"restored", "forget"} <= events


def test_a_restored_save_is_forgotten_whole_and_plays_on(simnet):
    async def story(net):
        game = net.games[0]
        await play_and_flush(game)
        async with net.fault("restore", "games"):
            await play_and_flush(game)
        async with net.fault("restore", "games"):
            assert await game.forget()
        await play_and_flush(game, 7)

    assert simnet(story=story, games=1).samples == 7


def test_one_copy_of_a_save_forgets_for_both(simnet):
    async def story(net):
        game = net.games[0]
        await play_and_flush(game)
        async with net.clone(game) as copy:
            await play_and_flush(copy)
            assert await game.forget()
            assert len(game.ledger.forgotten) == 10
            await play_and_flush(copy, 3)
            await play_and_flush(game, 4)

    assert simnet(story=story, games=1).samples == 7


def test_of_two_trainers_one_stops_and_the_newest_model_stays(simnet):
    async def story(net):
        await net.studio.publish("bot", made_up_version(1))
        async with net.fault("restore", "studio"):
            await net.studio.publish("bot", newest := made_up_version(2), everyone=True)
            await net.sleep(30)
        async with net.clone(net.studio) as copy:
            await net.until(lambda: copy.superseded or net.studio.superseded)
            await net.sleep(60)
            assert not (copy.superseded and net.studio.superseded)
        runs = [event["version"] for event in net.site.trace.events if event["event"] == "runs"]
        assert set(runs[runs.index(newest.hash[:12]) :]) == {newest.hash[:12]}

    simnet(story=story, games=1)

import numpy as np
import pytest

from peerloom.node.models import Session
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.export.opsets import at_opset
from peerloom.trainer.tasks.recommendation import ease
from tests.support.live_ops import ITEMS, genre_players, top_ten_share

CLASSES = ITEMS.format(classes=", classes = 210")  # The last ten are never played.
PLAYERS, OTHERS = genre_players(500, 200, 20), genre_players(200, 200, 20, seed=1)


def trained(room):
    return room.finish(room.learner()).version


def ranked(version, **inputs):
    answer = Session(version).run_batch({name: np.array([values]) for name, values in inputs.items()})
    return answer["items"][0].tolist(), answer["scores"][0]


def test_it_ranks_what_goes_with_the_history_and_leaves_that_out(studio):
    version = trained(studio(CLASSES, PLAYERS))
    assert top_ten_share(version, OTHERS) > 0.4  # The most popular ten would get about 0.15.
    items, scores = ranked(version, item=[3, 17])
    assert len(set(items) - {3, 17}) == 100
    assert (np.diff(scores) <= 0).all()
    assert ranked(version, item=[17, 3, 3, 10**12, -1])[0] == items  # Repeats, unknown items and padding do not vote.

    counts = np.bincount(np.concatenate([columns["item"] for columns, _ in PLAYERS]))
    assert counts[ranked(version, item=[])[0][:10]].min() >= np.sort(counts)[-20]

    best, worst = items[0], items[-1]
    for new in (205, 10**9):  # Declared and never played, and not even declared.
        assert ranked(version, item=[3, 17], offered=[worst, 3, new, best])[0] == [best, new, worst]
        assert ranked(version, item=[3, new], offered=[new, best])[0] == [best]
    assert ranked(version, item=[3], offered=[])[0] == []


def test_ids_may_be_any_numbers_and_an_old_opset_ranks_alike(studio):
    spread = [({**columns, "item": columns["item"] * 10**10 + 7}, {}) for columns, _ in PLAYERS]
    old = trained(studio(ITEMS.format(classes="") + "opset = 15", spread))
    assert at_opset(old, 15) is old
    expected = ranked(trained(studio(CLASSES, PLAYERS)), item=[3, 17])[0][:10]
    assert ranked(old, item=[3 * 10**10 + 7, 17 * 10**10 + 7, 8])[0][:10] == [each * 10**10 + 7 for each in expected]


def test_a_weight_favours_what_goes_with_the_item_played_longest(studio):
    version = trained(studio(CLASSES + 'weight = "hours"', PLAYERS))
    genres = np.random.default_rng(0).permutation(200).reshape(-1, 20)
    for hours, genre in (([500, 0], genres[0]), ([0, 500], genres[1])):
        assert np.isin(ranked(version, item=genres[:2, 0], hours=hours)[0][:4], genre).all()
    whole, parts = ranked(version, item=[3], hours=[10.0]), ranked(version, item=[3, 3], hours=[4.0, 6.0])
    np.testing.assert_allclose(whole[1], parts[1], atol=1e-6)


def test_with_repeats_a_mode_that_is_played_again_comes_first(studio):
    players = [({"item": np.array([n % 3] * 4 + [3]), "hours": np.ones(5)}, {}) for n in range(90)]
    version = trained(studio(ITEMS.format(classes=", classes = 4") + "repeats = true", players))
    items = ranked(version, item=[1])[0]
    assert (items[0], sorted(items)) == (1, [0, 1, 2, 3])


def test_blocks_do_about_as_well_as_one_solution(studio, monkeypatch):
    whole = top_ten_share(trained(studio(CLASSES, PLAYERS)), OTHERS)
    monkeypatch.setattr(ease, "ONE_BLOCK_MAX", 64)
    monkeypatch.setattr(ease, "BLOCK", 64)
    assert top_ten_share(trained(studio(CLASSES, PLAYERS)), OTHERS) > whole - 0.04


def test_new_data_gives_a_small_diff_and_a_restart_gives_none(studio):
    room = studio(CLASSES, PLAYERS)
    first = room.finish(learner := room.learner()).version
    room.add(OTHERS[:20])
    second = room.finish(learner).version
    assert 0 < len(make_diff(first, second).payload) < len(make_diff(None, second).payload) / 2
    learner.close()
    assert room.finish(room.learner()).version.hash == second.hash


@pytest.mark.parametrize("is_solving", [False, True])
def test_an_erasure_reaches_the_episodes_and_the_solver(studio, is_solving):
    room = studio(CLASSES, PLAYERS)
    learner, cids = room.learner(), [cid for _, cid, _ in room.catalog.listing("played")]
    while is_solving and not learner.held_shards(cids)["solver"]:
        learner.loader.follow()
        learner.loader.next(may_repeat=False)
        room.now += 1
    if not is_solving:
        room.finish(learner)
    assert cids[0] in learner.held_shards(cids)["episodes"]
    room.studio.vault.add_tokens(room.tokens[:1])
    room.catalog.refresh()
    learner.loader.follow()
    assert not any(learner.held_shards(cids[:1]).values())
    assert room.finish(learner) is not None


def test_a_dataset_past_the_memory_keeps_whole_episodes(studio):
    players = genre_players(3000, 200, 20)
    room = studio(CLASSES + "buffers.memory_mb = 1", players)
    room.finish(learner := room.learner())
    assert learner.loader.samples + learner.loader.held_out_samples == sum(len(each["item"]) for each, _ in players)
    rows = learner.task._store.rows
    assert 2**19 < rows.nbytes <= 2**20
    assert ((np.diff(rows["_offset"]) == 1) | (rows["_offset"][1:] == 0)).all()

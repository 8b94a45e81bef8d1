"""A model that has learned from erased samples is trained afresh."""

import numpy as np
import pytest

from peerloom.trainer.training.learner import Learner
from tests.support.toy import games, project
from tests.trainer.levels import conftest as coins
from tests.trainer.releasing_trainer import releasing_trainer


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """It has trained, with no candidates, on some players. `tokens` erase them."""
    monkeypatch.setattr(Learner, "_offer", lambda self: None)
    with releasing_trainer(tmp_path, project()) as trainer:
        trainer.tokens = trainer.room.add(games(30), shard_rows=100)
        while not trainer.turn()["steps"]:
            pass
        trainer.learner.checkpoint()
        yield trainer


def is_trained_afresh(trainer, *, day):
    """Whether the turn on that day starts with new weights."""
    trainer.restart()
    trainer.clock.days = day
    return trainer.turn()["start"] == "new"


def erase(trainer):
    trainer.room.studio.vault.add_tokens([trainer.tokens.pop()])


def test_an_erasure_is_due_within_30_days_over_restarts_and_once(trainer):
    erase(trainer)
    assert trainer.turn()["retrains_in_days"] == pytest.approx(20, abs=0.1)
    assert not is_trained_afresh(trainer, day=19)
    assert is_trained_afresh(trainer, day=21)
    assert trainer.turn()["retrains_in_days"] is None
    assert not is_trained_afresh(trainer, day=100)
    erase(trainer)
    assert is_trained_afresh(trainer, day=100)


def test_every_holder_of_samples_lets_go_of_an_erased_shard(trainer):
    cids = [cid for _, cid, _ in trainer.room.catalog.listing("play")]
    assert {"bot/buffers", "bot/shuffle_buffer", "bot/checkpoint"} <= trainer.scheduler.held_shards(cids[-1:]).keys()
    erase(trainer)
    trainer.turn()
    assert not trainer.scheduler.held_shards(cids[-1:])
    assert trainer.scheduler.held_shards(cids[:1])


def test_a_generator_lets_go_of_erased_examples_and_ratings(tmp_path):
    (tmp_path / "judge.py").write_text(coins.JUDGE)
    with releasing_trainer(tmp_path, coins.PROJECT, "levels") as trainer:
        room = trainer.room
        tokens = room.add([(coins.columns(coins.sketches(20)), {})]) + room.add(coins.rated(5, rich=True))
        cids = [cid for _, cid, _ in room.catalog.listing("levels")]
        while trainer.turn()["state"] != "training":
            pass
        holders = {f"levels/{name}" for name in ("examples", "played", "feedback", "replay")}
        assert trainer.scheduler.held_shards(cids).keys() == holders
        room.studio.vault.add_tokens(tokens)
        assert trainer.turn()["retrains_in_days"] > 0
        assert not trainer.scheduler.held_shards(cids)


def test_a_clock_that_is_set_back_does_not_put_it_off(trainer):
    erase(trainer)
    assert not is_trained_afresh(trainer, day=15)
    assert is_trained_afresh(trainer, day=-365)


@pytest.mark.parametrize("damage", [None, b"\xc1"], ids=["written by 0.2.0", "damaged"])
def test_weights_of_unknown_age_are_replaced_at_once(trainer, damage):
    file = trainer.room.studio.home / "training/bot/run.msgpack"
    file.write_bytes(damage) if damage else file.unlink()
    assert not is_trained_afresh(trainer, day=0)
    erase(trainer)
    assert is_trained_afresh(trainer, day=0)


def test_shards_that_leave_in_other_ways_are_no_erasure(trainer):
    catalog = trainer.room.catalog
    first, second, _ = (cid for _, cid, _ in catalog.listing("play"))
    trainer.room.studio.vault.retention.retire([first])
    catalog.exclude([second], "Noise")
    assert not is_trained_afresh(trainer, day=100)
    assert len(catalog.removed()) == 2


def test_nothing_of_the_erased_player_is_in_the_next_release(tmp_path):
    with releasing_trainer(tmp_path, project()) as trainer:
        outliers = [(columns | {"seen": columns["seen"] + 50}, outcome) for columns, outcome in games(100, seed=1)]
        trainer.tokens = trainer.room.add(outliers)
        trainer.room.add(games(100))
        trainer.release()
        old = trainer.learner.state
        erase(trainer)
        trainer.clock.days = 21
        entry = trainer.release()
        means = [
            max(float(each.abs().max()) for name, each in state.best.named_buffers() if name.endswith("mean"))
            for state in (old, trainer.learner.state)
        ]
        assert means[0] > 5 > means[1]
        assert entry.record.origin.base is None
        assert "trained afresh: erasures made before 20" in entry.reason
        assert entry.reason.endswith("hold from this release")


@pytest.mark.slow
def test_a_generator_is_trained_afresh(tmp_path):
    (tmp_path / "judge.py").write_text(coins.JUDGE)
    with releasing_trainer(tmp_path, coins.PROJECT.replace("steps = 400", "steps = 30"), "levels") as trainer:
        trainer.tokens = [trainer.room.add([(coins.columns(coins.sketches(200, seed)), {})])[0] for seed in (0, 1)]
        trainer.release()
        old = trainer.candidate.version.tensors
        erase(trainer)
        trainer.clock.days = 21
        entry = trainer.release()
        name = next(name for name in old if name.endswith("mix.weight"))
        assert abs(np.corrcoef(old[name].ravel(), trainer.candidate.version.tensors[name].ravel())[0, 1]) < 0.5
        assert (entry.record.origin.base, entry.record.settings["steps"]) == (None, 30)
        assert entry.reason.endswith("hold from this release")

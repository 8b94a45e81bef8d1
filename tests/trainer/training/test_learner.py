import shutil

import numpy as np
import pytest
import torch
from tensorboardX.proto import event_pb2

from peerloom.node.models import Session
from peerloom.trainer.data import batch_loader
from peerloom.trainer.data.examples import EPISODE
from peerloom.trainer.data.shuffle_buffer import ShuffleBuffer
from tests.support.toy import answers, games, project, train
from tests.support.training import accuracy, merged

FULL = "capacity = 300\nwait_s = 1000"


def batches_of(learner):
    """Collects what the learner trains on from now."""
    seen, original = [], learner.state.train

    def spy(batch, *rest):
        seen.append((learner.loader.is_repeating, batch.rows))
        return original(batch, *rest)

    learner.state.train, learner._offer = spy, lambda: None
    return seen


def test_a_finite_import_gives_better_and_better_candidates_and_then_stops(offline_studio):
    room = offline_studio(project(buffers="", training="first_release_steps = 4\nrelease_every_s = 0"))
    room.add(games(300))
    learner, candidates = room.learner(), []
    assert learner.step() is None
    assert learner.status()["state"] == "filling"
    room.now += 3
    while not (candidates and learner.idle):
        candidates += filter(None, [learner.step()])
    status, last = learner.status(), candidates[-1]
    assert len(candidates) >= 3
    assert status["state"] == "idle"
    assert status["passes"] > 1
    assert status["buffers"]["short"].keys() == {"move=0", "move=1", "move=2"}
    assert accuracy(last.version, merged(games(100, seed=1)), "move") > 0.95
    assert room.catalog.version(last.dataset_version).samples == 3000
    first_score, last_score = learner.judge(candidates[0].version), learner.judge(last.version)
    assert last_score.value == pytest.approx(last.scores["log_likelihood"], abs=1e-4)
    assert last_score.value == room.task().judge(room.catalog)(last.version).value
    assert last_score.gain_over(first_score).low > 0
    assert not first_score.at_least(last_score)
    assert Session(last.version).run_batch(last.samples)["probabilities"].shape[1] == 3
    assert learner.step() is None
    assert learner.status()["steps"] == status["steps"]

    learner.close()
    (events,) = (room.studio.home / "training/bot/curves").iterdir()
    data, tags = events.read_bytes(), set()
    while data:
        length = int.from_bytes(data[:8], "little")
        tags |= {value.tag for value in event_pb2.Event.FromString(data[12 : 12 + length]).summary.value}
        data = data[16 + length :]
    assert tags == {"train/loss", "held_out/log_likelihood", "held_out/accuracy"}
    assert status["curve"][-1]["steps"] == status["steps"]

    for settled in (False, True):
        again = room.learner()
        again.task.pack = lambda objective: (last.version, {})
        assert (room.finish(again) is None) == settled
        again.settle()
        again.step()
        again.close(checkpoint=False)


@pytest.mark.parametrize("held_out", [1e-9, 0.5])
@pytest.mark.parametrize("steps", [1, 20])
def test_one_episode_gives_a_model_whichever_side_it_falls_on(offline_studio, held_out, steps):
    room = offline_studio(project(training=f"held_out = {held_out}"))
    room.rng.seed(0)
    room.add(played := games(1, steps))
    learner = train(room, room.learner())
    assert bool(learner.status()["held_out_samples"]) == (held_out == 0.5)
    assert learner.progress.unoffered
    assert (answers(learner, seen=played[0][0]["seen"])["move"] == played[0][0]["move"]).mean() >= 0.9


def test_with_no_data_it_waits_and_says_so(offline_studio):
    room = offline_studio(project())
    learner = room.learner()
    assert room.finish(learner) is None
    assert learner.status()["state"] == "no data"


def test_full_buffers_give_balanced_batches_of_fresh_samples_only(offline_studio):
    room = offline_studio(project(inputs='["seen", "step"]', buffers=FULL))
    room.add(games(500, move=lambda seen, rng: rng.choice(3, len(seen), p=[0.7, 0.2, 0.1])), shard_rows=200)
    learner = room.learner()
    seen = batches_of(learner)
    while not (learner.step() or learner.idle):
        pass
    assert len(seen) >= 2
    assert all(not again and np.bincount(rows["move"]).tolist() == [20, 20, 20] for again, rows in seen)
    trained = np.concatenate([rows for _, rows in seen])
    assert len(set(trained["step"])) == len(trained)
    assert not set(trained[EPISODE]) & set(learner.loader.held_out.rows[EPISODE])
    assert learner.status()["state"] == "filling"
    assert learner.status()["buffers"]["thinned"] > 0


@pytest.mark.parametrize("buffers", ["", "bins = { move = [0.5] }", 'by = ["move", "step"]\nbins = { step = [1e9] }'])
def test_balancing_leaves_the_probabilities_as_they_are_in_play(offline_studio, buffers):
    """Moves are pure chance, and there are no further epochs, so only the correction can find their frequencies."""
    shares = [0.8, 0.15, 0.05]
    room = offline_studio(project(inputs='["step"]', buffers=f"capacity = 1000\nwait_s = 0\n{buffers}"))
    played = games(100, 1000, move=lambda seen, rng: rng.choice(3, len(seen), p=shares))
    room.add([(columns | {"step": columns["step"] * 0}, outcome) for columns, outcome in played], shard_rows=500)
    learner = room.learner()
    seen = batches_of(learner)
    learner.progress.epoch_samples = 10**9
    while not learner.idle and learner.state.steps < 150:
        learner.step()
    assert np.mean([(rows["move"] == 0).mean() for _, rows in seen]) < 0.55
    learner.state.keep_average()
    probabilities = answers(learner, step=np.zeros(1, np.int32))["probabilities"][0]
    assert probabilities == pytest.approx(shares, abs=0.04)


def test_a_class_that_no_one_plays_is_named_and_gets_no_probability(offline_studio):
    room = offline_studio(project(buffers="capacity = 100"))
    room.add(games(100, move=lambda seen, rng: seen[:, :2].argmax(1)))
    learner = train(room, room.learner())
    assert next(iter(learner.status()["buffers"]["short"].items())) == ("move=2", 100)
    assert answers(learner, seen=merged(games(9, seed=1))["seen"])["probabilities"][:, 2].max() < 0.02


def test_new_data_wakes_it_and_a_dataset_larger_than_memory_gets_further_epochs(offline_studio):
    room = offline_studio(project(inputs='["seen", "step"]', buffers="wait_s = 0\nmemory_mb = 1\ncapacity = 10"))
    room.add(games(10))
    learner = train(room, room.learner())
    room.add(games(300, steps=100, seed=1), shard_rows=1000)
    seen = batches_of(learner)
    room.finish(learner)
    again = np.concatenate([rows["step"] for repeated, rows in seen if repeated])
    assert len(learner.loader.shuffle_buffer.rows) < 24_000 < learner.status()["samples"]
    assert again.max() > 10**6 + 26_000
    assert not set(again) & set(learner.loader.held_out.rows["step"])
    assert learner.status()["scores"]["accuracy"] > 0.9


@pytest.mark.parametrize(("shard_rows", "ahead_share"), [(100, 0), (6000, 0), (6000, 1)])
def test_after_a_crash_no_checkpointed_sample_is_reused_and_none_is_lost(
    offline_studio, shard_rows, ahead_share, monkeypatch
):
    monkeypatch.setattr(batch_loader, "AHEAD_SHARE", ahead_share)
    monkeypatch.setattr(batch_loader, "READ_BYTES", 20000 if ahead_share else 5000)
    room = offline_studio(project(inputs='["seen", "step"]', buffers="wait_s = 0\ncapacity = 100000"))
    room.add(games(150, steps=40), shard_rows=shard_rows)
    learner = room.learner()
    before = batches_of(learner)
    while len(before) < 10:
        learner.step()
    learner.checkpoint()
    assert bool(learner.loader._ahead) == bool(ahead_share)
    saved, state = len(before), {name: value.copy() for name, value in learner.state.snapshot().items()}
    learner.step()
    learner.close(checkpoint=False)

    again = room.learner()
    assert len(before) > saved
    assert again.status()["start"] == f"resumed at step {saved}"
    assert all((value == again.state.snapshot()[name]).all() for name, value in state.items())
    assert state["adam0.exp_avg"].any()
    after = batches_of(again)
    room.finish(again)
    fresh = [rows for repeated, rows in before[:saved] + after if not repeated]
    accounted = np.concatenate([*fresh, again.loader.buffers.draw(10**6)[0], again.loader.held_out.rows])
    assert sorted(accounted["step"]) == list(range(6000))
    assert len(again.loader.shuffle_buffer.rows) + len(again.loader.held_out) == 6000


def test_an_erased_player_leaves_the_batches_that_were_drawn_ahead(offline_studio, monkeypatch):
    monkeypatch.setattr(batch_loader, "AHEAD_SHARE", 0.5)
    room = offline_studio(project(inputs='["seen", "step"]'))
    tokens = room.add(games(100, seed=1))
    room.add(games(100))
    source = room.learner().loader
    source.follow()
    while not source.next(may_repeat=False):
        pass
    assert source.snapshot()["ahead"].size
    room.studio.vault.add_tokens(tokens)
    room.catalog.refresh()
    source.follow()
    assert source.snapshot()["ahead"].view(source.buffers.dtype)["step"].max() < 10**6


@pytest.mark.parametrize("running", [True, False])
def test_an_erased_player_leaves_the_buffers_the_caches_and_the_disk(offline_studio, running):
    room = offline_studio(project(inputs='["seen", "step"]', buffers="wait_s = 1000", training="held_out = 0.3"))
    tokens = room.add(secret := games(20, seed=1))
    room.add(games(20))
    learner = room.learner()
    learner.step()
    learner.checkpoint()
    marks = [row.tobytes() for row in merged(secret)["seen"]]

    def found_on_disk():
        stored = b"".join(path.read_bytes() for path in (room.studio.home / "training").rglob("*") if path.is_file())
        return sum(mark in stored for mark in marks)

    assert found_on_disk() > 150
    room.studio.vault.add_tokens(tokens)
    room.catalog.refresh()
    if not running:
        learner.close(checkpoint=False)
        learner = room.learner()
    learner.step()
    assert found_on_disk() == 0
    loader = learner.loader
    assert sorted(np.concatenate([loader.buffers.draw(10**6)[0], loader.held_out.rows])["step"]) == list(range(200))
    assert loader.shuffle_buffer.rows["step"].max(initial=0) < 200


def test_the_model_recovers_when_bad_data_is_rolled_back(offline_studio):
    room = offline_studio(project())
    room.add(games(100))
    room.catalog.commit("good", "good")
    room.add(games(300, seed=1, move=lambda seen, rng: seen.argmin(1)))
    learner, test = train(room, room.learner()), merged(games(20, seed=2))
    assert (answers(learner, seen=test["seen"])["move"] == test["move"]).mean() < 0.2
    room.catalog.rollback("good")
    assert (answers(train(room, learner), seen=test["seen"])["move"] == test["move"]).mean() > 0.85


def test_a_stream_of_shards_through_a_small_pool_never_looks_finished():
    dtype = np.dtype([("_source", "<i8")])
    shuffle_buffer = ShuffleBuffer(dtype, 0, lambda seq: [np.full(50, seq).view(dtype)], seed=0)
    for seq in range(3):
        shuffle_buffer.enlist(seq, seq, read=True)
    drawn = [shuffle_buffer.draw(40) for _ in range(60) if shuffle_buffer.loading]
    assert len(drawn) == 60
    assert set(np.concatenate([rows for rows in drawn if rows is not None])["_source"]) == {0, 1, 2}


def test_a_pinned_benchmark_judges_and_is_never_trained_on(offline_studio):
    room = offline_studio(project('benchmark = "trusted"', inputs='["seen", "step"]'))
    room.add(games(20, seed=1))
    room.catalog.commit("checked by the studio", "trusted")
    room.add(games(50))
    learner = room.learner()
    seen = batches_of(learner)
    room.finish(learner)
    assert sorted(learner.loader.held_out.rows["step"]) == list(range(10**6, 10**6 + 200))
    assert max(rows["step"].max() for _, rows in seen) < 10**6


@pytest.mark.parametrize(
    ("changed", "says", "keeps_weights"),
    [
        (project(training="learning_rate = 0.001"), "adopted a change of training.learning_rate", True),
        (project(buffers="wait_s = 0\ncapacity = 50"), "adopted a change of buffers.capacity", True),
        (project(inputs='["seen", "step"]'), "inputs, fields, which needs a new model", False),
        (project().replace("width = 16", "width = 8"), "training.width, which needs a new model", False),
        (project().replace("classes = 3", "classes = 4"), "fields, buffer keys, which needs a new model", False),
    ],
    ids=["rate", "capacity", "inputs", "width", "classes"],
)
def test_a_restart_adopts_a_changed_project_file_and_says_how(offline_studio, changed, says, keeps_weights):
    room = offline_studio(project())
    room.add(games(50))
    train(room, room.learner()).close()
    room.change(changed)
    learner = room.learner()
    steps = learner.state.steps
    assert says in learner.status()["start"]
    assert bool(steps) == keeps_weights
    assert train(room, learner).state.steps > steps
    assert learner.status()["scores"]["accuracy"] > 0.8


@pytest.mark.parametrize("damage", ["checkpoint.npz", "samples"])
def test_a_damaged_folder_is_rebuilt_from_the_vault(offline_studio, damage):
    room = offline_studio(project())
    room.add(games(50))
    train(room, room.learner()).close()
    path = room.studio.home / "training/bot" / damage
    shutil.rmtree(path) if path.is_dir() else path.write_bytes(path.read_bytes()[:999])
    learner = train(room, room.learner())
    assert "because" in learner.status()["start"]
    assert learner.status()["scores"]["accuracy"] > 0.8


def test_wild_values_do_not_spoil_the_weights(offline_studio):
    room = offline_studio(project())
    played = games(200)
    for columns, _ in played[::10]:
        columns["seen"] = np.sign(columns["seen"]) * np.float32(3e38)
    room.add(played)
    learner, test = train(room, room.learner()), merged(games(50, seed=1))
    assert all(torch.isfinite(value).all() for value in learner.state.best.state_dict().values())
    assert (answers(learner, seen=test["seen"])["move"] == test["move"]).mean() > 0.9

"""`memory = true`: what the network learns, what the shipped graph carries, and what the buffers do with sequences."""

import itertools

import numpy as np
import onnx
import pytest

from peerloom.node.models import Session
from peerloom.trainer.data.examples import EPISODE, OFFSET, SOURCE, source_of
from peerloom.trainer.data.sequence_shuffle import shuffle_buffer_of
from peerloom.trainer.data.sequences import sequence_edges
from peerloom.trainer.tasks import answers
from tests.support.toy import games, project, train


def cued(count, steps, seed=0):
    """Games in which the right move is shown at the first step only."""
    played = games(count, steps, seed)
    for columns, _ in played:
        columns["move"][:] = columns["move"][0]
        columns["seen"][0] = np.eye(3)[columns["move"][0]]
        columns["seen"][1:] = 0
    return played


def play(version, columns, **given):
    """The version's answers at each step of one game, with its state carried as a client carries it."""
    session, state, found = Session(version), {}, []
    for step in range(len(columns["seen"])):
        inputs = {name: value[step : step + 1] for name, value in {"seen": columns["seen"], **given}.items()}
        found.append(session.run_batch(state | inputs))
        state = {name: found[-1][source] for name, source in version.signature.state.items()}
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}


def fresh_batches(loader):
    """Every batch of samples that have not been trained on."""
    loader.follow()
    while (batch := loader.next(may_repeat=False)) is not None or loader.busy or loader.is_filling:
        if batch is not None:
            yield batch


def test_the_shipped_graph_remembers_a_cue_for_longer_than_any_history(offline_studio, monkeypatch):
    room = offline_studio(project("memory = true", training="held_out = 0.2"))
    room.add(cued(60, 70), shard_rows=50)
    learner = room.learner()
    version = room.finish(learner).version
    for columns, _ in cued(6, 100, seed=1):
        assert play(version, columns)["move"].tolist() == columns["move"].tolist()
    operators = {node.op_type for node in onnx.load_from_string(version.graph).graph.node}
    assert not operators & {"GRU", "SplitToSequence"}, "which some engines lack"
    monkeypatch.setattr(answers, "CHUNK_BYTES", 1)  # So that each episode is evaluated in pieces.
    assert learner.task.evaluate(learner.state.best).means() == pytest.approx(learner.judge(version).means(), abs=1e-4)
    assert learner.judge(version).means()["accuracy"] == 1


def test_a_cue_is_learned_although_only_the_last_of_many_noisy_steps_needs_it(offline_studio):
    room, rng = offline_studio(project("memory = true", inputs='["seen", "reward"]')), np.random.default_rng(0)
    played = cued(300, 30)
    for columns, _ in played:
        columns["move"][:-1] = 0
        columns["reward"] = np.append(rng.normal(size=29), 9)
    room.add(played)
    learner = room.learner()
    learner._schedule.plan = lambda steps, *_, **__: steps >= 300  # The gain is too small for these impatient tests.
    rows = train(room, learner).loader.held_out.rows
    assert learner.state.average.answer_rows(rows)["move"][29::30].tolist() == rows["move"][29::30].tolist()


def test_a_model_is_fed_its_own_last_action_unless_the_game_passes_another(offline_studio):
    room = offline_studio(project("previous_action = true"))
    played = games(80, move=lambda seen, rng: (rng.integers(3) + np.arange(len(seen))) % 3)
    room.add(played)
    learner, columns = room.learner(), played[0][0]
    version = room.finish(learner).version
    assert set(np.diff(play(version, columns)["move"]) % 3) == {1}
    assert set(play(version, columns, previous_move=np.full(10, 1))["move"]) == {2}
    assert learner.judge(version).means()["accuracy"] > 0.85


def test_sequences_are_drawn_whole_and_once_across_a_restart(offline_studio):
    room = offline_studio(project("memory = true", training="sequence_steps = 8", inputs='["step"]'))
    room.add([*games(40, steps=19), *games(30, steps=3, seed=1)], shard_rows=25)
    learner = room.learner()
    batches = list(itertools.islice(fresh_batches(learner.loader), 3))
    learner.close()
    loader = room.learner().loader
    batches += fresh_batches(loader)
    for rows in (batch.rows for batch in batches):
        edges = sequence_edges(rows, 8)
        assert not (rows[OFFSET][edges[:-1]] % 8).any()
        assert set(np.diff(edges)) <= {3, 8}
    steps = np.concatenate([batch.rows["step"] for batch in batches])
    assert len(set(steps)) == len(steps) == loader.samples - len(np.concatenate([[], *left(loader)]))
    assert loader.samples + len(loader.held_out) == 40 * 19 + 30 * 3


def left(loader):
    while len(loader.buffers):
        yield loader.buffers.draw(8)[0]["step"]


def test_a_rare_move_is_kept_and_its_probability_is_still_that_of_play(offline_studio):
    room = offline_studio(project("memory = true", "capacity = 400\nwait_s = 0", "sequence_steps = 5"))
    room.add(games(3000, steps=5, move=lambda seen, rng: rng.choice(3, 5, p=[0.9, 0.09, 0.01])), shard_rows=200)
    batches = list(fresh_batches(room.learner().loader))[10:]
    rare, weights = np.concatenate([[batch.rows["move"] == 2, batch.weights] for batch in batches], 1)
    assert rare.mean() > 0.02
    assert np.average(rare, weights=weights) == pytest.approx(0.01, abs=0.004)


def test_erasing_one_shard_removes_each_sequence_that_has_a_step_of_it(offline_studio):
    room = offline_studio(project("memory = true", "wait_s = 1000"))
    tokens = room.add(games(12, steps=30), shard_rows=20)
    cids = [cid for _, cid, _ in room.catalog.listing("play")]
    learner = room.learner()
    while learner.loader.samples + learner.loader.held_out_samples < 360:
        learner.step()
    learner.close()
    learner = room.learner()
    held = learner.held_shards(cids)
    assert held["buffers"] | held["held_out"] == held["checkpoint"] == set(cids)
    room.studio.vault.add_tokens(tokens[::3])  # The first part of every other episode, which completes no sequence.
    room.catalog.refresh()
    learner.step()
    assert not set().union(*learner.held_shards(cids[::3]).values())
    rows = learner.loader.buffers.draw(99)[0]
    assert len(rows)
    assert not set(rows[SOURCE].tolist()) & set(map(source_of, cids[::3]))


def test_steps_that_are_not_picked_are_remembered_and_not_imitated(offline_studio):
    room = offline_studio(project('memory = true\nwhere = "reward > 0"'))
    played = cued(150, 4)
    for columns, _ in played:
        columns["reward"][:3], columns["move"][:3] = 0, 0
    room.add(played)
    learner = train(room, room.learner())
    rows = learner.loader.held_out.rows
    assert learner.task.evaluate(learner.state.best).weights.sum() == len(rows) / 4
    moves = learner.state.best.answer_rows(rows)["move"].reshape(-1, 4)
    assert moves[:, 3].tolist() == rows["move"][3::4].tolist()
    assert moves[:, 2].any()


@pytest.mark.parametrize("pool_rows", [10_000, 300])
def test_epochs_give_each_sequence_the_same_chance_whatever_its_length(offline_studio, pool_rows):
    examples = offline_studio(project("memory = true")).task().examples

    def shard(seq):
        rows = np.zeros(22, examples.dtype)
        rows[EPISODE], rows[OFFSET], rows[SOURCE] = [2 * seq] * 20 + [2 * seq + 1] * 2, [*range(20), 0, 1], seq
        yield rows

    pool = shuffle_buffer_of(examples, pool_rows * examples.dtype.itemsize, shard, seed=0)
    for seq in range(50):
        pool.enlist(seq, seq, read=True)
    lengths = []
    while len(lengths) < 2000:
        if (rows := pool.draw(60)) is not None:
            assert not lengths or 7 not in rows[SOURCE]
            lengths += np.diff(sequence_edges(rows, 256)).tolist()
            pool.erase(np.array([7]))
    assert np.mean(np.equal(lengths, 20)) > 0.35  # The newest rows overwrite a part of one.
    assert np.mean(np.equal(lengths, 2)) == pytest.approx(0.5, abs=0.08)

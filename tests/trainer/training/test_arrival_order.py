"""A model gets the same examples, however shards cut the episodes and in whatever order they arrive."""

import itertools

import numpy as np
import pytest

from peerloom.datavault.batch import Cut, concatenate
from peerloom.trainer.data.examples import OFFSET, RETURN, joined
from peerloom.trainer.data.reading import ExampleReader
from peerloom.trainer.data.sequences import sequence_edges
from tests.support.toy import STREAM, games, project

DISCOUNT = 0.9
MEMORY = "memory = true\ntraining.sequence_steps = 4"
MODELS = {
    "history": ("imitation", 'target = "move"', 4),
    "outcome": ("prediction", 'target = "won"', 3),
    "returns": ("reward", f'target = "move"\nreward = "reward"\ndiscount = {DISCOUNT}', 1),
    "both": ("reward", f'target = "move"\nreward = "reward"\ndiscount = {DISCOUNT}', 3),
    "won": ("reward", 'target = "move"\nreward = "won"', 2),
    "memory": ("imitation", f'target = "move"\n{MEMORY}', 1),
    "memory_and_all": ("reward", f'target = "move"\nreward = "reward"\ndiscount = {DISCOUNT}\n{MEMORY}', 3),
    "memory_and_history": ("imitation", f'target = "move"\n{MEMORY}', 3),
}
PROJECT = STREAM + "".join(
    f'[models.{name}]\ntask = "{task}"\nstream = "play"\ninputs = ["step"]\nhistory = {history}\n{rest}\n'
    for name, (task, rest, history) in MODELS.items()
)


class Follower:
    """Reads each shard once, as it arrives."""

    def __init__(self, room, name):
        self.examples = room.task(name).examples
        self.reader, self.seq, self.parts = ExampleReader(self.examples, room.catalog), 0, []

    def follow(self):
        for seq, _ in self.reader.listing(self.seq):
            self.parts += self.reader.read(seq)
            self.seq = seq
        return joined(self.parts, self.examples.dtype)


def scattered(batch, rng):
    """Shards of random pieces of the episodes, in a random order. An ending often comes alone."""
    cuts = []
    for number, segment in enumerate(batch.segments):
        edges = [0, *sorted(set(rng.integers(1, segment.rows + 1, 4).tolist())), segment.rows]
        cuts += [Cut(number, *edges[at : at + 2], at == len(edges) - 2) for at in range(len(edges) - 1)]
    shards = np.array_split(rng.permutation(len(cuts)), len(cuts) // 2)
    return [concatenate([batch.select([cuts[index]]) for index in sorted(shard)]) for shard in shards]


def expected(played, name):
    """Each example's steps of history, and its return or outcome, straight from the episodes."""
    found, history = [], MODELS[name][2]
    for columns, outcome in played:
        fit, steps = np.isfinite(columns["seen"]).all(1), columns["step"].tolist()
        for at in range(len(steps)):
            window = [max(0, at - back) for back in reversed(range(history))]
            total = sum(DISCOUNT**ahead * reward for ahead, reward in enumerate((columns["reward"] * fit)[at:]))
            if fit[window].all():
                value = {"history": 0, "outcome": outcome["won"], "won": outcome["won"]}.get(name, total)
                value = 0 if MODELS[name][0] == "imitation" else value
                found.append([*(steps[index] for index in window), value])
    return np.array(sorted(found))


@pytest.mark.parametrize("seed", range(6))
def test_examples_do_not_depend_on_how_shards_are_cut_or_ordered(offline_studio, seed):
    room, rng = offline_studio(PROJECT), np.random.default_rng(seed)
    played = [*games(4, steps=14, seed=1), *games(2, steps=1, seed=2)]
    for columns, _ in played:
        columns["reward"] = rng.integers(-3, 4, len(columns["step"])).astype(float)
    shards = scattered(room.batch(played), rng)
    long = [(shard, span) for shard in shards for segment, span in shard.spans() if segment.rows > 2]
    for shard, span in long[::2]:  # A quarantined sample at the start, the end or the middle of a piece.
        row = rng.integers(span.start, span.stop)
        shard.columns["seen"][row] = np.nan
        for columns, _ in played:
            columns["seen"][columns["step"] == shard.columns["step"][row]] = np.nan
    followers = {name: Follower(room, name) for name in MODELS}
    for shard in shards:
        room.store([shard])
        for follower in followers.values():
            follower.follow()
    for name, follower in followers.items():
        rows = follower.follow()
        found = np.column_stack([rows["step"], rows["won" if name == "outcome" else RETURN]])
        np.testing.assert_allclose(sorted(found.tolist()), expected(played, name), rtol=0, atol=1e-5, err_msg=name)
        assert Follower(room, name).follow().tobytes() == rows.tobytes(), "a later pass reads other examples"
        if "memory" in name:  # Each sequence came in one piece, and in order.
            assert len(sequence_edges(rows, 4)) - 1 == len(set(zip(rows["_episode"], rows[OFFSET] // 4, strict=True)))


@pytest.mark.parametrize("history", [1, 3])
def test_the_previous_action_crosses_shards_and_never_episodes(offline_studio, history):
    room = offline_studio(project(f"previous_action = true\nhistory = {history}", inputs='["step"]'))
    played, follower = games(5, steps=12), Follower(room, "bot")
    for shard in scattered(room.batch(played), np.random.default_rng(history)):
        room.store([shard])
        rows = follower.follow()
    rows = rows[rows["step"].reshape(60, -1)[:, -1].argsort()]
    before = [np.append([0] * history, columns["move"][:-1]) for columns, _ in played]
    windows = np.concatenate([np.lib.stride_tricks.sliding_window_view(each, history) for each in before])
    np.testing.assert_array_equal(rows["previous_move"].reshape(60, -1), windows)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_return_waits_for_every_later_reward(offline_studio, order):
    room = offline_studio(project('reward = "reward"\ndiscount = 0.9', task="reward", inputs='["step"]'))
    (game,) = games(1, steps=9)
    game[0]["reward"] = np.array([0, 0, 0, 1, 1, 1, 0, 0, 0])
    shards, follower = list(room.batch([game]).split(3)), Follower(room, "bot")
    returns = [1.97559, 2.1951, 2.439, 2.71, 1.9, 1, 0, 0, 0]
    for index in order:
        room.store([shards[index]])
        rows = follower.follow()
        assert rows[RETURN].tolist() == pytest.approx([returns[step] for step in rows["step"]])
    assert sorted(rows["step"]) == list(range(9))

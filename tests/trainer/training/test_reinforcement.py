"""The `reinforcement` task as a whole: games play its versions through a real `Model`, and it learns from them."""

import contextlib
import itertools
import time

import numpy as np
import pytest

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import RowCodec
from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Model
from peerloom.trainer.data.examples import source_of
from peerloom.trainer.playing.slots import empty_slot, load_into
from peerloom.trainer.tasks.reinforcement import actors, arrivals
from peerloom.trainer.tasks.reinforcement.behaviour import Behaviour, Policy
from peerloom.trainer.tasks.reinforcement.rollouts import RolloutReader

PROJECT = """
name = "cues"
[streams.play.fields]
cue = {{ dtype = "uint8", classes = 3 }}
move = {{ dtype = "uint8", classes = 3 }}
reward = {{ dtype = "float32" }}
[models.bot]
task = "reinforcement"
stream = "play"
inputs = ["cue"]
target = "move"
reward = "reward"
training = {{ width = 16, batch_size = 64, release_every_s = 0, learning_rate = 0.02 }}
{}
"""
ARENA = """
import random

def practise(node, seed):
    bot, rival, rng = node.model("bot"), node.past_version(), random.Random(seed)
    with node.episode("play") as ours, node.episode("play", player=rival.name) as theirs:
        cue = rng.randrange(3)
        move, other = bot.act(cue=cue)["move"], rival.act(cue=cue)["move"]
        ours.record(cue=cue, move=move, reward=(move == cue) - (other == cue))
        theirs.record(cue=cue, move=other, reward=1000)
"""


class Players:
    """Games in which the move should repeat the cue. They get every candidate as it is."""

    def __init__(self, room):
        self.room, self.versions, self.rng = room, {}, np.random.default_rng(0)
        self.model = Model(slot := empty_slot("bot"))
        self.model.seed(0)
        self._slot = slot

    def released(self, model, version=None):
        return self.versions.get(version) if version else next(reversed(self.versions.values()), None)

    def train(self, learner):
        while True:
            if candidate := learner.step():
                self.versions[candidate.version.hash] = candidate.version
                learner.settle()
            if learner.idle:
                return

    def shard(self, behind=0, *, rows=64, pay=np.equal, choose=None, context=None):
        version = list(self.versions.values())[max(0, len(self.versions) - 1 - behind)]
        if self.model.version != version.hash:
            load_into(self._slot, version)
        cue = self.rng.integers(3, size=rows, dtype=np.uint8)
        move = (choose(cue) if choose else self.model.act_batch(cue=cue)["move"]).astype(np.uint8)
        columns = {"cue": cue, "move": move, "reward": pay(move, cue).astype(np.float32)}
        context = context or Context(versions={"bot": version.hash})
        segments = [Segment(self.rng.bytes(16), 0, 4, context, "terminated") for _ in range(rows // 4)]
        return Batch(self.room.stream, 1, columns, segments)

    def chances(self):
        """Of the right move for each cue, under the newest version."""
        load_into(self._slot, self.released("bot"))
        return self.model.batch(cue=[0, 1, 2])["probabilities"].diagonal()


@pytest.fixture
def playing(offline_studio):
    with contextlib.ExitStack() as learners:

        def start(keys=""):
            players = Players(room := offline_studio(PROJECT.format(keys)))
            players.train(
                learner := learners.enter_context(contextlib.closing(room.learner(released=players.released)))
            )
            return room, players, learner

        yield start


def test_it_learns_from_stale_devices_although_one_in_four_lies(playing):
    room, players, learner = playing()
    assert players.chances() == pytest.approx([1 / 3] * 3)  # Released before any sample came.
    for _ in range(8):
        liar = players.shard(pay=lambda move, cue: 1e6 * (move == 0))
        room.store([players.shard(), players.shard(3), players.shard(3), liar])
        players.train(learner)
    assert players.chances().min() > 0.8
    report = learner.status()["reinforcement"]
    assert report["refused_samples"] >= 6 * 64
    assert report["unknown_behaviour_share"] == 0
    assert report["lag_versions"] >= 1.5
    assert 1.5 < report["return"] <= 4

    # A person plays while the game has the model, so the samples name a version that did not draw them.
    room.store([players.shard(rows=128, choose=lambda cue: (cue + 1) % 3)])
    players.train(learner)
    assert learner.status()["reinforcement"]["unknown_behaviour_share"] == 1


@pytest.mark.slow
def test_it_learns_from_a_fallback_alone_and_resumes_without_reading_again(playing):
    room, players, learner = playing()
    at_random = {"choose": lambda cue: players.rng.integers(3, size=len(cue)), "context": Context(fallback=("bot",))}
    room.store([players.shard(**at_random) for _ in range(32)])
    players.train(learner)
    assert players.chances().min() > 0.7
    learner.checkpoint()
    with contextlib.closing(room.learner(released=players.released)) as resumed:
        players.train(resumed)
        assert (resumed.state.steps, resumed.loader.samples) == (learner.state.steps, 32 * 64)


def test_an_erasure_reaches_every_holder_and_a_backlog_is_skipped(playing, monkeypatch):
    room, players, learner = playing("memory = true")
    unfinished = [players.shard(rows=rows) for rows in (120, 8)]
    for batch in unfinished:
        batch.segments[-1] = Segment(batch.segments[-1].episode, 0, 4, batch.segments[-1].context)
    tokens = room.store(unfinished)
    players.train(learner)
    cids = [cid for _, cid, _ in room.catalog.listing("play")]
    assert {name for name, held in learner.held_shards(cids).items() if held} == {"tails", "memories", "rounds"}
    room.studio.vault.add_tokens(tokens)
    room.catalog.refresh()
    learner.step()
    assert not any(learner.held_shards(cids).values())

    monkeypatch.setattr(arrivals, "BACKLOG_SAMPLES_MAX", 128)
    room.store([players.shard() for _ in range(5)])
    players.train(learner)
    assert learner.status()["reinforcement"]["skipped_samples"] == 3 * 64
    assert source_of(room.catalog.listing("play")[-1][1]) in learner.loader.holders()["rounds"]


def test_behaviour_is_what_the_game_had_across_swaps_and_shards_with_memory(offline_studio):
    room = offline_studio(PROJECT.format("memory = true\nprevious_action = true\nhistory = 2"))
    task, versions, rng = room.task(), [], np.random.default_rng(0)
    with contextlib.closing(room.learner()) as learner:
        for _ in range(2):
            for parameter in learner.state.best.parameters():
                parameter.normal_(0, 0.4)
            versions.append(learner.task.pack(learner.state.best)[0])
    model, samples, wanted = Model(slot := empty_slot("bot")), [], []
    for version, step in itertools.product(versions, range(45)):
        if not step:
            load_into(slot, version)
        answer = model.act(cue=(cue := rng.integers(3)), seed=len(samples))
        samples.append({"cue": cue, "move": answer["move"], "reward": 0})
        wanted.append(np.log(answer["probabilities"][answer["move"]]))
    codec = RowCodec(room.stream.fields)

    def log_probs(samples):
        reader, found = RolloutReader("bot", task.examples), []
        behaviour = Behaviour(Policy(task.examples, room.folder), {each.hash: each for each in versions}.get)
        for start, stop in itertools.pairwise([0, 1, 40, 45, 90]):
            context, end = Context(versions={"bot": versions[start // 45].hash}), "terminated" if stop == 90 else None
            columns = codec.unpack(b"".join(map(codec.pack, samples[start:stop])))
            rollout = reader.read(
                Batch(room.stream, 1, columns, [Segment(bytes(16), start, stop - start, context, end)]), 1
            )
            found += behaviour.log_probs(rollout)[1][rollout.steps["learns"]].tolist()
        return found

    assert log_probs(samples) == pytest.approx(wanted, abs=1e-3)


def step_until(learner, condition):
    deadline = time.monotonic() + 300
    while not condition(report := learner.status()["reinforcement"]):
        assert time.monotonic() < deadline, report
        learner.step()
    return report


def test_actors_beat_past_versions_and_a_crash_is_reported_with_its_seed(offline_studio, monkeypatch):
    room = offline_studio(PROJECT.format('actors = "arena:practise"\nreinforcement.practice_samples = 2000'))
    (room.folder / "arena.py").write_text("def practise(node, seed):\n    raise KeyError('no such level')")
    with contextlib.closing(room.learner()) as learner:
        problem = step_until(learner, lambda report: report["actors_problem"])["actors_problem"]
        assert "KeyError: 'no such level'; arena:practise was called with the seed" in problem
        (room.folder / "arena.py").write_text(ARENA)
        room.now += actors.RESTART_S
        report = step_until(learner, lambda report: report["practised_samples"] >= 2000 and learner.idle)
        assert report["actors_problem"] is None
        assert report["practised_samples"] < 2200
        assert abs(report["return"]) < 1  # The rival's seat is left out.
        assert learner.pack().scores["rating"] > 100


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('reward = "reward"', "", 'reward = "FIELD" go together'),
        ('task = "reinforcement"', 'task = "reward"\nactors = "a:b"', 'need task = "reinforcement"'),
        ("[models.bot]", "[models.bot]\nbots = false", "bots has no effect"),
        ("[models.bot]", "[models.bot]\ndiffs.int8 = true", "no diffs.int8"),
    ],
)
def test_settings_that_cannot_work_are_refused(offline_studio, old, new, error):
    with pytest.raises(UsageError, match=error):
        offline_studio(PROJECT.format("").replace(old, new))


KINDS = {
    "numbers and several targets": (
        'cue = "float32"\nstick = { dtype = "float32", min = -1, max = 1 }\njump = "bool"',
        'inputs = ["cue"]\ntarget = ["stick", "jump"]',
        """seen = {"cue": rng.uniform(-0.8, 0.8)}
        answer = bot.act(**seen)
        stick, jump = answer["stick"], answer["jump"]
        earned = jump == (seen["cue"] > 0) and abs(stick - seen["cue"]) < 0.3
        episode.record(**seen, stick=stick, jump=jump, reward=earned)""",
    ),
    "a masked pointer into a list": (
        'units = { dtype = "float32", max_items = 6 }\nlegal = { dtype = "bool", shape = [6] }\n'
        'pick = { dtype = "uint8", classes = 6 }',
        'inputs = ["units"]\ntarget = "pick"\nmask = "legal"\npoints_at = "units"',
        """seen = {"units": [rng.randrange(4) for _ in range(rng.randint(3, 6))], "legal": [False] + [True] * 5}
        pick = bot.act(**seen)["pick"]
        assert 0 < pick < len(seen["units"])
        episode.record(**seen, pick=pick, reward=seen["units"][pick] == max(seen["units"][1:]))""",
    ),
    "memory, with only an outcome": (
        'cue = { dtype = "uint8", classes = 3 }\nmove = { dtype = "uint8", classes = 2 }',
        'inputs = ["cue"]\ntarget = "move"\nmemory = true',
        """first = rng.randrange(2)
        for cue in (first, 2, 2, 2, 2):
            episode.record(cue=cue, move=(move := bot.act(cue=cue)["move"]))
        episode.outcome(reward=move == first)""",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_policy_is_learned(offline_studio, kind):
    fields, keys, play = KINDS[kind]
    room = offline_studio(
        f'name = "kinds"\n[streams.play.fields]\n{fields}\n{"[streams.play.outcome]" * ("outcome" in kind)}\n'
        f'reward = "float32"\n[models.bot]\ntask = "reinforcement"\nstream = "play"\nreward = "reward"\n{keys}\n'
        'actors = "arena:practise"'
    )
    (room.folder / "arena.py").write_text(
        'import random\ndef practise(node, seed):\n    bot, rng = node.model("bot"), random.Random(seed)\n'
        f'    with node.episode("play") as episode:\n        {play}'
    )
    with contextlib.closing(room.learner()) as learner:
        report = step_until(
            learner, lambda report: report.get("return", 0) > 0.9 or report["rounds"] > 80 or report["actors_problem"]
        )
    assert report["actors_problem"] is None
    assert report["return"] > 0.9
    assert report["unknown_behaviour_share"] < 0.1

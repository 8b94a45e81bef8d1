import lz4.block
import numpy as np
import pytest
import torch

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Session, apply_update, encode_snapshot
from peerloom.trainer.export import to_version
from peerloom.trainer.training.refinement.protocol import Job
from peerloom.trainer.training.refinement.training import refine
from tests.support.toy import answers, games, project, train
from tests.support.training import merged

EVERYTHING = """
name = "everything"
[streams.play.fields]
screen = { dtype = "uint8", shape = [12, 12, 3] }
tiles = { dtype = "uint8", shape = [8, 8], classes = 3 }
item = { dtype = "uint16", classes = 500 }
x = { dtype = "float64" }
"ammo.left" = { dtype = "uint32" }
alive = { dtype = "bool", shape = [2] }
speed = { dtype = "float32", min = -50, max = 50 }
fire = { dtype = "bool" }
keys = { dtype = "uint8", shape = [2], classes = 3 }
[models.bot]
task = "imitation"
stream = "play"
inputs = ["screen", "tiles", "item", "x", "ammo.left", "alive"]
target = ["speed", "fire", "keys"]
history = 2
differences = ["x"]
features = ["own:Low"]
buffers = { wait_s = 0 }
[models.bot.training]
width = 32
batch_size = 64
dropout = 0.0
learning_rate = 0.01
held_out = 0.2
first_release_steps = 999999
"""
OWN = """
import torch

class Low(torch.nn.Module):
    def forward(self, inputs):
        return inputs["ammo.left"][:, -1].float() < 500

class Line(torch.nn.Module):
    def __init__(self, shapes, outputs):
        super().__init__()
        self.line = torch.nn.Linear(shapes["_vector"][0], outputs)

    def forward(self, inputs):
        return self.line(inputs["_vector"])

class Narrow(Line):
    def forward(self, inputs):
        return super().forward(inputs)[:, :1]

def contrary(outputs, batch):
    return torch.nn.functional.cross_entropy(outputs["move"], (batch["move"] + 1) % 3)

def broken(outputs, batch):
    return outputs["move"].sum() * float("nan")
"""


def rich_games(count, seed):
    rng, played = np.random.default_rng(seed), []
    for _ in range(count):
        x, fire = 1e9 + np.cumsum(rng.normal(size=12)), rng.random(12) < 0.5
        screen, ammo, item = (
            np.zeros((12, 12, 12, 3), np.uint8),
            rng.integers(1000, size=12),
            rng.choice([7, 300, 499], 12),
        )
        screen[fire, 2:8, 2:8] = 200
        columns = {"screen": screen, "tiles": np.zeros((12, 8, 8), int), "item": item, "x": x, "ammo.left": ammo}
        columns |= {"alive": np.ones((12, 2), bool), "speed": 10 * np.diff(x, prepend=x[0]), "fire": fire}
        played.append((columns | {"keys": np.stack([item % 3, ammo < 500], 1)}, {}))
    return played


def test_all_preprocessing_is_in_the_graph_so_a_game_gets_what_the_trainer_judged(offline_studio, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    room = offline_studio(EVERYTHING)
    room.add(rich_games(120, 0), shard_rows=100)
    learner = room.learner()
    candidate = room.finish(learner)
    session, signature = Session(candidate.version), candidate.version.signature
    assert [port.name for port in signature.required] == list(learner.spec.inputs)
    assert any(tensor.ndim == 4 for tensor in candidate.version.tensors.values())
    assert learner.judge(candidate.version).means() == pytest.approx(candidate.scores, abs=1e-3)

    test, state, found = rich_games(20, 1), {}, []
    for step in range(12):
        found.append(
            session.run_batch(
                {name: np.stack([each[name][step] for each, _ in test]) for name in learner.spec.inputs} | state
            )
        )
        state = {name: found[-1][source] for name, source in signature.state.items()}
    truth = merged(test)
    played = {
        name: np.stack([each[name] for each in found], 1).reshape(truth[name].shape) for name in learner.spec.targets
    }
    assert np.abs(played["speed"] - truth["speed"]).mean() < 2.5
    assert np.abs(found[0]["speed"]).mean() < 2.5
    assert (played["fire"] == truth["fire"]).mean() > 0.95
    assert (played["keys"] == truth["keys"]).mean() > 0.95
    assert found[0]["keys_probabilities"].shape == (20, 2, 3)


def test_a_published_model_with_state_of_its_own_is_judged_step_by_step(offline_studio):
    class Counter(torch.nn.Module):
        def forward(self, seen, count):
            return (count.long() + 0 * seen[:, 0].long()) % 3, count + 1

    room = offline_studio(project(training="held_out = 0.5"))
    cycling = lambda seen, rng: np.arange(len(seen)) % 3  # noqa: E731
    room.add(games(10, move=cycling) + games(10, steps=4, move=cycling), shard_rows=7)
    learner = room.learner()
    learner._offer = lambda: None
    learner.step()
    example = {"seen": np.zeros((2, 3), np.float32), "count": np.zeros(2, np.float32)}
    version = to_version(Counter(), example, ["move", "next"], state={"count": "next"})
    assert learner.judge(version).means() == {"accuracy": 1.0}


def test_prediction_learns_the_chance_of_an_outcome(offline_studio):
    room = offline_studio(project(task="prediction", target='"won"'))
    rng, played = np.random.default_rng(0), games(1500, steps=2)
    for number, (columns, outcome) in enumerate(played):
        columns["seen"][:] = [number % 2, 0, 0]
        outcome["won"] = rng.random() < (0.1, 0.7)[number % 2]
    room.add(played)
    found = answers(train(room, room.learner()), seen=np.array([[0, 0, 0], [1, 0, 0]], np.float32))
    assert found["probabilities"][:, 1] == pytest.approx([0.1, 0.7], abs=0.1)
    assert found["won"].tolist() == [False, True]


@pytest.mark.parametrize(
    ("task", "reward", "is_good"), [("imitation", "", False), ("reward", "won", True), ("reward", "reward", True)]
)
def test_reward_follows_the_few_who_win_and_imitation_the_many(offline_studio, task, reward, is_good):
    room = offline_studio(project(f'reward = "{reward}"' * bool(reward), task=task))
    good = [(columns, {"won": True}) for columns, _ in games(60)]
    bad = games(140, seed=1, move=lambda seen, rng: seen.argmin(1))
    room.add(
        good + [(columns | {"reward": -columns["reward"]}, {"won": False}) for columns, _ in bad], shard_rows=10**4
    )
    test = merged(games(30, seed=2))
    agreement = (answers(train(room, room.learner()), seen=test["seen"])["move"] == test["move"]).mean()
    assert agreement > 0.8 if is_good else agreement < 0.2


def test_reward_follows_the_few_who_win_with_a_numeric_move(offline_studio):
    room = offline_studio(project('reward = "won"', task="reward", target='"reward"', training="held_out = 0.3"))
    played = games(300)
    for number, (columns, outcome) in enumerate(played):
        outcome["won"] = number % 5 == 0
        columns["reward"] = columns["seen"][:, 0] * (1 if outcome["won"] else -1)
    room.add(played)
    seen = merged(games(30, seed=2))["seen"]
    assert np.corrcoef(answers(train(room, room.learner()), seen=seen)["reward"], seen[:, 0])[0, 1] > 0.8


def test_a_reward_model_ships_without_its_critic_and_can_be_refined(offline_studio):
    room = offline_studio(project('reward = "won"', task="reward"))
    room.add(games(100))
    learner = room.learner()
    version, rows = room.finish(learner).version, learner.loader.shuffle_buffer.rows
    assert not [name for name in version.tensors if "critic" in name]
    packed = lz4.block.compress(rows.view(np.uint8), store_size=False)
    job = Job("bot", learner.spec, str(rows.dtype), encode_snapshot(version), packed, len(rows), 8, 0)
    *_, diff = refine(job, learner.task)
    assert apply_update(version, diff).hash != version.hash


def test_anomaly_scores_input_that_is_too_wild_or_too_regular(offline_studio):
    room = offline_studio(project("history = 4", task="anomaly", target=None))
    room.add(games(100, steps=30))
    learner, human = train(room, room.learner()), np.random.default_rng(1).normal(size=(200, 4, 3)).astype(np.float32)
    human, wild, still = (np.median(answers(learner, seen=seen)["anomaly"]) for seen in (human, 9 * human, 0 * human))
    assert human < 1.2
    assert min(wild, still) > 3


@pytest.mark.parametrize("distrust", [True, False])
def test_players_who_always_press_one_button_do_not_teach_it(offline_studio, distrust):
    room = offline_studio(project(training=f"distrust = {str(distrust).lower()}"))
    played = games(150, steps=40)
    for columns, _ in played[::8]:
        columns["move"][:] = 0
    room.add(played)
    learner = train(room, room.learner())
    test = merged(games(30, seed=1))
    chance = answers(learner, seen=test["seen"])["probabilities"][test["seen"].argmin(1) == 0, 0].mean()
    assert (chance < 0.04) == distrust, chance
    assert (learner.status()["suspect_share"] > 0.05) == distrust


def test_a_studios_own_network_and_loss_are_used_and_an_edit_is_noticed(offline_studio, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    room = offline_studio(project('network = "own:Line"\nloss = "own:contrary"'))
    room.add(games(100))
    learner, test = room.learner(), merged(games(20, seed=1))
    learner._offer, learner.state.return_to_best = lambda: None, lambda: None
    room.finish(learner)
    with torch.no_grad():
        moves = learner.state.average.answer({"seen": torch.tensor(test["seen"])})["move"].numpy()
    assert type(learner.state.live.network).__name__ == "Line"
    assert (moves == (test["move"] + 1) % 3).mean() > 0.8
    learner.close()
    (tmp_path / "own.py").write_text(OWN.replace("+ 1", "+ 3"))
    assert "adopted a change of code" in room.learner().status()["start"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('network = "absent:Net"', "needs the file .*absent.py"),
        ('loss = "os:system"', "needs the file"),
        ('network = "own:Net"', "defines no 'Net'"),
        ('network = "own:contrary"', "subclass of torch.nn.Module"),
        ('features = ["own:Line"]', "built from no arguments"),
        ('network = "own:Narrow"', r"shape \(batch, 3\)"),
        ('loss = "own:broken"', "not finite"),
        ('loss = "typo:loss"', "does not load: SyntaxError"),
        ('benchmark = "v9"', "no dataset version 'v9'"),
    ],
)
def test_a_mistake_in_a_studios_own_code_is_named(offline_studio, tmp_path, setting, message):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "typo.py").write_text("def loss(:")
    room = offline_studio(project(setting))
    room.add(games(400))
    with pytest.raises(UsageError, match=message):
        train(room, room.learner())

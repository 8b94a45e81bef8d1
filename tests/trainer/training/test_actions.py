"""Drawn actions: masks, several modes, several targets, and the draws of the shipped graph."""

import dataclasses
import math
import tomllib

import numpy as np
import pytest
import torch

from peerloom.datavault.schema import Field, parse_streams
from peerloom.netflow.base.errors import UsageError
from peerloom.node.daemon.native.onnx_files import misfit
from peerloom.node.daemon.native.pipe import ModelRequest
from peerloom.node.models import Session, to_onnx
from peerloom.node.models.session import onnx_runtime
from peerloom.node.models.version import SEED, TEMPERATURE
from peerloom.node.releases.model_checks import parse_models
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import Examples
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.export import from_onnx
from peerloom.trainer.export.opsets import at_opset
from peerloom.trainer.tasks.actions.heads import Heads
from peerloom.trainer.tasks.actions.noise import GumbelNoise, next_seeds
from peerloom.trainer.tasks.actions.objective import ActionObjective
from peerloom.trainer.tasks.schedules import Progress
from peerloom.trainer.tasks.supervised.objective import Supervised
from peerloom.trainer.training.state import TrainState
from tests.node.models.examples import drawing_policy
from tests.support.toy import train

PAD = """
name = "pad"
[streams.play.fields]
seen = { dtype = "float32", shape = [2] }
legal = { dtype = "bool", shape = [4] }
move = { dtype = "uint8", classes = 4 }
aim = { dtype = "uint8", classes = 4 }
stick = { dtype = "float32", min = -1, max = 1 }
keys = { dtype = "bool", shape = [2] }
[models.bot]
task = "imitation"
stream = "play"
inputs = ["seen"]
target = ["move", "aim", "stick", "keys"]
mask = { move = "legal" }
buffers = { wait_s = 0 }
training = { width = 32, batch_size = 128, learning_rate = 0.01, dropout = 0.0, first_release_steps = 999999 }
"""
STICKS, STICK_SHARES = np.array([-1, 0, 1], np.float32), np.array([0.3, 0.2, 0.5])


def pad_games(count, steps=50):
    """The move is any legal one, and the aim is the next. The stick goes with the keys, of which one is down."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        legal = rng.random((steps, 4)) < 0.6
        legal[np.arange(steps), rng.integers(4, size=steps)] = True
        move, stick = (rng.random((steps, 4)) * legal).argmax(1), rng.choice(STICKS, steps, p=STICK_SHARES)
        seen, keys = rng.normal(size=(steps, 2)), np.stack([stick > 0, stick <= 0], 1)
        yield {"seen": seen, "legal": legal, "move": move, "aim": (move + 1) % 4, "stick": stick, "keys": keys}, {}


def draws(version, count, temperature=1.0, **inputs):
    columns = {name: np.repeat([value], count, 0) for name, value in inputs.items()}
    return Session(version).run_batch(columns | {SEED: np.arange(count), TEMPERATURE: np.full(count, temperature)})


def test_a_pad_is_drawn_legally_and_consistently_with_all_its_modes(offline_studio):
    room, played = offline_studio(PAD), list(pad_games(120))
    for columns, _ in played[:30]:  # A recording that breaks the rules, with an aim that nobody else has.
        columns["legal"][:10], columns["move"][:10], columns["aim"][:10] = [False, True, True, True], 0, 3
    room.add(played)
    learner = train(room, room.learner())
    assert learner.status()["illegal_actions"] == 300
    assert next(iter(learner.progress.scores)) == "joint_log_likelihood"
    version, samples = learner.task.pack(learner.state.best)
    assert learner.judge(version).means() == pytest.approx(learner.progress.scores, abs=0.01)
    assert [port.name for port in version.signature.required] == ["seen", "legal"]
    blurred = {name: each * 0.9 if each.dtype.kind == "f" else each for name, each in version.tensors.items()}
    diff = make_diff(dataclasses.replace(version, tensors=blurred), version, samples)
    assert diff.fidelity  # It is lossy.
    assert len(diff.payload) < version.size_bytes / 4
    for shipped in (version, at_opset(diff.version, 15)):
        drawn = draws(shipped, 20_000, seen=[0.0, 0.0], legal=[True, False, True, False])
        assert set(drawn["move"]) == {0, 2}
        assert not drawn["move_probabilities"][:, [1, 3]].any()
        assert np.bincount(drawn["move"], minlength=4) / 20_000 == pytest.approx(
            drawn["move_probabilities"][0], abs=0.015
        )
        assert (drawn["aim"] == drawn["move"] + 1).mean() > 0.95
        assert (np.abs(drawn["stick"][:, None] - STICKS) < 0.2).mean(0) == pytest.approx(STICK_SHARES, abs=0.06)
        assert (drawn["keys"] == np.stack([drawn["stick"] > 0.5, drawn["stick"] <= 0.5], 1)).all(1).mean() > 0.95
    likeliest = Session(version).run_batch(samples)
    assert (likeliest["stick"] > 0.95).mean() > 0.9
    assert (likeliest["aim"] == (likeliest["move"] + 1) % 4).all()
    plain = onnx_runtime().InferenceSession(to_onnx(version))  # The file, with no seed and with one for the batch.
    assert [port.name for port in plain.get_inputs()] == ["seen", "legal"]
    assert (plain.run(["aim"], samples)[0] == likeliest["aim"]).all()
    assert (plain.run(["aim"], samples | {TEMPERATURE: np.ones(1, np.float32)})[0] != likeliest["aim"]).any()
    (room.folder / "bot.onnx").write_bytes(to_onnx(version))
    assert from_onnx(room.folder / "bot.onnx").signature == version.signature
    hot = draws(version, 5000, 1e6, seen=[0.0, 0.0], legal=[False, True, False, True])
    assert set(hot["move"]) == {1, 3}
    assert not draws(version, 1, seen=[0.0, 0.0], legal=[False] * 4)["move_probabilities"].any()


@pytest.mark.parametrize("components", [1, 5])
def test_log_prob_is_that_of_the_draws(components):
    torch.manual_seed(components)
    fields = [Field("move", "uint8", classes=3), Field("stick", "float32", min=-1, max=1)]
    heads, count = Heads(fields, components), 100_000
    outputs, legal = torch.randn(1, heads.width), torch.tensor([[True, False, True]])

    def actions(rows):
        return heads(outputs.expand(rows, -1), {"move": legal.expand(rows, -1)})

    with torch.no_grad():
        drawn = actions(count).draw(1.0, heads.noise(torch.arange(count, dtype=torch.int32)))
        grid = torch.linspace(-1, 1, 2001)
        for move in range(3):
            given = actions(len(grid)).log_prob({"move": torch.full((len(grid),), move), "stick": grid}).exp()
            sticks, step = drawn["stick"][drawn["move"] == move], 0.001 / 0.5  # A density is in standard units.
            expected = [given[0], given[1:1000].sum() * step, given[1000:-1].sum() * step, given[-1]]
            found = [sticks == -1, (sticks > -1) & (sticks < 0), (sticks >= 0) & (sticks < 1), sticks == 1]
            assert [float(each.sum()) / count for each in found] == pytest.approx(list(map(float, expected)), abs=0.006)
        assert actions(1).kl(actions(1)) == 0
        assert actions(1).kl(heads(outputs * 0, {"move": legal})) > 0


@pytest.mark.parametrize("start", [0, -20_000, 2**31 - 40_001])
def test_the_noise_of_neighbouring_seeds_and_of_each_class_is_independent(start):
    noise, seeds = GumbelNoise(4), torch.arange(start, start + 40_000, dtype=torch.int32)
    now, later = noise(seeds).numpy(), noise(next_seeds(seeds)).numpy()
    uniform = np.exp(-np.exp(-np.hstack([now, np.roll(now, 1, 0), np.roll(now, 61, 0), later])))
    limit = 4.5 / math.sqrt(len(seeds))
    assert np.abs(np.corrcoef(uniform.T) - np.eye(16)).max() < limit
    assert np.abs(np.sort(uniform, 0) - np.linspace(0, 1, len(seeds))[:, None]).max() < limit / 2
    shares = np.array([0.9, 0.09, 0.009, 0.001])
    counts = np.bincount((np.log(shares) + now).argmax(1))
    assert (np.square(counts - shares * len(seeds)) / (shares * len(seeds))).sum() < 16  # Chi-squared, at 0.1%.


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ({"dtype": "uint8", "classes": 3}, [3]),
        ({"dtype": "uint8", "classes": 3, "shape": [3]}, [3]),
        ({"dtype": "uint8", "classes": 3, "shape": [2]}, [2, 3]),
        ({"dtype": "bool"}, []),
        ({"dtype": "bool", "shape": [2]}, [2]),
        ({"dtype": "bool", "shape": [2]}, [2, 2]),
    ],
)
def test_the_rows_that_are_left_out_are_those_of_probability_zero(tmp_path, target, shape):
    streams = parse_streams({"play": {"fields": {"move": target, "legal": {"dtype": "int8", "shape": shape}}}})
    table = {"task": "imitation", "stream": "play", "inputs": ["legal"], "target": "move", "mask": "legal"}
    examples = Examples(parse_models({"bot": table | {"history": 2}}, streams)["bot"], streams["play"])
    rng, rows = np.random.default_rng(0), np.zeros(200, examples.dtype)
    rows["move"] = rng.integers(target.get("classes", 2), size=rows["move"].shape)
    rows["legal"] = rng.random(rows["legal"].shape) < 0.7
    if shape != target.get("shape", []) or "classes" in target:
        rows["legal"][..., 0] |= ~rows["legal"].any(-1)
    objective, allowed = Supervised(examples, tmp_path), examples.allowed(rows)
    inputs = objective.tensors(rows)
    assert 0 < allowed.sum() < len(rows)
    assert ((objective.actions(inputs).log_prob(inputs).exp() > 0).numpy() == allowed).all()
    for batch in (rows, rows[~allowed]):
        assert abs(objective(TrainingBatch(batch)).item()) < 10
    rows["move"] = objective.actions(inputs).draw(100.0)["move"]
    assert examples.allowed(rows) is None


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('mask = "keys"', "must be another field"),
        ('mask = "legal"', "fits 2 of the targets"),
        ('mask = { stick = "legal" }', "has no classes"),
        ('mask = { move = "seen" }', r"of bools with shape \[4\]"),
        ('mask = { mvoe = "legal" }', "masked target 'mvoe' is not one of"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(keys, problem):
    project = tomllib.loads(PAD.replace('mask = { move = "legal" }', keys))
    with pytest.raises(UsageError, match=problem):
        parse_models(project["models"], parse_streams(project["streams"]))


def test_a_checkpoint_from_before_mixtures_keeps_its_weights_and_trains_on(offline_studio, tmp_path):
    task = offline_studio(PAD).task()
    state, progress = TrainState(task), Progress(epoch_samples=1000)
    points = ActionObjective(task.examples, tmp_path, 1, spread=False)  # The network of 0.2.0.
    weights = points.state_dict() | state.live.returns.state_dict(prefix="returns.")
    saved = {
        f"{copy}.{name.removeprefix('heads.')}": tensor.numpy()
        for copy in ("live", "average", "best")
        for name, tensor in weights.items()
    }
    saved |= {"steps": np.array(500), "adam5.exp_avg": np.zeros(points.heads.width, np.float32)}
    assert state.restore(task.restore(saved, state.snapshot(), progress))
    rows = np.ones(4, task.examples.dtype)
    prepared = points.preprocessor(points.tensors(rows))
    torch.testing.assert_close(state.best.network(prepared)[:, : points.heads.width], points.network(prepared))
    assert math.isfinite(state.train(TrainingBatch(rows)))
    assert (state.steps, progress.epoch_samples) == (501, 0)


def test_a_native_game_names_both_the_seed_and_the_temperature_or_neither():
    signature = drawing_policy().signature
    found = [misfit(signature, ModelRequest(1, inputs, "action", "")) for inputs in ("x", "x _seed _temperature")]
    assert found == [None, None]
    assert "_temperature" in misfit(signature, ModelRequest(1, "x _seed", "action", ""))

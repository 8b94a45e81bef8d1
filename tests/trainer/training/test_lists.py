"""Models that read lists and point at their items, and tables that are no images."""

import tomllib

import numpy as np
import pytest
import torch

from peerloom.datavault.batch import Segment
from peerloom.datavault.schema import Field, as_column, parse_streams
from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Session
from peerloom.node.releases.model_checks import parse_models
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.export.opsets import at_opset
from peerloom.trainer.tasks import load_task
from peerloom.trainer.tasks.actions.pointer import Pointer
from peerloom.trainer.tasks.preprocessing import Preprocessor
from tests.support.training import OfflineStudio

STREAM = """
name = "squad"
[streams.play.fields]
goal = "float32"
"unit.hp" = { dtype = "float32", max_items = 6 }
"unit.kind" = { dtype = "uint8", classes = 2, max_items = 6 }
legal = { dtype = "bool", max_items = 6 }
coins = { dtype = "float32", shape = [2], max_items = 200 }
pick = { dtype = "uint8", classes = 6 }
rich = "bool"
"""
BOT = {"task": "imitation", "stream": "play", "inputs": ["goal", "unit.hp", "unit.kind"], "target": "pick"}


def samples(count, seed=0):
    """The player picks the legal unit whose health is nearest to the goal, and one of kind 1 before any other."""
    rng, rows = np.random.default_rng(seed), []
    for length in rng.integers(1, 7, count):
        goal, hp, kind = rng.random(), rng.random(length), rng.integers(2, size=length)
        legal = (rng.random(length) < 0.7) | (np.arange(length) == rng.integers(length))
        coins = rng.random((rng.integers(4), 2))
        pick = np.where(legal, kind - abs(hp - goal), -9).argmax()
        rows.append((goal, hp, kind, legal, coins, pick, len(coins) > 1))
    names = ("goal", "unit.hp", "unit.kind", "legal", "coins", "pick", "rich")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def reversed_lists(columns):
    return {name: [each[::-1] if np.ndim(each) else each for each in column] for name, column in columns.items()}


def spec_of(**keys):
    streams = parse_streams(tomllib.loads(STREAM)["streams"])
    return parse_models({"bot": BOT | keys}, streams)["bot"], streams["play"]


def untrained_answers(tmp_path, *all_columns, **keys):
    """A new network's answers, once it has observed the first columns."""
    spec, stream = spec_of(**keys)
    task = load_task("bot", spec, stream, tmp_path)
    objective, answers = task.build().eval(), []
    for columns in all_columns:
        values = {field.name: as_column(field, columns[field.name]) for field in stream.fields}
        rows = np.empty(len(values["goal"]), task.examples.dtype)
        task.examples.fill(rows, 0, [Segment(bytes(16), 0, len(rows))], values)
        if not answers:
            objective.observe(TrainingBatch(rows, {}, None))
        answers.append(objective.answer_rows(rows))
    return answers


@pytest.mark.parametrize(
    "keys", ["", *(pytest.param(keys, marks=pytest.mark.slow) for keys in ("history = 2", "memory = true"))]
)
def test_a_model_points_at_the_right_item_wherever_it_stands(tmp_path, keys):
    model = f'inputs = {BOT["inputs"]}\ntarget = "pick"\nmask = "legal"\ntraining.width = 32\n{keys}'
    with OfflineStudio(tmp_path, f'{STREAM}[models.bot]\ntask = "imitation"\nstream = "play"\n{model}') as room:
        room.add([(samples(50, seed), {}) for seed in range(60)])
        learner = room.learner()
        while not (candidate := learner.step()):
            room.now += 1
    test, session = samples(300, 99), Session(candidate.version)
    answer, mirrored = session.run_batch(test), session.run_batch(reversed_lists(test))
    assert (answer["pick"] == test["pick"]).mean() > 0.85
    for legal, ours, theirs in zip(test["legal"], answer["probabilities"], mirrored["probabilities"], strict=True):
        assert np.allclose(ours[: len(legal)], theirs[: len(legal)][::-1], atol=1e-4)
        assert ours[: len(legal)][legal].sum() == pytest.approx(1)
    with pytest.raises(UsageError, match="has 7 items, and the model takes up to 6"):
        session.run_batch(test | {"unit.hp": [np.zeros(7)] * 300})


@pytest.mark.slow
def test_long_lists_and_a_second_target_work_in_the_oldest_opset(tmp_path):
    model = (
        'inputs = ["goal", "unit.hp", "unit.kind", "legal", "coins"]\ntarget = ["pick", "rich"]\nmask.pick = "legal"'
    )
    model += "\nhistory = 2\ntraining.width = 32\ntraining.batch_size = 64"
    with OfflineStudio(tmp_path, f'{STREAM}[models.bot]\ntask = "imitation"\nstream = "play"\n{model}') as room:
        room.add([(samples(50, seed), {}) for seed in range(60)])
        learner = room.learner()
        while not (candidate := learner.step()):
            room.now += 1
    test = samples(300, 99)
    answer = Session(at_opset(candidate.version, 15)).run_batch(test)
    assert min((answer[name] == test[name]).mean() for name in ("pick", "rich")) > 0.75


@pytest.mark.slow
def test_rewards_teach_which_item_to_point_at_where_players_pick_at_random(tmp_path):
    rng, games = np.random.default_rng(0), [samples(20, seed) for seed in range(300)]
    for game in games:
        game["pick"] = [rng.integers(len(hp)) for hp in game["unit.hp"]]
        game["goal"] = [hp[pick] for hp, pick in zip(game["unit.hp"], game["pick"], strict=True)]
    model = 'inputs = ["unit.hp"]\ntarget = "pick"\nreward = "goal"\ndiscount = 0\ntraining.width = 32'
    with OfflineStudio(tmp_path, f'{STREAM}[models.bot]\ntask = "reward"\nstream = "play"\n{model}') as room:
        room.add([(game, {}) for game in games])
        version = room.finish(room.learner()).version
    test = samples(300, 999)
    assert (Session(version).run_batch(test)["pick"] == list(map(np.argmax, test["unit.hp"]))).mean() > 0.9


@pytest.mark.parametrize("keys", [{"target": "rich"}, {"task": "anomaly", "target": []}], ids=str)
@pytest.mark.parametrize("inputs", [["unit.hp", "legal"], ["coins", "unit.kind"]], ids=str)
def test_an_answer_follows_the_items_and_not_their_order(tmp_path, inputs, keys):
    columns = samples(64)
    changed = columns | {inputs[0]: [each / 2 for each in columns[inputs[0]]]}
    answers = untrained_answers(tmp_path, columns, reversed_lists(columns), changed, inputs=inputs, **keys)
    plain, mirrored, other = (each.get("probabilities", each.get("error")) for each in answers)
    assert np.allclose(plain, mirrored, atol=1e-5)
    assert not np.allclose(plain, other, atol=1e-4)


def test_an_empty_place_cannot_be_chosen_with_no_mask(tmp_path):
    columns = samples(8)  # Too few to show that the target points.
    [stated], [guessed] = (untrained_answers(tmp_path, columns, **keys) for keys in ({"points_at": "unit.kind"}, {}))
    empty = np.arange(6) >= np.array(list(map(len, columns["legal"])))[:, None]
    assert not stated["probabilities"][empty].any()
    assert guessed["probabilities"][empty].all()


@pytest.mark.parametrize(
    ("choose", "points", "unrelated"),
    [
        (lambda rng, n: rng.integers(n), True, False),
        (lambda rng, n: rng.integers(np.where(rng.random(len(n)) < 0.02, 8, n)), True, False),
        (lambda rng, n: rng.integers(8, size=len(n)), False, True),
        (lambda rng, n: rng.binomial(n, 0.2), False, False),
        (lambda _, n: n - 1, False, False),
    ],
    ids=["an item", "an item, with false samples", "a direction", "a number of items", "the length"],
)
def test_the_samples_show_whether_a_target_points(choose, points, unrelated):
    rng = np.random.default_rng(0)
    pointer = Pointer(Field("pick", "uint8", classes=9), [Field("units", "float32", (8,))], 4, is_certain=False)
    counts = rng.integers(1, 9, 4096)
    pointer.observe(torch.tensor(choose(rng, counts)), {"units": torch.tensor(counts)})
    assert (pointer.points.item(), pointer.unrelated.item()) == (points, unrelated)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"target": "coins"}, "only an input or a mask"),
        ({"differences": ["unit.hp"]}, "is a list"),
        ({"points_at": "goal"}, "not one of: unit.hp, unit.kind"),
        ({"points_at": "coins", "inputs": ["coins"]}, "needs classes = 200"),
        ({"points_at": "unit.hp", "target": ["pick", "rich"]}, "write points_at = "),
        ({"images": ["goal"]}, "two axes or more"),
        ({"split_by": "coins"}, "fixed size"),
    ],
)
def test_a_wrong_setting_is_named(keys, problem):
    with pytest.raises(UsageError, match=problem):
        spec_of(**keys)


@pytest.mark.parametrize(
    ("dtype", "shape", "is_image"),
    [
        ("float32", (32, 8), False),
        ("float32", (16, 16), False),
        ("int32", (64, 32), False),
        ("uint8", (64, 10), False),
        ("uint8", (10, 10), True),
        ("uint8", (210, 160), True),
        ("bool", (20, 10), True),
        ("float32", (84, 84), True),
        ("float32", (3, 8, 8), True),
    ],
)
def test_a_table_is_no_image_unless_the_user_says_so(dtype, shape, is_image):
    specs = [ModelSpec(images=images) for images in (None, (), ("x",))]
    assert ["x" in Preprocessor(spec, [Field("x", dtype, shape)], []).shapes for spec in specs] == [
        is_image,
        False,
        True,
    ]

"""What the studio's own network is given: inputs by name, with a time axis, and with memory a state."""

import numpy as np
import pytest
import torch

from peerloom.netflow.base.errors import UsageError
from tests.support.toy import project
from tests.trainer.training.test_memory import cued, play

NETS = """
import torch
from torch import nn

class Spy(nn.Module):
    def __init__(self, shapes, outputs):
        super().__init__()
        self.shapes, self.line = shapes, nn.Linear(shapes["_vector"][0], outputs)

    def forward(self, inputs):
        self.given = inputs
        return self.line(inputs["_vector"])

class Lstm(nn.Module):
    state_size = 32

    def __init__(self, shapes, outputs):
        super().__init__()
        self.lstm = nn.LSTM(shapes.raw["seen"][-1], 16, batch_first=True)
        self.head = nn.Linear(16, outputs)

    def forward(self, inputs, state):
        steps, state = self.lstm(inputs.raw["seen"], tuple(half.contiguous() for half in state[None].chunk(2, 2)))
        return self.head(steps), torch.cat(state, 2)[0]

class Forgetful(Lstm):
    def forward(self, inputs, state):
        return super().forward(inputs, state)[0]

class Sum(nn.Module):
    def forward(self, inputs):
        return inputs["speed"][:, -1].sum(1)
"""
MIXED = """
name = "mixed"
[streams.play.fields]
kind = { dtype = "uint8", classes = 3, shape = [2] }
speed = { dtype = "float32", shape = [2] }
view = { dtype = "uint8", shape = [8, 9, 2] }
item = { dtype = "uint16", classes = 500 }
ammo = { dtype = "int32" }
move = { dtype = "uint8", classes = 3 }
[models.bot]
task = "imitation"
stream = "play"
inputs = ["kind", "speed", "view", "item", "ammo"]
target = "move"
history = 3
differences = ["speed"]
features = ["nets:Sum"]
network = "nets:Spy"
"""


def studio_with_nets(offline_studio, text):
    room = offline_studio(text)
    (room.folder / "nets.py").write_text(NETS)
    return room


def test_each_input_comes_by_name_with_its_steps_in_order(offline_studio):
    task = studio_with_nets(offline_studio, MIXED).task()
    objective, rows, rng = task.build(), np.zeros(5, task.examples.dtype), np.random.default_rng(0)
    for name in task.spec.inputs:
        rows[name] = rng.integers(3, size=rows[name].shape)
    objective.answer_rows(rows)
    given, shapes, raw = objective.network.given, objective.network.shapes, objective.tensors(rows)

    def softened(values):  # The statistics are still those of a standard normal.
        return 4 * torch.asinh(values / 4)

    expected = {
        "kind": torch.nn.functional.one_hot(raw["kind"].long(), 3).float(),
        "speed": softened(raw["speed"]),
        "speed_differences": softened(raw["speed"].diff(dim=1)),
        "view": raw["view"].permute(0, 1, 4, 2, 3).float(),
        "item": objective.preprocessor.encodings[3].embedding(raw["item"].long()),
        "ammo": softened(raw["ammo"]),
        "_features": softened(raw["speed"][:, -1].sum(1))[:, None, None],
    }
    torch.testing.assert_close(given.preprocessed, expected)
    assert {name: value.tolist() for name, value in given.raw.items()} == {
        n: rows[n].tolist() for n in task.spec.inputs
    }
    assert shapes.preprocessed == {name: value.shape[1:] for name, value in expected.items()}
    assert shapes.raw["view"] == (3, 8, 9, 2)
    assert list(given) == list(shapes) == ["_vector", "view"], "as networks that were written for 0.2.0 expect"


def test_an_own_recurrent_network_trains_on_sequences_and_ships_its_state(offline_studio):
    room = studio_with_nets(offline_studio, project('memory = true\nnetwork = "nets:Lstm"'))
    room.add([*cued(60, 5), *cued(60, 2, seed=1)])
    version = room.finish(room.learner()).version
    for columns, _ in cued(6, 5, seed=2):
        assert play(version, columns)["move"].tolist() == columns["move"].tolist()


@pytest.mark.parametrize(("name", "problem"), [("Spy", "needs an attribute state_size"), ("Forgetful", "two tensors")])
def test_a_network_that_does_not_carry_state_is_told_how_to(offline_studio, name, problem):
    task = studio_with_nets(offline_studio, project(f'memory = true\nnetwork = "nets:{name}"')).task()
    with pytest.raises(UsageError, match=problem):
        task.build().answer_rows(np.zeros(2, task.examples.dtype))

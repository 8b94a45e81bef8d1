"""Recurrent, attention and embedding layers, as PyTorch exports them, get the data-aware codecs."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from peerloom.node.models import Session
from peerloom.node.models.updates.deltas import matrix_shape
from peerloom.trainer.diffs import Fidelity, make_diff
from peerloom.trainer.diffs.fidelity import FidelityCheck
from peerloom.trainer.diffs.sensitivity import measure
from peerloom.trainer.export import to_version

WIDTH = 16
STATE = {"hidden": "next_hidden"}


class Mixed(nn.Module):
    """Embeds four items, attends over them, runs an LSTM along them, and carries a GRU's state from call to call."""

    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(40, WIDTH), nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.lstm, self.gru = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 6)

    def forward(self, items, hidden):
        tokens = self.embedding(items)
        tokens = tokens + self.attention(tokens[:, :1], tokens, tokens, need_weights=False)[0]
        _, hidden = self.gru(self.lstm(tokens)[0][:, -1:], hidden[None])
        return (8 * self.head(hidden[0])).softmax(-1), hidden[0]


@pytest.fixture(scope="module")
def version():
    torch.manual_seed(0)
    example = {"items": np.zeros((3, 4), np.int64), "hidden": np.zeros((3, WIDTH), np.float32)}
    return to_version(Mixed(), example, ["probabilities", "next_hidden"], state=STATE)


def samples(count, seed=0):
    items = np.random.default_rng(seed).integers(0, 40, (count, 4))
    return {"items": items, "hidden": np.zeros((count, WIDTH), np.float32)}


def test_each_matrix_has_a_full_sensitivity_that_predicts_its_measured_load(version):
    judge, rng = FidelityCheck(version, samples(1280), Fidelity()), np.random.default_rng(0)
    matrices = {name: tensor for name, tensor in version.tensors.items() if tensor.ndim == 2 and "module" in name}
    errors = {name: 0.01 * rng.standard_normal(matrix_shape(t.shape), np.float32) for name, t in matrices.items()}
    assert len(errors) == 8
    for name, sensitivity in measure(version, errors, judge).items():
        assert len(sensitivity.columns.values), name
        assert len(sensitivity.rows.values) or "embedding" in name, name
        load = judge.verdict_on({name: matrices[name] + errors[name]}).load
        assert 0.1 < sensitivity.cost(errors[name]) / load < 4, name  # K-FAC misses what adds up from step to step.


def test_a_diff_keeps_a_recurrent_model_faithful_over_episodes_far_longer_than_the_checked_runs(version):
    rng = np.random.default_rng(0)
    moved = {
        name: tensor + 0.03 * rng.standard_normal(tensor.shape, np.float32) if "module" in name else tensor
        for name, tensor in version.tensors.items()
    }
    target = dataclasses.replace(version, tensors=moved)
    diff = make_diff(version, target, {"items": samples(2000)["items"]})
    assert list(diff.fidelity) == ["probabilities"]
    assert len(diff.payload) < version.size_bytes / 8

    def play(version):
        session, state = Session(version), {}
        for items in samples(4000, seed=1)["items"].reshape(200, 20, 4):
            outputs = session.run_batch({"items": items, **state})
            state = {"hidden": outputs["next_hidden"]}
            yield outputs["probabilities"]

    wanted, found = (np.array(list(play(each))) for each in (target, diff.version))
    assert (wanted * np.log(wanted / found)).sum(-1).mean() < Fidelity().kl_max


def test_state_that_the_samples_record_is_fed_from_them_and_judged_itself(version):
    recorded = samples(200) | {"hidden": np.random.default_rng(0).uniform(-1, 1, (200, WIDTH)).astype(np.float32)}
    assert set(FidelityCheck(version, recorded, Fidelity()).kinds) == {"probabilities", "next_hidden"}

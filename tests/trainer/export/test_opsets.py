"""Versions at an older opset, beside the same versions at the default one."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Session, to_onnx
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.model_checks import parse_models
from peerloom.node.releases.model_spec import OPSET_MIN
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.export import from_onnx, to_version
from peerloom.trainer.export.opsets import at_opset
from tests.support.processes import run_cli
from tests.support.toy import games, project
from tests.support.training import OfflineStudio
from tests.trainer.levels.conftest import JUDGE, columns, sketches
from tests.trainer.levels.conftest import PROJECT as LEVELS
from tests.trainer.training.test_tasks import EVERYTHING, OWN, rich_games


def assert_same_at(opset, version, samples):
    older = at_opset(version, opset)
    model = onnx.load_model_from_string(to_onnx(older))
    onnx.checker.check_model(model, full_check=True)
    assert ([each.version for each in model.opset_import], model.ir_version) == ([opset], 8)
    assert older.signature == version.signature
    expected, found = (Session(each).run_batch(samples) for each in (version, older))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
    assert at_opset(older, opset) is older
    return older


class Modern(nn.Module):
    """Has what opset 15 lacks or spells otherwise."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        first, _, last = nn.functional.mish(self.block(x)).chunk(3, 2)
        pooled = nn.functional.avg_pool1d(first, 2).amax(1)
        return torch.cat([pooled, last.mean(1), last.norm(dim=1)], 1)


def test_newer_operators_are_rewritten_and_diffs_still_work():
    torch.manual_seed(0)
    module, samples = Modern(), {"x": torch.randn(256, 5, 8).numpy()}
    version = to_version(module, samples, ["y"], samples=samples)
    assert_same_at(17, version, samples)
    base = assert_same_at(OPSET_MIN, version, samples)
    rng = np.random.default_rng(0)
    moved = {
        name: tensor + rng.normal(0, 0.02, tensor.shape).astype(tensor.dtype) if name.endswith("weight") else tensor
        for name, tensor in version.tensors.items()
    }
    target = at_opset(with_probes(dataclasses.replace(version, tensors=moved))[0], OPSET_MIN)
    assert target.graph == base.graph, "or every release would be a snapshot"
    assert not make_diff(base, target, samples).is_snapshot


def onnx_file(path, body):
    text = f'<ir_version: 10, opset_import: ["": 20]> model (float[N, 1, 2, 2] x) => (float[N, 1, 2, 2] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("grid = Concat<axis=1>(x, x) y = GridSample(x, grid)", "no operator GridSample"),
        ("y = AveragePool<kernel_shape=[1, 1], dilations=[2, 2]>(x)", "AveragePool has no attribute 'dilations'"),
        ("b = Cast<to=9>(x) m = ReduceMax(b) f = Cast<to=1>(m) y = Add(x, f)", "ReduceMax"),
    ],
)
def test_what_has_no_older_form_is_refused_by_name(tmp_path, body, named):
    with pytest.raises(UsageError, match=f"(?s)asks for opset 15.*{named}"):
        at_opset(from_onnx(onnx_file(tmp_path / "model.onnx", body)), 15)


def test_an_opset_that_is_too_old_is_refused():
    with pytest.raises(UsageError, match="opset"):
        parse_models({"bot": {"opset": OPSET_MIN - 1}}, {})


def test_a_published_file_is_released_at_the_projects_opset(tmp_path):
    text = 'name = "old"\n[streams.play.fields]\nx = { dtype = "int8" }\n[models.bot]\nopset = 15\n'
    (tmp_path / "peerloom.toml").write_text(text)
    with LocalNetwork(tmp_path / "peerloom.toml", tmp_path, 1, trainer=False) as network:
        home = ("--home", network.studio.path)
        run_cli("model", "publish", "bot", onnx_file(tmp_path / "new.onnx", "y = Gelu(x)"), *home)
        run_cli("model", "export", "bot", "--output", tmp_path / "old.onnx", *home)
    released = onnx.load(tmp_path / "old.onnx")
    assert (released.opset_import[0].version, released.ir_version) == (15, 8)
    assert "Gelu" not in {node.op_type for node in released.graph.node}


DEFAULT_NETWORKS = {
    "every kind of field": (EVERYTHING, lambda: rich_games(30, 0)),
    "prediction": (project(task="prediction", target='"won"'), lambda: games(60)),
    "reward": (project('reward = "reward"', task="reward"), lambda: games(60)),
    "anomaly": (project(task="anomaly", target=""), lambda: games(60)),
    "levels": (LEVELS, lambda: [(columns(sketches(200)), {})]),
}
QUICK, *SLOW = DEFAULT_NETWORKS


@pytest.mark.parametrize("name", [QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_each_default_network_gives_the_same_at_the_oldest_opset(tmp_path, name):
    text, play = DEFAULT_NETWORKS[name]
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "judge.py").write_text(JUDGE)
    with OfflineStudio(tmp_path, text.replace("\ntask =", f"\nopset = {OPSET_MIN}\ntask =")) as studio:
        studio.add(play())
        learner = studio.learner()
        while learner.state is None or not learner.state.steps:
            learner.step()
            studio.now += learner.idle
        assert_same_at(OPSET_MIN, *learner.task.pack(learner.state.best))

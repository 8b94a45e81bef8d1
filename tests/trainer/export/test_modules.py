import numpy as np
import onnx
import pytest
import torch
from torch import nn

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import BadModelError, ModelLoader, Session, apply_update, check_version, encode_snapshot
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.export import Exporter, from_onnx, to_onnx, to_version
from tests.node.models.examples import assign

RNG = np.random.default_rng(0)
VECTORS = {"x": RNG.standard_normal((600, 12), np.float32)}
TOKENS = {"x": RNG.integers(0, 11, (600, 4))}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 32), nn.Linear(32, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1) / 4).softmax(-1)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 16), nn.Linear(16, 3)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))

    def forward(self, x):
        return self.head(self.layer(self.embedding(x), self.mask)[:, -1]).softmax(-1)


def batch_norm():
    features = [nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(), nn.Linear(64, 3), nn.Softmax(-1))


def half():
    return nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 3), nn.Softmax(-1)).half()


def train(module, *inputs, rate=0.5):
    optimizer = torch.optim.SGD(module.parameters(), rate)
    for _ in range(3):
        optimizer.zero_grad()
        output = module(*(torch.tensor(column) for column in inputs))
        (output[0] if isinstance(output, tuple) else output)[:, 0].float().mean().backward()
        optimizer.step()


def divergence(expected, found):
    return (expected * np.log(expected / found)).sum(-1).mean()


@pytest.mark.parametrize(
    ("build", "samples"),
    [(batch_norm, VECTORS), (Tied, TOKENS), (Causal, TOKENS), (half, {"x": VECTORS["x"].astype(np.float16)})],
    ids=["batch norm", "tied embedding", "transformer", "float16"],
)
def test_an_architecture_publishes_matches_torch_and_takes_a_small_diff(build, samples, tmp_path):
    torch.manual_seed(0)
    module = build()
    exporter = Exporter(module, samples, ["probabilities"])
    first = exporter.export(samples)
    train(module, samples["x"], rate=10 if build is Tied else 0.5)
    second = exporter.export(samples)
    assert module.training
    assert second.layout == first.layout
    assert b".py" not in second.graph

    expected = module.eval()(torch.tensor(samples["x"])).detach().float().numpy()
    diff = make_diff(first, second, samples)
    held = apply_update(apply_update(None, encode_snapshot(first)), diff.payload)
    check_version(held)
    exact, lossy, stale = (Session(v).run_batch(samples)["probabilities"] for v in (second, held, first))
    assert np.abs(exact - expected).max() < (3e-3 if build is half else 1e-5)
    assert divergence(expected, lossy) < 0.002 < divergence(expected, stale)
    assert len(diff.payload) < len(make_diff(first, second).payload) / 2

    (tmp_path / "again.onnx").write_bytes(to_onnx(held))
    onnx.checker.check_model(tmp_path / "again.onnx", full_check=True)
    assert from_onnx(tmp_path / "again.onnx").hash == held.hash


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(12, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, x, memory):
        output, memory = self.gru(x[:, None], memory[None])
        return self.head(output[:, 0]), memory[0]


def test_a_gru_carries_its_state_as_torch_does_before_and_after_a_diff(tmp_path):
    torch.manual_seed(0)
    module, memory = Recurrent(), RNG.standard_normal((600, 32), np.float32)
    exporter = Exporter(module, {**VECTORS, "memory": memory}, ["y", "next"], state={"memory": "next"})
    first = exporter.export()
    train(module, VECTORS["x"], memory)
    second = exporter.export()
    diff = make_diff(first, second, VECTORS)
    assert set(diff.fidelity) == {"y"}
    expected = module.head(module.gru(torch.tensor(VECTORS["x"])[None])[0][0]).detach().numpy()
    for version, share in ((second, 1e-4), (apply_update(first, diff.payload), 0.01)):
        assign(tmp_path, version)
        model = ModelLoader(tmp_path).model("bot")
        found = np.array([model(x=x)["y"] for x in VECTORS["x"]])
        assert np.sqrt(np.mean(np.square((found - expected) / expected.std(0)))) < share


class Named(nn.Module):
    """Its inputs and outputs are called what torch calls the values inside it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.offset = torch.zeros(4)  # Neither a parameter nor a buffer.

    def forward(self, inputs):
        value = (inputs["view"].view(-1, 4) * self.weight + self.offset).relu() + inputs["weight"].mean(1, keepdim=True)
        return {"relu": value.mean(1), "unused": value, "same": inputs["weight"]}


def test_names_of_any_kind_work_and_a_change_outside_the_weights_is_picked_up():
    module, example = Named(), {"view": np.ones((1, 2, 2)), "weight": np.ones((1, 3))}
    exporter = Exporter(module, example, ["relu", "same"])
    assert Session(exporter.export()).run_batch(example)["relu"].tolist() == [2]
    module.offset += 5
    assert Session(exporter.export()).run_batch(example)["relu"].tolist() == [7]
    module.weight.data[0] = torch.nan
    with pytest.raises(BadModelError, match="not finite"):
        exporter.export()


class AsOnAGpu(nn.Conv2d):
    """Rounds its inputs to TF32 whenever torch's settings would let cuDNN do so."""

    def forward(self, x):
        if torch.backends.cudnn.conv.fp32_precision == "tf32" and not torch.compiler.is_exporting():
            x = (x.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)
        return super().forward(x)


def test_the_check_runs_at_full_precision_and_leaves_the_settings_as_they_were():
    module, images = AsOnAGpu(1, 1, (1, 2), bias=False), {"x": 100 + RNG.random((4, 1, 8, 8), np.float32)}
    module.weight.data[:] = torch.tensor([1.0, -1.0])
    exporter = Exporter(module, images, ["edges"])
    exporter.export(images)
    with torch.autocast("cpu"):
        version = exporter.export(images)
    rounded = module(torch.tensor(images["x"])).detach().numpy()
    assert np.abs(Session(version).run_batch(images)["edges"] - rounded).max() > 0.01
    assert torch.backends.cudnn.allow_tf32  # Reading it raises if the newer settings disagree with it.


def test_a_module_that_exports_wrongly_is_refused():
    class TwoFaced(nn.Module):
        def forward(self, x):
            return x + (1.0 if torch.compiler.is_exporting() else 2.0)

    with pytest.raises(BadModelError, match="does not match the module"):
        to_version(TwoFaced(), VECTORS, ["y"])


@pytest.mark.parametrize(
    ("module", "example", "outputs", "why"),
    [
        (nn.Linear(5, 2), VECTORS, ["y"], "fails on the inputs"),
        (nn.Linear(12, 2), VECTORS, ["y", "z"], "returns 1 outputs"),
        (nn.Linear(12, 2), VECTORS, ["x"], "distinct names"),
        (nn.Linear(12, 2), {"x": 1.0}, ["y"], "first axis"),
        (nn.Linear(12, 2).bfloat16(), VECTORS, ["y"], "bfloat16"),
        (len, VECTORS, ["y"], "Module"),
    ],
)
def test_a_mistake_is_named(module, example, outputs, why):
    with pytest.raises(UsageError, match=why):
        to_version(module, example, outputs)

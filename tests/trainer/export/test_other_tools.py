"""Policies as other tools write them are published, and a game gets the answers that the tool itself gives."""

import warnings

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from torch import nn

from peerloom.node.models import ModelLoader, Session, check_version, to_onnx
from peerloom.trainer.export import from_onnx
from peerloom.trainer.registry import Terms
from tests.node.models.examples import FLOAT, assign, node, onnx_model, version_of
from tests.support.releasing import open_world

BOX = spaces.Box(-1, 1, (5,))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def published(tmp_path, autojump_clock):
    """Releases an ONNX file to a device, and returns the model as that device's game sees it."""

    async def publish(path, samples=None, **options):
        version = from_onnx(path, samples=samples, **options)
        onnx.checker.check_model(to_onnx(version))
        async with open_world(tmp_path, 1) as world:
            decision = await world.submit(version, terms=Terms(), samples=samples)
            device = await world.device()
            await device.comes_to_run(decision.version)
        return ModelLoader(device.home / "models").model("bot")

    return publish


def export(path, module, example, outputs, axes, opset=17):
    """By tracing, as both tools' manuals do."""
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(example), "output_names": list(outputs), "dynamic_axes": axes}
        torch.onnx.export(module.eval(), tuple(example.values()), path, opset_version=opset, dynamo=False, **names)
    return path


class Calling(nn.Module):
    def __init__(self, policy, call):
        super().__init__()
        self.policy, self.call = policy, call

    def forward(self, *inputs):
        return self.call(self.policy, *inputs)


async def test_a_plain_stable_baselines3_policy(tmp_path, published):
    env = gymnasium.make("CartPole-v1")
    policy = ActorCriticPolicy(env.observation_space, env.action_space, lambda _: 0.0)
    module = Calling(policy, lambda policy, obs: policy(obs, deterministic=True))
    outputs = ["action", "value", "log_prob"]
    model = await published(export(tmp_path / "p.onnx", module, {"obs": torch.zeros(1, 4)}, outputs, None))
    observations = torch.randn(20, 4).numpy()
    expected = policy.predict(observations, deterministic=True)[0].tolist()
    assert set(expected) == {0, 1}
    assert [model(obs=each)["action"] for each in observations] == expected
    assert model.batch(obs=observations)["action"].tolist() == expected


async def test_a_stable_baselines3_policy_with_dict_observations(tmp_path, published):
    space = spaces.Dict({"cell": spaces.Discrete(4), "view": BOX})
    policy = MultiInputActorCriticPolicy(space, spaces.Box(-9, 9, (2,)), lambda _: 0.0)
    module = Calling(policy, lambda policy, cell, view: policy({"cell": cell, "view": view}, deterministic=True)[0])
    example = {"cell": torch.zeros(1, dtype=torch.int64), "view": torch.zeros(1, 5)}
    axes = {name: {0: "batch"} for name in (*example, "action")}
    model = await published(export(tmp_path / "p.onnx", module, example, ["action"], axes))
    observations = {"cell": np.arange(4), "view": torch.randn(4, 5).numpy()}
    expected = policy.predict(observations, deterministic=True)[0]
    assert np.allclose(model.batch(**observations)["action"], expected, atol=1e-6)
    assert np.allclose(model(cell=3, view=observations["view"][3])["action"], expected[3], atol=1e-6)


@pytest.mark.parametrize(("layers", "dynamic"), [(1, True), (2, True), (2, False)])
async def test_a_recurrent_stable_baselines3_policy(tmp_path, published, layers, dynamic):
    actions = spaces.Box(-9, 9, (2,))
    policy = RecurrentActorCriticPolicy(BOX, actions, lambda _: 0.0, lstm_hidden_size=8, n_lstm_layers=layers)

    def step(policy, obs, h, c, starts):
        action, _, _, states = policy(obs, RNNStates((h, c), (h, c)), starts, deterministic=True)
        return action, *states.pi

    example = {"obs": torch.zeros(1, 5), "h": torch.zeros(layers, 1, 8), "c": torch.zeros(layers, 1, 8)}
    example["starts"] = torch.ones(1)
    axes = {name: {0: "batch"} for name in ("obs", "starts", "action")}
    axes |= {name: {1: "batch"} for name in ("h", "c", "next_h", "next_c")}
    outputs = ["action", "next_h", "next_c"]
    path = export(tmp_path / "p.onnx", Calling(policy, step), example, outputs, axes if dynamic else None)
    model = await published(path, state={"h": "next_h", "c": "next_c"})
    state, observations = None, torch.randn(6, 5).numpy()
    for obs, start in zip(observations, [1, 0, 0, 0, 1, 0], strict=True):
        expected, state = policy.predict(obs, state, np.array([start]), deterministic=True)
        assert np.allclose(model(obs=obs, starts=start)["action"], expected, rtol=1e-3, atol=1e-8)
    expected = policy.predict(observations, deterministic=True)[0]
    assert np.allclose(model.batch(obs=observations, starts=[1] * 6)["action"], expected, rtol=1e-3, atol=1e-8)


class UnityActor(nn.Module):
    """Has the inputs and outputs of ML-Agents' exporter: two continuous actions, branches of 3 and 2, and memory."""

    OUTPUTS = (
        "version_number", "memory_size",
        "continuous_actions", "continuous_action_output_shape", "deterministic_continuous_actions",
        "discrete_actions", "discrete_action_output_shape", "deterministic_discrete_actions",
        "recurrent_out",
    )  # fmt: skip

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 8, batch_first=True), nn.Linear(8, 7)
        values = ([3.0], [16.0], [2.0], [[3.0, 2.0]])
        self.facts = nn.ParameterList(nn.Parameter(torch.tensor(value), requires_grad=False) for value in values)

    def forward(self, obs, masks, memory):
        memory = memory.transpose(0, 1)
        hidden, memory = self.lstm(obs.reshape(-1, 1, 5), (memory[..., :8].contiguous(), memory[..., 8:].contiguous()))
        scores = self.head(hidden.reshape(-1, 8))
        mean, logits = scores[:, :2], scores[:, 2:] * masks - 1e8 * (1 - masks)
        branches = [logits[:, :3].softmax(1), logits[:, 3:].softmax(1)]
        drawn = torch.cat([torch.multinomial(branch, 1) for branch in branches], 1)
        likeliest = torch.cat([branch.argmax(1, keepdim=True) for branch in branches], 1)
        noisy = (mean + torch.randn_like(mean)).clamp(-3, 3) / 3
        version, size, continuous, discrete = self.facts
        memory = torch.cat(memory, -1).transpose(0, 1)
        return version, size, noisy, continuous, mean.clamp(-3, 3) / 3, drawn, discrete, likeliest, memory


@pytest.mark.parametrize("with_samples", [False, True])
async def test_an_ml_agents_policy(tmp_path, published, with_samples):
    actor = UnityActor()
    example = {"obs_0": torch.zeros(1, 5), "action_masks": torch.ones(1, 5), "recurrent_in": torch.zeros(1, 1, 16)}
    axes = {name: {0: "batch"} for name in (*example, "continuous_actions", "discrete_actions")}
    samples = {"obs_0": torch.randn(256, 5).numpy(), "action_masks": np.ones((256, 5))} if with_samples else None
    model = await published(export(tmp_path / "p.onnx", actor, example, actor.OUTPUTS, axes, opset=9), samples)
    memory, mask, drawn = example["recurrent_in"], [1.0, 0.0, 1.0, 0.0, 1.0], set()
    for obs in torch.randn(64, 1, 5):
        answer = model(obs_0=obs[0].numpy(), action_masks=mask)
        with torch.no_grad():
            *_, mean, _, _, _, memory = actor(obs, torch.tensor([mask]), memory)
        assert np.allclose(answer["deterministic_continuous_actions"], mean[0], atol=5e-3 if with_samples else 1e-5)
        drawn.add(tuple(answer["discrete_actions"].tolist()))
    assert drawn == {(0, 1), (2, 1)}
    assert (answer["version_number"], answer["discrete_action_output_shape"].tolist()) == (3, [3, 2])
    assert model.loaded.session.signature.batched
    assert model.batch(obs_0=np.zeros((3, 5)), action_masks=[mask] * 3)["memory_size"].tolist() == [16] * 3


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("ReduceSum", ["x"], ["y"], keepdims=0)], [3, 7]),
        ([node("Transpose", ["x"], ["y"])], [[1, 2], [3, 4]]),
        ([node("Reshape", ["x", "pair"], ["y"])], [[1, 2], [3, 4]]),
        ([node("Identity", ["four"], ["y"])], [[0, 1, 2, 3]] * 2),
    ],
)
def test_each_sample_gets_its_own_answer_whatever_the_outputs_layout(nodes, expected):
    tensors = {"pair": np.array([2]), "four": np.arange(4, dtype=np.float32)}
    version = version_of(onnx_model(nodes, {"x": (FLOAT, (2,))}, {"y": FLOAT}, tensors))
    check_version(version)
    assert Session(version).run_batch({"x": [[1, 2], [3, 4]]})["y"].tolist() == expected


def test_an_input_may_have_no_batch_axis(tmp_path):
    assign(tmp_path, version_of(onnx_model([node("Neg", ["x"], ["y"])], {"x": (FLOAT, ())}, {"y": FLOAT}, {}, batch=3)))
    assert ModelLoader(tmp_path).model("bot")(x=[1, 2, 3])["y"].tolist() == [-1, -2, -3]

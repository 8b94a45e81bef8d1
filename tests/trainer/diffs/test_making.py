import numpy as np
import pytest
import torch
from onnx import TensorProto

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import BadModelError, Session, apply_update, check_version
from peerloom.node.models.checks import with_probes
from peerloom.trainer.diffs import Fidelity, make_diff
from peerloom.trainer.diffs.fidelity import FidelityCheck
from tests.node.models.examples import FLOAT, mlp, mlp_model, node, nudged, onnx_model, version_of, with_weights

MIXING = np.random.default_rng(0).standard_normal((6, 48)) / 2.5


def play(count, seed):
    """48 inputs that vary in only six ways, as a game's do."""
    return {"x": (np.random.default_rng(seed).standard_normal((count, 6)) @ MIXING).astype(np.float32)}


SAMPLES, UNSEEN = play(1500, 1), play(3000, 2)
BASE = mlp((48, 96, 96, 5))
TARGET = nudged(BASE, 0.2)


def divergence(target, held, inputs=UNSEEN):
    p, q = (Session(version).run_batch(inputs)["probabilities"].astype(np.float64) for version in (target, held))
    return (p * np.log(p / q)).sum(-1).mean()


def rebuilt(base, diff):
    held = apply_update(base, diff.payload)
    check_version(held)
    assert held.hash == diff.version.hash
    return held


def test_a_tighter_gate_costs_more_bytes_and_each_holds_on_unseen_inputs():
    sizes = []
    for limit in (0.002, 1e-4, 1e-6):
        diff = make_diff(BASE, TARGET, SAMPLES, Fidelity(kl_max=limit))
        assert limit / 4 < divergence(TARGET, rebuilt(BASE, diff)) < 1.05 * limit
        assert list(diff.fidelity) == ["probabilities"]
        assert diff.fidelity["probabilities"] < limit
        sizes.append(len(diff.payload))
    assert sizes == sorted(sizes)
    assert 8 * sizes[0] < TARGET.parameters  # Under a bit for each weight.


@pytest.mark.parametrize("samples", [None, {}, play(20, 1), {"x": np.full((500, 48), np.nan)}])
def test_without_data_to_check_against_the_diff_is_lossless(samples):
    diff = make_diff(BASE, TARGET, samples)
    assert (rebuilt(BASE, diff).hash, diff.fidelity, diff.is_snapshot) == (TARGET.hash, {}, False)


@pytest.mark.parametrize("base", [None, mlp((48, 8, 5))])
def test_a_first_or_changed_graph_ships_as_a_snapshot(base):
    diff = make_diff(base, TARGET, SAMPLES)
    assert diff.is_snapshot
    assert rebuilt(None, diff).hash == TARGET.hash


def test_a_change_inside_the_gate_sends_nothing():
    diff = make_diff(BASE, nudged(BASE, 1e-3), SAMPLES)
    assert rebuilt(BASE, diff).hash == BASE.hash


def test_a_graph_fixed_at_one_sample_gets_as_small_a_diff():
    base = version_of(mlp_model((48, 96, 96, 5), batch=1))
    target, samples = nudged(base, 0.2), play(500, 1)
    diff = make_diff(base, target, samples)
    assert divergence(target, rebuilt(base, diff)) < 0.002
    assert len(diff.payload) < 1.5 * len(make_diff(BASE, TARGET, samples).payload)


def test_frozen_layers_cost_nothing():
    target = with_probes(with_weights(BASE, b2=BASE.tensors["b2"] + np.arange(5, dtype=np.float32)))[0]
    assert all(len(make_diff(BASE, target, samples).payload) < 300 for samples in (None, SAMPLES))


def test_error_does_not_build_up_along_a_chain():
    held = target = BASE
    for step in range(12):
        target = nudged(target, 0.03, seed=step)
        held = rebuilt(held, make_diff(held, target, SAMPLES))
        assert divergence(target, held) < 0.0021


def test_a_hint_starts_the_search_where_the_last_one_ended(monkeypatch):
    first, tries, verdict = make_diff(BASE, TARGET, SAMPLES, hint=30), [], FidelityCheck.verdict
    monkeypatch.setattr(FidelityCheck, "verdict", lambda *arguments: tries.append(1) or verdict(*arguments))
    assert divergence(TARGET, rebuilt(BASE, make_diff(BASE, TARGET, SAMPLES, hint=first.hint))) < 0.002
    assert len(tries) == 1


def test_the_diff_is_the_same_on_any_number_of_threads_and_leaves_that_number_alone():
    before, payloads = torch.get_num_threads(), set()
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        payloads.add(make_diff(BASE, TARGET, SAMPLES).payload)
        assert torch.get_num_threads() == threads
    assert len(payloads) == 1


def test_the_gate_is_judged_on_samples_that_the_codec_did_not_see():
    """The first part of play never uses most inputs, so a codec that was also judged on it would skip their weights."""
    x = np.random.default_rng(3).standard_normal((1000, 48), np.float32)
    x[:600, 4:] = 0
    assert divergence(TARGET, rebuilt(BASE, make_diff(BASE, TARGET, {"x": x})), {"x": x[600:]}) < 0.002


def heads(activation, outputs):
    """Two heads on one hidden layer. The second value of "y" is a fifth the size of the first."""
    tensors = {name: BASE.tensors[name] for name in ("w0", "w2")}
    tensors |= {"w": BASE.tensors["w1"][:2].T.copy(), "units": np.array([1000, 200], np.int64)}
    nodes = [
        node("Gemm", ["x", "w0"], ["sums"], transB=1),
        node(activation, ["sums"], ["hidden"]),
        node("MatMul", ["hidden", "w"], ["plain"]),
        node("Cast", ["units"], ["scales"], to=FLOAT),
        node("Mul", ["plain", "scales"], ["y"]),
        node("Sigmoid", ["plain"], ["flag_probabilities"]),
        node("Gemm", ["hidden", "w2"], ["logits"], transB=1),
        node("ArgMax", ["logits"], ["action"], axis=1, keepdims=0),
    ]
    kinds = {name: TensorProto.INT64 if name == "action" else FLOAT for name in outputs}
    return version_of(onnx_model(nodes, {"x": (FLOAT, (48,))}, kinds, tensors))


def answers(base, diff, target):
    return (Session(version).run_batch(UNSEEN) for version in (target, rebuilt(base, diff)))


@pytest.mark.parametrize("activation", ["Tanh", "Softsign"], ids=["known operator", "operator with no gradient"])
def test_other_outputs_stay_within_a_hundredth_of_their_spread(activation):
    base = heads(activation, ["y"])
    target = nudged(base, 0.1)
    diff = make_diff(base, target, SAMPLES)
    expected, found = answers(base, diff, target)
    assert 0.004 < np.sqrt(np.mean(np.square((found["y"] - expected["y"]) / expected["y"].std(0)))) < 0.0102
    assert len(diff.payload) < target.size_bytes / 6


def test_independent_probabilities_are_judged_each_as_two_classes():
    base = heads("Tanh", ["flag_probabilities"])
    target = nudged(base, 0.3)
    p, q = (each["flag_probabilities"] for each in answers(base, make_diff(base, target, SAMPLES), target))
    assert 0 < (p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))).mean() < 0.0021


@pytest.mark.parametrize("outputs", [["action"], ["action", "y"]])
def test_a_choice_whose_scores_are_not_an_output_is_still_protected(outputs):
    base = heads("Tanh", outputs)
    target = nudged(base, 0.3)
    expected, found = answers(base, make_diff(base, target, SAMPLES), target)
    assert (expected["action"] != found["action"]).mean() <= 0.012


@pytest.mark.parametrize("x", [np.zeros((300, 48)), np.ones((300, 48)), 1e15 * SAMPLES["x"], 1e-20 * SAMPLES["x"]])
def test_degenerate_samples_still_give_a_sound_diff(x):
    diff = make_diff(BASE, TARGET, {"x": x})
    rebuilt(BASE, diff)
    assert diff.fidelity.get("probabilities", 0) < 0.002


def test_an_int8_variant_passes_the_same_gate_and_diffs_against_the_last():
    first = make_diff(None, BASE, SAMPLES, int8=True)
    held = rebuilt(None, first)
    assert held.size_bytes < BASE.size_bytes / 3
    assert 0 < divergence(BASE, held) < 0.002
    target = nudged(BASE, 0.02)
    second = make_diff(held, target, SAMPLES, int8=True)
    assert not second.is_snapshot
    assert divergence(target, rebuilt(held, second)) < 0.002
    assert make_diff(None, BASE, SAMPLES, Fidelity(kl_max=1e-9), int8=True).version.hash == BASE.hash


def test_bad_arguments_are_named():
    with pytest.raises(BadModelError, match="not finite"):
        make_diff(BASE, with_weights(TARGET, b0=np.full(96, np.nan, np.float32)))
    with pytest.raises(UsageError, match="'x' is missing"):
        make_diff(BASE, TARGET, {"other": np.zeros(200)})
    with pytest.raises(UsageError, match="above 0"):
        Fidelity(kl_max=0)

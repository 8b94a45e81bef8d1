import threading

import numpy as np
import pytest
from onnx import TensorProto

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import BadModelError, ModelLoader, NoModelError, Session
from peerloom.node.models.drift import PERIOD, STRIKES, measure_ranges
from tests.node.models.examples import FLOAT, assign, counter, mlp, mlp_model, node, onnx_model, scaled_sum, version_of


def fallback(**inputs):
    return {"y": -1.0}


@pytest.fixture
def open_model(tmp_path):
    def opened(*versions, fallback=None):
        assign(tmp_path, *versions)
        return ModelLoader(tmp_path).model("bot", fallback)

    return opened


def test_a_scalar_output_is_a_python_number_and_others_have_no_batch_axis(open_model):
    version, x = mlp(), np.arange(4, dtype=np.float32)
    answer = open_model(version)(x=x, reward=1.0, self="ignored")
    expected = Session(version).run_batch({"x": x[None]})
    assert type(answer["action"]) is int
    assert answer["action"] == expected["action"][0]
    assert np.array_equal(answer["probabilities"], expected["probabilities"][0])


@pytest.mark.parametrize(
    "x", [[1, 0], (True, False), np.array([1.0, 0.0]), np.array([1, 0], ">u2"), np.array([1, 9, 0], np.uint8)[::2]]
)
def test_inputs_of_any_numeric_form_are_converted(open_model, x):
    assert open_model(scaled_sum(2, kind=TensorProto.UINT8, shape=(2,)))(x=x)["y"].tolist() == [2, 0]


@pytest.mark.parametrize("x", [3, 3.0, np.uint8(3), np.int64(3), np.array(3)])
@pytest.mark.parametrize("kind", [TensorProto.UINT8, FLOAT])
def test_a_scalar_input_takes_any_number(open_model, x, kind):
    assert open_model(scaled_sum(2, kind=kind))(x=x) == {"y": 6.0}


@pytest.mark.parametrize("x", [256, -1, 2**70, 1.5, float("nan"), np.int64(300), "1", None, [1], [[1], []], 1j])
def test_a_value_that_does_not_fit_is_named_and_never_wrapped(open_model, x):
    with pytest.raises(UsageError, match=r"'bot'.*input 'x'"):
        open_model(scaled_sum(2, kind=TensorProto.UINT8))(x=x)


@pytest.mark.parametrize("x", [[256, 0], [0.5, 1], ["1", "2"], 1, [1, 2, 3], np.array([300, 0])])
def test_an_array_that_does_not_fit_is_named_and_never_broadcast(open_model, x):
    with pytest.raises(UsageError, match="input 'x'"):
        open_model(scaled_sum(2, kind=TensorProto.UINT8, shape=(2,)))(x=x)


def test_an_answer_is_not_overwritten_by_the_next(open_model):
    model = open_model(scaled_sum(2, shape=(2,)))
    answers = [model(x=np.full(2, value, np.float32))["y"] for value in (1, 2)]
    assert np.array(answers).tolist() == [[2, 2], [4, 4]]


def test_with_neither_model_nor_fallback_the_error_says_what_to_do(tmp_path):
    model = ModelLoader(tmp_path).model("bot")
    with pytest.raises(NoModelError, match=r"'bot'.*no version has arrived.*fallback"):
        model(x=1)
    assert model.version is None
    assert not model.wait(0)


def test_the_fallback_gets_the_same_arguments_alone_and_in_a_batch(tmp_path):
    model = ModelLoader(tmp_path).model("bot", lambda x, extra: {"y": x + extra})
    assert model(x=1, extra=2) == {"y": 3}
    assert model.batch(x=[1, 2], extra=np.array([2, 2]))["y"].tolist() == [3, 4]


def test_a_build_that_lacks_a_new_input_runs_the_earlier_version(open_model):
    new, old = scaled_sum(10, ("x", "z")), scaled_sum(2)
    model = open_model(new, old, fallback=fallback)
    assert (model(x=1)["y"], model.version) == (2, old.hash)
    assert "'z' is missing" in model.status()["reason"]
    assert model.batch(x=[1, 2])["y"].tolist() == [2, 4]
    assert (model(x=1, z=1)["y"], model.version, model.status()["reason"]) == (20, new.hash, None)
    assert (model(z=1)["y"], model.version) == (-1, None)


def lookup():
    nodes = [node("Gather", ["table", "x"], ["found"]), node("Sqrt", ["found"], ["y"])]
    table = np.array([[4, 4], [9, 9], [1, -1]], np.float32)
    return version_of(onnx_model(nodes, {"x": (TensorProto.INT64, ())}, {"y": FLOAT}, {"table": table}))


@pytest.mark.parametrize(("x", "why"), [(7, "inference failed"), (2, "NaN")])
def test_the_fallback_answers_when_inference_fails(open_model, x, why):
    model = open_model(lookup(), fallback=fallback)
    assert (model(x=x), model.version) == ({"y": -1}, None)
    assert why in model.status()["reason"]
    assert model.batch(x=[0, x])["y"].tolist() == [-1, -1]
    assert model(x=1)["y"].tolist() == [3, 3]
    assert model.status() | {"version": 0, "assigned": 0} == {
        **{"version": 0, "assigned": 0, "release": 1, "waiting": None, "held": False},
        **{"fallback": False, "fallback_calls": 2, "reason": None},
    }
    with pytest.raises(BadModelError, match=why):
        open_model(lookup())(x=x)


def test_huge_and_masked_outputs_are_answers(open_model):
    model = open_model(scaled_sum(1, shape=(2,)), fallback=fallback)
    assert model(x=[1e30, -np.inf])["y"].tolist() == [np.float32(1e30), -np.inf]


TRAINING = {"x": np.random.default_rng(0).normal(100, 1, (500, 2))}


@pytest.mark.parametrize("far", [[100, 0], [1e6, 100]])
def test_the_fallback_answers_while_inputs_have_drifted(open_model, far):
    model = open_model(scaled_sum(1, shape=(2,), samples=TRAINING), fallback=fallback)
    model(x=[100, 100])
    for _ in range(PERIOD + STRIKES):
        answer = model(x=far)
    assert (answer, model.version) == ({"y": -1}, None)
    assert "drifted: 'x'" in model.status()["reason"]
    assert model(x=[100, 101])["y"].tolist() == [100, 101]
    assert model.status()["reason"] is None
    assert model.batch(x=[far] * 8)["y"].tolist() == [-1] * 8


def test_with_no_fallback_drift_is_reported_and_the_model_answers(open_model):
    model = open_model(scaled_sum(1, shape=(2,), samples=TRAINING))
    assert [model(x=[0, 0])["y"][0] for _ in range(STRIKES)] == [0] * STRIKES
    assert "drifted" in model.status()["reason"]


def test_honest_play_with_heavy_tails_and_spikes_is_not_drift(open_model):
    model = open_model(scaled_sum(1, shape=(2,), samples=TRAINING), fallback=fallback)
    play = 100 + np.random.default_rng(1).standard_t(2, (5000, 2))
    play[::PERIOD] = 1e5
    for x in play:
        model(x=x)
    model.batch(x=play)
    assert model.status()["fallback_calls"] == 0


def test_ranges_repeat_no_float_of_a_player():
    signature = scaled_sum(1, shape=(2,)).signature
    low, high = measure_ranges(signature, TRAINING)["x"]
    assert low < TRAINING["x"].min() < TRAINING["x"].max() < high
    assert (low % 1, high % 1) == (0, 0)
    assert measure_ranges(signature, {"x": TRAINING["x"][:3]}) == {}


def test_an_input_that_is_often_infinite_in_training_is_not_watched():
    masks = np.where(TRAINING["x"] > 100, -np.inf, 0)
    assert measure_ranges(scaled_sum(1, shape=(2,)).signature, {"x": masks}) == {}


def test_state_is_carried_for_each_player_until_reset(open_model):
    model = open_model(counter())
    ann, bo = model.for_player("ann"), model.for_player("bo")
    first = ann(x=[1])
    first["total"][:] = 99
    assert [handle(x=[2])["total"][0] for handle in (ann, bo, model, model.for_player("ann"))] == [3, 2, 2, 5]
    model.reset("ann")
    bo.reset()
    assert [handle(x=[1])["total"][0] for handle in (ann, bo, model)] == [1, 1, 3]
    assert model(x=[1], before=[10])["total"][0] == 11
    assert model.batch(x=[[1], [2]])["total"].tolist() == [[1], [2]]


def test_state_outlives_a_swap_unless_its_shape_changes(tmp_path):
    assign(tmp_path, counter())
    loader = ModelLoader(tmp_path)
    model = loader.model("bot")
    model(x=[1])
    for version, expected in ((counter(10), [11]), (counter(10, width=2), [10, 10])):
        assign(tmp_path, version)
        loader.refresh()
        assert model(x=[1])["total"].tolist() == expected


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_a_batch_matches_single_calls(open_model, batch, count):
    model = open_model(version_of(mlp_model(batch=batch)))
    xs = np.random.default_rng(0).normal(size=(count, 4))
    answers = model.batch(x=xs.tolist(), unused=None)
    assert answers["probabilities"].shape == (count, 3)
    assert answers["action"].tolist() == [model(x=x)["action"] for x in xs]


def test_a_ragged_batch_is_refused(open_model):
    with pytest.raises(UsageError, match="different numbers of samples"):
        open_model(scaled_sum(1, ("x", "z"))).batch(x=[1, 2], z=[1])


def test_threads_get_whole_answers_while_versions_swap(tmp_path):
    assign(tmp_path, scaled_sum(1, shape=(2,)))
    loader = ModelLoader(tmp_path)
    model = loader.model("bot")
    seen = [[] for _ in range(4)]

    def play(index):
        while seen[index][-1:] != [[20, 40]] and len(seen[index]) < 10**6:
            seen[index].append((model(x=[index + 1, 2 * index + 2])["y"] / (index + 1)).tolist())

    threads = [threading.Thread(target=play, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for factor in (2, 3, 5, 20):
        assign(tmp_path, scaled_sum(factor, shape=(2,)), release=factor)
        loader.refresh()
    for thread in threads:
        thread.join()
    for answers in seen:
        assert answers[-1] == [20, 40]
        assert answers == sorted(answers)
        assert all(second == 2 * first for first, second in answers)

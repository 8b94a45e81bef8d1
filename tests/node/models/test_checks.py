import contextlib
import dataclasses

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from peerloom.node.models import BadModelError, Port, Session, apply_update, check_version, encode_snapshot, to_onnx
from peerloom.node.models.checks import probe_inputs
from peerloom.node.models.graph import check_graph
from tests.node.models.examples import FLOAT, mlp, node, onnx_model, scaled_sum, version_of, with_weights

GOOD = mlp()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_refused_even_with_a_right_hash(value):
    weights = GOOD.tensors["w1"].copy()
    weights[1, 2] = value
    arrived = apply_update(None, encode_snapshot(with_weights(GOOD, w1=weights)))
    with pytest.raises(BadModelError, match=r"not finite.*w1"):
        check_version(arrived)


def test_an_attention_mask_may_hold_minus_infinity():
    nodes = [node("Add", ["x", "mask"], ["masked"]), node("Softmax", ["masked"], ["y"])]
    mask = np.array([0, -np.inf], np.float32)
    check_version(version_of(onnx_model(nodes, {"x": (FLOAT, (2,))}, {"y": FLOAT}, {"mask": mask})))


def test_half_zeroed_weights_miss_their_known_answers():
    check_version(GOOD)
    with pytest.raises(BadModelError, match="known answers"):
        check_version(with_weights(GOOD, w0=GOOD.tensors["w0"] * (np.arange(16) < 8)[:, None]))


def test_an_output_drawn_at_random_has_no_known_answer():
    nodes = [node("RandomUniformLike", ["x"], ["dice"]), node("Neg", ["x"], ["y"])]
    version = version_of(onnx_model(nodes, {"x": (FLOAT, ())}, {"dice": FLOAT, "y": FLOAT}, {}))
    assert list(version.probes) == ["y"]
    check_version(version)


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": (Port("other", "float32", (4,)),)},
        {"inputs": (Port("x", "float64", (4,)),)},
        {"inputs": (Port("x", "float32", (5,)),)},
        {"inputs": (Port("x", "float32", (2**20, 2**20)),)},
        {"outputs": GOOD.signature.outputs[:1]},
        {"outputs": (Port("action", "int32", ()), GOOD.signature.outputs[1])},
        {"outputs": (GOOD.signature.outputs[0], Port("probabilities", "float32", (4,)))},
        {"state": {"x": "probabilities"}},
    ],
)
def test_a_signature_that_differs_from_the_graph_is_refused(change):
    with pytest.raises(BadModelError):
        check_version(dataclasses.replace(GOOD, signature=msgspec.structs.replace(GOOD.signature, **change)))


def test_probes_are_fixed_by_name_and_range_alone():
    inputs = probe_inputs([Port("x", "uint8", (2,))], {"x": (3, 200)})
    assert inputs["x"].tolist() == [[179, 91], [155, 178], [117, 190], [14, 194]]


def test_probes_narrow_for_a_model_that_takes_less_than_its_inputs_range():
    """Column 0 indexes two rows, and column 1 runs to 99."""
    nodes = [node("Gather", ["x", "first"], ["index"], axis=1), node("Gather", ["table", "index"], ["y"])]
    tensors = {"first": np.int64(0), "table": np.array([5, 7], np.float32)}
    samples = {"x": [[row % 2, row] for row in range(100)]}
    version = version_of(onnx_model(nodes, {"x": (TensorProto.INT64, (2,))}, {"y": FLOAT}, tensors), samples=samples)
    check_version(version)
    with pytest.raises(BadModelError, match="known answers"):
        check_version(with_weights(version, table=np.array([6, 8], np.float32)))


def test_a_session_does_not_depend_on_the_arrays_that_it_was_built_from():
    table = np.ones((2, 4096), np.float32)
    model = onnx_model(
        [node("Gather", ["table", "x"], ["y"])], {"x": (TensorProto.INT64, ())}, {"y": FLOAT}, {"table": table}
    )
    session = Session(with_weights(version_of(model), table=table))
    table[:] = 0
    assert session.run_batch({"x": [1]})["y"].all()


def outside_tensor():
    tensor = TensorProto(name="outside", data_type=FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="save.bin")
    return tensor


def reading_graph(place):
    constant = node("Constant", [], ["outside"], value=outside_tensor())
    branch = helper.make_graph([constant], "branch", [], [helper.make_tensor_value_info("outside", FLOAT, [1])])
    nodes = {
        "initializer": [],
        "constant": [constant],
        "branch": [
            node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True))),
            node("If", ["yes"], ["chosen"], then_branch=branch, else_branch=branch),
        ],
        "function": [node("Read", [], ["outside"])],
    }[place]
    nodes.append(node("Mul", ["x", "chosen" if place == "branch" else "outside"], ["y"]))
    model = onnx_model(nodes, {"x": (FLOAT, ())}, {"y": FLOAT}, {})
    if place == "initializer":
        model.graph.initializer.append(outside_tensor())
    if place == "function":
        model.functions.append(helper.make_function("", "Read", [], ["outside"], [constant], model.opset_import))
    return model.SerializeToString()


@pytest.mark.parametrize("place", ["initializer", "constant", "branch", "function"])
def test_a_graph_cannot_read_a_file_in_the_working_directory(place, tmp_path, monkeypatch):
    (tmp_path / "save.bin").write_bytes(np.float32(1).tobytes())
    monkeypatch.chdir(tmp_path)
    version = dataclasses.replace(scaled_sum(1), graph=reading_graph(place), tensors={})
    with pytest.raises(BadModelError, match="names a file"):
        check_version(version)
    with pytest.raises(BadModelError):
        Session(version).run_batch({"x": [1]})


@pytest.mark.parametrize(
    ("first", "why"),
    [
        (node("EPContext", ["x"], ["w"], domain="com.microsoft"), "not standard"),
        (node("Constant", [], ["w"], value=numpy_helper.from_array(np.zeros(9999, np.float32))), "weights of its own"),
    ],
)
def test_foreign_operators_and_hidden_weights_are_refused(first, why):
    with pytest.raises(BadModelError, match=why):
        check_graph(onnx_model([first], {"x": (FLOAT, ())}, {"w": FLOAT}, {}).SerializeToString())


@given(st.integers(0, len(GOOD.graph)), st.binary(max_size=6))
def test_a_graph_with_any_damage_passes_or_is_refused(at, patch):
    with contextlib.suppress(BadModelError):
        check_version(dataclasses.replace(GOOD, graph=GOOD.graph[:at] + patch + GOOD.graph[at + len(patch) :]))


def test_to_onnx_writes_what_the_onnx_package_reads_back():
    model = onnx.load_model_from_string(to_onnx(GOOD))
    assert {t.name: numpy_helper.to_array(t).tolist() for t in model.graph.initializer} == {
        name: tensor.tolist() for name, tensor in GOOD.tensors.items()
    }

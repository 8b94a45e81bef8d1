import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.node.models import BadModelError, ModelLoader, Session, check_version
from peerloom.trainer.export import from_onnx
from tests.node.models.examples import FLOAT, assign, mlp, mlp_model, node, onnx_model

X = {"x": (FLOAT, (2,))}


@pytest.fixture
def read(tmp_path):
    def saved(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return from_onnx(tmp_path / "model.onnx")

    return saved


def constant(name, values):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.float32)))


def test_weights_kept_beside_the_file_and_listed_as_inputs_give_the_same_version(read):
    model = mlp_model()
    model.graph.input.extend(helper.make_tensor_value_info(t.name, FLOAT, t.dims) for t in model.graph.initializer)
    assert read(model, save_as_external_data=True, location="weights.data", size_threshold=0).hash == mlp().hash


def test_what_tells_of_the_authors_machine_is_removed(read):
    model = mlp_model()
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0], model.graph.initializer[0]):
        part.doc_string = "/home/ann/secret.py"
        part.metadata_props.add(key="stack", value="/home/ann/secret.py")
    model.graph.node[0].name = model.graph.name = model.producer_name = "/home/ann"
    assert read(model).hash == mlp().hash


@pytest.mark.parametrize(
    "weights",
    [constant("w", [1, np.nan]), constant("w", np.nan), node("Constant", [], ["w"], value_floats=[1.0, np.inf])],
)
def test_nan_in_a_constant_is_found(read, weights):
    with pytest.raises(BadModelError, match="not finite"):
        read(onnx_model([weights, node("Mul", ["x", "w"], ["y"])], X, {"y": FLOAT}, {}))


def test_weights_inside_branches_are_lifted_apart(read):
    branches = {
        side: helper.make_graph([constant("w", values)], side, [], [helper.make_tensor_value_info("w", FLOAT, [2])])
        for side, values in (("then_branch", [1, 2]), ("else_branch", [3, 4]))
    }
    nodes = [
        node("ReduceMax", ["x"], ["most"], keepdims=0),
        node("Cast", ["most"], ["any"], to=TensorProto.BOOL),
        node("If", ["any"], ["chosen"], **branches),
        node("Add", ["x", "chosen"], ["y"]),
    ]
    version = read(onnx_model(nodes, X, {"y": FLOAT}, {}))
    assert sorted(tensor.tolist() for tensor in version.tensors.values()) == [[1, 2], [3, 4]]
    assert [Session(version).run_batch({"x": [[x, x]]})["y"].tolist() for x in (0, 1)] == [[[3, 4]], [[2, 3]]]


def test_an_axis_of_any_length_stays_free(read, tmp_path):
    version = read(onnx_model([node("Neg", ["x"], ["y"])], {"x": (FLOAT, ("length",))}, {"y": FLOAT}, {}))
    check_version(version)
    assign(tmp_path, version)
    assert ModelLoader(tmp_path).model("bot")(x=[1, 2, 3])["y"].tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (mlp_model(batch=8), "first axis of input 'x'"),
        (
            onnx_model([node("Identity", ["x"], ["y"])], {"x": (TensorProto.STRING, ())}, {"y": 8}, {}),
            "not a tensor of",
        ),
    ],
)
def test_a_graph_that_a_game_could_not_call_is_refused(read, model, why):
    with pytest.raises(UsageError, match=why):
        read(model)


@pytest.mark.parametrize("data", [b"", b"PK\3\4 a torch checkpoint", b"name = 'a project'\n", None])
def test_another_kind_of_file_is_named(tmp_path, data):
    if data is not None:
        (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(UsageError, match=r"model\.onnx"):
        from_onnx(tmp_path / "model.onnx")


def test_a_file_with_any_damage_is_read_or_refused(tmp_path):
    data = mlp_model((2, 2, 2)).SerializeToString()

    @given(st.integers(0, len(data)), st.binary(min_size=1, max_size=2))
    def check(at, patch):
        (tmp_path / "model.onnx").write_bytes(data[:at] + patch + data[at + len(patch) :])
        with contextlib.suppress(PeerloomError):
            check_version(from_onnx(tmp_path / "model.onnx"))

    check()

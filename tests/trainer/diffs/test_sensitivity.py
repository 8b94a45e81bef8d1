import numpy as np
import pytest
from onnx import TensorProto

from peerloom.node.models import Session
from peerloom.node.models.updates.deltas import expand, matrix_shape, step_sizes
from peerloom.trainer.diffs.codecs import TensorCoder
from peerloom.trainer.diffs.fidelity import Fidelity, FidelityCheck
from peerloom.trainer.diffs.gradients import TorchGraph
from peerloom.trainer.diffs.metrics import Metric
from peerloom.trainer.diffs.operators import OPERATORS
from peerloom.trainer.diffs.rounding import Spectrum, round_matrix
from peerloom.trainer.diffs.sensitivity import Sensitivity, measure
from tests.node.models.examples import FLOAT, mlp, node, onnx_model, version_of

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(0.5, 1.5, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


# What an operator takes after its first input, which has shape (batch, 2, 4, 4); and its attributes.
CASES = {
    **{name: ([floats(4)], {}) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "PRelu", "CastLike")},
    "MatMul": ([floats(4, 3)], {}),
    "Clip": ([np.float32(0.8)], {}),
    "Cast": ([], {"to": TensorProto.FLOAT}),
    "Conv": ([floats(3, 2, 2, 3), floats(3)], {"pads": [1, 0, 0, 2], "strides": [2, 1], "dilations": [1, 2]}),
    "MaxPool": ([], {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [0, 1, 0, 1]}),
    "AveragePool": ([], {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "BatchNormalization": ([floats(2) for _ in range(4)], {}),
    "LayerNormalization": ([floats(4), floats(4)], {}),
    "InstanceNormalization": ([floats(2), floats(2)], {}),
    **{name: ([ints(1, -1)], {"keepdims": 0}) for name in OPERATORS if name.startswith("Reduce")},
    "Einsum": ([floats(4, 3)], {"equation": "abcd,de->abec"}),
    "Tile": ([ints(1, 2, 1, 3)], {}),
    "Reshape": ([ints(0, -1, 2)], {}),
    "Unsqueeze": ([ints(-1, 1)], {}),
    "Transpose": ([], {"perm": [0, 3, 1, 2]}),
    "Expand": ([ints(1, 2, 1, 4)], {}),
    "Concat": ([], {"axis": 1}),
    "Slice": ([ints(1), ints(2**62), ints(-1), ints(2)], {}),
    "Split": ([ints(4)], {"axis": 2}),
    "Gather": ([ints(-1, 0)], {"axis": 2}),
}
NEED_OTHER_INPUTS = {"Gemm", "Where", "Squeeze", "SplitToSequence", "SequenceAt", "GatherElements", "GatherND"}


def compare(nodes, tensors):
    """The graph runs on "h", which depends on a weight, so that torch has to run all of it."""
    nodes = [node("Mul", ["x", "w"], ["h"]), *nodes]
    version = version_of(onnx_model(nodes, {"x": (FLOAT, (2, 4, 4))}, {"y": FLOAT}, {"w": floats(4), **tensors}))
    feed = {"x": floats(3, 2, 4, 4) * (1 if nodes[-1].op_type in ("Sqrt", "Log", "Pow") else RNG.choice([-1, 1], 4))}
    feed["x"] = feed["x"].astype(np.float32)
    found = next(TorchGraph(version, ["w"], {}).run([feed]))[0]["y"].detach().numpy()
    np.testing.assert_allclose(found, Session(version).run_batch(feed)["y"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(OPERATORS) - NEED_OTHER_INPUTS))
def test_an_operator_in_torch_matches_onnx_runtime(name):
    others, attributes = CASES.get(name, ([], {}))
    tensors = {f"t{index}": tensor for index, tensor in enumerate(others)}
    compare([node(name, ["h", *tensors], ["y"], **attributes)], tensors)


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_matches(padding):
    compare([node("Conv", ["h", "k"], ["y"], auto_pad=padding, strides=[1, 2])], {"k": floats(3, 2, 2, 3)})


def test_the_remaining_operators_match_in_one_graph():
    nodes = [
        node("SplitToSequence", ["h", "one"], ["parts"], axis=1),
        node("SequenceAt", ["parts", "one"], ["part"]),
        node("Squeeze", ["part", "axis"], ["plane"]),
        node("Flatten", ["plane"], ["flat"]),
        node("Gemm", ["flat", "m", "b"], ["sums"], transB=1, alpha=2.0),
        node("Greater", ["sums", "b"], ["above"]),
        node("Where", ["above", "sums", "b"], ["y"]),
    ]
    compare(nodes, {"one": np.int64(1), "axis": ints(1), "m": floats(5, 16), "b": floats(5)})


def test_picking_by_index_matches():
    nodes = [
        node("Transpose", ["h"], ["turned"], perm=[3, 2, 1, 0]),
        node("GatherND", ["turned", "pairs"], ["picked"]),
        node("Transpose", ["picked"], ["back"], perm=[2, 1, 0]),
        node("ArgMin", ["back"], ["least"], axis=2),
        node("GatherElements", ["back", "least"], ["y"], axis=2),
    ]
    compare(nodes, {"pairs": np.array([[0, 1], [2, 0], [1, -1]])})


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("name", "gates", "attributes"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
)
def test_a_recurrent_operator_in_torch_matches_onnx_runtime(name, gates, attributes, direction):
    ways = 2 if direction == "bidirectional" else 1
    shapes = {"in": (ways, 5 * gates, 4), "again": (ways, 5 * gates, 5), "bias": (ways, 10 * gates)}
    nodes = [
        node("Reshape", ["h", "steps"], ["rows"]),
        node("Transpose", ["rows"], ["sequence"], perm=[1, 0, 2]),
        node(name, ["sequence", *shapes], ["all", "last"], hidden_size=5, direction=direction, **attributes),
        node("Add", ["all", "last"], ["sum"]),
        node("Transpose", ["sum"], ["y"], perm=[2, 0, 1, 3]),
    ]
    compare(nodes, {"steps": ints(0, 8, 4), **{key: floats(*shape) - 1 for key, shape in shapes.items()}})


def convolution():
    nodes = [
        node("Conv", ["x", "w0"], ["sums"], pads=[1, 1, 1, 1], strides=[2, 2]),
        node("Flatten", ["sums"], ["flat"]),
        node("MatMul", ["flat", "w1"], ["y"]),
    ]
    tensors = {"w0": RNG.standard_normal((8, 2, 3, 3), np.float32), "w1": RNG.standard_normal((128, 9), np.float32)}
    return version_of(onnx_model(nodes, {"x": (FLOAT, (2, 8, 8))}, {"y": FLOAT}, tensors))


@pytest.mark.parametrize("version", [mlp((600, 40, 30, 4)), convolution()], ids=["classes", "values"])
def test_the_estimated_cost_of_an_error_is_near_its_measured_load(version):
    shape, rng = version.signature.inputs[0].shape, np.random.default_rng(1)
    judge = FidelityCheck(version, {"x": rng.standard_normal((1500, *shape), np.float32)}, Fidelity())
    errors = {n: 0.005 * rng.standard_normal(matrix_shape(t.shape), np.float32) for n, t in version.tensors.items()}
    for name, sensitivity in measure(version, errors, judge).items():
        tensor = version.tensors[name]
        load = judge.verdict_on({name: tensor + errors[name].reshape(tensor.shape)}).load
        assert 0.4 < sensitivity.cost(errors[name]) / load < 2.5, name


def test_the_cost_that_a_low_rank_change_reports_is_that_of_its_error():
    sensitivity = Sensitivity(*(Metric.of_rows(RNG.standard_normal((900, size), np.float32)) for size in (600, 40)))
    difference = RNG.standard_normal((600, 4), np.float32) @ RNG.standard_normal((4, 40), np.float32)
    option = TensorCoder(difference, sensitivity).low_rank(price=1.0)
    assert option.cost == pytest.approx(sensitivity.cost(difference - expand(*option.change)), rel=0.01)


def test_feeding_errors_forward_beats_rounding_to_nearest_on_either_axis():
    def metric(size):
        return Metric.of_rows(
            (RNG.standard_normal((900, 3)) @ RNG.standard_normal((3, size))).astype(np.float32)
            + 0.1 * floats(900, size)
        )

    matrix, plain = RNG.standard_normal((30, 30), np.float32), Metric.diagonal(np.ones(30))
    for rows, columns in ((metric(30), plain), (plain, metric(30))):
        rounded = round_matrix(Spectrum(matrix, rows, columns), price=1e-5)
        steps = np.outer(step_sizes(rounded.row_steps), step_sizes(rounded.column_steps)) * np.float32(rounded.scale)
        cost = Sensitivity(rows, columns).cost
        assert 5 * cost(matrix - rounded.numbers * steps) < cost(matrix - np.rint(matrix / steps) * steps)

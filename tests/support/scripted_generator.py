"""A level generator with no training, for tests of what surrounds one."""

import numpy as np
import onnx

from peerloom.node.models.checks import with_probes
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX
from peerloom.trainer.export.onnx_files import from_model

_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
scripted (int64[n, {height}, {width}] grid, int64[n, {phrases}] prompt, float[n, {inputs}] context)
    => (float[n, {height}, {width}, {tiles}] cells, float[n, {tiles}] upcoming, uint8[n, {size}] legend)
<int64[1] last = {{3}}, int64[2] across = {{1, 2}}, float zero = {{0}}, float taken = {{100}}>
{{
    column = Unsqueeze(grid, last)
    matches = Equal(column, numbers)
    present = Cast<to = 1>(matches)
    nothing = Mul(present, zero)
    cells = Add(nothing, scores)
    counts = ReduceSum<keepdims = 0>(present, across)
    penalty = Mul(counts, taken)
    upcoming = Sub(wanted, penalty)
    batch = Shape<end = 1>(grid)
    one = Constant<value_ints = [1]>()
    rows = Concat<axis = 0>(batch, one)
    legend = Expand(data, rows)
}}
"""


def scripted_generator(legend, places):
    """A version that places each piece once. `places` gives some tiles the slice of the grid that they keep to."""
    scores = np.zeros((*legend.shape, len(legend.tiles)), np.float32)
    for tile, place in places.items():
        scores[..., legend.tiles.index(tile)] = -50
        scores[(*place, legend.tiles.index(tile))] = 0
    data = np.frombuffer(legend.encode(), np.uint8)
    height, width, tiles = scores.shape
    sizes = {"phrases": PROMPT_PHRASES_MAX, "inputs": 1 + len(legend.traits), "size": len(data)}
    model = onnx.parser.parse_model(_GRAPH.format(height=height, width=width, tiles=tiles, **sizes))
    wanted = np.float32([50 * (tile in legend.pieces) for tile in legend.tiles])
    numbers = np.array([len(legend.tiles), *range(1, tiles)])  # Ground is never counted: it stands for "no more".
    constants = {"scores": scores, "data": data[None], "wanted": wanted, "numbers": numbers}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return with_probes(from_model(model, {}))[0]

"""Lists as a game passes them to a model, in Python and over HTTP."""

import base64

import numpy as np
import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.node.http.api.arrays import input_shapes, shaped_columns, shaped_sample
from peerloom.node.models import ModelLoader
from tests.node.models.examples import assign, list_echo

ONE = [[5, 6], [0, 0], [0, 0]]


@pytest.fixture
def model(tmp_path):
    assign(tmp_path, list_echo())
    return ModelLoader(tmp_path).model("bot")


def test_a_list_is_padded_and_counted_and_leaves_nothing_for_the_next_call(model):
    lists = [np.ones((3, 2), np.uint8), [(5.0, 6)], []]
    expected = {"padded": [[[1, 1]] * 3, ONE, [[0, 0]] * 3], "count": [3, 1, 0]}
    assert [model(units=each)["padded"].tolist() for each in lists] == expected["padded"]
    assert {name: value.tolist() for name, value in model.batch(units=lists).items()} == expected
    assert model(units=ONE, _count_units=1)["count"] == 1


@pytest.mark.parametrize(
    ("units", "problem"),
    [([[1, 2]] * 4, "has 4 items"), ([1, 2], "items of shape"), ([[1, 2], [3]], "not a list"), ([[1, 256]], "uint8")],
)
def test_a_list_that_does_not_fit_is_refused(model, units, problem):
    with pytest.raises(UsageError, match=problem):
        model(units=units)
    with pytest.raises(UsageError, match=problem):
        model.batch(units=[[], units])


def test_over_http_a_list_is_nested_or_flat_or_bytes(model):
    shapes, forms = input_shapes(model.loaded.session.signature), [[[5, 6]], [5, 6], base64.b64encode(b"\5\6").decode()]
    assert [model(**shaped_sample({"units": each}, shapes))["padded"].tolist() for each in forms] == [ONE] * 3
    assert model.batch(**shaped_columns({"units": [[], "", *forms]}, shapes))["count"].tolist() == [0, 0, 1, 1, 1]

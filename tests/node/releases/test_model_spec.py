import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.schema import parse_streams
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.releases.model_checks import parse_models
from peerloom.node.releases.model_fields import key_fields
from peerloom.node.releases.model_spec import ModelSpec

FIELDS = {
    "seen": {"dtype": "float32", "shape": [3]},
    "x": "float32",
    "move": {"dtype": "uint8", "classes": 3},
    "chat": "text",
}
STREAMS = parse_streams({"play": {"fields": FIELDS, "outcome": {"won": "bool"}}})
GOOD = {"task": "imitation", "stream": "play", "inputs": ["seen"], "target": "move"}


def test_buffers_are_keyed_by_the_class_target_and_hold_25000():
    spec = parse_models({"bot": GOOD}, STREAMS)["bot"]
    assert [field.name for field in key_fields(spec, STREAMS["play"])] == ["move"]
    assert spec.buffers.capacity == 25_000
    assert not spec.learns_from_bots


def test_a_model_that_is_only_published_needs_nothing():
    assert parse_models({"own": {}}, STREAMS)["own"].task is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "imitate"}, "did you mean 'imitation'"),
        ({"histroy": 2}, "did you mean 'history'"),
        ({"stream": "plays"}, "not one of: play"),
        ({"inputs": []}, "at least one"),
        ({"inputs": ["Seen"]}, "'Seen' is not one of"),
        ({"inputs": ["chat"]}, "needs numbers"),
        ({"inputs": ["seen", "move"]}, "twice"),
        ({"target": []}, "needs a target"),
        ({"task": "anomaly"}, "takes no target"),
        ({"task": "prediction"}, "not one of: won"),
        ({"task": "reward"}, "go together"),
        ({"task": "reward", "reward": "seen"}, "one number"),
        ({"differences": ["x"]}, "not one of: seen"),
        ({"buffers": {"by": ["x"]}}, "needs buffers.bins.x"),
        ({"buffers": {"bins": {"x": [2, 1]}}}, "rising"),
        ({"buffers": {"bins": {"x": list(range(5000))}}}, "limit is 4096"),
        ({"rollout": {"metric": "x"}}, "not one of: won"),
        ({"network": "nets.py"}, "network"),
    ],
)
def test_a_mistake_names_the_model_and_the_cause(change, message):
    with pytest.raises(UsageError, match=f"models.bot.*{message}"):
        parse_models({"bot": GOOD | change}, STREAMS)


WORDS = st.sampled_from(
    [*ModelSpec.__struct_fields__, *FIELDS, "won", "by", "bins", "metric", "prediction", "reward", "../x"]
)
VALUES = st.recursive(
    WORDS | st.integers() | st.floats() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@given(WORDS, st.dictionaries(WORDS, VALUES, max_size=2))
def test_a_table_is_refused_or_survives_the_charter(name, change):
    with contextlib.suppress(UsageError):
        models = parse_models({name: GOOD | change}, STREAMS)
        assert decode(encode(models), dict[str, ModelSpec]) == models
        assert "/" not in name

import contextlib
import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.datavault.schema import DTYPES, RowCodec, Schema, evolve, parse_streams
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import decode, encode

BASE = """
[play.fields]
x = { dtype = "uint8", shape = [2], classes = 4, default = [1, 2] }
say = { dtype = "text", max_bytes = 8 }
"""


def parse(text):
    return parse_streams(tomllib.loads(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'a.fields.x = { dtype = "flaot32" }',
            "streams.a.fields.x.dtype: 'flaot32' is not known; did you mean 'float32'?",
        ),
        ('a.fields.x = "UInt8"', "did you mean 'uint8'?"),
        ('a.fields.x = "string"', "did you mean 'text'?"),
        ('a.fields.x = "float"', "did you mean 'float32'?"),
        (
            'a.fields.x = { dtype = "uint8", shpae = [2] }',
            "streams.a.fields.x: unknown key 'shpae'; did you mean 'shape'?",
        ),
        ('a.feilds.x = "bool"', "streams.a: unknown key 'feilds'; did you mean 'fields'?"),
        ("a.fields.x = { shape = [2] }", "streams.a.fields.x: the key 'dtype' is missing"),
        ('a.fields.x = { dtype = "uint8", shape = [2, "3"] }', "streams.a.fields.x.shape[1]: expected int, got str"),
        ('a.fields.x = { dtype = "uint8", shape = [0] }', "each 1 or more"),
        ('a.fields.x = { dtype = "uint8", shape = [9999, 9999] }', "a sample may take"),
        ('a.fields.x = { dtype = "uint8", classes = 257 }', "from 1 to 256 classes"),
        ('a.fields.x = { dtype = "float32", classes = 2 }', "need an integer dtype"),
        ('a.fields.x = { dtype = "int8", min = 2, max = 1 }', "no value is between"),
        ('a.fields.x = { dtype = "text", max = 9 }', "text has max_bytes"),
        ('a.fields.x = { dtype = "uint8", default = 300 }', "streams.a.fields.x.default: the field cannot hold 300"),
        ('a.fields.x = { dtype = "float32", default = nan }', "not a finite value"),
        ('a.fields._episode = "bool"', "not a valid name"),
        ("a.fields = {}", "from 1 to 1024 fields"),
        ('a = { fields.speed = "bool", drop_repeats = ["sped"] }', "did you mean 'speed'?"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse(text)


def test_an_unchanged_project_keeps_its_schema_version():
    live = decode(encode(evolve(None, parse(BASE))), Schema)
    assert evolve(live, parse(BASE)) is live


@pytest.mark.parametrize(
    "text",
    [
        BASE + 'mode = { dtype = "int8", default = -1 }',
        BASE + '[play.outcome]\nwon = "bool"',
        BASE + '[chat.fields]\nline = "text"',
        BASE.replace("classes = 4", "classes = 5, max = 4"),
        BASE.replace("max_bytes = 8", "max_bytes = 9"),
    ],
)
def test_a_compatible_change_is_the_next_version(text):
    assert evolve(evolve(None, parse(BASE)), parse(text)) == Schema(2, parse(text))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (BASE + 'mode = "int8"', "'mode' needs a default"),
        (BASE.replace("uint8", "int8"), "from uint8[2] to int8[2]"),
        (BASE.replace("say", "said"), "'say' was removed or renamed"),
        (BASE.replace("play", "game"), "the stream was removed"),
        (BASE.replace("classes = 4", "classes = 3"), "fewer classes"),
        (BASE.replace("max_bytes = 8", "max_bytes = 7"), "smaller max_bytes"),
        (BASE.replace("[1, 2]", "[1, 1]"), "default of field 'x' changed"),
    ],
)
def test_an_incompatible_change_is_refused_with_the_reason(text, reason):
    with pytest.raises(UsageError, match=re.escape(reason)):
        evolve(evolve(None, parse(BASE)), parse(text))


values = st.recursive(
    st.one_of(st.integers(-2, 5), st.integers(), st.floats(), st.booleans(), st.text(max_size=2), st.dates()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)
keys = st.sampled_from(["shape", "classes", "min", "max", "default", "max_bytes", "resolution_s"])


@settings(max_examples=300)
@given(st.sampled_from(DTYPES), st.dictionaries(keys, values, max_size=2))
def test_any_table_is_refused_or_gives_a_usable_schema(dtype, table):
    with contextlib.suppress(UsageError):
        schema = evolve(None, parse_streams({"a": {"fields": {"x": {"dtype": dtype, **table}}}}))
        assert decode(encode(schema), Schema) == schema
        assert RowCodec(schema.streams["a"].fields).size == schema.streams["a"].row_bytes

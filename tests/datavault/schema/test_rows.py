import datetime
import math
import subprocess
import sys
import uuid

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.datavault.schema import Field, FieldError, RowCodec, readable
from peerloom.datavault.schema.values import as_value
from tests.support.samples import random_batch, streams

NUMBERS = ("bool", "int8", "int64", "uint8", "uint16", "uint64", "float16", "float32", "float64")


def stored(field, value):
    codec = RowCodec([field])
    return readable(field, codec.unpack(codec.pack({"v": value}))["v"])[0:1].tolist()[0]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (Field("v", "uint8"), 300),
        (Field("v", "uint8"), -1),
        (Field("v", "uint8"), np.int64(256)),
        (Field("v", "int32"), 1.5),
        (Field("v", "int32"), math.nan),
        (Field("v", "int32"), "3"),
        (Field("v", "int32"), None),
        (Field("v", "int64"), 2**63),
        (Field("v", "int64"), float(2**63)),
        (Field("v", "int64"), 10**5000),
        (Field("v", "bool"), 2),
        (Field("v", "bool"), "yes"),
        (Field("v", "float32"), 1e39),
        (Field("v", "float16"), 70000),
        (Field("v", "float64"), 10**400),
        (Field("v", "float32"), 1j),
        (Field("v", "float32"), np.zeros(1)),
        (Field("v", "uint8", classes=20), 20),
        (Field("v", "int8", (2,), classes=3), np.array([0, -1], np.int8)),
        (Field("v", "int32", (2,), classes=3), np.array([0, 3], np.int32)),
        (Field("v", "uint8", (2,)), np.array([1, 300])),
        (Field("v", "uint8", (2,)), [1, 2.5]),
        (Field("v", "uint8", (2,)), [1, 2, 3]),
        (Field("v", "uint8", (2, 2)), [[1, 2], [3]]),
        (Field("v", "uint8", (2, 3)), np.zeros((3, 2), np.uint8)),
        (Field("v", "float32", (2,)), np.array([1e300, 0])),
        (Field("v", "float32", (2,)), [np.zeros(1), np.zeros(1)]),
        (Field("v", "float32", (2,)), ["1", "2"]),
        (Field("v", "text", max_bytes=4), "héllo"),
        (Field("v", "text"), "a\0"),
        (Field("v", "text"), "\ud800"),
        (Field("v", "text"), 3),
        (Field("v", "identifier"), object()),
        (Field("v", "timestamp"), 1.7e12),
        (Field("v", "timestamp"), "01/02/2024"),
    ],
    ids=lambda each: getattr(each, "name", "") and each.describe(),
)
def test_a_value_that_does_not_fit_is_refused_by_name(field, value):
    codec = RowCodec([field])
    with pytest.raises(FieldError, match="field 'v'"):
        codec.pack({"v": value})
    with pytest.raises(FieldError, match="field 'v' of row 0"):
        codec.pack_many({"v": [value]})


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        (Field("v", "uint8"), 3.0, 3),
        (Field("v", "uint8"), np.True_, 1),
        (Field("v", "bool"), np.True_, True),
        (Field("v", "uint64", (2,)), [2**64 - 1, 1], [2**64 - 1, 1]),
        (Field("v", "int64", (1, 2)), [[2**62 + 1, 1.0]], [[2**62 + 1, 1]]),
        (Field("v", "float32"), math.inf, math.inf),
        (Field("v", "uint8", (2, 2)), np.array([[1, 2], [3, 4]], np.uint8).T, [[1, 3], [2, 4]]),
        (Field("v", "uint8", (2, 2)), b"\1\2\3\4", [[1, 2], [3, 4]]),
        (Field("v", "int16", (2,)), np.array([1, 2], ">i2"), [1, 2]),
        (Field("v", "text", (2,)), ["é ", ""], ["é ", ""]),
        (Field("v", "timestamp"), 86400.9, 86400),
        (Field("v", "timestamp"), "1970-01-02T01:00:00+01:00", 86400),
        (Field("v", "timestamp"), datetime.date(1970, 1, 2), 86400),
        (Field("v", "timestamp"), np.datetime64("1970-01-02"), 86400),
    ],
)
def test_a_value_that_fits_is_stored_exactly(field, value, expected):
    assert stored(field, value) == expected


def test_a_large_array_in_any_memory_order_is_copied():
    field = Field("v", "uint8", (2, 64, 64))
    codec, frame = RowCodec([field]), np.random.default_rng(0).integers(0, 256, (2, 64, 64), np.uint8)
    rows = [codec.pack({"v": frame}), codec.pack({"v": np.asfortranarray(frame)}), codec.pack_some({"v": frame})["v"]]
    expected = frame.tobytes()
    frame[:] = 0
    assert rows == [expected] * 3


def test_an_identifier_is_a_hash_of_its_text():
    field, id = Field("v", "identifier"), uuid.uuid4()
    assert stored(field, 42) == stored(field, "42") == stored(field, np.int64(42)) != stored(field, 43)
    assert stored(field, id) == stored(field, str(id))
    assert stored(field, "") == ""


def test_only_a_field_with_a_default_may_be_missing():
    codec = RowCodec([Field("board", "uint8"), Field("mode", "uint8", (2,), default=7)])
    assert codec.pack({"board": 1, "secret": "x"}) == codec.pack_many({"board": [1]}) == b"\1\7\7"
    with pytest.raises(FieldError, match=r"'board' is missing.*'baord'"):
        codec.pack({"baord": 1})
    with pytest.raises(FieldError, match="'mode' has 1 rows"):
        codec.pack_many({"board": [1, 2], "mode": [[1, 2]]})


scalars = st.one_of(st.integers(-300, 300), st.integers(), st.floats(), st.booleans(), st.none(), st.just("1"))


@settings(max_examples=400)
@given(
    st.sampled_from(NUMBERS), st.booleans(), st.one_of(scalars, st.lists(scalars, min_size=2, max_size=2)), st.data()
)
def test_the_fast_paths_agree_with_the_general_rule(dtype, has_classes, value, data):
    field = Field("v", dtype, (2,) * isinstance(value, list), classes=5 if has_classes and "int" in dtype else None)
    value = np.array(value)[()] if data.draw(st.booleans()) else value

    def outcome(pack):
        try:
            return repr(np.frombuffer(pack(), field.storage).tolist())
        except FieldError:
            return "refused"

    assert outcome(lambda: RowCodec([field]).pack({"v": value})) == outcome(lambda: as_value(field, value).tobytes())


@given(streams(NUMBERS[1:]), st.integers(0, 5), st.integers(0, 99))
def test_rows_and_columns_hold_the_same_bytes(stream, rows, seed):
    codec, columns = RowCodec(stream.fields), random_batch(stream, [rows], seed).columns
    unpacked = codec.unpack(codec.pack_many(columns))
    assert [column.tobytes() for column in unpacked.values()] == [column.tobytes() for column in columns.values()]


def test_the_games_modules_load_nothing_heavy():
    code = (
        "import sys, peerloom.datavault.batch, peerloom.node.spool.players, peerloom.node.spool.repeats;"
        "print({'trio', 'sqlite_utils', 'pyarrow', 'click', 'zstandard', 'cryptography'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout == "set()\n"

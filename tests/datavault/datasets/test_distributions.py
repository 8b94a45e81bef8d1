import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from peerloom.datavault.datasets.distributions import BINS, distribution, evenly_spaced
from peerloom.datavault.schema import Field

FINITE = {"allow_nan": False, "allow_infinity": False}
DTYPES = st.sampled_from(["bool", "int8", "uint8", "int64", "uint64", "float16", "float32", "float64"])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(DTYPES.flatmap(lambda dtype: arrays(dtype, st.integers(1, 40), elements=FINITE)))
def test_a_histogram_counts_every_value_once_and_spans_them(values):
    bins = distribution(Field("x", values.dtype.name), [values])["bins"]
    assert len(bins) <= BINS
    assert sum(count for _, _, count in bins) == len(values)
    assert bins[0][0] <= float(values.min())
    assert float(values.max()) <= bins[-1][1]


def test_whole_numbers_that_are_equally_common_give_level_bins():
    bins = distribution(Field("x", "int32"), [np.arange(100, dtype=np.int32)])["bins"]
    assert {count for _, _, count in bins} == {5}


def test_evenly_spaced_keeps_both_ends():
    assert [evenly_spaced(range(size), 3) for size in (0, 2, 101)] == [[], [0, 1], [0, 50, 100]]

import contextlib
import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.schema import parse_streams
from peerloom.netflow.base.errors import MalformedError, PeerloomError, UsageError
from peerloom.node.models.generators.legend import Legend, Trait
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN, TERRAIN_STEPS, unmask
from peerloom.node.releases.model_checks import parse_models
from peerloom.simnet.levels import PROJECT_FILE

LEGEND = Legend((2, 3), tuple(".#E"), ("E",), ("many enemies",), traits=(Trait("skill", 0, 10, 5),))


@given(
    st.lists(st.integers(HIDDEN, 3), min_size=24, max_size=24), st.sampled_from([[], [3], [2, 3]]), st.integers(0, 99)
)
def test_whatever_the_network_says_kept_cells_stay_and_open_ones_get_no_terrain(cells, pieces, seed):
    start, rng, calls = np.reshape(cells, (2, 3, 4)), np.random.default_rng(seed), []

    def predict(rows, grids):
        calls.append(rows)
        return rng.normal(0, 3, (len(rows), 12, 4)), rng.normal(0, 3, (len(rows), 4))

    grids = unmask(predict, start, pieces, rng)
    assert (grids == start)[start >= 0].all()
    assert np.isin(grids[start == OPEN], [GROUND, *pieces]).all()
    assert grids.max() <= 3
    assert len(calls) <= TERRAIN_STEPS + 12


def test_tiles_are_drawn_by_their_probability_and_unlikely_ones_never():
    def predict(rows, grids):
        return np.tile(np.log([0.7, 0.299, 0.001]), (len(rows), 100, 1)), np.zeros((len(rows), 3))

    grids = unmask(predict, np.full((100, 10, 10), HIDDEN), [], np.random.default_rng(0))
    assert np.bincount(grids.ravel()) / grids.size == pytest.approx([0.7, 0.3], abs=0.02)


@pytest.mark.parametrize(
    "keep",
    [
        "#?E\n..?",
        "\r\n# ? e \r\n. . ?\r\n\r\n",
        ["#?E", "..?"],
        [[1, -1, 2], [0, 0, -1]],
        np.int8([[1, -1, 2], [0, 0, -1]]),
    ],
)
def test_keep_is_read_however_it_is_typed(keep):
    assert LEGEND.start(keep).tolist() == [[1, HIDDEN, 2], [0, 0, HIDDEN]]


def test_a_whole_level_opens_only_its_ground():
    assert LEGEND.start("#.E\n..#").tolist() == [[1, OPEN, 2], [OPEN, OPEN, 1]]


@pytest.mark.parametrize("keep", ["#?\n   \n", "\n#? \n   "])
def test_spaces_count_where_they_are_a_tile(keep):
    assert Legend((2, 3), (" ", "#")).start(keep).tolist() == [[1, HIDDEN, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("keep", "message"),
    [("...", "1 rows"), ("...\n..", "row 2"), ("...\n.x.", "'x'"), ([[0], [0, 0]], "2×3"), ([[3] * 3] * 2, "below 3")],
)
def test_a_keep_that_does_not_fit_is_explained(keep, message):
    with pytest.raises(UsageError, match=message):
        LEGEND.start(keep)


@given(
    st.text(" .#E?x\n", max_size=12) | st.lists(st.lists(st.integers(), max_size=3) | st.text(max_size=3), max_size=3)
)
def test_any_keep_is_read_or_refused(keep):
    with contextlib.suppress(UsageError):
        assert LEGEND.start(keep).shape == (2, 3)


def test_context_is_scaled_and_checked():
    assert [LEGEND.context(values).tolist() for values in ({}, {"skill": np.float32(10)})] == [[0, 0], [0, 1]]
    for values, message in (
        ({"skil": 1}, "did you mean 'skill'"),
        ({"skill": 11}, "0 to 10"),
        ({"skill": "3"}, "number"),
    ):
        with pytest.raises(UsageError, match=message):
            LEGEND.context(values)


@given(st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_legend_is_read_or_refused(place, patch):
    data = LEGEND.encode()
    assert Legend.parse(data) == LEGEND
    with contextlib.suppress(PeerloomError):
        assert Legend.parse(data[:place] + patch + data[place + len(patch) :]).format == 1


def test_a_legend_from_the_future_is_refused():
    with pytest.raises(MalformedError, match="legend"):
        Legend.parse(LEGEND.encode().replace(b'"format":1', b'"format":2'))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('task = "levels"', 'task = "imitation"', "go together"),
        ("classes = 6", "classes = 5", "classes = 6"),
        ('pieces = ["@"', 'pieces = ["."', "not the first"),
        ('tiles = ["."', 'tiles = ["?"', "reserved"),
        ("min = 0, max = 1, ", "", "a min and a max"),
        ('prompt = "prompt"', 'prompt = "skill"', "not a text field"),
        ("{ rating = 1.0", "{ stars = 1.0", "'stars' is not one of"),
        ('inputs = ["skill"]', "training = { width = 64 }", "training has no effect"),
        ("symmetry =", "symetry =", "did you mean 'symmetry'"),
    ],
)
def test_a_wrong_project_file_is_explained(old, new, message):
    project = tomllib.loads(PROJECT_FILE.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        parse_models(project["models"], parse_streams(project["streams"]))

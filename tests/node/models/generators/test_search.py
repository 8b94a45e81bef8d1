"""The network here is a stand-in with random drafts and an exact critic, so all else is the search's doing."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.amounts import amount_phrase, is_about
from peerloom.node.models.generators.generator import INPUTS, OUTPUTS, Generator, NoLevelError
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN, unmask
from peerloom.node.models.generators.search import NEXT_PHRASE, VERDICTS, Effort, complete_prompts, search
from peerloom.node.models.generators.verdict import Verdict, read_verdict
from peerloom.node.models.version import Port, Signature

WALL, HERO = 1, 2
WALLED, BARE = 1, 2  # Phrases: the first cell is a wall, or is not.


def network(rows, grids, prompts):
    """A level is playable with one hero."""
    upcoming = np.zeros((len(grids), 3 + 512))
    upcoming[:, VERDICTS][:, 0] = 9 - 12 * abs((grids == HERO).sum(axis=(1, 2)) - 1)
    upcoming[:, VERDICTS][:, WALLED] = np.where(grids[:, 0, 0] == WALL, 9, -9)
    upcoming[:, NEXT_PHRASE] = -99
    upcoming[:, NEXT_PHRASE][:, [WALLED, BARE]] = 0
    upcoming[:, NEXT_PHRASE][:, 0] = np.where(prompts.any(axis=1), 99, -99)
    return np.zeros((len(grids), grids[0].size, 3)), upcoming


def request(count, prompt=0, avoid=None):
    prompts, avoided = np.zeros((count, 8), np.int64), np.zeros((count, 256), bool)
    prompts[:, 0] = prompt
    avoided[:, avoid or []] = True
    return prompts, avoided


@pytest.mark.parametrize(("wishes", "walled"), [({"prompt": WALLED}, True), ({"avoid": WALLED}, False)])
def test_repair_makes_drafts_playable_and_true(wishes, walled):
    def passed(effort):
        grids = search(network, np.full((100, 2, 3), HIDDEN), *request(100, **wishes), [HERO], rng, effort)
        return np.mean(((grids == HERO).sum(axis=(1, 2)) == 1) & ((grids[:, 0, 0] == WALL) == walled))

    rng = np.random.default_rng(0)
    assert passed(Effort(1, 12)) > 0.95 > 0.5 > passed(Effort(1, 0))


@given(st.lists(st.integers(HIDDEN, HERO), min_size=12, max_size=12), st.integers(0, 99))
def test_repair_leaves_kept_cells_and_lays_no_terrain_on_open_ones(cells, seed):
    start = np.reshape(cells, (2, 2, 3))
    grids = search(network, start, *request(2, WALLED), [HERO], np.random.default_rng(seed), Effort(2, 3))
    assert (grids == start)[start >= 0].all()
    assert np.isin(grids[start == OPEN], [GROUND, HERO]).all()


def test_what_a_prompt_leaves_free_is_drawn_unless_it_is_avoided_or_cells_are_kept():
    def drawn(start, **wishes):
        prompts = complete_prompts(network, np.full((50, 1, 2), start), *request(50, **wishes), rng)
        return set(prompts[:, 0].tolist())

    rng = np.random.default_rng(0)
    assert (drawn(HIDDEN), drawn(HIDDEN, avoid=BARE), drawn([HIDDEN, WALL])) == ({WALLED, BARE}, {WALLED}, {0})


def generator_of_version_0_2_0():
    legend = b'{"shape": [2, 3], "tiles": [".", "#", "@"], "pieces": ["@"], "format": 1}'

    def run_feed(feed):
        cells, upcoming = network(None, feed["grid"], feed["prompt"][:, :1].reshape(1, -1))
        return {"cells": cells, "upcoming": upcoming[:, :3], "legend": np.frombuffer(legend, np.uint8)}

    ports = (tuple(Port(name, "int64", (2, 3)) for name in names) for names in (INPUTS, OUTPUTS))
    session = SimpleNamespace(signature=Signature(*ports), run_feed=run_feed, attachment=None)
    loaded = SimpleNamespace(session=session, hash="old")
    return Generator(SimpleNamespace(name="levels", wait=None, loaded=loaded))


def test_a_version_with_no_critic_gives_its_first_draft():
    def predict(rows, grids):
        return np.zeros((1, 6, 3)), np.zeros((1, 3))

    draft = unmask(predict, np.full((1, 2, 3), HIDDEN), [HERO], np.random.default_rng(5))
    assert (generator_of_version_0_2_0().generate(seed=5).grid == draft[0]).all()


def test_a_generator_with_a_critic_reaches_a_build_that_has_had_one_without():
    def signature(upcoming):
        return Signature((), (Port("upcoming", "float32", (upcoming,)), Port("legend", "uint8", (1024,))))

    assert signature(3 + 512).replaces(signature(3))


def test_a_check_is_always_met_or_its_reason_is_raised():
    def judge(rows):
        return "".join(rows).count("@") == len(rows) and rows[0][0] == "#", [], "a hero is missing"

    generator = generator_of_version_0_2_0()
    for check in (judge, lambda level: judge(list(level.rows))[0]):
        levels = [generator.generate(seed=seed, check=check) for seed in range(8)]
        assert all(judge(level.rows)[0] for level in levels)
        assert len({level.seed for level in levels}) == 8
        assert all(generator.generate(seed=level.seed).rows == level.rows for level in levels)
    asked = []
    with pytest.raises(NoLevelError, match=r"none of 3 levels.*too dull"):
        generator.generate(check=lambda level: (asked.append(level), "too dull"), tries=3)
    assert len(asked) == 3
    for wrong in ({"tries": 0}, {"check": True}):
        with pytest.raises(UsageError, match=next(iter(wrong))):
            generator.generate(**wrong)


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ((1, ["a", "a"]), (True, ("a",), {}, "")),
        ((True, {"path": np.int64(3)}), (True, (), {"path": 3}, "")),
        ((False, "no key"), (False, (), {}, "no key")),
        ((False, ["a"], {"path": None, "ratio": np.inf}, "no key"), (False, ("a",), {}, "no key")),
        ((True, ["a"], {"path": 3}, None), (True, ("a",), {"path": 3}, "")),
    ],
)
def test_a_judge_gives_phrases_numbers_and_a_reason_or_only_some(answer, verdict):
    assert read_verdict(answer) == Verdict(*verdict) == read_verdict(Verdict(*verdict))


@given(st.floats(0.01, 1e12) | st.floats(-1e12, -0.01) | st.integers(0, 1000))
def test_any_number_is_about_the_one_in_its_phrase(value):
    legend = Legend((1, 1), (".", "#"), (), (amount_phrase("path", value), "path about right"), measures=("path",))
    ((name, rounded),) = legend.amounts.values()
    assert is_about(value, rounded)
    assert (legend.about(name, value), legend.about(name, 3 * value + 1e13)) == (legend.phrases[0], None)

"""Every parser accepts its valid inputs, and whatever is made of them, it works or raises its own error."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tests.fuzz.targets  # noqa: F401
from tests.fuzz.mutation import mutate
from tests.fuzz.target import TARGETS

CRASHES = Path(__file__).with_name("crashes")  # Inputs that once crashed a target, as the fuzzer named them.


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_works_or_refuses(name, tmp_path):
    with TARGETS[name](tmp_path) as target:
        for seed in target.seeds:
            target.parse(seed)
        for path in sorted(CRASHES.glob(f"{name}-*")):
            target.attempt(path.read_bytes())

        @settings(max_examples=30)
        @given(st.sampled_from(target.seeds), st.integers(1, 3), st.randoms(use_true_random=True))
        def damaged(data, changes, rng):
            for _ in range(changes):
                data = mutate(data, rng)
            target.attempt(data)

        damaged()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_coverage_guided_search_finds_no_crash(tmp_path, pytestconfig):
    pytest.importorskip(
        "atheris", reason="it needs `pip install atheris`, which builds with clang where it has no wheel"
    )
    subprocess.run([sys.executable, "-m", "tests.fuzz", tmp_path], cwd=pytestconfig.rootpath, check=True)

"""The `simnet` fixture. pytest loads this in every project that has Peerloom installed, so it imports little."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from peerloom.simnet.result import Result


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sim-seed", type=int, default=0, help="The seed of Peerloom's simulated networks.")


@pytest.fixture
def simnet(request: pytest.FixtureRequest, tmp_path: Path) -> "Callable[..., Result]":
    """Call it as `peerloom.simnet.simulate`. A violation fails the test, with its trace and how to repeat it."""
    from peerloom.simnet.simulation import simulate

    def run(*arguments: Any, seed: int = request.config.getoption("sim_seed"), **options: Any) -> "Result":
        again = f"Repeat it with: {shlex.join(['pytest', request.node.nodeid, f'--sim-seed={seed}'])}"
        try:
            result = simulate(*arguments, seed=seed, **options)
        except Exception as error:
            error.add_note(again)
            raise
        if not result.ok:
            trace = tmp_path / f"seed-{seed}.trace.jsonl"
            trace.write_text(result.trace.text(), encoding="utf-8")
            found = [f"{name} at {at_s:.1f} s: {detail}" for name, at_s, detail in result.violations]
            pytest.fail("\n".join([*found, f"The trace is in {trace}", again]), pytrace=False)
        return result

    return run

"""A device on Windows, as far as Wine shows it. tests/support/wine.py says what that needs."""

import functools
import shutil

import pytest

from tests.support import wine
from tests.support.environments import ROOT
from tests.support.live import Live

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

DEVICE_TESTS = ("test_any_system.py", "spool/test_spool.py", "sidecar/test_outbox.py")
GAME = """
import sys
from peerloom.node import MicroNode

with MicroNode(sys.argv[1], sys.argv[2], consent=True) as node:
    echo = node.model("echo")
    assert echo.wait(600)
    with node.episode("steps") as episode:
        episode.record(serial=int(sys.argv[3]), pair=echo(pair=[1, 1])["scaled"])
    assert node.flush(600)
    print(sys.platform, echo(pair=[1, 1])["scaled"].tolist())
"""


@pytest.fixture(scope="module")
def python():
    if missing := [tool for tool in wine.TOOLS if shutil.which(tool) is None]:
        pytest.skip(f"Wine's set-up needs {', '.join(missing)}")

    with wine.running():
        yield functools.partial(wine.run, wine.PYTHON, "-P")


def test_the_device_s_tests_pass(python):
    files = [ROOT / "tests" / "node" / name for name in DEVICE_TESTS]
    # The conftest files need the trainer. The two property tests take too long under an emulator.
    options = [
        "--noconftest",
        "-pno:cacheprovider",
        "-opythonpath=.",
        "--timeout=0",
        "--assert=plain",
        "-k",
        "not (any_history or no_bytes)",
    ]
    print(python("-m", "pytest", "-q", *options, *files))


def test_a_game_runs_a_released_model_and_its_samples_arrive(python, tmp_path):
    with Live(tmp_path) as network:
        serials = network.serials()
        network.publish("echo", [2, 3])
        assert python("-c", GAME, network.network_file, tmp_path / "game", serials[0]).strip() == "win32 [2.0, 3.0]"
        assert network.stored(serials) == [serials[0]]

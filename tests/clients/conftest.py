import contextlib
import importlib
import itertools

import pytest

from tests.clients.runner import SUITE, Runner
from tests.support.live import Live

_NUMBERS = itertools.count(1)


@pytest.fixture(scope="package")
def network(tmp_path_factory):
    """One edge, with the conformance suite's project. Each game on it has a build name of its own."""
    with Live(tmp_path_factory.mktemp("clients"), (SUITE / "peerloom.toml").read_text()) as live:
        yield live


@pytest.fixture
def game(network, tmp_path):
    """Makes a Runner for a client's name or Driver class. Its game is stopped when the test ends."""
    build = f"build{next(_NUMBERS)}"
    with contextlib.ExitStack() as stack:

        def start(client, home=tmp_path / "home"):
            kind = importlib.import_module(f"tests.clients.drivers.{client}").Driver if type(client) is str else client
            runner = Runner(network, kind(network.network_file, home, build), build)
            stack.callback(runner.do_online)
            stack.callback(runner.driver.stop)
            return runner

        yield start

"""The same play gives the same results and the same export, through every client."""

import pkgutil

import pytest

from tests.clients import drivers
from tests.clients.runner import CASES

CLIENTS = [module.name for module in pkgutil.iter_modules(drivers.__path__)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("client", CLIENTS)
def test_client_conforms(game, client, case):
    runner = game(client)
    if lacking := set(CASES[case]["needs"]) - set(runner.driver.features):
        pytest.skip(f"this client has no {', '.join(sorted(lacking))}")
    runner.play(CASES[case]["steps"])

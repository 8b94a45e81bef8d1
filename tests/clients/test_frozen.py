"""The C library with the sidecar that a game ships."""

import pytest

from tests.clients.drivers.c import Driver
from tests.clients.runner import CASES


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", ["play", "models"])
def test_a_c_game_conforms_with_the_frozen_sidecar(game, frozen, case):
    runner = game(Driver)
    runner.driver.arguments[-1] = frozen
    runner.play(CASES[case]["steps"])

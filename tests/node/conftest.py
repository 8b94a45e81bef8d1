import pytest

from tests.support.live import Live


@pytest.fixture(scope="session")
def live(tmp_path_factory):
    """One real edge for all these tests. Each keeps to serials of its own."""
    with Live(tmp_path_factory.mktemp("live")) as network:
        yield network

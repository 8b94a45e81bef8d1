import pytest

from tests.netflow.services import serve_echo
from tests.support.networks import open_network


@pytest.fixture
async def net(tmp_path):
    """Three edges that serve ECHO and a trainer, in memory, 50 ms apart. The test itself must ask for its clock."""
    async with open_network(tmp_path, memory=True, latency_s=0.0125) as network:
        serve_echo(network)
        yield network

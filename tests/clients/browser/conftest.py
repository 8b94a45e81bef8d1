import pytest

from tests.clients.browser.network import loopback_world
from tests.clients.browser.site import Site, built

PROJECT = """
name = "browser"
[streams.play.fields]
serial = "int32"
[streams.play.outcome]
won = "bool"
[streams.frames.fields]
pixels = { dtype = "uint8", shape = [256, 256] }
[streams.kinds.fields]
big = { dtype = "int64", default = 9223372036854775807 }
grid = { dtype = "float32", shape = [2, 2], default = [[1, 2], [3, 4]] }
who = { dtype = "identifier", default = "" }
at = { dtype = "timestamp", resolution_s = 60, default = 0 }
note = { dtype = "text", default = "" }
[streams.kinds.outcome]
rival = "identifier"
[models.judged]
stream = "play"
rollout = { metric = "won", stages = [50, 100] }
"""


@pytest.fixture
def world(tmp_path):
    built()
    with loopback_world(tmp_path, PROJECT, edges=2) as world:
        yield world


@pytest.fixture
def site(tmp_path, world):
    with Site(tmp_path, world.network_file) as site:
        yield site

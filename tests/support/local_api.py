"""A real micro daemon, and a client of its HTTP API."""

import contextlib
import json

import httpx

from peerloom.netflow.home import Home
from tests.support.processes import PEERLOOM, started, wait_for


def client(home):
    api = json.loads((home / "api.json").read_text())
    headers = {"Authorization": f"Bearer {api['token']}"}
    return httpx.Client(base_url=api["url"] + "/v1", headers=headers, timeout=200, trust_env=False)


@contextlib.contextmanager
def micro(live, home, *options):
    with started([*PEERLOOM, "run", "--network", live.network_file, "--home", home, *options]) as process:
        wait_for(lambda: Home(home).read_status().get("pid") == process.pid)
        with client(home) as api:
            api.home, api.process = home, process
            yield api

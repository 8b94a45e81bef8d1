"""`doctor`, `drain`, `service`, the metrics and the health checks, against real daemons."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.node import MicroNode
from peerloom.node.cli import cli
from peerloom.node.http.dashboard.access import dashboard_link
from peerloom.node.studio import Studio, create_network
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.processes import PEERLOOM, cli_json, export, run_cli, started, wait_for
from tests.support.projects import play, write_project


def doctor(home, *options, ok):
    findings = json.loads(run_cli("doctor", "--home", home.path, "--json", *options, ok=ok).stdout)["checks"]
    return {(finding["check"], finding["result"]) for finding in findings}


def get(home, path):
    try:
        with urllib.request.urlopen(dashboard_link(home).partition("/#")[0] + path) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.fixture
def network(tmp_path):
    with LocalNetwork(write_project(tmp_path), tmp_path / "dev", 3, trainer=False) as network:
        with MicroNode(network.network_file, home=tmp_path / "game", consent=True) as node:
            play(node, range(100))
            assert node.flush(timeout=120)
        yield network


def test_doctor_finds_each_fault(network, tmp_path):
    first, second, _ = network.edges
    assert doctor(first, ok=True) >= {(check, "ok") for check in ("keys", "peers", "clock", "port", "reachability")}
    assert ("root key", "warning") in doctor(network.studio, ok=True)

    port = parse_address(second.read_status()["peer"]["listening"][0]).port
    network.stop(second)
    second.identity_file.chmod(0o644)
    with socket.create_server(("127.0.0.1", port)):
        found = doctor(second, "--quota-gb", 10**8, ok=False)
    assert found >= {("keys", "failed"), ("port", "failed"), ("disk", "warning")}

    with Studio(network.studio.path) as studio:  # As if the router forwarded no port.
        accept_invite(tmp_path / "hidden", studio.invite("hidden", "edge", ["/ip4/127.0.0.1/tcp/1"]))
    hidden = Home(tmp_path / "hidden")
    with started([*PEERLOOM, "run", "--home", hidden.path, "--listen", "127.0.0.1:0"]):
        wait_for(hidden.read_status)
        assert ("reachability", "failed") in doctor(hidden, ok=False)

    network.stop()
    assert ("peers", "failed") in doctor(Home(tmp_path / "game"), ok=False)


def test_a_mistyped_home_is_named_and_not_made(tmp_path):
    assert "not a Peerloom home" in CliRunner().invoke(cli, ["doctor", "--home", str(tmp_path / "typo")]).output
    assert not (tmp_path / "typo").exists()


def test_monitoring_then_draining(network):
    first, second, third = network.edges
    wait_for(lambda: first.read_status()["vault"]["shards"])
    assert get(first, "/healthz")[0] == get(first, "/readyz")[0] == 200
    text = get(first, "/metrics")[1]
    samples = {
        sample.name: sample.value for family in text_string_to_metric_families(text) for sample in family.samples
    }
    assert samples["peerloom_shards"] >= samples["peerloom_ready"] == 1
    assert samples["peerloom_received_bytes_total"] > 0
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)

    assert cli_json("drain", "--home", third.path)["shards"] >= 1
    assert network.processes[third.path.name].wait() == 0
    run_cli("network", "revoke", third.path.name, "--home", network.studio.path)
    assert len(export(network.studio.path, "steps")) == 100
    log = [json.loads(line) for line in network.log_file(third).read_text().splitlines()]
    assert "the other edges hold all" in log[-1]["message"]

    network.stop(second)
    wait_for(lambda: get(first, "/readyz")[0] == 503)
    assert "No edge can be reached" in get(first, "/readyz")[1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    home = tmp_path / 'an "odd" $HOME 100%'
    with create_network(write_project(tmp_path), tmp_path / "studio") as studio:
        accept_invite(home, studio.invite("edge", "edge", ["/ip4/192.0.2.1/tcp/443"]))
    unit = run_cli("service", "--home", home, env=os.environ | {"PEERLOOM_QUOTA_GB": "5"}).stdout
    assert f'ExecStart="{sys.executable}"' in unit
    assert '\\"odd\\" $$HOME 100%%" "--quota-gb=5.0"\n' in unit
    assert "AmbientCapabilities=CAP_NET_BIND_SERVICE" in unit
    (tmp_path / "peerloom.service").write_text(unit)
    verified = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "peerloom.service"], capture_output=True, text=True
    )
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")

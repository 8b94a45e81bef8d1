"""Real daemons and games on port 443, with a real forward proxy and a real reverse proxy."""

import json
import os
import re
import shutil
import sys

import pytest

from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite
from peerloom.node.edge.addresses import dialable
from peerloom.node.studio import create_network
from tests.netflow.links.web import write_certificate
from tests.support.processes import PEERLOOM, wait_for
from tests.support.projects import WITH_MODEL, write_project
from tests.whole.namespaces import bridged_hosts, why_unavailable
from tests.whole.test_namespaces import judge_file, steer

pytestmark = pytest.mark.slow

TINYPROXY = 'Port 3128\nConnectPort 443\nBasicAuth player secret\nLogFile "{log}"\nLogLevel Connect\n'
NGINX = "daemon off; master_process off; pid {folder}/nginx.pid; events {{}} http {{ {server} }}"


@pytest.fixture
def hosts(monkeypatch, pytestconfig):
    missing = [program for program in ("tinyproxy", "nginx") if not shutil.which(program)]
    if reason := why_unavailable() or (missing and f"not installed: {', '.join(missing)}"):
        pytest.skip(reason)
    monkeypatch.chdir(pytestconfig.rootpath)  # Where the game finds its module.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with bridged_hosts(4) as hosts:
        yield hosts


def start_server(host, port, *command):
    """Run a program that would not stop by itself when its input ends, and wait until it listens."""
    host.start("sh", "-c", '"$@" & trap "kill $!; wait" EXIT; trap exit TERM; read _', "sh", *command)
    wait_for(lambda: host.run("ss", "-Hltn", f"sport = {port}"), what=f"{command[0]} to listen")


def nginx_as_documented(root, folder, chain, key):
    server = re.search(r"```nginx\n(.*?)```", (root / "docs/proxies.md").read_text(), re.S)[1]
    server = re.sub(r"\S+/privkey.pem", str(key), re.sub(r"\S+/fullchain.pem", str(chain), server))
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, server=server))
    return "nginx", "-e", folder / "nginx.log", "-c", folder / "nginx.conf"


@pytest.mark.parametrize("tls", ["at the edge", "at nginx"])
def test_a_device_that_reaches_only_an_http_proxy_uploads_and_gets_a_release(
    hosts, tmp_path, pytestconfig, monkeypatch, tls
):
    edge_host, office, gateway, school = hosts
    for host in (edge_host, office):
        host.cut_off([school])
    chain, key = write_certificate(tmp_path / "tls", edge_host.address)
    monkeypatch.setenv("SSL_CERT_FILE", str(chain))
    studio, edge, tcp_edge = (Home(tmp_path / name) for name in ("studio", "edge", "tcp-edge"))
    with create_network(write_project(tmp_path, WITH_MODEL), studio.path) as founder:
        addresses = [dialable(f"{edge_host.address}:4710"), dialable(f"wss://{edge_host.address}")]
        accept_invite(edge.path, founder.invite("edge", "edge", addresses))
        accept_invite(tcp_edge.path, founder.invite("tcp-edge", "edge", [f"{office.address}:4710"]))
    if tls == "at nginx":
        edge.settings_file.write_text('trusted_proxy = ["127.0.0.1"]\n')
        start_server(edge_host, 443, *nginx_as_documented(pytestconfig.rootpath, tmp_path, chain, key))
    else:
        edge.settings_file.write_text('tls_certificate = "../tls/chain.pem"\ntls_key = "../tls/key.pem"\n')
    edge_host.start(*PEERLOOM, "run", "--with-parent", "--home", edge.path)
    office.start(*PEERLOOM, "run", "--with-parent", "--home", tcp_edge.path)  # Out of the game's reach.
    (tmp_path / "tinyproxy.conf").write_text(TINYPROXY.format(log=tmp_path / "tinyproxy.log"))
    start_server(gateway, 3128, "tinyproxy", "-d", "-c", tmp_path / "tinyproxy.conf")
    wait_for(edge.read_status, what="the edge")

    game = school.start(
        *("env", f"HTTPS_PROXY=http://player:secret@{gateway.address}:3128"),
        *(sys.executable, "-m", "tests.whole.steered_game", studio.network_file, tmp_path / "game"),
    )
    assert steer(game, 0, 100, 120)["flushed"]
    published = office.run(
        *PEERLOOM, "model", "publish", "judge", judge_file(tmp_path), "--json", "--home", studio.path
    )
    wait_for(lambda: steer(game)["version"] == json.loads(published)["version"], what="the release")

    office.run(*PEERLOOM, "data", "export", "steps", "--output", tmp_path / "all.jsonl", "--home", studio.path)
    rows = map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines())
    assert sorted(row["serial"] for row in rows) == list(range(100))
    assert edge_host.heal(), "the game tried TCP first"
    assert f"CONNECT {edge_host.address}:443" in (tmp_path / "tinyproxy.log").read_text()
    assert "forwarded_untrusted" not in edge.read_status()["counters"]
    findings = json.loads(edge_host.run(*PEERLOOM, "doctor", "--json", "--home", edge.path))["checks"]
    assert [each["result"] for each in findings if each["check"] == "websocket"] == ["ok"]

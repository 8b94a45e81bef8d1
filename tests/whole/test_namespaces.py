"""Real daemons and games on separate hosts, partitioned by nftables and healed."""

import json
import sys

import onnx
import pytest
from onnx import TensorProto, helper

from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite
from peerloom.node.studio import create_network
from tests.node.models.examples import FLOAT, onnx_model
from tests.support.processes import PEERLOOM, wait_for
from tests.support.projects import WITH_MODEL, write_project
from tests.whole.namespaces import bridged_hosts, why_unavailable


@pytest.fixture
def hosts(monkeypatch, pytestconfig):
    if reason := why_unavailable():
        pytest.skip(reason)
    monkeypatch.chdir(pytestconfig.rootpath)  # Where the games find their module.
    with bridged_hosts(6) as hosts:
        yield hosts


def steer(game, start=0, stop=0, timeout=0):
    print(start, stop, timeout, file=game.stdin, flush=True)
    return json.loads(game.stdout.readline())


def judge_file(folder):
    nodes = [helper.make_node("ArgMin", ["pair"], ["above"], axis=1, keepdims=0)]
    onnx.save(onnx_model(nodes, {"pair": (FLOAT, (2,))}, {"above": TensorProto.INT64}, {}), folder / "judge.onnx")
    return folder / "judge.onnx"


@pytest.mark.slow
def test_samples_copies_and_a_release_converge_after_a_partition(hosts, tmp_path):
    *edge_hosts, office, near_host, far_host = hosts
    majority, minority = [*edge_hosts[:2], office, near_host], [edge_hosts[2], far_host]
    studio, edges = Home(tmp_path / "studio"), [Home(tmp_path / f"edge-{number}") for number in range(3)]
    with create_network(write_project(tmp_path, WITH_MODEL), studio.path) as founder:
        for host, edge in zip(edge_hosts, edges, strict=True):
            accept_invite(edge.path, founder.invite(edge.path.name, "edge", [f"{host.address}:4001"]))
    for host, edge in zip(edge_hosts, edges, strict=True):
        host.start(*PEERLOOM, "run", "--with-parent", "--home", edge.path)
    near, far = (
        host.start(sys.executable, "-m", "tests.whole.steered_game", studio.network_file, tmp_path / host.address)
        for host in (near_host, far_host)
    )

    def shards():
        return [edge.read_status().get("vault", {}).get("shards", 0) for edge in edges]

    def settled():
        unsettled = sum(edge.read_status().get("vault", {}).get("unsettled", 1) for edge in edges)
        return len(set(counts := shards())) == 1 and not unsettled and counts[0]

    assert steer(near, 0, 100, 120)["flushed"]
    assert steer(far, 100, 200, 120)["flushed"]
    before = wait_for(lambda: (settled() or 0) >= 2 and settled(), what="three copies")

    for side, other in ((majority, minority), (minority, majority)):
        for host in side:
            host.cut_off(other)
    steer(far, 200, 300)
    assert steer(near, 300, 400, 120)["flushed"], "two edges are a quorum"
    published = office.run(
        *PEERLOOM, "model", "publish", "judge", judge_file(tmp_path), "--json", "--home", studio.path
    )
    version = json.loads(published)["version"]
    wait_for(lambda: steer(near)["version"] == version, what="the release on the majority's side")
    assert steer(far, timeout=1) == {"flushed": False, "version": None}, "one edge is no quorum, and has no release"
    assert not edges[2].read_status()["releases"]["models"]

    assert sum(host.heal() for host in minority)
    assert sum(host.heal() for host in majority)
    wait_for(lambda: steer(far, timeout=1) == {"flushed": True, "version": version}, what="the cut-off game")
    wait_for(lambda: (settled() or 0) >= before + 2, what="three copies again")
    wait_for(lambda: edges[2].read_status()["releases"]["models"], what="the release on the cut-off edge")
    office.run(*PEERLOOM, "data", "export", "steps", "--output", tmp_path / "all.jsonl", "--home", studio.path)
    rows = map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines())
    assert sorted(row["serial"] for row in rows) == list(range(400))
    assert json.loads(office.run(*PEERLOOM, "vault", "check", "--json", "--home", studio.path))["ok"]

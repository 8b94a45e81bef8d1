"""An operator's and a studio's path through the commands, from `network create` to a recovered home."""

import shutil
import signal
import socket

import pytest

from peerloom.netflow.home import Home
from peerloom.node import MicroNode
from tests.support.processes import PEERLOOM, cli_json, export, run_cli, started, up, wait_for
from tests.support.projects import play, write_project


def test_create_invite_run_rotate_and_recover(tmp_path):
    studio, edge, shipped = tmp_path / "studio", tmp_path / "edge", tmp_path / "shipped.json"
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        run_cli("network", "create", write_project(tmp_path), "--home", studio)
        run_cli("network", "invite", "first", "--address", address, "--home", studio, cwd=tmp_path)
        assert (
            address.split(":")[1]
            in run_cli("run", "--home", edge, "--invite", tmp_path / "first.invite", ok=False).stderr
        )
    shutil.copy(studio / "network.json", shipped)

    with started([*PEERLOOM, "run", "--home", edge]) as daemon:
        wait_for(lambda: Home(edge).read_status().get("pid") == daemon.pid)
        assert cli_json("status", "--home", edge)["running"]
        with MicroNode(shipped, home=tmp_path / "game", consent=True) as node:
            play(node, range(100))
            assert node.flush(timeout=120)
            assert cli_json("network", "rotate-key", "--home", studio)["delivered"]
            play(node, range(100, 200))
            assert node.flush(timeout=120)
        run_cli("network", "recover", studio / "keys", "--network", shipped, "--home", tmp_path / "recovered")
        assert sorted(row["serial"] for row in export(tmp_path / "recovered", "steps")) == list(range(200))
    assert daemon.returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_up_leaves_no_daemon_behind(tmp_path, stop):
    project, edge = write_project(tmp_path), Home(tmp_path / "dev" / "edge-1")
    with up(project, tmp_path / "dev", "--edges", 1, "--no-trainer") as process:
        assert "in use" in run_cli("up", project, "--home", tmp_path / "dev", "--no-trainer", ok=False).stderr
        process.send_signal(stop)
        assert process.wait() == (0 if stop == signal.SIGINT else -stop)
    wait_for(lambda: not edge.running())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "--home", "nowhere"], "not a Peerloom home"),
        (["run", "--home", "nowhere"], "--invite"),
        (["run", "--home", "nowhere", "--invite", "peerloom.toml"], "not a valid invite"),
        (["network", "create", "peerloom.toml", "--home", "peerloom.toml/inside"], "Not a directory"),
    ],
)
def test_a_mistake_gets_a_message(tmp_path, arguments, cause):
    write_project(tmp_path)
    assert cause in run_cli(*arguments, ok=False, cwd=tmp_path).stderr
    assert not (tmp_path / "nowhere").exists()

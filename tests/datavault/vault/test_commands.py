"""The vault's commands on real daemons."""

import shutil

import pytest
from click.testing import CliRunner

from peerloom.node import MicroNode
from peerloom.node.cli.data import retention
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.processes import cli_json, export, run_cli, wait_for
from tests.support.projects import STREAMS, play, write_project


def shards_on(home):
    return home.read_status().get("vault", {}).get("shards")


def serials(network):
    return sorted(row["serial"] for row in export(network.studio.path, "steps"))


def record(network, folder, numbers, **options):
    with MicroNode(network.network_file, home=folder, consent=True, **options) as node:
        for number in numbers:
            play(node, [number])
            assert node.flush(timeout=100)


@pytest.mark.parametrize("command", [retention.archive, retention.retire])
@pytest.mark.parametrize("option", ["--keep-gb", "--older-than"])
def test_a_limit_that_is_not_a_number_is_refused(tmp_path, command, option):
    result = CliRunner().invoke(command, [option, "nan", "--home", str(tmp_path)])
    assert "'nan' is not a number" in result.output


def test_check_mends_an_edge_while_its_daemon_runs(tmp_path):
    with LocalNetwork(write_project(tmp_path), tmp_path / "net", 2, trainer=False) as network:
        record(network, tmp_path / "game", range(3))
        edge = network.edges[0].path
        (pack,) = edge.rglob("*.pack")
        pack.write_bytes(bytes(pack.stat().st_size))
        found = cli_json("vault", "check", "--home", edge)
        assert (found["ok"], found["lost"], found["blobs"] > 0) == (True, 0, True)
        assert any(pack.read_bytes())


@pytest.mark.slow
def test_an_operators_and_a_studios_day(tmp_path):
    project = write_project(tmp_path, STREAMS + "[vault]\nrequire_tickets = true\n")
    with LocalNetwork(project, tmp_path / "net", 3, trainer=False) as network:
        studio, edge = network.studio.path, network.edges[0]
        ticket = run_cli("vault", "ticket", "--home", studio).stdout.strip()
        record(network, tmp_path / "game", range(4), ticket=ticket)
        wait_for(lambda: shards_on(edge) == 4)

        network.stop(edge)
        (pack,) = edge.path.rglob("*.pack")
        pack.write_bytes(pack.read_bytes()[:-10])
        assert cli_json("vault", "check", "--home", edge.path)["mended"] == 1
        pack.write_bytes(pack.read_bytes()[:-10])
        (edge.path / "vault" / "index.db").unlink()
        found = cli_json("vault", "check", "--home", edge.path)
        assert (found["index_rebuilt"], found["blobs"], found["fetched"]) == (True, 3, 1)
        assert cli_json("drain", "--home", edge.path)["shards"] == 4
        network.start(edge)

        run_cli("data", "commit", "-m", "four", "--home", studio)
        record(network, tmp_path / "other", [4], ticket=ticket)
        assert "say where" in run_cli("data", "archive", "--home", studio, ok=False).stderr
        assert cli_json("data", "retire", "--older-than", 0, "--home", studio)["retired"] == 1
        assert cli_json("data", "archive", tmp_path / "cold", "--older-than", 1, "--home", studio)["archived"] == 0
        assert cli_json("data", "archive", "--home", studio)["archived"] == 4
        wait_for(lambda: [shards_on(home) for home in network.edges] == [0] * 3)

        shutil.rmtree(studio / "vault")
        shutil.rmtree(studio / "datasets")
        assert cli_json("vault", "recover", "--home", studio)["archived"] == 4
        assert serials(network) == [0, 1, 2, 3]
        assert "four" in run_cli("data", "log", "--home", studio).stdout
        assert cli_json("vault", "check", "--home", studio)["archived"] == 4
        assert cli_json("data", "restore", "--home", studio)["restored"] == 4
        wait_for(lambda: [shards_on(home) for home in network.edges] == [4] * 3)

        public = cli_json("vault", "ticket-key", tmp_path / "login.key")["public_key"]
        issue = ("vault", "ticket", "--key", tmp_path / "login.key", "--home", studio)
        assert "issuer" in run_cli(*issue, ok=False).stderr
        project.write_text(project.read_text() + f'ticket_keys = ["{public}"]\n')
        run_cli("network", "update", project, "--home", studio)
        record(network, tmp_path / "game", [5], ticket=run_cli(*issue).stdout.strip())

        network.stop(*network.edges)
        (pack,) = edge.path.rglob("*.pack")
        pack.unlink()
        assert "no good copy" in run_cli("vault", "check", "--home", edge.path, ok=False).stderr

"""Runs the commands of docs/backups.md as they are written there, against a real edge."""

import contextlib
import re
import shlex
import shutil
import socket
import subprocess

import pytest

from peerloom.netflow.home import Home
from peerloom.netflow.trust_store import read_network_file
from peerloom.node import MicroNode
from tests.manual import ROOT
from tests.support.processes import PEERLOOM, cli_json, export, run_cli, started, wait_for
from tests.support.projects import play, write_project

SECTIONS = re.split(r"^#+ (.*)\n", (ROOT / "docs" / "backups.md").read_text(), flags=re.MULTILINE)
BLOCKS = {
    title: block[1]
    for title, text in zip(SECTIONS[1::2], SECTIONS[2::2], strict=True)
    if (block := re.search(r"```sh\n(.*?)```", text, re.DOTALL))
}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_every_command_of_the_backup_guide(tmp_path):
    blocks, studio, edge = dict(BLOCKS), tmp_path / "studio", contextlib.ExitStack()

    def shell(line):
        if line.startswith("peerloom run"):
            daemon = edge.enter_context(started([*PEERLOOM, *line.split()[1:]], cwd=tmp_path))
            wait_for(lambda: Home(tmp_path / "edge").read_status().get("pid") == daemon.pid)
        else:
            subprocess.run(re.sub(r"^peerloom", shlex.join(PEERLOOM), line), shell=True, check=True, cwd=tmp_path)

    def follow(title):
        for line in blocks.pop(title).replace("edge1.example.net:4710", free_address()).splitlines():
            shell(line)

    def send(serials, network_file=tmp_path / "network.json"):
        with MicroNode(network_file, home=tmp_path / "game", consent=True) as node:
            play(node, serials)
            assert node.flush(timeout=120)

    def stored():
        return sorted(row["serial"] for row in export(studio, "steps"))

    with edge:
        root_key = cli_json("network", "create", write_project(tmp_path), "--home", studio)["root_key_file"]
        assert not list(studio.rglob("*root*"))
        shutil.move(root_key, tmp_path / "root.key")
        shell(f"peerloom network invite frankfurt --address {free_address()} --home studio")
        shell("peerloom run --home edge --invite frankfurt.invite")
        shutil.copy(studio / "network.json", tmp_path)
        send(range(10))
        follow("A game")
        edge.close()
        follow("An edge")
        follow("The studio")
        follow("From the keys alone")
        assert stored() == [*range(10)]

        shutil.move(tmp_path / "keys-backup", tmp_path / "old-keys-backup")
        shell("peerloom network rotate-key --root-key root.key --home studio")
        send(range(10, 20))
        newer_keys = shutil.move(studio / "keys", tmp_path / "newer-keys")
        shutil.rmtree(studio)
        follow("From the root key")
        send(range(20, 30))
        assert stored() == [*range(10), *range(20, 30)]
        shutil.copytree(newer_keys, studio / "keys", dirs_exist_ok=True)
        assert stored() == [*range(30)]
        follow("Two copies of the studio")

        edge.close()
        assert "nothing was changed" in run_cli("network", "invite", "more", "--home", studio, ok=False).stderr
        follow("When edges change address")
        assert read_network_file(tmp_path / "edge" / "network.json") == read_network_file(studio / "network.json")
        send(range(30, 40), studio / "network.json")
        assert stored() == [*range(40)]
    assert not blocks

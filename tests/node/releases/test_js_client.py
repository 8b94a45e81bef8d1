"""The js-libp2p example against a real edge on loopback."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import trio

from peerloom.netflow.base.seams import Seams
from peerloom.netflow.invite import accept_invite
from peerloom.node.edge.role import Edge
from peerloom.node.releases import protocol
from peerloom.node.releases.protocol import ReleaseUpdate, ReleaseUpdates
from peerloom.node.studio import create_network
from peerloom.node.studio.local_network import _free_address
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.registry import Registry
from tests.support.releasing import PROJECT, linear

CLIENT = Path(__file__).resolve().parents[3] / "examples" / "js-client"


@pytest.fixture
def installed():
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js and npm are not installed")
    if not (CLIENT / "node_modules" / ".package-lock.json").exists():
        subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=CLIENT, check=True)


async def test_it_verifies_a_release_across_a_change_of_key_and_refuses_a_forgery(tmp_path, installed, nursery):
    (tmp_path / "peerloom.toml").write_text(PROJECT)
    with create_network(tmp_path / "peerloom.toml", tmp_path / "studio") as studio:
        accept_invite(tmp_path / "edge", studio.invite("near", "edge", [_free_address(studio)]))
        shipped = shutil.copy(studio.home / "network.json", tmp_path)
        edge = Edge(tmp_path / "edge", Seams())
        await nursery.start(edge.run)
        studio.rotate_key(["release"])
        async with studio.visit() as peer:
            await Registry(studio).submit(peer, "bot", Candidate(linear(0)))

    async def fetch():
        command = ["node", CLIENT / "fetch-release.js", shipped, "bot"]
        return await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)

    done = await fetch()
    assert done.returncode == 0, done.stderr
    inputs = [{"name": "x", "dtype": "float32", "shape": [16]}]
    expected = {"model": "bot", "epoch": 2, "number": 1, "stable": linear(0).hash, "inputs": inputs, "edge": "near"}
    assert json.loads(done.stdout) == expected

    (update,) = (await edge.peer.call(edge.peer.key, protocol.PULL, protocol.Held())).news

    async def forge(caller, held):
        return ReleaseUpdates(
            (ReleaseUpdate(update.charter, update.release.replace(linear(0).hash.encode(), linear(1).hash.encode())),)
        )

    edge.peer.serve(protocol.PULL, forge)
    done = await fetch()
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"the release is not signed by the expected key" in done.stderr

"""What differs between Windows and other systems: files that are in use, and the ids and ends of processes.

tests/whole/test_windows.py also runs these under Wine, with no extra but `edge`.
"""

import mmap
import random
import threading

import psutil
import pytest

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.home import Home
from peerloom.node import MicroNode
from peerloom.node.spool.privacy import ErasureRequest, PrivacyRequests
from peerloom.node.spool.reader import START, SpoolReader
from peerloom.node.spool.records import MAGIC, segment_name
from peerloom.node.studio.local_network import LocalNetwork
from tests.node.rig import PROJECT, steps
from tests.support.processes import wait_for


def opened_briefly(path):
    """As by another process that reads it, or a virus scanner."""
    closing = threading.Timer(0.2, path.open("rb").close)
    closing.start()
    return closing


def test_a_file_is_replaced_while_a_reader_has_it_open(tmp_path):
    Disk().write(tmp_path / "file", b"old")
    reader = opened_briefly(tmp_path / "file")
    Disk().write(tmp_path / "file", b"new")
    reader.join()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"new"}


def test_consent_is_withdrawn_and_an_erasure_settled_while_their_files_are_open(tmp_path):
    privacy = PrivacyRequests(tmp_path, Disk())
    privacy.set_consent(True)
    privacy.ask_erasure(ErasureRequest(None, None), random.Random(1))
    [request] = privacy.erasures()
    for path, delete in (
        (request.with_name("consent"), lambda: privacy.set_consent(False)),
        (request, lambda: privacy.settle(request)),
    ):
        reader = opened_briefly(path)
        delete()
        reader.join()
    assert (privacy.consent, privacy.erasures()) == (False, {})


@pytest.mark.parametrize("mapped", [False, True])
def test_no_sample_stays_in_a_sealed_segment_that_the_game_still_holds(tmp_path, mapped):
    old, new = (tmp_path / segment_name(number, bytes(4)) for number in (1, 2))
    old.write_bytes(MAGIC + b"a secret move")
    new.write_bytes(MAGIC)
    spool, cursor = SpoolReader(tmp_path, Disk()), (new.name, len(MAGIC))
    with old.open("r+b") as file, mmap.mmap(file.fileno(), 0) if mapped else file:
        spool.release(cursor)
        assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())
        assert not list(spool.records(START))
    spool.release(cursor)
    assert not old.exists()


def test_a_local_network_starts_serves_a_game_that_loses_its_sidecar_and_stops_cleanly(tmp_path):
    (project := tmp_path / "peerloom.toml").write_text(PROJECT)
    with LocalNetwork(project, tmp_path / "dev", 1, trainer=False) as network:
        [edge], [process] = network.edges, network.processes.values()
        with MicroNode(network.network_file, tmp_path / "game", consent=True) as node:
            steps(node.episode("steps"), [1, 2])
            assert node.flush(200)
            psutil.Process(node.status()["sidecar"]["pid"]).kill()
            steps(node.episode("steps"), [3])
            assert node.flush(200)
            assert node.forget(timeout=200)
        wait_for(lambda: not Home(tmp_path / "game").running())
    assert process.returncode == 0
    assert "stopping" in network.log_file(edge).read_text()
    assert not (edge.path / "api.json").exists()

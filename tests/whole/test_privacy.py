"""What an edge's operator, or anyone on the path, gets to see of a sample."""

import contextlib
import random
import socket
import socketserver
import threading

from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.node import MicroNode
from peerloom.node.studio import create_network
from tests.support.processes import PEERLOOM, export, started, wait_for
from tests.support.projects import write_project

PROJECT = """
name = "secrets"
[streams.confidences.fields]
noise = { dtype = "uint8", shape = [4096] }
"""


class Tap(socketserver.ThreadingTCPServer):
    """Relays connections to `target`, and keeps what passes."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.seen = None, []

    def finish_request(self, client, _):
        with socket.create_connection(self.target) as edge:
            threading.Thread(target=self._pump, args=(edge, client), daemon=True).start()
            self._pump(client, edge)

    def _pump(self, source, sink):
        self.seen.append(seen := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                seen += data
                sink.sendall(data)


def test_no_plaintext_on_the_wire_or_on_an_edge(tmp_path):
    noise = random.Random(1).randbytes(4096)  # No compression can hide it, so only encryption does.
    edge = Home(tmp_path / "edge")
    with Tap() as tap, create_network(write_project(tmp_path, PROJECT), tmp_path / "studio") as studio:
        accept_invite(edge.path, studio.invite("edge", "edge", [f"/ip4/127.0.0.1/tcp/{tap.server_address[1]}"]))
        command = [*PEERLOOM, "run", "--home", edge.path, "--listen", "127.0.0.1:0"]
        with started(command), contextlib.ExitStack() as stack:
            listening = wait_for(edge.read_status)["peer"]["listening"]
            tap.target = parse_address(listening[0])[1:3]
            threading.Thread(target=tap.serve_forever, daemon=True).start()
            stack.callback(tap.shutdown)
            with MicroNode(studio.home / "network.json", home=tmp_path / "game", consent=True) as node:
                with node.episode("confidences") as episode:
                    episode.record(noise=list(noise))
                assert node.flush(timeout=120)
            assert [bytes(row["noise"]) for row in export(studio.home, "confidences")] == [noise]

    stored = [path.read_bytes() for path in edge.path.rglob("*") if path.is_file() and path.name != "network.json"]
    assert sum(map(len, tap.seen)) > 2 * len(noise)
    for data in (*tap.seen, *stored):
        assert noise[100:116] not in data
        assert b"confidences" not in data

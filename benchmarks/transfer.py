"""Verified blobs between two processes on loopback, beside py-libp2p's Bitswap and its bare stream.

Each side serves random bytes from memory, and the clock starts once the two are connected. We fetch one blob after
another with `fetch_blob`, which checks each against its CID. Bitswap fetches the same sizes as files of its default
256 KiB blocks. The stream is one long stock stream with no requests and no checks, its best case.
Every figure is the best of three runs.

The ciphers differ. Two Peerloom nodes run Noise with AES-GCM, which this processor has in hardware, and py-libp2p
offers only ChaCha20-Poly1305. Part of the lead is the cipher's, and is lost with another libp2p implementation.
"""

import json
import random
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from subprocess import PIPE, Popen

import trio

from benchmarks.harness import Row, run_script
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.blobs import fetch_blob, serve_blobs
from peerloom.netflow.trust_store import read_network_file
from tests.support.environments import ROOT
from tests.support.networks import open_network

RUNS = 3
TOTAL_BYTES = 2**28
BITSWAP_BYTES = 2**25  # It is slower, and keeps every block.


async def serve(folder: Path, size: int) -> None:
    rng = random.Random(0)
    blobs = {cid_of(blob): blob for blob in (rng.randbytes(size) for _ in range(TOTAL_BYTES // size))}

    async def find(_, cid):
        return blobs.get(cid)

    async with open_network(folder, edges=1, trainer=False) as net:
        serve_blobs(net.edges[0], find)
        print(json.dumps([cid.hex() for cid in blobs]), flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


async def fetch(folder: Path, cids: list[bytes]) -> float:
    async with open_network(folder / "client", edges=0, trainer=False) as net:
        peer = await net.micro(trust=read_network_file(folder / "edge-1" / "network.json"))
        await peer.refresh_trust()
        rates = []
        for _ in range(RUNS):
            started, received = time.perf_counter(), 0
            for cid in cids:
                received += len(await fetch_blob(peer, cid, peer.edges()))
            rates.append(received / 1e6 / (time.perf_counter() - started))
    return max(rates)


def ours(size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, folder, str(size)]
        with Popen(command, stdin=PIPE, stdout=PIPE, cwd=ROOT) as server:
            return trio.run(fetch, Path(folder), [bytes.fromhex(cid) for cid in json.loads(server.stdout.readline())])


def stock(mode: str, size: int, total: int) -> float:
    return max(run_script(sys.executable, "libp2p_transfer.py", mode, size, total // size) for _ in range(RUNS))


def run() -> list[Row]:
    rows, library = [], f"py-libp2p {version('libp2p')}"
    for mebibytes in (1, 4):
        size, name = mebibytes * 2**20, f"transfer, {mebibytes} MiB blobs"
        rate = ours(size)
        rows.append(Row(name, "MB/s", rate, f"{library} Bitswap", stock("bitswap", size, BITSWAP_BYTES), 10, True))
        rows.append(
            Row(name, "MB/s", rate, f"{library} unverified stream", stock("stream", size, TOTAL_BYTES), 1, True)
        )
    return rows


if __name__ == "__main__":
    trio.run(serve, Path(sys.argv[1]), int(sys.argv[2]))

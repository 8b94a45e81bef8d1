"""Stock py-libp2p moving bytes between two processes: `stream` (unverified) or `bitswap`. Prints MB/s.

python libp2p_transfer.py MODE BLOB_BYTES COUNT
"""

import json
import os
import subprocess
import sys
import time

import trio
from libp2p import new_host
from libp2p.bitswap import BitswapClient
from libp2p.bitswap.dag import MerkleDag
from libp2p.peer.peerinfo import info_from_p2p_addr
from multiaddr import Multiaddr

PROTOCOL = "/bench/1"


async def with_host(mode, work):
    host = new_host()  # Noise and yamux, as they come.
    async with host.run([Multiaddr("/ip4/127.0.0.1/tcp/0")]), trio.open_nursery() as nursery:
        dag = None
        if mode == "bitswap":
            bitswap = BitswapClient(host)
            bitswap.set_nursery(nursery)
            await bitswap.start()
            dag = MerkleDag(bitswap)
        await work(host, dag)
        sys.stdout.flush()
        os._exit(0)


async def serve(host, dag, size, count):
    blobs = [os.urandom(size) for _ in range(count)]

    async def send_all(stream):
        for blob in blobs:
            await stream.write(blob)

    host.set_stream_handler(PROTOCOL, send_all)
    roots = [(await dag.add_bytes(blob)).hex() for blob in blobs] if dag else []
    print(json.dumps([str(host.get_addrs()[0]), roots]), flush=True)
    await trio.to_thread.run_sync(sys.stdin.read)  # Until the fetching process ends.


async def fetch(host, dag, size, count):
    command = [sys.executable, __file__, *sys.argv[1:], "serve"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    address, roots = json.loads(server.stdout.readline())
    remote = info_from_p2p_addr(Multiaddr(address))
    await host.connect(remote)
    started, received = time.perf_counter(), 0
    if dag:
        for root in roots:
            received += len((await dag.fetch_file(bytes.fromhex(root), remote.peer_id))[0])
    else:
        stream = await host.new_stream(remote.peer_id, [PROTOCOL])
        while received < size * count:
            received += len(await stream.read(2**22))
    assert received == size * count
    print(received / 1e6 / (time.perf_counter() - started))


if __name__ == "__main__":
    role = serve if sys.argv[4:] else fetch
    trio.run(with_host, sys.argv[1], lambda host, dag: role(host, dag, int(sys.argv[2]), int(sys.argv[3])))

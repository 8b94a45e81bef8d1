"""Prints the resident bytes of an idle Flower SuperNode that is connected to a SuperLink on loopback.

It gives the node's own process and its children, which Flower starts with it. Linux only.
"""

import json
import os
import tempfile
import time
from pathlib import Path

from flower_round import BIN, free_port, isolate, listens, started, wait_for


def resident_bytes(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    children = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, children))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        link, own = free_port(), free_port()
        with started(BIN / "flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", link):
            wait_for(lambda: listens(link))
            with started(
                BIN / "flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{link}", "--port", own
            ) as node:
                wait_for(lambda: listens(own))
                time.sleep(10)
                print(json.dumps(resident_bytes(node.pid)))

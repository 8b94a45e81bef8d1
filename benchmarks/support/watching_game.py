"""A game that prints the time and the hash whenever its model changes, once the new version has answered a call."""

import sys
import time

import numpy as np

from peerloom.node import MicroNode

if __name__ == "__main__":
    network_file, home, width = sys.argv[1:]
    with MicroNode(network_file, home=home) as node:
        model = node.model("bot")
        version = None
        while model.wait(120, newer_than=version):
            model(x=np.zeros(int(width), np.float32))
            version = model.version
            print(time.time(), version, flush=True)

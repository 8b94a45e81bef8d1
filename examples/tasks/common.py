"""What the examples share."""

import contextlib
import sys
import tempfile

from peerloom.node import MicroNode

QUIET_S = 25  # A little longer than the trainer leaves between releases while it still improves.


@contextlib.contextmanager
def open_node():
    if len(sys.argv) != 2:
        sys.exit(f"usage: python {sys.argv[0]} NETWORK.json")
    with tempfile.TemporaryDirectory() as home, MicroNode(sys.argv[1], home=home, consent=True) as node:
        yield node


def trained(node, name):
    """Upload what was recorded, and return the model once the trainer has stopped releasing it."""
    model = node.model(name)
    print("Waiting for the trainer...", flush=True)
    if not (node.flush(timeout=120) and model.wait(timeout=600)):
        sys.exit("No model came. Is `peerloom up` running?")
    while model.wait(timeout=QUIET_S, newer_than=model.version):
        pass
    return model

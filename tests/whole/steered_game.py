"""A game for another process to steer. For each line `START STOP TIMEOUT` it plays those serials and flushes."""

import json
import sys

from peerloom.node import MicroNode
from tests.support.projects import play

if __name__ == "__main__":
    with MicroNode(sys.argv[1], home=sys.argv[2], consent=True) as node:
        judge = node.model("judge")
        for line in sys.stdin:
            start, stop, timeout = map(int, line.split())
            play(node, range(start, stop))
            print(json.dumps({"flushed": node.flush(timeout), "version": judge.version}), flush=True)

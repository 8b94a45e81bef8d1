"""The micro daemon as a program of its own, for players who have no Python.

peerloom-micro --network network.json --home DIR   # takes the options of `peerloom run`
peerloom-micro sidecar DIR                         # how a frozen Python game's MicroNode starts it
"""

import sys

from peerloom.node.cli import main

if sys.argv[1:2] == ["sidecar"]:
    from peerloom.node.sidecar import process as sidecar

    sidecar.main(sys.argv[2])
sys.argv[1:1] = ["run", "--role", "micro"]
main()

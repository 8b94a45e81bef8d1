"""`peerloom-micro`: a device as a program of its own, for players who have no Python.

peerloom-micro sidecar HOME                        # as a frozen Python game starts it
peerloom-micro native-sidecar                      # as the C library starts it
peerloom-micro check-model                         # as either of those starts it, to check a model
peerloom-micro --network network.json --home DIR   # the HTTP daemon, with the options of `peerloom run`

Each imports only what it needs. The imports are also all that PyInstaller has to find the program's modules by.
"""

import os
import sys


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    match sys.argv[1:]:
        case ["sidecar", home]:
            from peerloom.node.sidecar import process

            process.main(home)
        case ["native-sidecar"]:
            from peerloom.node.daemon.native import sidecar

            sidecar.main()
        case ["check-model"]:
            from peerloom.node.models import child_check

            child_check.main()
        case _:
            import peerloom.node.cli.run  # noqa: F401  (The command's group loads it by name.)
            from peerloom.node import cli

            sys.argv[1:1] = ["run", "--role", "micro"]
            cli.main()


if __name__ == "__main__":
    main()

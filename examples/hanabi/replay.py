"""Replay people's games of Hanabi through a MicroNode, then score the model that the network sends back.

    peerloom up DATA/peerloom.toml --home dev
    python examples/hanabi/replay.py DATA dev/network.json

DATA holds `train.jsonl.gz` and `test.jsonl.gz`, with one move a line, made from the logs of Markus Eger and
Chris Martens (github.com/yawgmoth/HanabiData, CC BY 4.0). The lines also have keys that the project file does not
declare, `player_name` among them. Those are dropped on the device, with one warning each.
"""

import argparse
import gzip
import itertools
import json
import time
from pathlib import Path

from peerloom.node import MicroNode


def read_moves(path: Path) -> list[dict]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("network", type=Path)
    parser.add_argument("--home", default="saves/peerloom", help="where the device keeps its spool and models")
    parser.add_argument("--goal", type=float, default=0.40, help="the share of test moves to predict")
    parser.add_argument("--seconds", type=float, default=240, help="how long to wait for that")
    options = parser.parse_args()
    started = time.monotonic()

    with MicroNode(options.network, home=options.home, consent=True) as node:
        train = read_moves(options.data / "train.jsonl.gz")
        for _, moves in itertools.groupby(train, key=lambda move: move["game"]):
            with node.episode("moves") as episode:
                for move in moves:
                    episode.record(**move)
        if not node.flush(timeout=options.seconds):
            raise SystemExit("The edges did not acknowledge the moves. Is `peerloom up` running?")
        print(f"{time.monotonic() - started:5.1f} s  {len(train):,} moves acknowledged", flush=True)

        test = read_moves(options.data / "test.jsonl.gz")
        partner = node.model("partner")
        scored = None
        while partner.wait(timeout=started + options.seconds - time.monotonic(), newer_than=scored):
            with partner.hold():
                scored = partner.version
                right = sum(partner(**move)["action"] == move["action"] for move in test) / len(test)
            print(f"{time.monotonic() - started:5.1f} s  version {scored[:12]} predicts {right:.1%}", flush=True)
            if right >= options.goal:
                return
    raise SystemExit(f"No model reached {options.goal:.0%} within {options.seconds:.0f} s.")


if __name__ == "__main__":
    main()

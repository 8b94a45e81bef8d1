"""A platform game that reads its number of lives from the studio. Scripted players install it and play."""

import argparse
import random
import tempfile
import time

from peerloom.node import MicroNode

GAPS = 10


def play_run(node, chance_to_clear, rng):
    lives = node.value("lives", default=1)  # At the start of each run, so that a run has one value throughout.
    with node.episode("runs") as episode:
        gaps = jumps = 0
        while lives and gaps < GAPS:
            cleared = rng.random() < chance_to_clear
            episode.record(cleared_gap=cleared)
            gaps, lives, jumps = gaps + cleared, lives - (not cleared), jumps + 1
        episode.outcome(won=gaps == GAPS, seconds=2.0 * jumps)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("network")
parser.add_argument("--players", type=int, default=30)
arguments = parser.parse_args()

for player in range(arguments.players):
    rng = random.Random(player)
    with tempfile.TemporaryDirectory() as home, MicroNode(arguments.network, home=home, consent=True) as node:
        loading_ends = time.monotonic() + 30  # A fresh install has heard nothing yet. A person would be in the menus.
        while node.value("lives") is None and time.monotonic() < loading_ends:
            time.sleep(0.05)
        skill = rng.uniform(0.75, 0.85)
        for _ in range(20):
            play_run(node, skill, rng)
        node.flush(timeout=120)
        print(f"Player {player + 1} had lives = {node.value('lives', default=1)}.", flush=True)

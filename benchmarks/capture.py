"""Time added to a game step by recording it, beside Minari's DataCollector and MCAP's Python writer.

All wrap the same environment, play the same random actions with no pause, and are timed by the same code: the
wrapped step less the game's own. Ours is the Gymnasium wrapper on a MicroNode with default settings, whose sidecar
seals and uploads to a real edge meanwhile; a run that drops a sample fails. Minari gets the better of its HDF5 and
Arrow formats for each figure. "Worst" is the slowest step of a run, with the reset after it, as the
median of five runs. An episode's end is the median of the steps that end one, their own sample included.

MCAP gets the step's raw bytes as one message, and the best of no compression, LZ4 and zstd for each figure. It checks
no value, and a crash of the game loses the chunk that it holds in memory. We check each value against the schema, and
hand each sample to the system before the step returns. Our compression and encryption run in the sidecar.
"""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, run_script
from benchmarks.peers.minari_capture import RUNS, make, measure
from peerloom.node import MicroNode
from peerloom.node.gym import record, stream_of
from peerloom.node.imports.scaffold.draft import Draft, project_text
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.environments import peer_python
from tests.support.minari_peer import MINARI, minari_python

GAMES = {
    "CartPole": ("CartPole-v1", 2000),
    "MiniGrid": ("minigrid:MiniGrid-DoorKey-8x8-v0", 2000),
    "Atari": ("ale_py:ALE/MsPacman-v5", 1000),
}
END_US_MAX = 50
MCAP = "MCAP 1.7"
MCAP_PACKAGES = ["mcap==1.7.*", "gymnasium==1.4.0", "ale-py==0.12.1", "minigrid"]


def ours(name: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "peerloom.toml").write_text(project_text("capture", Draft(stream_of(make(name)), [], []), "bot"))
        with (
            LocalNetwork(folder / "peerloom.toml", folder / "dev", edges=1, trainer=False) as network,
            MicroNode(network.network_file, folder / "game", consent=True) as node,
        ):
            assert node.flush(120)  # The sidecar has started, as Minari's imports have finished.
            figures = measure(name, steps, lambda env: record(env, node))
            assert node.flush(120)
            assert node.status()["counters"]["samples_sealed"] == RUNS * steps, node.status()
    return figures


def run() -> list[Row]:
    rows = []
    for game, (name, steps) in GAMES.items():
        peer, our = run_script(minari_python(), "minari_capture.py", name, steps), ours(name, steps)
        mcap = run_script(peer_python(MCAP_PACKAGES), "mcap_capture.py", name, steps)
        rows += [
            Row(f"capture: mean step, {game}", "µs", our["mean"], MCAP, mcap["mean"], 2),
            Row(f"capture: median step, {game}", "µs", our["median"], MINARI, peer["median"], 4),
            Row(f"capture: worst step, {game}", "µs", our["worst"], MINARI, peer["worst"], 20),
            Row(f"capture: episode's end, {game}", "µs", our["end"], "limit", END_US_MAX, 1),
        ]
    return rows

"""How long a new model takes to reach players.

On loopback: three edges and four games, all real processes. The clock starts when a training loop calls
`publish(module)` for an MLP of 1M parameters, and stops when the last game has had an answer from the new version.
That covers export, the check against torch, the diff, signing, the log, transfer, verification and the swap.
Each figure is the median of five releases, 20 AdamW steps apart. One row gives no samples, so the diff is lossless
like Flower's transfer. The other gives held-out samples, and spends time on making the diff small. Its
first release has no earlier search to start from.

Flower's push server (`start_server`) sends the same number of float32 weights straight to four clients, which reply
with nothing. It exports, signs and checks nothing, and has no TLS. Flower has deprecated it for the SuperLink, but a
round there is mostly two polling sleeps, so this is Flower at its fastest.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, run_script
from benchmarks.support.flower_peer import FLOWER, flower_python
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer import publish
from tests.support.environments import ROOT
from tests.support.processes import started
from tests.support.releasing import PROJECT

WIDTHS = (256, 864, 864, 32)  # 997,088 parameters.
RELEASES = 5


def on_loopback(folder: Path) -> tuple[float, float]:
    """Median seconds with lossless diffs, and with small ones."""
    import torch

    torch.manual_seed(0)
    first, second, third = (torch.nn.Linear(*WIDTHS[place : place + 2]) for place in range(3))
    module = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), third, torch.nn.Softmax(-1))
    teacher, optimizer = torch.randn(WIDTHS[0], WIDTHS[-1]), torch.optim.AdamW(module.parameters(), 1e-3)
    held_out = {"x": torch.randn(2000, WIDTHS[0])}
    (folder / "peerloom.toml").write_text(PROJECT + "[models.bot]\n")
    with LocalNetwork(folder / "peerloom.toml", folder, 3, trainer=False) as network, contextlib.ExitStack() as stack:
        game = [sys.executable, "-m", "benchmarks.support.watching_game", network.network_file]
        games = [
            stack.enter_context(started([*game, folder / f"game-{n}", WIDTHS[0]], stdout=subprocess.PIPE, cwd=ROOT))
            for n in range(4)
        ]

        def release(samples):
            for _ in range(20):
                x = torch.randn(256, WIDTHS[0])
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(module[:-1](x), (x @ teacher).argmax(1)).backward()
                optimizer.step()
            time.sleep(2)  # The edges finish with the release before.
            began, example = time.time(), {"x": held_out["x"][:2]}
            decision = publish(
                module, "bot", home=network.studio.path, example=example, outputs=["probabilities"], samples=samples
            )
            times, versions = zip(*(game.stdout.readline().split() for game in games), strict=True)
            assert set(versions) == {decision.version}
            print(f"{decision.payload_bytes:,} bytes in {max(map(float, times)) - began:.3f} s")
            return max(map(float, times)) - began

        release(None)  # The first traces the module, and waits for the games to start.
        return tuple(statistics.median(release(samples) for _ in range(RELEASES)) for samples in (None, held_out))


def run() -> list[Row]:
    peer_s = statistics.median(run_script(flower_python(), "flower_round.py", 997_088, RELEASES))
    with tempfile.TemporaryDirectory() as folder:
        lossless_s, small_s = on_loopback(Path(folder))
    name, peer = "release: publish to active on 4 clients", f"{FLOWER} push server"
    return [Row(name, "s", lossless_s, peer, peer_s, 1), Row(f"{name}, small diff", "s", small_s, peer, peer_s, 1)]

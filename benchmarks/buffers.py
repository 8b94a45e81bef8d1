"""The trainer's buffers, on one thread.

Batches: eight buffers start full. Then, over and over, batches of 256 are drawn, the same number from each buffer,
and 2,048 new samples are added. TorchRL does the same with an ensemble of ConsumingSamplers over plain tensors, its
fastest storage, and keeps nothing on disk. Ours also commits a synced snapshot every 2 s, fifteen times as often as
the trainer does. Vectors are 64 random floats, 25,000 to a buffer. Pixels are 2×64×64 views of the dungeon, 2,500 to
a buffer, where ours fit its 256 MB of memory, and 25,000, where they are compressed and spill to disk.

From the vault: Hanabi's MLP, at the default width and at the offline baseline's, takes 1,000 steps on sealed shards of
fresh samples. The time includes opening and indexing the shards, the buffers, held-out scoring and a checkpoint, and
leaves out the one-off export. Against it is a bare PyTorch loop over the same network and tensors in memory. They
take turns, to share any noise. Both use the trainer's dropout, which is quicker than PyTorch's.

Restart: `peerloom run` is killed with full buffers of 25,000 for Hanabi's 20 classes. The time is from starting the
process again until its status shows a step beyond the checkpoint.
"""

import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, run_script, shared_data
from peerloom.netflow.base.disk import Disk
from peerloom.simnet.demo.dungeon import Dungeon
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.training.dropout import quicken_dropout
from tests.support.environments import peer_python
from tests.support.live_training import network_of, wait_for_training
from tests.support.training import OfflineStudio, hanabi_games, merged

KEYS, BATCH, CHUNK, SECONDS, SNAPSHOT_S = 8, 256, 2048, 6, 2
STEPS = 1000
NO_EXPORT = "\n[models.partner.training]\nfirst_release_steps = 1_000_000\n"


def pixels(count: int) -> np.ndarray:
    """Two frames of a textured dungeon."""
    textures = (
        np.random.default_rng(0).integers(0, 4, (5, 6, 6), np.uint8) * 16
        + np.arange(5, dtype=np.uint8)[:, None, None] * 40
    )
    frames = np.empty((count, 2, 64, 64), np.uint8)
    for number in range(count):
        game = Dungeon(number)
        for frame in frames[number]:
            frame[:] = textures[game.tiles()].transpose(0, 2, 1, 3).reshape(66, 66)[:64, :64]
            game.step(number % 4)
    return frames


def our_rate(folder: Path, values: np.ndarray, keys: np.ndarray, capacity: int) -> float:
    rows = np.frombuffer(values.tobytes(), np.dtype([("value", values.dtype, values.shape[1:])]))
    buffers = BalancedBuffers(folder / "rows", rows.dtype, KEYS, capacity)

    def commit() -> None:
        Disk().write(folder / "snapshot", [array.tobytes() for array in buffers.snapshot().values()])
        buffers.rotate()

    for _ in range(capacity * KEYS // CHUNK):
        buffers.add(rows, keys, 0)
    commit()
    drawn, started = 0, time.perf_counter()
    for turn in range(1, SECONDS // SNAPSHOT_S + 1):
        while time.perf_counter() - started < turn * SNAPSHOT_S:
            for _ in range(CHUNK // BATCH):
                drawn += len(torch.from_numpy(buffers.draw(BATCH)[0]["value"]))
            buffers.add(rows, keys, drawn)
        commit()
    buffers.close()
    return drawn / (time.perf_counter() - started)


def batch_rows() -> list[Row]:
    python, rng = peer_python(["torch==2.13.0"], ["torchrl==0.15.*"]), np.random.default_rng(0)
    keys, frames, rows = rng.permutation(CHUNK) % KEYS, pixels(CHUNK), []
    for name, values, capacity, target in [
        ("vectors", rng.normal(size=(CHUNK, 64)).astype(np.float32), 25_000, 10),
        ("pixels, in memory", frames, 2_500, 3),
        ("pixels, spilled to disk", frames, 25_000, 3),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(f"{folder}/data.npz", rows=values, keys=keys)
            theirs = run_script(python, "torchrl_buffers.py", f"{folder}/data.npz", capacity, BATCH, SECONDS)
            ours = our_rate(Path(folder), values, keys, capacity)
        peer = f"TorchRL {theirs['version']}"
        rows.append(Row(f"buffers: {name}", "samples/s", ours, peer, theirs["rate"], target, higher_is_better=True))
    return rows


def fill_vault(room: OfflineStudio, copies: int, *, even: bool = False) -> dict[str, np.ndarray]:
    """Hanabi's games again and again, told apart by their rewards. With `even`, the moves are random."""
    games, rng = hanabi_games(shared_data("hanabi") / "train.jsonl.gz"), np.random.default_rng(0)
    for _ in range(copies):
        batch = room.batch(games)
        batch.columns["reward"][:] = rng.random(batch.rows)
        if even:
            batch.columns["action"][:] = rng.integers(20, size=batch.rows)
        room.seal(batch.split(2048))
    return merged(games)


def vault_row(project: str, width: int) -> Row:
    project += f"width = {width}\n"
    with (
        tempfile.TemporaryDirectory() as folder,
        OfflineStudio(Path(folder), project + "[models.partner.buffers]\nwait_s = 0") as room,
    ):
        columns, learner = fill_vault(room, 8), room.learner()
        plain = learner.task.build()
        quicken_dropout(plain)
        tensors = {name: torch.tensor(columns[name], dtype=torch.uint8) for name in (*learner.spec.inputs, "action")}
        plain.preprocessor.observe(tensors)
        optimizer = torch.optim.AdamW(plain.parameters(), learner.spec.training.learning_rate, fused=True)
        ours_s, theirs_s, their_steps = -time.perf_counter(), 0.0, 0
        room.catalog.refresh()
        while learner.state.steps < STEPS:
            learner.step()
            ours_s, theirs_s = ours_s + time.perf_counter(), theirs_s - time.perf_counter()
            for _ in range(learner.state.steps - their_steps):
                chosen = torch.randint(len(tensors["action"]), (BATCH,))
                batch = {name: tensor[chosen] for name, tensor in tensors.items()}
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(
                    plain.network(plain.preprocessor(batch)), batch["action"].long()
                ).backward()
                optimizer.step()
                their_steps += 1
            ours_s, theirs_s = ours_s - time.perf_counter(), theirs_s + time.perf_counter()
        assert not learner.status()["passes"], "every step must be on fresh samples"
        learner.close()
        ours_s += time.perf_counter()
    name, peer = f"buffers: training from the vault, width {width}", "the same model on tensors in memory"
    return Row(name, "steps/s", their_steps / ours_s, peer, their_steps / theirs_s, 0.9, higher_is_better=True)


def restart_row(project: str) -> Row:
    with (
        tempfile.TemporaryDirectory() as folder,
        OfflineStudio(Path(folder), project + "checkpoint_every_s = 1") as room,
    ):
        fill_vault(room, 24, even=True)
        with network_of(room) as network:
            home = network.studio
            wait_for_training(
                home, "partner", lambda status: status["steps"] > 400 and status["buffers"]["phase"] == "full"
            )
            killed = network.processes["studio"]
            killed.kill()
            killed.communicate()
            started = time.perf_counter()
            network.start(home)
            status = wait_for_training(home, "partner", lambda status: "resumed" in status["start"])
            seconds = time.perf_counter() - started
            assert status["steps"] > int(re.findall(r"\d+", status["start"])[0])
            assert status["buffers"]["held"] >= 0.9 * 20 * 25_000
    return Row("buffers: training again after kill -9", "s", seconds, "limit", 5.0, 1.0)


def run() -> list[Row]:
    torch.set_num_threads(1)
    project = (shared_data("hanabi") / "peerloom.toml").read_text() + NO_EXPORT
    return [*batch_rows(), vault_row(project, 256), vault_row(project, 512), restart_row(project)]

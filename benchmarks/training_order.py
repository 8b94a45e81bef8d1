"""Batches from the buffers against batches in arrival order, on the dungeon's stream, over five seeds.

Both train the demo's model, from the same first weights, on 400 batches of 255 samples. The buffers have their default
size, take in the first 125,000 samples, and then 255 more for each batch. The running average of the weights plays
1,000 unseen maps. `python -m benchmarks.training_order` also draws docs/buffers.png.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row
from peerloom.simnet.demo.dungeon import MODEL, PROJECT_FILE, win_rate
from peerloom.trainer.candidate import t_95
from peerloom.trainer.data.balance import TrainingBatch, balanced_batch
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.data.examples import KEY
from peerloom.trainer.training.state import TrainState
from tests.support.environments import ROOT
from tests.support.training import OfflineStudio, dungeon_games

SEEDS, BATCH, HEAD_START = 5, 255, 125_000
EVALUATIONS = (50, 100, 200, 400)


def wins_of(state: TrainState) -> float:
    with torch.no_grad():
        return 100 * win_rate(
            lambda **seen: state.average.answer({name: torch.from_numpy(each) for name, each in seen.items()}),
            1000,
            batched=True,
        )


def curves(seed: int) -> list[list[float]]:
    """Win rates at each evaluation: with buffers, and in arrival order."""
    with tempfile.TemporaryDirectory() as folder, OfflineStudio(Path(folder), PROJECT_FILE.read_text(), seed) as room:
        examples, batch = (
            (task := room.task(MODEL)).examples,
            room.batch(dungeon_games(13_500, seed=seed)),
        )
        stream = examples.fill(np.empty(batch.rows, examples.dtype), 0, batch.segments, batch.columns)
        buffers = BalancedBuffers(room.folder / "rows", examples.dtype, examples.key_shape[0], seed=seed)
        buffers.add(stream[:HEAD_START], stream[KEY][:HEAD_START], 0)

        def from_buffers(step: int) -> TrainingBatch:
            new = stream[HEAD_START + step * BATCH :][:BATCH]
            buffers.add(new, new[KEY], 0)
            rows = buffers.draw(BATCH)[0]
            if len(rows) < BATCH:  # The rarest move has run out, and the others make up for it.
                rows = np.concatenate([rows, buffers.draw(BATCH - len(rows))[0]])
            return balanced_batch(examples, rows, buffers.arrived, buffers.kept)

        found: list[list[float]] = []
        for batch_at in (from_buffers, lambda step: TrainingBatch(stream[step * BATCH :][:BATCH])):
            state = TrainState(task, seed)
            found.append([])
            for step in range(EVALUATIONS[-1]):
                state.train(batch_at(step))
                if state.steps in EVALUATIONS:
                    state.sync_statistics()
                    found[-1].append(wins_of(state))
    return found


def measure() -> np.ndarray:
    torch.set_num_threads(1)
    wins = np.array([curves(seed) for seed in range(SEEDS)])
    gains = wins[:, 0] - wins[:, 1]
    for look, mean, gain, half in zip(EVALUATIONS, wins.mean(0).T, gains.mean(0), half_width(gains), strict=True):
        print(
            f"{look * BATCH:,} samples: buffers {mean[0]:.1f}%, arrival order {mean[1]:.1f}%, {gain:+.1f} ± {half:.1f}"
        )
    return wins


def half_width(values: np.ndarray) -> np.ndarray:
    return t_95(SEEDS) * values.std(0, ddof=1) / np.sqrt(SEEDS)


def draw(wins: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure, samples = Figure((8, 3.2), layout="constrained"), np.array(EVALUATIONS) * BATCH / 1000
    left, right = figure.subplots(1, 2)
    for side, label in enumerate(("buffers", "arrival order")):
        left.errorbar(
            samples, wins[:, side].mean(0), half_width(wins[:, side]), marker="os"[side], capsize=3, label=label
        )
    gains = wins[:, 0] - wins[:, 1]
    right.errorbar(samples, gains.mean(0), half_width(gains), marker="o", capsize=3, color="black")
    right.axhline(0, color="grey", linewidth=0.8)
    left.set(xlabel="thousands of samples trained on", ylabel="unseen maps won, %")
    right.set(xlabel="thousands of samples trained on", ylabel="buffers less arrival order, points")
    left.legend(title="five seeds, 95% intervals")
    figure.savefig(ROOT / "docs" / "buffers.png", dpi=110)


def run() -> list[Row]:
    ours, theirs = measure()[:, :, -1].mean(0)
    name = "training: buffers on the dungeon, five seeds"
    return [Row(name, "% won", float(ours), "arrival order", float(theirs), 1.0, higher_is_better=True)]


if __name__ == "__main__":
    draw(measure())

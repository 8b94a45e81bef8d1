"""Training curves, for TensorBoard and for `status`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peerloom.trainer.tasks.schedules import Progress

POINTS_MAX = 128  # In `status`. Past this, every other point goes.


class Curves:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def add(self, progress: Progress, steps: int, loss: float, scores: Mapping[str, float], kind: str) -> None:
        progress.curve.append((steps, round(loss, 5), round(next(iter(scores.values())), 5)))
        if len(progress.curve) > POINTS_MAX:
            del progress.curve[1:-1:2]
        if self._writer is None:
            from tensorboardX import SummaryWriter  # A slow import, which a restart need not wait for.

            # Points past a checkpoint that was resumed are dropped from the plot.
            self._writer = SummaryWriter(str(self._folder), purge_step=steps, flush_secs=5)
        self._writer.add_scalar("train/loss", loss, steps)
        for name, value in scores.items():
            self._writer.add_scalar(f"{kind}/{name}", value, steps)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

"""Training for a fixed number of steps, with no buffers and no checkpoints."""

from collections.abc import Iterator
from typing import Any

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.shuffle_buffer import ShuffleBuffer
from peerloom.trainer.training.state import TrainState


def fit(
    state: TrainState[Any], shuffle_buffer: ShuffleBuffer, steps: int, batch_size: int, evaluations: int
) -> Iterator[int]:
    """Yields the steps so far, `evaluations` times at even intervals, when `state.average` is ready to be evaluated."""
    for step in range(1, steps + 1):
        while (rows := shuffle_buffer.draw(batch_size)) is None:
            if not len(shuffle_buffer.rows) and not shuffle_buffer.loading:
                raise UsageError("there is no sample to train on")
        state.train(TrainingBatch(rows), samples=len(shuffle_buffer.rows))
        if step * evaluations // steps > (step - 1) * evaluations // steps:
            state.sync_statistics()
            state.average.calibrate(shuffle_buffer.rows)
            yield step

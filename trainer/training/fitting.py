"""Training for a fixed number of steps, with no buffers and no checkpoints."""

from collections.abc import Iterator

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.data.shuffle_buffer import ShuffleBuffer
from peerloom.trainer.tasks.balance import TrainingBatch
from peerloom.trainer.training.state import TrainState


def fit(student: TrainState, replay: ShuffleBuffer, steps: int, batch_size: int, looks: int) -> Iterator[int]:
    """Yields the steps so far, `looks` times at even intervals, when `student.average` is ready to be judged."""
    for step in range(1, steps + 1):
        while (rows := replay.draw(batch_size)) is None:
            if not len(replay.rows) and not replay.loading:
                raise UsageError("there is no sample to train on")
        student.train(TrainingBatch(rows))
        if step * looks // steps > (step - 1) * looks // steps:
            student.finish_average(replay.rows)
            yield step

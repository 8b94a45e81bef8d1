"""Training for a fixed number of steps, with no buffers and no checkpoints."""

from collections.abc import Iterator

from peerloom.netflow.errors import UsageError
from peerloom.trainer.learning.replay import Replay
from peerloom.trainer.learning.student import Student
from peerloom.trainer.tasks.balance import Lesson


def fit(student: Student, replay: Replay, steps: int, batch_size: int, looks: int) -> Iterator[int]:
    """Yields the steps so far, `looks` times at even intervals, when `student.average` is ready to be judged."""
    for step in range(1, steps + 1):
        while (rows := replay.draw(batch_size)) is None:
            if not len(replay.rows) and not replay.loading:
                raise UsageError("there is no sample to train on")
        student.train(Lesson(rows))
        if step * looks // steps > (step - 1) * looks // steps:
            student.finish_average(replay.rows)
            yield step

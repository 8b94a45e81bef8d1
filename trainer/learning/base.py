"""What every kind of learner has in common."""

import abc
from typing import Any

from peerloom.trainer.buffers import Buffers
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.learning.curves import Curves
from peerloom.trainer.learning.progress import Progress

STEP_S = 0.3


class BaseLearner(abc.ABC):
    idle: bool  # After a step: there is nothing to do until time passes or data comes.
    _progress: Progress
    _curves: Curves

    @abc.abstractmethod
    def step(self) -> Candidate | None:
        """Work for about `STEP_S`."""

    @abc.abstractmethod
    def status(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def checkpoint(self) -> None: ...

    @abc.abstractmethod
    def _buffers(self) -> Buffers: ...

    def settle(self) -> None:
        """The last candidate has been released or refused. Until this is called, a restart offers it again."""
        self._progress.unsettled = False

    def close(self, *, checkpoint: bool = True) -> None:
        try:
            if checkpoint:
                self.checkpoint()
        finally:
            self._curves.close()
            self._buffers().close()

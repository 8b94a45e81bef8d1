"""What every kind of learner has in common."""

import abc
import logging
import math
from collections.abc import Callable, Collection
from typing import Any

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Version
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.data.examples import Array
from peerloom.trainer.training.curves import Curves
from peerloom.trainer.training.progress import Progress

log = logging.getLogger(__name__)

STEP_S = 0.3
EXPORT_RETRY_S = 30.0

Exported = tuple[Version, dict[str, Array]]  # With samples of its inputs.


class BaseLearner(abc.ABC):
    name: str
    idle: bool  # After a step: there is nothing to do until time passes or data comes.
    _progress: Progress
    export_error: str | None = None  # Why the last export failed, if it did.
    _curves: Curves
    _export_failed_at = -math.inf

    @abc.abstractmethod
    def step(self) -> Candidate | None:
        """Work for about `STEP_S`."""

    @abc.abstractmethod
    def status(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def checkpoint(self) -> None: ...

    @abc.abstractmethod
    def held_shards(self, cids: Collection[bytes]) -> dict[str, set[bytes]]:
        """For each thing that holds samples, in memory or on disk, those of these shards that it has rows of."""

    @abc.abstractmethod
    def _buffers(self) -> BalancedBuffers: ...

    def settle(self) -> None:
        """The last candidate has been released or refused. Until this is called, a restart offers it again."""
        self._progress.unsettled = False

    def _try_export(self, export: Callable[[], Exported], now: float) -> Exported | None:
        """None if it fails, or failed a moment ago. Training and its buffers do not depend on it."""
        if now - self._export_failed_at < EXPORT_RETRY_S:
            return None
        try:
            exported = export()
        except Exception as error:  # The studio's own module may raise anything.
            if (text := f"{type(error).__name__}: {error}") != self.export_error:
                is_unforeseen = not isinstance(error, PeerloomError)
                log.error("model %r cannot be exported, and trains on: %s", self.name, error, exc_info=is_unforeseen)
            self.export_error, self._export_failed_at = text, now
            return None
        self.export_error = None
        return exported

    def close(self, *, checkpoint: bool = True) -> None:
        try:
            if checkpoint:
                self.checkpoint()
        finally:
            self._curves.close()
            self._buffers().close()

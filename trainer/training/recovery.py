"""Takes a policy that learns by playing back to its stable version after a collapse.

Left alone, its learner would go on from the collapsed weights, and release them again. This blocks.
"""

import logging

from peerloom.netflow.base.errors import PeerloomError
from peerloom.trainer.registry import Decision, Registry
from peerloom.trainer.tasks.base import Released
from peerloom.trainer.training.learner import Learner

log = logging.getLogger(__name__)

REFUSALS_MAX = 5  # Candidates in a row that play worse than the stable version. Fewer may be a dip. A guess.


class Recovery:
    """One for each such learner."""

    def __init__(self, learner: Learner, released: Released) -> None:
        self._learner, self._released = learner, released
        self._refusals = 0
        self.rollbacks: int | None = None  # How many the learner has followed.

    def note(self, decision: Decision) -> None:
        self._refusals = self._refusals + 1 if decision.refused and not decision.failed_game else 0

    def follow(self, registry: Registry, *, stable_is_erased: bool) -> bool:
        """Returns whether the learner went back. It never goes back to a version that learned from erased samples."""
        name = self._learner.name
        rollbacks, is_fresh = registry.rollbacks(name)
        is_rolled_back = is_fresh if self.rollbacks is None else rollbacks != self.rollbacks
        self.rollbacks = rollbacks
        if stable_is_erased or not (is_rolled_back or self._refusals >= REFUSALS_MAX):
            return False
        self._refusals = 0
        try:
            if (stable := self._released(name)) is None:
                return False
            self._learner.return_to(stable)
        except PeerloomError as error:
            log.warning("model %r trains on from where it is: %s", name, error)
            return False
        log.info("model %r trains on from its stable version, %s", name, stable.hash[:12])
        return True

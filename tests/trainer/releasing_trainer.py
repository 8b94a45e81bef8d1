"""The trainer's own loop and a real registry, with no edges, under a clock that a test moves."""

import contextlib

from peerloom.netflow.base.seams import Seams
from peerloom.node.studio import create_network
from peerloom.trainer.registry.admission import admit
from peerloom.trainer.registry.signer import ReleaseSigner
from peerloom.trainer.training.scheduler import TrainingScheduler
from tests.support.training import OfflineStudio

DAY_S = 86400


class MovableClock(Seams):
    days = 0.0

    def now(self):
        return super().now() + self.days * DAY_S


class ReleasingTrainer:
    def __init__(self, room, name):
        self.room, self.name, self.clock = room, name, room.studio.seams
        self.signer, self.scheduler = ReleaseSigner(room.studio), TrainingScheduler(room.studio)

    @property
    def learner(self):
        return self.scheduler.learners[self.name]

    def turn(self):
        self.room.catalog.refresh()
        self.scheduler.turn()
        return self.scheduler.reports[self.name]

    def restart(self):
        self.scheduler.close()
        self.scheduler = TrainingScheduler(self.room.studio)

    def release(self):
        """Train to the end, and release the last candidate. Returns its entry of the log."""
        while (report := self.turn())["state"] != "idle":
            assert report["state"] != "failed", report
        self.candidate = self.scheduler.candidates.pop(self.name)
        decision = admit(self.signer, self.room.studio, self.name, self.candidate, self.learner.judge, None)
        self.learner.settle()
        assert decision.released, decision.reason
        return self.signer.known(self.name)


@contextlib.contextmanager
def releasing_trainer(folder, project, name="bot"):
    (folder / "peerloom.toml").write_text(project)
    with OfflineStudio(folder, create_network(folder / "peerloom.toml", folder / "studio", MovableClock())) as room:
        trainer = ReleasingTrainer(room, name)
        try:
            yield trainer
        finally:
            trainer.scheduler.close()
            trainer.signer.history.close()

"""Finds experiments in the model log. It has no table of them: each is in the plans of the time that it ran."""

from collections.abc import Iterator
from typing import NamedTuple

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.values import UNIT_KEY
from peerloom.node.releases.experiment import ARMS_MAX, VALUES_RELEASE, Experiment
from peerloom.trainer.registry.model_log import LogEntry, ModelLog

ARM_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:ARMS_MAX]


class ExperimentRecord(NamedTuple):
    name: str  # Of the model or the value.
    release: str  # The model's name, or `VALUES_RELEASE`.
    experiment: Experiment
    ending: LogEntry | None = None  # The first entry without it.

    @property
    def is_of_model(self) -> bool:
        return self.release != VALUES_RELEASE

    @property
    def unit_key(self) -> str:
        return self.name if self.is_of_model else UNIT_KEY.format(self.name)

    def label(self, arm: int) -> str:
        """Such as `B (4)`, or `B (3fa9c2d1e0b7)` for a version."""
        choice = self.experiment.arms[arm].choice
        short = choice[:12] if self.is_of_model else choice if len(choice) <= 30 else choice[:27] + "..."
        return f"{ARM_LETTERS[arm]} ({short})"


def running_in(entry: LogEntry) -> list[ExperimentRecord]:
    plan = entry.state.plan
    named = [(entry.model, plan.experiment), *((value.name, value.experiment) for value in plan.values)]
    return [ExperimentRecord(name, entry.model, experiment) for name, experiment in named if experiment]


def experiments_of(history: ModelLog, release: str) -> Iterator[ExperimentRecord]:
    """Those that ended last come first, after the running ones."""
    seen: set[bytes] = set()
    later = None
    for entry in history.entries(release):
        for record in running_in(entry):
            if record.experiment.id not in seen:
                seen.add(record.experiment.id)
                yield record._replace(ending=later)
        later = entry


def all_experiments(history: ModelLog, *, stopped: bool = True) -> list[ExperimentRecord]:
    """The newest comes first. Without `stopped`, only the log's last entries are read."""
    records: list[ExperimentRecord] = []
    for release in history.models():
        records += experiments_of(history, release) if stopped else running_in(next(history.entries(release)))
    return sorted(records, key=lambda record: -record.experiment.started)


def find_experiment(history: ModelLog, name: str) -> ExperimentRecord:
    """The newest on this model or value, or the one whose id starts with these eight or more digits."""
    for release in (name, VALUES_RELEASE):
        if found := next((record for record in experiments_of(history, release) if record.name == name), None):
            return found
    known = all_experiments(history)
    if found := next((each for each in known if len(name) >= 8 and each.experiment.id.hex().startswith(name)), None):
        return found
    hint = suggest(name, dict.fromkeys(record.name for record in known)) if known else "none has been started"
    raise UsageError(f"there is no experiment on {name[:80]!r}; {hint}")

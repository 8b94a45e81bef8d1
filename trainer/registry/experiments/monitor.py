"""Reports on experiments, and stops one that breaches a guardrail. Everything here blocks, in any thread."""

import contextlib
import json
import logging
import threading
from typing import Any

from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.experiment import GAME_DEFAULT, VALUES_RELEASE
from peerloom.node.studio import Studio
from peerloom.trainer.registry.experiments import orders
from peerloom.trainer.registry.experiments.records import (
    ARM_LETTERS,
    ExperimentRecord,
    all_experiments,
    find_experiment,
)
from peerloom.trainer.registry.experiments.report import describe_experiment
from peerloom.trainer.registry.experiments.watch import ExperimentWatch
from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.signer import ReleaseSigner

log = logging.getLogger(__name__)


class ExperimentMonitor:
    def __init__(self, studio: Studio, signer: ReleaseSigner) -> None:
        self._studio = studio
        self._signer = signer
        self._watches: dict[ExperimentRecord, ExperimentWatch] = {}  # Of the running ones.
        self._lock = threading.Lock()

    def report(self, name: str) -> dict[str, Any]:
        """What `peerloom experiment status NAME --json` prints, from the play that the catalog has."""
        return self._describe(find_experiment(self._signer.history, name))

    def reports(self, *, stopped: bool = False) -> list[dict[str, Any]]:
        """One for each running experiment, and with `stopped` for every other. The newest comes first."""
        return [self._describe(each) for each in all_experiments(self._signer.history, stopped=stopped)]

    def values(self) -> dict[str, Any]:
        """The values that are set, which devices get if they are in no experiment's arm."""
        last = self._signer.history.last(VALUES_RELEASE)
        values = last.state.plan.values if last else ()
        return {each.name: json.loads(each.json) for each in values if each.json != GAME_DEFAULT}

    def stop(self, name: str, keep: str | None) -> LogEntry:
        """`keep` is an arm's letter, or "winner". The log keeps the result, which outlasts the play that it is from."""
        record = find_experiment(self._signer.history, name)
        report, letters = self._describe(record), list(ARM_LETTERS[: len(record.experiment.arms)])
        if keep == "winner" and (keep := report["winner"]) is None:
            raise UsageError(f"there is no winner to keep, so the experiment was not stopped. {report['summary']}")
        if keep is not None and keep.upper() not in letters:
            raise UsageError(f"there is no arm {keep[:80]!r}; keep `winner` or one of {', '.join(letters)}")
        arm = None if keep is None else letters.index(keep.upper())
        result = "no winner" if report["conclusion"] == "undecided" else report["summary"]
        kept = "no arm" if arm is None else record.label(arm)
        reason = f"by hand, keeping {kept}. The result then, on {report['players']:,} players: {result}"
        return orders.stop(self._signer, record, arm, reason)

    def guard(self, running: list[ExperimentRecord]) -> None:
        """Take in new outcomes and erasures, and stop those of the `running` experiments that breach a guardrail."""
        with self._lock:
            self._watches = {record: watch for record, watch in self._watches.items() if record in running}
        for record in running:
            if (report := self._describe(record))["conclusion"] == "guardrail":
                with contextlib.suppress(UsageError):  # Someone has stepped in.
                    orders.stop(self._signer, record, None, f"by the trainer, since {report['summary']}")
                    log.warning("the experiment on %r is stopped: %s", record.name, report["summary"])

    def _describe(self, record: ExperimentRecord) -> dict[str, Any]:
        with self._lock:
            watch = ExperimentWatch(record)
            if not record.ending:
                watch = self._watches.setdefault(record, watch)
            results = watch.results(self._studio.catalog)
            return describe_experiment(record, results, watch.deviation, self._studio.seams.now())

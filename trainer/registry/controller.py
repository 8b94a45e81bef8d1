"""Moves each rollout on, or back, as its outcomes and its time limit decide. This blocks."""

import logging

from peerloom.node.studio import Studio
from peerloom.trainer.registry.erasures import erasure_note, honours_more
from peerloom.trainer.registry.model_log import Action, LogEntry
from peerloom.trainer.registry.rollout.comparison import Comparison, Goal, Tally
from peerloom.trainer.registry.rollout.state import ModelReleaseState, staged, without_trial
from peerloom.trainer.registry.rollout.watch import Watch
from peerloom.trainer.registry.signer import ReleaseSigner

log = logging.getLogger(__name__)

CATCH_UP_S = 300.0  # After a start or an outage, outcomes that waited on the edges get this long to arrive.


class Controller:
    def __init__(self, studio: Studio, signer: ReleaseSigner) -> None:
        self._studio = studio
        self._signer = signer
        self._watches: dict[str, Watch] = {}
        self.comparisons: dict[str, Comparison | None] = {}  # Of each running stage.

    def tally(self, entry: LogEntry) -> Tally:
        watch = self._watches.setdefault(entry.model, Watch(entry.model))
        goal = self._goal(entry.model, entry.state)
        tally = watch.tally(self._studio.catalog, self._signer.spec(entry.model), entry.state.plan, goal)
        self.comparisons[entry.model] = tally.comparison
        return tally

    def steer(self, entry: LogEntry, online: int, in_touch_s: float) -> None:
        """`in_touch_s` is how long the edges have been answering."""
        model, trial, seams = entry.model, entry.state.plan.trial, self._studio.seams
        assert trial is not None
        tally = self.tally(entry)
        limit_s = tally.time_limit_s(trial.percent)
        time_up = seams.now() - entry.state.stage_started >= limit_s and in_touch_s >= min(limit_s, CATCH_UP_S)
        verdict, comparison = tally.verdict(trial.percent, time_up=time_up, online=online)
        if verdict is None:
            return
        with self._signer.editing(model) as state:
            if state.plan.trial != trial or self._goal(model, state) is not tally.goal:
                return  # Someone has stepped in.
            settings, reason = self._signer.history.record(model, trial.version).settings, verdict.value
            retrained = honours_more(self._signer.history, model, settings, state.plan.stable)
            if verdict.withdraws:
                state, withdrawn = without_trial(state), trial.version
            else:
                signature_of = self._signer.signature_of(model)
                state, withdrawn = staged(state, trial.version, tally.spec, signature_of, seams.now(), seams.rng), None
                if retrained and state.plan.trial is None:
                    reason += f"; {erasure_note(settings, everyone=True)}"
            action: Action = "rollback" if withdrawn else "promote"
            self._signer.append(model, action, reason, state, withdrawn=withdrawn, comparison=comparison)
        self.comparisons.pop(model)
        log.info("%s of version %s of %r: %s", action, trial.version[:12], model, reason)

    def _goal(self, model: str, state: ModelReleaseState) -> Goal:
        history, trial = self._signer.history, state.plan.trial
        assert trial is not None
        if state.hold and trial.version != state.chosen:
            return Goal.BEAT
        retrained = honours_more(history, model, history.record(model, trial.version).settings, state.plan.stable)
        return Goal.COME_NEAR if retrained else Goal.MATCH

"""Rolls back a policy that learns by playing when the returns that devices report collapse. This blocks."""

import itertools
import logging

from msgspec.structs import replace

from peerloom.node.studio import Studio
from peerloom.trainer.registry.erasures import honours_more
from peerloom.trainer.registry.forgetting import VERSIONS_KEPT
from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.rollout.collapse import find_collapse
from peerloom.trainer.registry.rollout.returns import ReturnReader
from peerloom.trainer.registry.rollout.state import rolled_back
from peerloom.trainer.registry.signer import ReleaseSigner

log = logging.getLogger(__name__)


class CollapseGuard:
    def __init__(self, studio: Studio, signer: ReleaseSigner) -> None:
        self._studio, self._signer = studio, signer
        self._readers: dict[str, ReturnReader] = {}

    def check(self, model: str) -> None:
        signer, spec = self._signer, self._signer.spec(model)
        if model not in self._readers or self._readers[model].spec != spec:
            self._readers[model] = ReturnReader(model, spec)
        if not (reader := self._readers[model]).read(self._studio.catalog):
            return
        line = self._line(model)
        if (collapse := find_collapse(reader.reports(line))) is None:
            return
        good = line[collapse.last_good]
        with signer.editing(model) as state:
            is_chosen = state.hold in ("pinned", "rolled back") or state.plan.experiment
            if is_chosen or state.plan.stable != line[-1] or good == line[-1]:
                return  # A person has chosen, or a newer version has just come and the next report will settle it.
            after, withdrawn = rolled_back(state, signer.signature_of(model), good)
            if good not in state.previous:
                after = replace(after, previous=())  # They all came after it.
            reason = f"the returns that devices report collapsed from {collapse.before:.4g} to {collapse.now:.4g}"
            signer.append(model, "rollback", reason, after, withdrawn=withdrawn)
        reader.forget()  # If it is the game that has changed, the old returns would condemn every later version.
        log.warning("model %r is back at version %s, since %s", model, good[:12], reason)

    def _line(self, model: str) -> list[str]:
        """The versions that have been stable, oldest first. None is from before a rollback or a fresh start."""
        line: dict[str, None] = {}
        for entry in itertools.islice(self._signer.history.entries(model), VERSIONS_KEPT):
            if (stable := entry.state.plan.stable) is None or self._signer.history.find(model, stable) is None:
                break
            line[stable] = None
            if entry.withdrawn or self._is_retrained(entry):
                break
        return list(reversed(line))

    def _is_retrained(self, entry: LogEntry) -> bool:
        """A model that is trained afresh after an erasure starts out worse, and must not be rolled back for it."""
        record, history = entry.record, self._signer.history
        if record is None or record.origin.base is not None or not record.parent:
            return False
        has_parent = history.find(entry.model, record.parent) is not None
        return has_parent and honours_more(history, entry.model, record.settings, record.parent)

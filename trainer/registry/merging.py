"""Joins what another copy of the studio did to this home's model log. Everything here blocks.

Of two histories, the one with the higher release wins, and a release that no edge has taken counts for nothing.
The loser's entries stay in the log, so that its versions can still be named.
"""

import itertools
import logging

from msgspec.structs import replace

from peerloom.node.releases.format import Release
from peerloom.node.releases.trusted import SignedStatement
from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.rollout.state import FALLBACK, ModelReleaseState, made_stable, rolled_back
from peerloom.trainer.registry.signer import STOLEN_KEY_ADVICE, ReleaseSigner, release_in

log = logging.getLogger(__name__)


def merge(signer: ReleaseSigner, entries: list[LogEntry]) -> None:
    entries = sorted(entries, key=lambda entry: (entry.model, entry.order))
    with signer.history.locked():
        for model, theirs in itertools.groupby(entries, lambda entry: entry.model):
            _merge_model(signer, model, list(theirs))


def _merge_model(signer: ReleaseSigner, model: str, entries: list[LogEntry]) -> None:
    history = signer.history
    ours, head = history.last(model), history.heads().get(model)
    added = [entry for entry in entries if history.append(entry)]
    if not added:
        return  # Another process of this home got there first.
    theirs, is_unsent = added[-1], head is not None and head.pushed != head.envelope
    pushed = release_in(head.pushed) if head and head.pushed else None
    if ours is not None:
        our_rank = (pushed.order if pushed else (0, 0), 0.0) if is_unsent else (ours.order, ours.at)
        if (theirs.order, theirs.at) < our_rank:
            reason = "older entries from another copy of the studio were added to the log"
            history.append(signer.restated(ours, reason))
            if theirs.order == ours.order and theirs.state.plan != ours.state.plan:
                history.drop_head(model)  # Edges may hold either, so the winner is signed again.
            return
        if is_unsent:
            log.warning("release %d of %r was never sent, and the network has moved on without it", ours.number, model)
    on_edges = signer.newest_seen(model) or (
        [SignedStatement(pushed, head.pushed)] if head and head.pushed and pushed else []
    )
    history.drop_head(model)
    if len(on_edges) == 1 and theirs.states(on_edges[0].statement) and not is_unsent:
        history.set_head(model, on_edges[0].envelope)
        history.set_pushed(model, on_edges[0].envelope)


def settle(signer: ReleaseSigner, release: Release, may_replace: bool) -> None:
    """Supersede a release that the edges hold and no log has: with its own plan if that is safe, or else, with
    `may_replace`, with this home's."""
    model, history = release.model, signer.history
    with signer.editing(model) as state:
        if history.last(model) is None or release not in [each.statement for each in signer.find_unlogged()]:
            return
        withdrawn = history.withdrawn(model)
        found = f"an edge held a release {release.number} that no log explains"
        if all(
            (record := history.find(model, version))
            and record.hash == version
            and (version not in withdrawn or version in state.plan.versions)
            for version in release.plan.versions
        ):
            state, dropped = _moved_to(signer, state, release)
            signer.append(model, "re-sign", f"{found}, and its plan was kept", state, withdrawn=dropped, outranks=True)
        elif may_replace:
            signer.append(model, "re-sign", f"{found}. {STOLEN_KEY_ADVICE}", state, outranks=True)


def _moved_to(
    signer: ReleaseSigner, state: ModelReleaseState, release: Release
) -> tuple[ModelReleaseState, str | None]:
    """The state that has the release's plan, and the version that was rolled back on the way there, if any."""
    old, new, signature_of, withdrawn = state.plan, release.plan, signer.signature_of(release.model), None
    if new.stable == old.stable:
        withdrawn = old.trial.version if old.trial and not new.trial else None
    elif new.stable is None or new.stable in state.previous:
        state, withdrawn = rolled_back(state, signature_of, new.stable or FALLBACK)
        state = replace(state, hold=state.hold or "rolled back")
    else:
        state = made_stable(state, new.stable, signature_of)
    started = state.stage_started if new.trial == old.trial else release.issued_at
    return replace(state, plan=new, stage_started=started), withdrawn

"""Which transient versions the registry still needs, and the deletion of the others. This blocks.

A policy that learns by playing makes a version every few seconds. Those are transient, and all others stay for good.
"""

from collections.abc import Collection

from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.signer import ReleaseSigner, release_in

VERSIONS_KEPT = 256  # In the studio's home. The learner needs the version that played each sample.
FORGET_EVERY = 16  # Entries.


def transient_entries(signer: ReleaseSigner, model: str, newest: int) -> tuple[list[LogEntry], list[LogEntry]]:
    """The entries that added transient versions, oldest first: those that are needed, and the others.

    Needed are the `newest` versions, those that are live or that a rollback would bring back, the live ones' rivals,
    and those from which any of these, or a lasting version, is rebuilt.
    """
    history = signer.history
    entries = [entry for entry in history.entries(model) if entry.record]
    records = {entry.record.hash: entry.record for entry in entries if entry.record}
    state = signer.known(model).state
    wanted: list[str | None] = [*list(records)[:newest], *state.plan.versions, *state.previous]
    wanted += [records[version].rival for version in (*state.plan.versions, *state.previous) if version in records]
    wanted += [version for version, record in records.items() if not record.transient]
    needed = set()
    while wanted:
        if (version := wanted.pop()) in records and version not in needed:
            needed.add(version)
            snapshot = history.snapshot(version)
            if not (snapshot and signer.weights.has_payload(snapshot)):
                wanted.append(records[version].origin.base)
    sides: tuple[list[LogEntry], list[LogEntry]] = [], []
    for entry in reversed(entries):
        if entry.record and entry.record.transient:
            sides[entry.record.hash not in needed].append(entry)
    return sides


def forget_old_versions(signer: ReleaseSigner, model: str, backed_up: Collection[bytes]) -> None:
    """Delete their log entries and weights. An entry whose id is `backed_up` stays, or it would be read back."""
    history = signer.history
    with history.locked():
        head = history.heads().get(model)
        listed = {step.target for step in release_in(head.envelope).steps} if head else set()
        for entry in transient_entries(signer, model, VERSIONS_KEPT)[1]:
            assert entry.record is not None
            if entry.id not in backed_up and entry.record.hash not in listed:
                signer.weights.discard(history.forget(entry))

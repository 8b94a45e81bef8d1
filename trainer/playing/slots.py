"""Gives a version to a game that has no sidecar. `Model(slot)` is then the same object that a released game calls."""

from peerloom.netflow.base.disk import Disk
from peerloom.node.models import Assignment, Version
from peerloom.node.models.outputs import ExpectedOutputs
from peerloom.node.models.slot import CallCounter, Loaded, ModelSlot, PendingVersion


def empty_slot(name: str) -> ModelSlot:
    return ModelSlot(name, ExpectedOutputs(None, "", Disk()), CallCounter(), lambda: None)


def load_into(slot: ModelSlot, version: Version) -> None:
    """Every `Model` of this slot answers with `version` from its next call on."""
    slot.offer(PendingVersion(Assignment(version.hash, 0), (Loaded(version),)))

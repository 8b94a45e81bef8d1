"""Which erasures a version honours: those that were logged before its weights were drawn afresh.

The trainer states them in each candidate's settings, so the model log keeps them with the version.
"""

from collections.abc import Mapping
from typing import Any

from peerloom.trainer.registry.model_log import ModelLog
from peerloom.trainer.registry.rollout.state import ModelReleaseState, hold_reason

LAST_ERASURE = "last_erasure"  # Its position in the dataset log.
TRAINING_BEGAN = "training_began"


def honours_more(history: ModelLog, model: str, settings: Mapping[str, Any], stable: str | None) -> bool:
    """Whether a version with these settings honours an erasure that the trainer's stable version does not."""
    if stable is None or not isinstance(ours := settings.get(LAST_ERASURE), int):
        return False
    record = history.record(model, stable)
    while "refined_by" in record.settings and record.parent:  # A refinement goes on from its parent's weights.
        record = history.record(model, record.parent)
    if "task" not in record.settings:
        return False  # It was trained elsewhere, on data that is not known here.
    theirs = record.settings.get(LAST_ERASURE, 0)
    return isinstance(theirs, int) and ours > theirs


def unreleased_erasure(
    history: ModelLog, model: str, settings: Mapping[str, Any], state: ModelReleaseState
) -> str | None:
    if not honours_more(history, model, settings, state.plan.stable):
        return None
    warning = "the stable version has learned from erased samples, and the retrained one has not replaced it yet"
    return f"{warning}: {reason}" if (reason := hold_reason(model, state)) else warning


def erasure_note(settings: Mapping[str, Any], *, everyone: bool) -> str:
    """For the log entry of a version for which `honours_more` is true."""
    when = "from this release" if everyone else "once it reaches everyone"
    return f"trained afresh: erasures made before {settings.get(TRAINING_BEGAN)} hold {when}"

"""Reads a released version for training, which needs no edges and changes nothing in the registry."""

import contextlib
from collections.abc import Mapping
from typing import Any

from peerloom.node.models import Version
from peerloom.node.studio import Studio
from peerloom.trainer.registry.erasures import honours_more
from peerloom.trainer.registry.signer import ReleaseSigner


def released_version(studio: Studio, model: str, version: str | None = None) -> Version | None:
    """The version with this hash, or by default the stable one. None if the model has no stable version.

    It raises UsageError if the log has no such hash, and MalformedError if the version's weights are lost.
    """
    signer = ReleaseSigner(studio)
    with contextlib.closing(signer.history) as history:
        if version is None and (last := history.last(model)):
            version = last.state.plan.stable
        return None if version is None else signer.weights.version(model, history.record(model, version).hash)


def awaited_version(studio: Studio, model: str, settings: Mapping[str, Any]) -> str | None:
    """When another model may start from this one, if not now. `settings` are those of its present training run."""
    with contextlib.closing(ReleaseSigner(studio).history) as history:
        last = history.last(model)
        if last is None or last.state.plan.stable is None:
            return f"once {model!r} has a stable version"
        if honours_more(history, model, settings, last.state.plan.stable):
            return f"once the version of {model!r} that was retrained for an erasure is stable"
        return None

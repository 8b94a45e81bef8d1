"""The trainer: learning, export, diffs, the registry and rollouts. Importing this package loads nothing."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peerloom.trainer.publishing import publish

__all__ = ["publish"]


def __getattr__(name: str) -> Any:
    if name != "publish":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from peerloom.trainer.publishing import publish

    return publish

"""Peerloom beside a game, and the daemon's roles. Names load on first use, so that a command pays for none of them."""

import importlib
from typing import TYPE_CHECKING, Any

from peerloom.netflow.base.errors import PeerloomError, UsageError

if TYPE_CHECKING:
    from peerloom.datavault.schema import FieldError
    from peerloom.node.game import Episode
    from peerloom.node.game.micro_node import MicroNode
    from peerloom.node.models.model import Model
    from peerloom.node.studio.dataset import Dataset

__all__ = ["Dataset", "Episode", "FieldError", "MicroNode", "Model", "PeerloomError", "UsageError"]

_MODULES = {
    "Dataset": "peerloom.node.studio.dataset",
    "Episode": "peerloom.node.game",
    "FieldError": "peerloom.datavault.schema",
    "MicroNode": "peerloom.node.game.micro_node",
    "Model": "peerloom.node.models.model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__

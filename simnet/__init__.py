"""Simulated networks of real nodes, the built-in game, and the demo. The names below are loaded on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peerloom.simnet.invariants import INVARIANTS, Invariant
    from peerloom.simnet.result import Result
    from peerloom.simnet.scenario import Fault, Scenario
    from peerloom.simnet.simulation import SimNet, simulate
    from peerloom.simnet.world.workload import made_up_version

__all__ = ["INVARIANTS", "Fault", "Invariant", "Result", "Scenario", "SimNet", "made_up_version", "simulate"]

_MODULES = ("scenario", "simulation")  # Between them they import every name above.


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

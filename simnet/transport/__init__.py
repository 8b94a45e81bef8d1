"""An in-memory internet for the real network stack, with faults, under trio's virtual clock."""

from peerloom.simnet.transport.determinism import SimSeams, deterministic, run_simulation
from peerloom.simnet.transport.internet import Internet, Machine

__all__ = ["Internet", "Machine", "SimSeams", "deterministic", "run_simulation"]

"""What can go wrong. A fault is a context: it holds from entry to exit."""

from peerloom.simnet.faults.schedule import FAULTS, follow_schedule, strike

__all__ = ["FAULTS", "follow_schedule", "strike"]

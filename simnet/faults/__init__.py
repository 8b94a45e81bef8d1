"""What can go wrong. A fault is a context: it holds from entry to exit."""

from peerloom.simnet.faults.schedule import follow_schedule, strike

__all__ = ["follow_schedule", "strike"]

"""Balanced, use-once, durable buffers for rows of any NumPy dtype, and the rule for when to draw from them."""

from peerloom.trainer.buffers.balanced import Buffers
from peerloom.trainer.buffers.pacing import Pace, Phase

__all__ = ["Buffers", "Pace", "Phase"]

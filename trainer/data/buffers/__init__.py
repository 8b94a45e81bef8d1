"""Balanced, use-once, durable buffers for rows of any NumPy dtype, and the rule for when to draw from them."""

from peerloom.trainer.data.buffers.balanced import BalancedBuffers
from peerloom.trainer.data.buffers.pacing import Pace, Phase

__all__ = ["BalancedBuffers", "Pace", "Phase"]

"""Makes the smallest update that keeps a model's outputs within a gate. torch is loaded on use."""

from peerloom.trainer.diffs.fidelity import Fidelity
from peerloom.trainer.diffs.making import Diff, make_diff

__all__ = ["Diff", "Fidelity", "make_diff"]

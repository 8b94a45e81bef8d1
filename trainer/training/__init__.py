"""Live training: from the catalog, through the buffers and further passes, to candidates for release."""

from peerloom.trainer.training.learner import Learner

__all__ = ["Learner"]

"""The registry: every version of every model, the log of what was live, and the signing and sending of releases."""

from peerloom.trainer.registry.admission import Decision, Terms
from peerloom.trainer.registry.registry import Registry

__all__ = ["Decision", "Registry", "Terms"]

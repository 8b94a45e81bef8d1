"""The half of a micro node that runs outside the game: it seals what was spooled, sends it, and follows releases."""

from peerloom.node.sidecar.device import Device

__all__ = ["Device"]

"""What runs in the game's process: episodes, the spool that they are copied into, and the sidecar's supervisor."""

from peerloom.node.game.capture import Capture
from peerloom.node.game.episode import Episode
from peerloom.node.spool.options import DeviceOptions

__all__ = ["Capture", "DeviceOptions", "Episode"]

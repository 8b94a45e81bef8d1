"""What runs in the game's process: episodes, the spool that they are copied into, and the sidecar's supervisor."""

from peerloom.node.capture.capture import Capture
from peerloom.node.capture.episode import Episode
from peerloom.node.capture.options import DeviceOptions

__all__ = ["Capture", "DeviceOptions", "Episode"]

"""The studio's home: its keys, its charter, and its mirror of the vault."""

from peerloom.node.studio.founding import create_network, recover_studio
from peerloom.node.studio.studio import Studio

__all__ = ["Studio", "create_network", "recover_studio"]

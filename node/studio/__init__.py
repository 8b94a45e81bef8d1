"""Runs in the studio's commands and its trainer: the keys, the charter, the project file and the vault's mirror."""

from peerloom.node.studio.founding import create_network, recover_studio
from peerloom.node.studio.studio import Studio

__all__ = ["Studio", "create_network", "recover_studio"]

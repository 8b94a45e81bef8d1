"""The studio's part of the vault: a mirror of every sealed shard, its signed history, and the archive."""

from peerloom.datavault.mirror.listing import Event
from peerloom.datavault.mirror.vault import StudioVault

__all__ = ["Event", "StudioVault"]

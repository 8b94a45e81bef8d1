"""An edge's part of the vault."""

from peerloom.datavault.edge.vault import EdgeVault

__all__ = ["EdgeVault"]

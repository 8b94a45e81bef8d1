"""An edge's part of the vault."""

from peerloom.datavault.keeper.keeper import Keeper

__all__ = ["Keeper"]

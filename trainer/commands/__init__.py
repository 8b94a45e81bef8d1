"""The `peerloom model` commands."""

from peerloom.trainer.commands.group import model

__all__ = ["model"]

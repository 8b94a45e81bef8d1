"""The `peerloom model` commands."""

from peerloom.trainer.cli.group import model

__all__ = ["model"]

"""Runs in the studio's commands: takes existing files into the vault, checked and sealed like a device's play."""

from peerloom.node.imports.columns import Roles
from peerloom.node.imports.erasure import forget
from peerloom.node.imports.importing import ImportReport, import_file

__all__ = ["ImportReport", "Roles", "forget", "import_file"]

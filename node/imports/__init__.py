"""Takes a studio's backlog into its vault, through the same schema, anonymization and sealing as a device's play."""

from peerloom.node.imports.columns import Roles
from peerloom.node.imports.erasure import forget
from peerloom.node.imports.importing import ImportReport, import_file

__all__ = ["ImportReport", "Roles", "forget", "import_file"]

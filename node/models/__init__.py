"""Model versions: the sidecar rebuilds and checks them, the game loads and calls them, and the trainer makes them.

Importing this package loads neither ONNX Runtime nor anything else that is slow.
"""

from peerloom.node.models.checks import check_version
from peerloom.node.models.graph import to_onnx
from peerloom.node.models.loader import ModelLoader
from peerloom.node.models.model import Model
from peerloom.node.models.session import Session
from peerloom.node.models.store import Assignment, VersionStore, read_assignments, write_assignments
from peerloom.node.models.updates.payload import apply_update, encode_snapshot
from peerloom.node.models.version import BadModelError, NoModelError, Port, Signature, Version

__all__ = [
    "Assignment",
    "BadModelError",
    "Model",
    "ModelLoader",
    "NoModelError",
    "Port",
    "Session",
    "Signature",
    "Version",
    "VersionStore",
    "apply_update",
    "check_version",
    "encode_snapshot",
    "read_assignments",
    "to_onnx",
    "write_assignments",
]

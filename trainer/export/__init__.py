"""From a PyTorch module or an ONNX file to a checked version, and back to plain ONNX. torch is loaded on use."""

from peerloom.node.models import to_onnx
from peerloom.trainer.export.modules import Exporter, to_version
from peerloom.trainer.export.onnx_files import from_onnx

__all__ = ["Exporter", "from_onnx", "to_onnx", "to_version"]

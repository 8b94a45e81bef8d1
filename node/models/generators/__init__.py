"""Generates tile levels from a prompt, with ONNX Runtime alone."""

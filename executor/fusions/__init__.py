"""Asks ONNX Runtime what it fuses."""

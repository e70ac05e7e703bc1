"""Compares two models in ONNX Runtime."""

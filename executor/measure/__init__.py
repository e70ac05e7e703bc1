"""Measures a model in a fresh process of ONNX Runtime."""

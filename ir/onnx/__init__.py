"""ONNX files in and out, and the form that a node has at each opset."""

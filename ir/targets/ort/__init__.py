"""ONNX Runtime on the CPU: its habits, and the workarounds for them."""

"""`make backends`: results in runtimes other than the one that eopt writes for."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime computes the outputs to compare with

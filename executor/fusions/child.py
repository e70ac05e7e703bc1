"""The program that `RuntimeOptimizer` starts: has ONNX Runtime save models as it would run them.

It imports nothing of eopt. Each line of its input is a model's path as JSON. It writes the optimized
model beside that, and then an empty file whose suffix says how the model loads.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import onnxruntime as ort


def loading(path: Path) -> str:
    levels = ort.GraphOptimizationLevel
    for answer, level in (("optimized", levels.ORT_ENABLE_ALL), ("plain", levels.ORT_DISABLE_ALL)):
        options = ort.SessionOptions()
        options.graph_optimization_level = level
        options.optimized_model_filepath = str(path.with_suffix(".loaded.onnx"))
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"], enable_fallback=0)
        except Exception:  # the runtime's exceptions have no common base
            continue
        return answer
    return "refused"


if __name__ == "__main__":
    for line in sys.stdin:
        model = Path(json.loads(line))
        model.with_suffix(f".{loading(model)}").touch()

"""Models whose memory is worth measuring, and a process with a hard cap to run them in."""

import pickle
import subprocess
import sys

import numpy as np
from onnx import TensorProto

from benchmarks.synthetic import Builder
from eopt.executor.measure.runs import measure_process

MIB = 1 << 20
WIDTH = 256
# The limit is on all that the process could write to. The runtime maps external data so that it could, but
# never does, so those bytes are `spared`.
_CAPPED = r"""import pickle, re, resource, sys, onnxruntime as ort
path, feeds, cap = pickle.load(sys.stdin.buffer)
options = ort.SessionOptions()
options.intra_op_num_threads = 1
start = int(re.findall(r"VmData:\s+(\d+)", open("/proc/self/status").read())[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (start + cap, start + cap))
session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
for _ in range(3): session.run(None, feeds)"""


_WITH_OPTION = r"""import pickle, re, sys, onnxruntime as ort
def mib(): return int(re.findall(r"RssAnon:\s+(\d+)", open("/proc/self/status").read())[0]) / 1024
option, path, feeds = pickle.load(sys.stdin.buffer)
options, (name, value) = ort.SessionOptions(), option.split(" = ")
options.intra_op_num_threads = 1
if "." in name: options.add_session_config_entry(name, value)
else: setattr(options, name, value == "True")
start = mib()
session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
for _ in range(3): session.run(None, feeds)
print(mib() - start)"""


def feed_forward(path, layers=8, hidden=4096, stored_as="float32"):
    """Residual blocks on float[n, WIDTH]. Each has two weights of `hidden` KiB, and tensors as wide."""
    b, x = Builder(), "x"

    def weight(*shape):
        return b.const((b.rng.standard_normal(shape) / shape[0] ** 0.5).astype(stored_as))

    for _ in range(layers):
        wide = b.op("MatMul", x, weight(WIDTH, hidden))
        x = b.op("Add", x, b.op("MatMul", b.op("Abs", wide), weight(hidden, WIDTH)))
    b.op("Tanh", x, out="y")
    b.save(path, *([(name, TensorProto.FLOAT, ["n", WIDTH])] for name in "xy"))
    return path


def convolutions(path, layers=12):
    """On float[n, WIDTH, 16, 16]. Each filter takes 2.25 MiB."""
    b, x = Builder(), "x"
    for _ in range(layers):
        x = b.op("Relu", b.op("Conv", x, b.normal(WIDTH, WIDTH, 3, 3, scale=0.03), pads=[1] * 4))
    b.op("GlobalAveragePool", x, out="y")
    b.save(
        path, [("x", TensorProto.FLOAT, ["n", WIDTH, 16, 16])], [("y", TensorProto.FLOAT, ["n", WIDTH, 1, 1])]
    )
    return path


def images(count):
    return {"x": np.random.default_rng(0).standard_normal((count, WIDTH, 16, 16), np.float32)}


def rows(count):
    return {"x": np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)}


def private_mib(path, feeds):
    return measure_process(path, feeds).private_bytes / MIB


def private_mib_with(option, path, feeds):
    """After the last run, under a session option as the summary spells it."""
    job = pickle.dumps((option, str(path), feeds))
    return float(subprocess.check_output([sys.executable, "-c", _WITH_OPTION], input=job))


def run_under_cap(path, feeds, cap):
    """The kernel refuses the process more than `cap` bytes of its own."""
    spared = sum(data.stat().st_size for data in path.parent.glob(f"{path.name}.data"))
    job = pickle.dumps((str(path), feeds, cap + spared))
    return subprocess.run([sys.executable, "-c", _CAPPED], input=job, capture_output=True, check=False)

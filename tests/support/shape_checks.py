"""Holds inferred types against what ONNX Runtime really computes."""

import onnx
import onnxruntime as ort

from eopt.executor.evaluator import RuntimeEvaluator
from eopt.ir.constants import Constant, Pool
from eopt.ir.onnx.load import load
from eopt.ir.shapes import dims
from eopt.ir.shapes.engine import Inference
from eopt.ir.shapes.symbols import Sizes


def inference_of(source, **sizes):
    model = load(source)
    return Inference(model, RuntimeEvaluator(model.opsets), Pool(), Sizes(**sizes))


def session_of(proto):
    """A session that returns every tensor of the main graph."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(proto)
    exposed.graph.ClearField("output")
    exposed.graph.ClearField("value_info")
    names = [name for node in proto.graph.node for name in node.output if name]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(exposed.SerializeToString(), options)


def run_all(session, feeds):
    names = [output.name for output in session.get_outputs()]
    return feeds | dict(zip(names, session.run(names, feeds), strict=True))


def disagreements(graph, values):
    """Each symbol takes its value from where it first stands alone, and must have it everywhere else."""
    arrays = {name: value for name, value in values.items() if hasattr(value, "shape")}
    claims, problems = [], []
    for name, array in arrays.items():
        tensor = graph.types[name]
        if tensor.dtype and onnx.helper.tensor_dtype_to_np_dtype(tensor.dtype) != array.dtype:
            problems.append(f"{name}: {tensor} is {array.dtype}")
        elif tensor.shape is not None and len(tensor.shape) != array.ndim:
            problems.append(f"{name}: {tensor} has shape {array.shape}")
        elif tensor.constant and tensor.constant.digest != Constant.of(array).digest:
            problems.append(f"{name}: {tensor.constant.array()} is {array}")
        else:
            claims += [(name, *pair) for pair in zip(tensor.shape or (), array.shape, strict=False)]
            claims += [
                (name, dim, int(item)) for dim, item in zip(tensor.items or (), array.flat, strict=False)
            ]
    sizes = {}
    for _, dim, actual in claims:
        if isinstance(atom := dims.as_atom(dim), dims.Symbol):
            sizes.setdefault(atom.name, actual)
            sizes.setdefault(getattr(atom, "size_name", atom.name), max(actual, 0))
    for name, dim, actual in claims:
        is_bound = all(symbol.name in sizes for symbol in dims.symbols(dim))
        if (is_bound and dims.evaluate(dim, sizes) != actual) or dims.lower_bound(dim) > actual:
            problems.append(f"{name}: {dim} is {actual} at {sizes}")
    return problems

"""Runs an arena plan from its JSON alone, as docs/formats.md describes it. It imports nothing of eopt.

Every tensor is read from where the plan puts it, freed buffers are overwritten, and each type, shape
and item that the plan states is checked. ONNX Runtime computes single nodes.
"""

import base64
import functools
import itertools
import math

import numpy as np
import onnx
from case_checks import session
from onnx import AttributeProto, TensorProto, helper, numpy_helper

FUNCTIONS = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "broadcast": lambda a, b: max(a, b) if a and b else 0,
}


def evaluate(formula, sizes):
    """None where it needs a size that no tensor has revealed."""
    if not isinstance(formula, list):
        return sizes.get(formula) if isinstance(formula, str) else formula
    operands = [evaluate(operand, sizes) for operand in formula[1:]]
    return None if None in operands else FUNCTIONS[formula[0]](*operands)


def decoded(dtype, shape, raw):
    tensor = TensorProto(data_type=TensorProto.DataType.Value(dtype.upper()), dims=shape, raw_data=raw)
    return numpy_helper.to_array(tensor)


def type_of(value):
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_of(value[0] if value else np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)


@functools.lru_cache(1024)
def kernel(model):
    return session(onnx.ModelProto.FromString(model))


class PlanReader:
    """`folder` is the model's, in which the files with weights lie.

    `unforeseen` collects the tensors whose shape did not follow from the plan and the trips' numbers.
    """

    def __init__(self, plan, folder=None):
        self.plan, self.tensors, self.folder = plan, plan["tensors"], folder
        self.arena = np.zeros(plan["arena_bytes"], np.uint8)
        self.rooms, self.shapes, self.loose, self.unforeseen = {}, {}, {}, set()

    def run(self, feeds):
        defaults = {name: self.weight(t["default"]) for name, t in self.tensors.items() if "default" in t}
        results = self.graph(self.plan, [(defaults | feeds)[name] for name in self.plan["inputs"]], {})
        return dict(zip(self.plan["outputs"], results, strict=True))

    def weight(self, tensor):
        data = tensor["data"]
        if "strings" in data:
            return np.array(data["strings"], object).reshape(tensor["shape"])
        if "file" in data:
            raw = np.fromfile(self.folder / data["file"], np.uint8, data["size"], offset=data["offset"])
        else:
            raw = base64.b64decode(data["base64"])
        return decoded(tensor["dtype"], tensor["shape"], bytes(raw))

    def read(self, name):
        tensor = self.tensors[name]
        if tensor["place"] == "weight":
            return self.weight(tensor)
        if tensor["place"] == "alias":
            source = self.read(tensor["alias_of"])
            return source.reshape(self.shapes[name]) if name in self.shapes else source
        if tensor["place"] != "arena":
            return self.loose[name]
        return decoded(tensor["dtype"], self.shapes[name], self.rooms[name].tobytes())

    def write(self, name, value, sizes):
        tensor = self.tensors[name]
        if isinstance(value, np.ndarray):
            self.check(name, value, sizes)
            self.shapes[name] = value.shape
        if tensor["place"] == "arena":
            raw = np.frombuffer(numpy_helper.from_array(value).raw_data, np.uint8)
            assert len(raw) <= self.capacities[name], name
            self.rooms[name] = self.arena[tensor["offset"] :][: len(raw)]
            self.rooms[name][:] = raw
        elif tensor["place"] != "alias":
            self.loose[name] = value

    @functools.cached_property
    def capacities(self):
        def buffers(graph):
            bodies = (body for node in graph["order"] for body in node.get("subgraphs", {}).values())
            return itertools.chain(graph["buffers"], *map(buffers, bodies))

        return {name: buffer["size"] for buffer in buffers(self.plan) for name in buffer["tensors"]}

    def check(self, name, value, sizes):
        tensor = self.tensors[name]
        dtype = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(value.dtype)).lower()
        assert tensor["dtype"] in (dtype, None), name
        shape = value.shape if tensor["shape"] is None else tensor["shape"]
        stated = [*zip(shape, value.shape, strict=True)]
        if tensor["shape"] is None or None in (evaluate(formula, sizes) for formula in shape):
            self.unforeseen.add(name)
        if "items" in tensor:
            stated += zip(tensor["items"], map(int, value.flat), strict=True)
        for formula, actual in stated:
            if isinstance(formula, str):
                sizes.setdefault(formula, actual)
        for formula, actual in stated:
            assert evaluate(formula, sizes) in (actual, None), (name, formula, actual)

    def graph(self, graph, inputs, outer):
        sizes = dict(outer)
        for name, value in zip(graph["inputs"], inputs, strict=True):
            self.write(name, value, sizes)
        for step, node in enumerate(graph["order"]):
            for buffer in (buffer for buffer in graph["buffers"] if buffer["end"] == step):
                self.arena[buffer["offset"] :][: buffer["size"]] = 0xFF
            assert node["workspace_bytes"] <= self.plan["workspace_bytes"]
            operands = [self.read(name) if name else None for name in node["operands"]]
            compute = getattr(self, f"run_{node['op'].lower()}") if "subgraphs" in node else self.run_kernel
            for name, value in zip(node["outputs"], compute(node, operands, sizes), strict=False):
                if name:
                    self.write(name, value, sizes)
        return [self.read(name) for name in graph["outputs"]]

    def attribute(self, name, attribute):
        if "proto" in attribute:
            return AttributeProto.FromString(base64.b64decode(attribute["proto"]))
        kind, value = attribute["type"], attribute["value"]
        if kind == "tensor":
            value = numpy_helper.from_array(self.weight(value))
        elif kind.startswith("float"):
            value = np.array(value, np.float64).tolist()
        return helper.make_attribute(name, value, attr_type=AttributeProto.AttributeType.Value(kind.upper()))

    def run_kernel(self, node, operands, sizes):
        domain, _, name = node["op"].rpartition(".")
        proto = helper.make_node(name, node["operands"], node["outputs"], domain=domain)
        proto.attribute.extend(itertools.starmap(self.attribute, node["attributes"].items()))
        feeds = {name: value for name, value in zip(node["operands"], operands, strict=True) if name}
        feeds |= {name: self.read(name) for name in node.get("captures", ())}
        inputs = [helper.make_value_info(name, type_of(value)) for name, value in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node["outputs"] if name]
        opsets = list(itertools.starmap(helper.make_opsetid, self.plan["opsets"].items()))
        graph = helper.make_graph([proto], "node", inputs, outputs)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        results = iter(kernel(model.SerializeToString()).run(None, feeds))
        return [next(results) if name else None for name in node["outputs"]]

    def run_if(self, node, operands, sizes):
        return self.graph(
            node["subgraphs"]["then_branch" if operands[0].item() else "else_branch"], [], sizes
        )

    def run_loop(self, node, operands, sizes):
        body, (limit, going), rows = node["subgraphs"]["body"], (*operands, None, None)[:2], []
        carried, ranks = operands[2:], [len(self.tensors[name]["shape"] or ()) for name in body["inputs"]]
        for trip in itertools.count() if limit is None else range(limit.item()):
            if going is not None and not going.item():
                break
            control = [np.array(item, ndmin=rank) for item, rank in zip((trip, True), ranks, strict=False)]
            going, *results = self.graph(body, [*control, *carried], sizes)
            carried, rows = results[: len(carried)], [*rows, results[len(carried) :]]
        if rows:
            return [*carried, *map(np.stack, zip(*rows, strict=True))]
        empty = (self.tensors[name] for name in node["outputs"][len(carried) :])
        return carried + [
            decoded(t["dtype"], [evaluate(d, sizes) or 0 for d in t["shape"]], b"") for t in empty
        ]

    def run_scan(self, node, operands, sizes):
        given, rows = {name: own["value"] for name, own in node["attributes"].items()}, []

        def ways(side):
            lists = (given.get(f"scan_{side}_{what}", itertools.repeat(0)) for what in ("axes", "directions"))
            return ((axis, -1 if backward else 1) for axis, backward in zip(*lists, strict=False))

        count = len(operands) - given["num_scan_inputs"]
        carried, scanned = operands[:count], zip(operands[count:], ways("input"), strict=False)
        for row in zip(*(np.moveaxis(x, axis, 0)[::step] for x, (axis, step) in scanned), strict=True):
            results = self.graph(node["subgraphs"]["body"], [*carried, *map(np.asarray, row)], sizes)
            carried, rows = results[:count], [*rows, results[count:]]
        stacks = zip(zip(*rows, strict=True), ways("output"), strict=False)
        return [*carried, *(np.stack(stack[::step], axis) for stack, (axis, step) in stacks)]

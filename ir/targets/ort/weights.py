"""The memory that ONNX Runtime takes for weights, while it loads them and afterwards.

It reads one file whole, but maps external data. Then it folds constants, reorders the filters of
convolutions, and packs the weights of products. Each step makes copies before it frees their sources.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import TensorProto

from eopt.ir.elements import byte_size
from eopt.ir.graph import Graph, Node, TensorType
from eopt.ir.onnx.forms import is_pure
from eopt.ir.onnx.wire import INLINE_BYTES
from eopt.ir.ops import traits
from eopt.ir.ops.records import record_of
from eopt.ir.packaging import Packaging
from eopt.ir.targets.ort.fusions import packed_products
from eopt.ir.targets.ort.kernels import lacks_float16
from eopt.ir.targets.ort.loading import folded_tensors
from eopt.ir.targets.ownership import MUST_OWN
from eopt.ir.targets.quantized import DEQUANTIZE
from eopt.ir.targets.target import WeightMemory
from eopt.ir.tiles import tile_graphs

# The C library gives a freed block of this size back to the system. A smaller one stays in its heap.
_RETURNED_BYTES = 32 << 20
# Of the weights that are freed one by one as they are packed, this share stays in the heap unused.
_UNUSED_SHARE = 0.3
# A reordered filter exists this many more times while it is made, and so does a weight that a subgraph owns.
_WHILE_REORDERING, _IN_A_SUBGRAPH = 1.8, 2

_PACKED_MATRICES = {"MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm"}
PACKED_ALWAYS = {
    "ConvTranspose", "MatMulInteger", "QLinearConv", "QLinearMatMul", "LSTM", "GRU",
    *(f"com.microsoft.{name}" for name in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")),
    *(f"com.microsoft.{name}" for name in ("MatMulNBits", "Attention", "QAttention")),
}  # fmt: skip
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16


def packs(node: Node, slot: int, weight: TensorType) -> bool:
    kind = node.op.kind
    if kind in _PACKED_MATRICES:
        return slot == 1 and weight.dtype in _FLOATS and len(weight.sizes) == 2
    is_recurrent = slot == 2 and node.op.get("hidden_size") is not None
    return kind in PACKED_ALWAYS and (slot == record_of(kind).weight_slot or is_recurrent)


def reorders(node: Node, slot: int, weight: TensorType) -> bool:
    return node.op.kind == "Conv" and slot == 1 and weight.dtype in _FLOATS and len(weight.sizes) == 4


def left_by_loop(node: Node, graph: Graph) -> int:
    """Of one file. A weight that a subgraph packs is freed too late for any other copy to take its place."""
    stored = ((slot, graph.type_of(name)) for slot, name in enumerate(node.inputs) if name in graph.constants)
    sizes = [weight.nbytes for slot, weight in stored if packs(node, slot, weight)]
    return int((1 - _UNUSED_SHARE) * sum(size for size in sizes if size < _RETURNED_BYTES))


def read_in_place(graph: Graph) -> set[str]:
    """The weights that only look-ups and run-time views read. They can stay in an outer graph."""
    verdicts: dict[str, bool] = {}
    for part in graph.walk():
        for node in part.nodes:
            is_computed = len(node.inputs) == 2 and node.inputs[1] not in part.constants
            is_direct = is_computed and (node.op.kind in traits.LOOKUP or node.op.kind in traits.VIEW)
            for slot, name in enumerate(node.inputs):
                verdicts[name] = verdicts.get(name, True) and is_direct and not slot
    constants = (entry for part in graph.walk() for entry in part.constants.items())
    return {name for name, value in constants if not value.is_small and verdicts.get(name)}


def in_order_of_packing(graph: Graph) -> Graph:
    """With the weights that it packs last in the file, in the order of their readers.

    They then lie side by side in the heap, so that each packed copy fits where the ones before it were.
    """
    packed = {name: graph.constants[name] for name in _packed(graph) if name in graph.constants}
    others = {name: value for name, value in graph.constants.items() if name not in packed}
    return replace(graph, constants=others | packed)


def _packed(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield from (name for slot, name in enumerate(node.inputs) if packs(node, slot, graph.type_of(name)))
        for body in node.op.graphs:
            yield from _packed(body)


@dataclass(eq=False)
class _Weight:
    """A stored tensor, or one that the runtime made at load. `depth` is that of its graph in the file.

    A plain copy has the name of its source.
    """

    name: str
    size: int
    depth: int
    is_stored: bool = False
    is_mapped: bool = False
    is_nested: bool = False
    is_made_in_subgraph: bool = False  # and so not freed when it is packed
    read: int = 0  # the bytes that kernels read as they lie, so that it stays if there are any
    packed: int = 0
    reordered: int = 0
    is_captured: bool = False  # packed in a subgraph, and so freed only once all are packed

    @property
    def private(self) -> int:
        return 0 if self.is_mapped else self.size

    @property
    def held(self) -> int:
        return self.private * self.stays + self.packed + self.reordered

    @property
    def stays(self) -> bool:
        return bool(self.read or (self.packed and self.is_made_in_subgraph))

    @property
    def is_returned(self) -> bool:
        """Whether its place serves again. Folded weights that go together leave one hole for the arena."""
        return self.size >= _RETURNED_BYTES or (self.is_captured and not self.is_stored)

    @property
    def left_by_packing(self) -> float:
        """Its own bytes, if they were freed and nothing took their place."""
        if not self.packed or self.stays:
            return 0
        return self.private * (1 if self.is_captured else _UNUSED_SHARE * (self.size < _RETURNED_BYTES))


class _Ledger:
    """Follows each weight of a planned graph to the kernels that read it."""

    def __init__(self, graph: Graph, packaging: Packaging, is_packing: bool) -> None:
        self.weights: list[_Weight] = []
        self._by_value: dict[int, _Weight] = {}
        self._packaging, self._is_packing = packaging, is_packing
        self._outside = read_in_place(graph) if packaging.wrapped and not packaging.external else set()
        self._follow(graph, {}, 0, 0)

    def _new(self, name: str, size: int, depth: int) -> _Weight:
        self.weights.append(
            _Weight(name, size, depth, is_made_in_subgraph=depth > 0 or self._packaging.wrapped)
        )
        return self.weights[-1]

    def _follow(self, graph: Graph, outer: Mapping[str, _Weight], depth: int, home: int) -> None:
        """In the file, this graph's constants lie in the graph at depth `home`."""
        weights = {name: outer[name] for name in graph.captures if name in outer}
        for name, value in (*graph.constants.items(), *graph.defaults.items()):
            if depth > home and not value.is_small and (stored := self._by_value.get(id(value))):
                weights[name] = stored  # the file has it once for all tile bodies
                continue
            self.weights.append(weight := _Weight(name, value.nbytes, home))
            self._by_value[id(value)] = weight
            weight.is_stored, weight.is_mapped = True, self._packaging.external and weight.size > INLINE_BYTES
            is_wrapped = self._packaging.wrapped and name in graph.constants and name not in self._outside
            weight.is_nested = not weight.is_mapped and (home > 0 or is_wrapped)
            if name in graph.defaults:
                weight.read = weight.size
            else:
                weights[name] = weight
        folded, repacked = folded_tensors(graph), {node for node, _ in packed_products(graph)}
        for node in graph.nodes:
            for body in node.op.graphs:
                self._follow(body, weights, depth + 1, home if tile_graphs(node) else depth + 1)
            if node in repacked:  # the product becomes a MatMulNBits, which gets its weight transposed
                size = sum(weights[name].size for name in node.reads)
                self.weights.append(_Weight(node.outputs[0], size, depth, packed=size))
            elif folded.issuperset(node.writes) or _folds_captured(node, weights):
                weights |= {name: self._new(name, graph.type_of(name).nbytes, depth) for name in node.writes}
            else:
                for slot, name in enumerate(node.inputs):
                    if name in weights:
                        self._use(weights[name], node, slot, graph, depth)
        for name in graph.outputs:
            if name in weights:
                weights[name].read = weights[name].size

    def _use(self, weight: _Weight, node: Node, slot: int, graph: Graph, depth: int) -> None:
        tensor = graph.type_of(node.inputs[slot])
        if node.op.kind in MUST_OWN and weight.depth < depth and node.inputs[slot] in graph.constants:
            weight = self._new(weight.name, weight.size, depth)
        if tensor.dtype == TensorProto.FLOAT16 and lacks_float16(node.op.domain, node.op.name):
            weight = self._new(weight.name, 2 * weight.size, weight.depth)
        if reorders(node, slot, tensor) and weight.depth == depth:
            weight.reordered += weight.size
        elif self._is_packing and packs(node, slot, tensor) and depth - weight.depth <= 1:
            weight.packed = weight.size + _packed_scales(node, graph)  # equal copies are shared
            weight.is_captured |= weight.depth < depth
        else:
            is_picked = node.op.kind in traits.LOOKUP and not slot
            wanted = graph.type_of(node.outputs[0]).nbytes if is_picked else weight.size
            weight.read = min(weight.read + max(wanted, 1), weight.size)


def _packed_scales(node: Node, graph: Graph) -> int:
    """The kernel on 8-bit activations keeps a scale and a sum for each block of its weight."""
    is_integer = node.op.kind == "com.microsoft.MatMulNBits" and node.op.get("accuracy_level") == 4
    return 2 * byte_size(TensorProto.FLOAT, graph.type_of(node.inputs[2]).elements) if is_integer else 0


def _folds_captured(node: Node, weights: Mapping[str, _Weight]) -> bool:
    is_constant = bool(node.reads) and all(name in weights for name in node.reads)
    return is_constant and node.op.name != DEQUANTIZE and is_pure(node.op, node.inputs, node.outputs)


def weight_memory(graph: Graph, packaging: Packaging, is_packing: bool) -> WeightMemory:
    weights = _Ledger(graph, packaging, is_packing).weights
    in_heap = [weight for weight in weights if not weight.is_returned]
    held = _highest(in_heap) + _held(weight for weight in weights if weight.is_returned)
    mapped = [weight for weight in weights if weight.is_mapped]
    packed = [weight for weight in mapped if weight.packed]
    return WeightMemory(
        private=held,
        loading=max(_highest(weights), held),
        mapped=sum(weight.size for weight in mapped if weight.read),
        paged_in_runs=sum(weight.read for weight in mapped),
        paged_at_load=_largest(packed) + sum(weight.size for weight in packed if weight.is_captured),
    )


def copied_bytes(graph: Graph, packaging: Packaging) -> dict[str, int]:
    """Each weight's share of `weight_memory`, beyond the stored tensor itself."""
    copies: dict[str, int] = defaultdict(int)
    for weight in _Ledger(graph, packaging, is_packing=True).weights:
        left = weight.left_by_packing + _WHILE_REORDERING * weight.reordered
        copies[weight.name] += int(weight.held + left - weight.private * weight.is_stored)
    return copies


def _held(weights: Iterable[_Weight]) -> int:
    return sum(weight.held + _IN_A_SUBGRAPH * weight.size * weight.is_nested for weight in weights)


def _largest(weights: Iterable[_Weight]) -> int:
    return max((weight.size for weight in weights), default=0)


def _highest(weights: Sequence[_Weight]) -> int:
    """The most private bytes in any step of loading."""
    stored = [weight for weight in weights if weight.is_stored and not weight.is_mapped]
    nested = _IN_A_SUBGRAPH * sum(weight.size for weight in stored if weight.is_nested)
    made = sum(weight.size for weight in weights if not weight.is_stored)
    folding = sum(weight.size for weight in stored) + max(_largest(stored), made)
    used = sum(weight.private for weight in weights if weight.read or weight.packed or weight.reordered)
    reordering = used + _WHILE_REORDERING * sum(weight.reordered for weight in weights)
    in_turn = _largest(w for w in weights if w.packed and not (w.read or w.is_mapped or w.is_captured))
    packing = _held(weights) + max(sum(weight.left_by_packing for weight in weights), in_turn)
    return int(max(nested + folding, nested + reordering, packing))

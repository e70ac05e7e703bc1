"""A graph's peak, what is live at it, and its memory and work from step to step."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from onnx import TensorProto

from eopt.cost_models.meter import Meter
from eopt.ir.elements import BITS
from eopt.ir.graph import Graph
from eopt.ir.liveness import Buffer, Liveness, as_run, running_bodies
from eopt.ir.shapes.dims import ceildiv, product
from eopt.ir.targets.target import Target

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PeakNode:
    """`inside` names the Loop, Scan and If nodes around it, outermost first."""

    name: str
    op: str
    outputs: tuple[str, ...]
    inside: tuple[str, ...]


@dataclass(frozen=True)
class LiveTensor:
    """`shape` and `size` are expressions in the model's dimensions, or None where the rank is unknown.

    `note` says what the bytes are if they are not simply the tensor of that name in the file.
    """

    name: str
    producer: str
    op: str
    dtype: str
    shape: tuple[str, ...] | None
    size: str | None
    bytes: int
    inside: tuple[str, ...] = ()
    note: str = ""


@dataclass(frozen=True)
class Timeline:
    """One entry for each step of the main graph. `work` is in estimated nanoseconds."""

    live_bytes: tuple[int, ...]
    work: tuple[float, ...]


@dataclass(frozen=True)
class Inspection:
    """The figures are those of `Usage`. `tensors` are live at the peak, largest first, and add up to it."""

    peak_bytes: int
    stored_bytes: int
    loaded_bytes: int
    flops: int
    nodes: int
    dims: dict[str, int]
    peak_node: PeakNode | None
    tensors: tuple[LiveTensor, ...]
    timeline: Timeline
    private_bytes: int = 0
    resident_bytes: int = 0
    private_parts: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, meter: Meter, dims: Mapping[str, int]) -> Inspection:
        """`graph` is typed at the sizes `dims`."""
        usage, liveness = meter.usage(graph), as_run(graph, meter.target)
        node, tensors = _at_peak(graph, liveness, meter.target, ())
        return Inspection(
            peak_bytes=usage.peak_bytes,
            stored_bytes=usage.stored_bytes,
            loaded_bytes=usage.loaded_bytes,
            flops=usage.flops,
            nodes=usage.nodes,
            dims=dict(dims),
            peak_node=node,
            tensors=tuple(sorted(tensors, key=lambda tensor: -tensor.bytes)),
            timeline=Timeline(tuple(map(int, liveness.live)), tuple(_work(graph, liveness, meter))),
            private_bytes=usage.private_bytes,
            resident_bytes=usage.resident_bytes,
            private_parts=usage.private_parts,
        )

    def to_dict(self) -> dict[str, Any]:
        plain = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {
            "format_version": FORMAT_VERSION,
            **plain,
            "peak_node": self.peak_node and asdict(self.peak_node),
            "tensors": [asdict(tensor) for tensor in self.tensors],
            "timeline": {"live_bytes": [*self.timeline.live_bytes], "work": [*self.timeline.work]},
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def _work(written: Graph, liveness: Liveness, meter: Meter) -> Iterator[float]:
    free = meter.target.read_through(written)
    for node in liveness.graph.nodes:
        work = meter.node_work(node, liveness.graph) if free.isdisjoint(node.writes) else 0.0
        if node.op.graphs:
            trips = float(meter.trips(node, liveness.graph)[0])
            work += trips * max(meter.usage(body).work for body in running_bodies(node, liveness.graph))
        yield round(work, 1)


def at_peak(graph: Graph, target: Target) -> tuple[PeakNode | None, list[LiveTensor]]:
    """The node that is running, and what is live, largest first."""
    node, tensors = _at_peak(graph, as_run(graph, target), target, ())
    return node, sorted(tensors, key=lambda tensor: -tensor.bytes)


def _at_peak(
    written: Graph, liveness: Liveness, target: Target, inside: tuple[str, ...]
) -> tuple[PeakNode | None, list[LiveTensor]]:
    if not liveness.graph.nodes:
        return None, []
    step = int(liveness.live.argmax())
    node, extra = liveness.graph.nodes[step], liveness.inside.get(step, 0)
    here = PeakNode(
        node.name, node.op.kind, tuple(_as_written(name, written) for name in node.writes), inside
    )
    buffers = [buffer for buffer in liveness.at_peak() if buffer.size]
    if extra and node.op.graphs:
        runs = ((body, as_run(body, target)) for body in running_bodies(node, liveness.graph))
        body, inner = max(runs, key=lambda pair: pair[1].peak)
        # A branch writes the results of its If, so they count among its own tensors.
        around = [b for b in buffers if node.op.kind != "If" or b.name not in node.writes]
        if sum(buffer.size for buffer in around) + inner.peak == liveness.peak:
            deepest, tensors = _at_peak(body, inner, target, (*inside, node.name or node.op.kind))
            return deepest, [_live(buffer, written, liveness, inside) for buffer in around] + tensors
    tensors = [_live(buffer, written, liveness, inside) for buffer in buffers]
    if extra:
        note = (
            "the result of every trip, until they are joined" if node.op.graphs else "the kernel's workspace"
        )
        tensors.append(LiveTensor(here.outputs[0], node.name, here.op, "", None, None, extra, inside, note))
    return here, tensors


def _live(buffer: Buffer, written: Graph, liveness: Liveness, inside: tuple[str, ...]) -> LiveTensor:
    tensor, node = liveness.graph.type_of(buffer.name), liveness.graph.producers[buffer.name]
    name, shape = _as_written(buffer.name, written), tensor.shape
    return LiveTensor(
        name=name,
        producer=node.name,
        op=node.op.kind,
        dtype=TensorProto.DataType.Name(tensor.dtype).lower() if tensor.dtype else "",
        shape=None if shape is None else tuple(map(str, shape)),
        size=None
        if shape is None or not tensor.dtype
        else str(ceildiv(product(shape) * BITS[tensor.dtype], 8)),
        bytes=buffer.size,
        inside=inside,
        note="" if name == buffer.name else "a copy that ONNX Runtime makes for one of its readers",
    )


def _as_written(name: str, written: Graph) -> str:
    """The name in the file of a tensor that the runtime may have copied at load."""
    return name if name in written.producers else name.rpartition(" (copy ")[0]

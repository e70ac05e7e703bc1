"""Adds up what a graph uses in a runtime."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eopt.cost_models.back_end import NodeInfo
from eopt.cost_models.objectives import CostModel, Usage, is_allowed
from eopt.cost_models.operators import ROW_COPY_SHARE, Load, load_of
from eopt.ir.errors import OptionError
from eopt.ir.graph import MOST_COUNTED, Graph, Node, Op, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.liveness import Liveness, as_run, branch_taken, stacked_results
from eopt.ir.ops import traits
from eopt.ir.ops.records import RECORDS, record_of
from eopt.ir.packaging import Packaging
from eopt.ir.shapes.dims import Dim, estimate
from eopt.ir.shapes.points import SizePoint
from eopt.ir.targets.ownership import stored_bytes
from eopt.ir.targets.target import Target
from eopt.ir.targets.widening import as_float32, widening_of
from eopt.ir.tile_sizes import on_average

# Nanoseconds at each of a meter's sizes on its first count of threads, then on its second, and so on.
Works: TypeAlias = NDArray[np.float64]


class Workpiece(NamedTuple):
    """All that a node's work depends on. The `converted` tensors go between float16 and float32."""

    op: Op
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    has_stored_weight: bool = True
    converted: tuple[TensorType, ...] = ()


@dataclass(frozen=True, eq=False)
class Meter:
    """Memory is measured at the sizes that types are estimated at, and work also at the other `points`.

    If it `unrolls`, the back end has no control flow, and a plan may add no Loop, Scan or If. Without
    `bans`, it allows the operators that the cost model forbids.
    """

    cost: CostModel
    target: Target
    points: tuple[SizePoint, ...] = ()
    threads: tuple[int, ...] = (1,)
    packaging: Packaging = Packaging()  # noqa: RUF009 (it is frozen)
    unrolls: bool = False
    bans: bool = True

    def packaged(self, packaging: Packaging) -> Meter:
        return self if packaging == self.packaging else replace(self, packaging=packaging)

    @property
    def columns(self) -> int:
        """The length of its `Works`."""
        return (1 + len(self.points)) * len(self.threads)

    def columns_at(self, works: Sequence[float], points: Sequence[int]) -> tuple[float, ...]:
        """As a meter with only these of the points would lay them out."""
        by_threads = np.reshape(works, (-1, 1 + len(self.points)))
        return tuple(by_threads[:, [0, *(1 + index for index in points)]].ravel().tolist())

    def node_work(self, node: Node, graph: Graph) -> float:
        return float(self.works(self.workpiece(node, graph))[0])

    def workpiece(
        self, node: Node, graph: Graph, tile: Sequence[TensorType] = (), is_unpacked: bool = False
    ) -> Workpiece:
        """`tile` has other types for the operands and then the results, to price a slice of the node.

        With `is_unpacked` the runtime cannot lay its weight out at load, although that is stored.
        """
        names, count = (*node.inputs, *node.outputs), len(node.inputs)
        types, slot = tuple(tile) or graph.types_of(names), record_of(node.op.kind).weight_slot
        is_stored = not is_unpacked and (slot >= count or names[slot] in graph.constants)
        if node not in (widening := widening_of(graph, self.target)).nodes:
            op = node.op if is_stored else self.target.with_transpose_taken(node, graph)
            return Workpiece(op, types[:count], types[count:], is_stored)
        at_load = () if is_unpacked else graph.constants
        pairs = zip(names, types, strict=True)
        converted = tuple(t for name, t in pairs if name in widening.converted and name not in at_load)
        return Workpiece(node.op, as_float32(types[:count]), as_float32(types[count:]), is_stored, converted)

    def unpacking_works(self, node: Node, slot: int, graph: Graph) -> Works:
        """What a run of the node takes more if this operand is not known at load."""
        unpacked = self.workpiece(node, graph, is_unpacked=True)
        if slot != record_of(node.op.kind).weight_slot:
            return 0 * self.works(unpacked)
        return self.works(unpacked) - self.works(self.workpiece(node, graph)._replace(has_stored_weight=True))

    @memoized
    def loads(self, piece: Workpiece) -> NDArray[np.float64]:
        """A row for each field of `Load`, and a column for each size."""
        inputs, outputs = (tuple(map(on_average, types)) for types in (piece.inputs, piece.outputs))

        def load(typed: Callable[[tuple[TensorType, ...]], tuple[TensorType, ...]]) -> Load:
            own = load_of(piece.op, typed(inputs), typed(outputs), piece.has_stored_weight)
            if self._prices_nodes:
                own = self._repriced(own, NodeInfo.of(piece.op, typed(inputs), typed(outputs), own.flops))
            conversions = sum(tensor.elements for tensor in typed(piece.converted))
            return own._replace(effort=own.effort + _CONVERSION_EFFORT * conversions) if conversions else own

        first = load(tuple)
        if all(tensor.static_shape is not None for tensor in (*piece.inputs, *piece.outputs)):
            return np.array([first] * (1 + len(self.points)), np.float64).T
        return np.array([first, *(load(point.types) for point in self.points)], np.float64).T

    @cached_property
    def _prices_nodes(self) -> bool:
        return bool(self.cost.operator_prices) or type(self.cost).node_time is not CostModel.node_time

    def _repriced(self, load: Load, node: NodeInfo) -> Load:
        """A load that takes the cost model's own time for the node, so that tiles and threads share that."""
        estimate = self.cost.work(load) - self.cost.ns_per_node
        time: object = self.cost.node_time(node, estimate)
        if time == estimate:
            return load
        if not (isinstance(time, Real) and 0 <= float(time) < math.inf):
            raise OptionError(
                f"node_time gave {time!r} for a {node.operator}, which is no time in nanoseconds"
            )
        effort = min(float(time) * self.cost.flops_per_ns, MOST_COUNTED)
        return Load(load.flops, effort, 0, load.lanes if load.effort else 1)

    @cached_property
    def allows(self) -> Callable[[str], bool]:
        """Whether the back end has an operator."""
        return cache(lambda kind: not self.bans or is_allowed(self.cost, kind))

    @cached_property
    def forbids_any(self) -> bool:
        """Of the operators that eopt knows, and so could bring in."""
        return not all(map(self.allows, RECORDS))

    def forbidden(self, graph: Graph) -> list[Node]:
        return [node for part in graph.walk() for node in part.nodes if not self.allows(node.op.kind)]

    @memoized
    def works(self, piece: Workpiece) -> Works:
        return self.times(*self.loads(piece)[1:])

    def times(self, effort: ArrayLike, bytes_moved: ArrayLike, lanes: ArrayLike | None = None) -> Works:
        """For the fields of loads, whose last axis has an entry for each size."""
        threads = np.repeat(self.threads, 1 + len(self.points))
        if lanes is not None:
            threads = np.clip(self.on_all_threads(lanes), 1, threads)
        return self.cost.times(self.on_all_threads(effort), self.on_all_threads(bytes_moved), threads)

    def copying(self, tensor: TensorType, shares: ArrayLike = 1.0, on_threads: bool = False) -> Works:
        """Gather and Concat copy `on_threads`, and Slice does not."""
        moved = 2 * ROW_COPY_SHARE * self.bytes_of(tensor) * np.asarray(shares)
        return self.times(0 * moved + on_threads, moved)

    def on_all_threads(self, values: ArrayLike) -> NDArray[np.float64]:
        """A figure for each size, laid out like `Works`."""
        return np.concatenate([np.asarray(values, np.float64)] * len(self.threads), -1)

    def values(self, dim: Dim) -> NDArray[np.float64]:
        """At each size."""
        found = (estimate(dim), *(point.value(dim) for point in self.points))
        return np.array([min(max(value, 0), MOST_COUNTED) for value in found], np.float64)

    @memoized
    def bytes_of(self, tensor: TensorType) -> NDArray[np.float64]:
        """At each size."""
        return np.array([tensor.nbytes, *(point.typed(tensor).nbytes for point in self.points)], np.float64)

    @property
    def arena_overhead(self) -> float:
        """What the runtime holds beyond each live byte of intermediates."""
        return self.target.fragmentation + self.target.second_block * (not self.packaging.wrapped)

    @property
    def bytes_per_node(self) -> int:
        return self.target.bytes_per_node + self.target.bytes_per_wrapped_node * self.packaging.wrapped

    def working_bytes(self, peak: float, scratch: float, outputs: float = 0) -> int:
        """`scratch` is the peak without the `outputs`, which seldom fit into the fragments of an arena."""
        return int(outputs + (1 + self.arena_overhead) * scratch if self.arena_overhead else peak)

    def working_in(self, run: Liveness) -> int:
        return self.working_bytes(run.peak, run.scratch.max(initial=0), run.output_bytes)

    def usage(self, graph: Graph) -> Usage:
        return self.leanest([graph])[1]

    def leanest(self, listings: Iterable[Graph]) -> tuple[Graph, Usage]:
        """The first with the fewest working bytes."""
        runs = ((graph, as_run(graph, self.target)) for graph in listings)
        graph, liveness = min(runs, key=lambda entry: self.working_in(entry[1]))
        flops, works, loaded_bytes, loaded_nodes = self._totals(liveness.graph, graph)
        parts = list(graph.walk())
        usage = Usage(
            peak_bytes=liveness.peak,
            working_bytes=self.working_in(liveness),
            stored_bytes=stored_bytes(graph),
            loaded_bytes=loaded_bytes,
            node_bytes=loaded_nodes * self.bytes_per_node,
            flops=int(flops),
            work=float(works[0]),
            nodes=sum(len(part.nodes) for part in parts),
            process_bytes=self.target.process_bytes,
            folding_bytes=sum(self.folding_bytes(part) for part in parts),
            range_work=tuple(works.tolist()),
            session_bytes=self.target.session_bytes,
            forbidden_nodes=len(self.forbidden(graph)),
        )
        return graph, self._with_weight_memory(usage, graph)

    def repriced(self, usage: Usage, graph: Graph, earlier: Meter) -> Usage:
        """`usage` is the graph's by the `earlier` meter: in another packaging, or with other options."""
        working = self.working_in(as_run(graph, self.target))
        nodes = usage.node_bytes * self.bytes_per_node // (earlier.bytes_per_node or 1)
        return self._with_weight_memory(replace(usage, working_bytes=working, node_bytes=nodes), graph)

    def _with_weight_memory(self, usage: Usage, graph: Graph) -> Usage:
        weights = self.target.weight_memory(graph, self.packaging)
        mapped = min(weights.mapped, usage.loaded_bytes)
        copied = max(weights.private - (usage.loaded_bytes - mapped), 0)
        spike = max(weights.loading - (usage.loaded_bytes - mapped + copied), 0)
        highest = max(spike + weights.paged_at_load, usage.working_bytes + weights.paged_in_runs)
        paged = self.target.code_bytes + highest - max(spike, usage.working_bytes)
        return replace(usage, mapped_bytes=mapped, copied_bytes=copied, spike_bytes=spike, paged_bytes=paged)

    def folding_bytes(self, graph: Graph) -> int:
        folded = self.target.folded(graph)
        passing = (n for n in folded if all(folded.issuperset(r.writes) for r in graph.consumers.get(n, ())))
        return sum(graph.type_of(name).nbytes for name in passing if name not in graph.outputs)

    def _totals(
        self, loaded: Graph, written: Graph, depth: int = 0, outer: Collection[str] = ()
    ) -> tuple[float, Works, int, int]:
        """FLOPs, work, bytes of weights and nodes, subgraphs included. `outer` are its parent's weights."""

        def piece_of(node: Node) -> Workpiece:
            is_unpacked = self.target.leaves_unpacked(node.op, depth)
            piece = self.workpiece(node, loaded, (), is_unpacked)
            slot = record_of(node.op.kind).weight_slot
            is_captured = any(name in outer for name in node.inputs[slot : slot + 1])
            is_captured &= node.op.kind in traits.PACKS_WEIGHT or self.target.leaves_unpacked(node.op, 2)
            return piece._replace(has_stored_weight=True) if is_captured and not is_unpacked else piece

        free, weights, nodes = self.target.idle(written), loaded.weight_bytes, len(loaded.nodes)
        running = [node for node in loaded.nodes if free.isdisjoint(node.writes)]
        pieces = Counter(map(piece_of, running))
        flops = sum(count * float(self.loads(piece)[0, 0]) for piece, count in pieces.items())
        works = np.zeros(self.columns)
        for piece, count in pieces.items():
            works += count * self.works(piece)
        for node in (node for node in running if node.op.graphs):
            bodies = [
                self._totals(self.target.loaded(body), body, depth + 1, loaded.constants)
                for body in node.op.graphs
            ]
            trips, runs = self.trips(node, loaded), self._runs(node, loaded)
            flops += float(trips[0]) * max(
                body[0] * bool(run[0]) for body, run in zip(bodies, runs, strict=True)
            )
            each = self.on_all_threads(runs) * [body[1] for body in bodies]
            works += self.on_all_threads(trips) * (each.max(0) + TRIP_NODES * self.cost.ns_per_node)
            works += ENTRY_NODES * self.cost.ns_per_node
            weights, nodes = weights + sum(b[2] for b in bodies), nodes + sum(b[3] for b in bodies)
            for body in node.op.graphs:
                weights += self.target.unreleased_bytes((n for n, _ in self.target.packed(body)), body)
        return flops, works, weights, nodes

    def each_run(self, graph: Graph) -> Iterator[tuple[Node, Node, Graph, Works]]:
        """For every node: the one of this graph that holds it, itself, its graph, and how often it runs."""
        once = np.ones(self.columns)
        for top in graph.nodes:
            yield top, top, graph, once
            for body, runs in zip(
                top.op.graphs, self._runs(top, graph) if top.op.graphs else (), strict=True
            ):
                times = self.on_all_threads(runs * self.trips(top, graph))
                yield from ((top, node, part, times * inner) for _, node, part, inner in self.each_run(body))

    def _runs(self, node: Node, graph: Graph) -> NDArray[np.bool_]:
        """Whether each subgraph may run, at each size."""
        if (taken := branch_taken(node, graph)) is None:
            return np.full((len(node.op.graphs), 1 + len(self.points)), True)
        first = node.op.get("then_branch")
        return np.array([(self.values(taken) > 0) == (body is first) for body in node.op.graphs])

    def trips(self, node: Node, graph: Graph) -> NDArray[np.float64]:
        """How often a subgraph runs at each size, or 1 where that is unknown."""
        counts: list[Dim] = []
        if node.op.kind == "Loop":
            counts += [tensor.shape[0] for tensor in stacked_results(node, graph) if tensor.shape]
            counts += graph.type_of(node.inputs[0]).items or ()
        elif node.op.kind == "Scan" and (shape := graph.type_of(node.inputs[-1]).shape):
            counts.append(shape[(node.op.get("scan_input_axes") or (0,))[-1] % len(shape)])
        return reduce(np.minimum, map(self.values, counts or [1]))


# An If or a Loop takes about as long to set up as dispatching this many nodes, and each trip that many.
ENTRY_NODES, TRIP_NODES = 10, 2
# For each element that goes between float16 and float32.
_CONVERSION_EFFORT = 50


def with_more_work(usage: Usage, added: ArrayLike) -> Usage:
    """`added` is laid out like `Works`, or is the same at every size. Less than nothing is never left."""
    before = np.array(usage.range_work or [usage.work])
    works = np.maximum(before + np.asarray(added), before / 1000).tolist()
    return replace(usage, work=works[0], range_work=tuple(works))

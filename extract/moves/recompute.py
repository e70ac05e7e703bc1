"""Drops tensors between two uses and computes them again, the least work for a byte first.

Dropping one before its first use only delays it, and is free.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from eopt.extract.decisions import Candidate, Decision, Proposal
from eopt.extract.moves.branch import Branch
from eopt.extract.moves.sweep import swept
from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tuning import MAX_RECIPE_NODES
from eopt.ir.graph import Graph, Node
from eopt.ir.liveness import Buffer


def recompute(branch: Branch) -> Sequence[Candidate]:
    return branch.go_on(*branch.plans, swept(branch, branch.plans[-1], Recomputer))


def recompute_after_tiles(branch: Branch) -> Sequence[Candidate]:
    """Tiles leave another peak, where other tensors are worth dropping."""
    return recompute(branch)


@dataclass(frozen=True, eq=False)
class Eviction:
    """`buffer` is not held after step `after`; `recipe` makes it again just before step `before`.

    The recipe reads `needs`, which live until then if they did not already, and takes `extra` bytes.
    Its `copied` nodes run once more, and the others only move.
    """

    buffer: Buffer
    after: int
    before: int
    recipe: tuple[Node, ...]
    needs: tuple[Buffer, ...]
    extra: int
    work: float
    copied: tuple[Node, ...]

    @property
    def gain(self) -> int:
        return self.buffer.size - sum(need.size for need in self.needs if need.end <= self.before)

    @property
    def area(self) -> int:
        return self.gain * (self.before - self.after - 1)

    def apply(self, live: NDArray[np.float64], sign: int = 1) -> None:
        live[self.after + 1 : self.before] -= sign * self.buffer.size
        live[self.before] += sign * self.extra
        for need in self.needs:
            live[need.end : self.before] += sign * need.size

    def spoils(self, other: Eviction) -> bool:
        return self.after < other.before < self.before and any(need is self.buffer for need in other.needs)


class Recomputer:
    def __init__(self, scheduled: ScheduledGraph) -> None:
        self.scheduled, self._liveness, self._graph = scheduled, scheduled.liveness, scheduled.graph
        self._aliases: dict[str, list[str]] = {}
        for name, buffer in self._liveness.home.items():
            self._aliases.setdefault(buffer.name, []).append(name)
        above = np.concatenate([[0], np.cumsum(scheduled.profile > scheduled.floor)])
        choices = [
            stages
            for buffer in self._liveness.buffers
            if not buffer.is_output and buffer.size and above[buffer.end - 1] > above[buffer.start + 1]
            for after, before in itertools.pairwise(self._touches(buffer))
            if scheduled.context.has_time()
            if above[before] > above[after + 1] and (stages := list(self._stages(buffer, after, before)))
        ]
        # A short recipe is cheap but keeps its operands alive; a low level needs the long one.
        thrifty = [min(reversed(stages), key=lambda e: e.work / e.gain) for stages in choices]
        thorough = [max(stages, key=lambda e: e.gain) for stages in choices]
        # Cheap evictions can stand in the way of large ones, so the lowest levels take the large ones first.
        self._menus = [
            sorted(thrifty, key=lambda e: (e.work / e.gain, -e.area)),
            sorted(thrifty, key=lambda e: e.work / e.area),
            sorted(thorough, key=lambda e: -e.area),
        ]
        self._lowest = [self._greedy(menu, scheduled.floor) for menu in self._menus]
        self.levels: Sequence[float] = [*dict(self._lowest), scheduled.profile.max(initial=0) - 1]

    def _steps(self, name: str) -> Iterator[int]:
        return (self._liveness.position[reader] for reader in self._graph.consumers.get(name, ()))

    def _touches(self, buffer: Buffer) -> list[int]:
        """The steps that make the buffer or read its data. Making a view does neither."""
        views = {self._liveness.position[self._graph.producers[name]] for name in self._aliases[buffer.name]}
        reads = {step for name in self._aliases[buffer.name] for step in self._steps(name)}
        return [buffer.start, *sorted(reads - views)]

    def _stages(self, buffer: Buffer, after: int, before: int) -> Iterator[Eviction]:
        """Grows a recipe back through the largest operand that is gone."""
        liveness, graph = self._liveness, self._graph
        pending = [n for n in self._aliases[buffer.name] if liveness.position[graph.producers[n]] < before]
        recipe: dict[Node, None] = {}
        operands: dict[str, Buffer] = {}
        while pending and len(recipe) < MAX_RECIPE_NODES:
            for node in dict.fromkeys(graph.producers[name] for name in pending):
                is_wide = max(len(operands) + len(node.reads), len(node.writes)) > MAX_RECIPE_NODES
                if is_wide or not self.scheduled.may_copy(node):
                    return
                recipe[node] = None
                operands |= {name: liveness.home[name] for name in node.reads if name in liveness.home}
            operands = {name: home for name, home in operands.items() if graph.producers[name] not in recipe}
            gone = {name: home for name, home in operands.items() if home.end <= before}
            if sum({home.name: home.size for home in gone.values()}.values()) < buffer.size:
                needs = list({need.name: need for need in operands.values()}.values())
                yield self._eviction(buffer, after, before, list(recipe), needs)
            pending = [max(gone, key=lambda name: gone[name].size)] if gone else []

    def _eviction(
        self, buffer: Buffer, after: int, before: int, recipe: list[Node], needs: list[Buffer]
    ) -> Eviction:
        liveness, graph, meter = self._liveness, self._graph, self.scheduled.context.meter
        recipe.sort(key=liveness.position.__getitem__)
        # A node is only moved if nothing that stays behind reads it.
        moved: set[Node] = set()
        for node in reversed(recipe if after == buffer.start else []):
            readers = [
                r
                for name in node.writes
                if liveness.home.get(name) is not buffer
                for r in graph.consumers.get(name, ())
            ]
            if moved.issuperset(readers) and not any(name in graph.outputs for name in node.writes):
                moved.add(node)
        copied = tuple(node for node in recipe if node not in moved)
        held = {need.name for need in needs if need.end > before}
        own = [
            {
                b.name: b.size
                for b in map(liveness.home.get, (*n.reads, *n.writes))
                if b and b.name not in held
            }
            for n in recipe
        ]
        results = sum(
            b.size for b in map(liveness.home.get, graph.nodes[before].writes) if b and b.start == before
        )
        inside = (liveness.inside.get(liveness.position[node], 0) for node in recipe)
        extra = max(
            max(sum(sizes.values(), more) for sizes, more in zip(own, inside, strict=True))
            - buffer.size
            - results,
            0,
        )
        work = sum(self.scheduled.copy_works(node).item(0) for node in copied) + meter.cost.ns_per_node / 100
        return Eviction(buffer, after, before, tuple(recipe), tuple(needs), extra, work, copied)

    def _greedy(self, menu: Sequence[Eviction], level: float) -> tuple[float, list[Eviction]]:
        live = self.scheduled.profile.copy()
        taken: list[Eviction] = []
        by_buffer: dict[str, list[Eviction]] = {}
        for eviction in itertools.takewhile(lambda _: self.scheduled.context.has_time(), menu):
            names = [buffer.name for buffer in (eviction.buffer, *eviction.needs)]
            if live[eviction.after + 1 : eviction.before].max() <= level or any(
                other.spoils(eviction) or eviction.spoils(other)
                for n in names
                for other in by_buffer.get(n, ())
            ):
                continue
            eviction.apply(live)
            taken.append(eviction)
            for name in names:
                by_buffer.setdefault(name, []).append(eviction)
        # Later, larger evictions can make earlier ones needless; the dearest get the first chance to go.
        reached, kept = max(level, live.max()), []
        for eviction in sorted(taken, key=lambda eviction: -eviction.work):
            eviction.apply(live, -1)
            if live[eviction.after + 1 : eviction.before].max() > reached:
                eviction.apply(live)
                kept.append(eviction)
        return float(live.max()), kept

    def at(self, level: float) -> Proposal | None:
        tries = [
            entry
            for menu, lowest in zip(self._menus, self._lowest, strict=True)
            if lowest[0] <= level
            for entry in (self._greedy(menu, level), lowest)
        ]
        reached, taken = min(
            tries, key=lambda entry: (entry[0] > level, sum(e.work for e in entry[1])), default=(0, [])
        )
        if not taken:
            return None
        nodes = sum(len(eviction.recipe) for eviction in taken)
        copies = [self.scheduled.copy_works(node) for eviction in taken for node in eviction.copied]
        work, works = sum(eviction.work for eviction in taken), np.sum(copies, 0) if copies else None
        return Proposal(reached, work, nodes, partial(self._build, taken), works_added=works)

    def _build(self, taken: Sequence[Eviction]) -> tuple[Graph, list[Decision]]:
        builder = self.scheduled.builder()
        due: dict[int, list[Eviction]] = {}
        for eviction in sorted(taken, key=lambda eviction: eviction.buffer.start):
            due.setdefault(eviction.before, []).append(eviction)
        current: dict[str, str] = {}
        copies: dict[str, list[str]] = {}
        for step, node in enumerate(self._graph.nodes):
            for eviction in due.get(step, ()):
                fresh: dict[str, str] = {}
                for part in eviction.recipe:
                    is_first = fresh.keys().isdisjoint(part.reads)
                    copy = builder.copy_of(part, ChainMap(fresh, current), "again")
                    builder.nodes.append(replace(copy, pinned=True) if is_first else copy)
                for name, again in fresh.items():
                    copies.setdefault(name, []).append(again)
                self.scheduled.context.recomputable.update(fresh.values())
                current |= {
                    name: fresh[name] for name in self._aliases[eviction.buffer.name] if name in fresh
                }
            builder.nodes.append(node if current.keys().isdisjoint(node.reads) else node.reading(current))
        built = _with_first_names(builder.graph().pruned(), copies)
        return built, [self._decision(eviction) for eviction in sorted(taken, key=lambda e: e.before)]

    def _decision(self, eviction: Eviction) -> Decision:
        reader = self._graph.nodes[eviction.before]
        is_delay = eviction.after == eviction.buffer.start
        recipe = " → ".join(node.op.name for node in eviction.recipe)
        detail = (
            f"{recipe} runs {'only' if is_delay else 'again'} just before {reader.op.name} {reader.writes[0]}"
        )
        return Decision(
            "delayed" if is_delay else "recomputed",
            (eviction.buffer.name,),
            detail,
            eviction.gain,
            eviction.work,
        )


def _with_first_names(graph: Graph, copies: dict[str, list[str]]) -> Graph:
    """Where an original is gone, its first copy takes its name."""
    back = {
        first: name
        for name, some in copies.items()
        if name not in graph.producers
        and (first := next((copy for copy in some if copy in graph.producers), None))
    }
    nodes = [
        node if back.keys().isdisjoint((*node.reads, *node.writes)) else node.renamed(back)
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes)

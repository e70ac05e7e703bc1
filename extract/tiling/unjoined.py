"""Decides which results of a cover's regions stay in their stacks.

A result that cannot be joined under the level must stay, and then all its readers must be in loops along its
axis. The cover is sought as if they were. Where they are not, that becomes a demand on the next try, and if
that fails too, the result must be joined.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from eopt.extract.scheduled import ScheduledGraph
from eopt.extract.tiling.cuts import Cut, Piece, data_slots
from eopt.extract.tiling.pricing import Tiling
from eopt.extract.tiling.spans import Span


class Unjoined:
    """`can_do_without` says whether a span's loop finds its sizes without asking these tensors."""

    def __init__(
        self, scheduled: ScheduledGraph, level: float, can_do_without: Callable[[Span, Collection[str]], bool]
    ) -> None:
        self._scheduled, self._level, self._can_do_without = scheduled, level, can_do_without
        self.demanded: dict[str, Cut] = {}
        self._joined: set[str] = set()

    def too_large(self, span: Span) -> list[Piece]:
        """The results that cannot be joined under the level."""
        return [piece for piece in span.sliced_results if span.joining_peak(piece[0]) > self._level]

    def is_read_by(self, span: Span) -> bool:
        return not self.demanded.keys().isdisjoint(span.reads)

    def allows(self, span: Span) -> bool:
        """Whether each result can be joined or may stay, and each demanded tensor is taken as its stack."""
        if any(piece not in span.stackable or piece[0] in self._joined for piece in self.too_large(span)):
            return False
        if not self.demanded:
            return True
        made = (cut == self.demanded.get(name, cut) for name, cut in span.sliced_results)
        read = (self._takes(span, (name, cut)) for name, cut in self.demanded.items() if name in span.reads)
        return all(made) and all(read)

    def readers(self) -> Iterator[int]:
        """The steps that must be in a loop."""
        graph, position = self._scheduled.graph, self._scheduled.liveness.position
        return (position[reader] for name in self.demanded for reader in graph.consumers[name])

    def staying(self, tiled: Sequence[tuple[Span, Tiling]]) -> tuple[set[str], list[Piece]]:
        """The stacks of this cover that need no join, and those that must stay and cannot."""
        graph, staying, unmet = self._scheduled.graph, set[str](), list[Piece]()
        looped = {node: span for span, tiling in tiled if not tiling.unrolled for node in span.part}
        for span in (span for span, tiling in tiled if tiling.is_stream):
            for piece in self.too_large(span):
                readers = {looped.get(reader) for reader in graph.consumers.get(piece[0], ())} - {span}
                names = {piece[0], *staying}
                if piece in span.stackable and all(
                    other and self._takes(other, piece) and self._can_do_without(other, names)
                    for other in readers
                ):
                    staying.add(piece[0])
                else:
                    unmet.append(piece)
        return staying, unmet

    def insist_on(self, unmet: Sequence[Piece]) -> None:
        for name, cut in unmet:
            if self.demanded.pop(name, None):
                self._joined.add(name)
            else:
                self.demanded[name] = cut

    def give_up(self) -> bool:
        """Withdraws the demands, and says whether there were any."""
        had_some = bool(self.demanded)
        self._joined.update(self.demanded)
        self.demanded.clear()
        return had_some

    def _takes(self, span: Span, piece: Piece) -> bool:
        """Whether the span's loop makes the tensor, or else is all that reads it there and slices it so."""
        (name, cut), graph = piece, self._scheduled.graph
        if graph.producers[name] in span.members:
            return True
        position = self._scheduled.liveness.position
        readers = [node for node in graph.consumers[name] if span.first <= position[node] <= span.last]
        slots = (
            slot for node in readers if node in span.members for slot in data_slots(node, span.band[node])
        )
        return span.members.issuperset(readers) and {own for read, own in slots if read == name} == {cut}

"""Finds where two models that give different results part ways."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eopt.executor.measure.runs import observe_shapes, readable_tensors
from eopt.executor.sessions import Feeds, Session, SessionMode, exposing
from eopt.executor.verify.standards import Standards
from eopt.ir.graph import Model
from eopt.ir.indices import Index
from eopt.ir.onnx.load import Source, load
from eopt.ir.packaging import unwrapped

# A limit that protects the search: the elements of intermediate tensors that one run brings back.
PROBE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Subject:
    """A model as the runtime is given it, its structure, and a form of it whose inner tensors can be read.

    Its sessions give only the `slices` of some outputs.
    """

    source: Source
    model: Model
    opened: Source | Model
    slices: Mapping[str, Index] = field(default_factory=dict)

    @staticmethod
    def of(source: Source) -> Subject:
        model = unwrapped(given := load(source))
        return Subject(source, model, source if model is given else model)

    def session(self, settings: SessionMode, tensors: Sequence[str] = ()) -> Session:
        """A session that can return `tensors` besides the model's outputs."""
        inner = [name for name in tensors if name not in self.model.graph.outputs]
        return Session(self.opened if inner else self.source, settings, exposing(inner), self.slices)

    def fetch(self, settings: SessionMode, feeds: Feeds, tensors: Sequence[str]) -> dict[str, Any]:
        return self.session(settings, tensors).run(feeds, tensors)


def first_divergence(
    a: Subject,
    b: Subject,
    outputs: Sequence[str],
    feeds: Feeds,
    *,
    settings: SessionMode,
    standards: Standards,
    ignored: Collection[str],
) -> str | None:
    """The first tensor on A's way to `outputs` that B has too, with another value."""
    needed = replace(a.model.graph, outputs=tuple(outputs)).pruned()
    in_b = b.model.graph.producers.keys() | b.model.graph.constants.keys()
    shapes = observe_shapes(a.model, feeds)
    shared = [name for name in needed.producers if name in in_b and name in shapes and name not in ignored]
    for batch in _batches(readable_tensors(b.opened, shared, b.model.graph.outputs), shapes):
        wanted, got = a.fetch(settings, feeds, batch), b.fetch(settings, feeds, batch)
        for name in batch:
            if standards.gap(name, settings, wanted.pop(name), got.pop(name)).problem:
                return name
    return None


def _batches(names: Sequence[str], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[list[str]]:
    batch: list[str] = []
    elements = 0
    for name in names:
        size = math.prod(shapes[name])
        if batch and elements + size > PROBE_ELEMENTS:
            yield batch
            batch, elements = [], 0
        batch.append(name)
        elements += size
    if batch:
        yield batch

"""Computes constants, holding only the intermediates that are still needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import Array, Constant, FileRange
from eopt.ir.errors import OutputError
from eopt.ir.graph import Evaluator, Graph, Node, TensorType
from eopt.ir.host.files import InputFile
from eopt.ir.host.interrupts import interruptibly


class ConstantFolder:
    """Large results wait in a scratch file until the model is written."""

    def __init__(
        self, evaluator: Evaluator, scratch: Path, max_bytes: int, has_time_for: Callable[[Node, Graph], bool]
    ) -> None:
        """A kernel cannot be stopped, so `has_time_for` is asked before each."""
        self._evaluator, self._scratch, self.max_bytes = evaluator, scratch, max_bytes
        self._has_time_for = has_time_for

    def compute(self, graph: Graph, wanted: Collection[str]) -> dict[str, Constant]:
        """The values of the `wanted` tensors, without those that the runtime cannot compute."""
        recipe = replace(graph, outputs=tuple(wanted)).pruned()
        held: dict[str, Array] = {}
        results: dict[str, Constant] = {}
        for node in recipe.nodes:
            too_large = any(tensor.nbytes > self.max_bytes for tensor in recipe.types_of(node.writes))
            is_ready = all(name in held or name in recipe.constants for name in node.reads)
            if is_ready and not too_large and self._has_time_for(node, recipe):
                for name, value in self._results(node, recipe, held):
                    if name in recipe.consumers:
                        held[name] = value
                    if name in wanted:
                        results[name] = self._kept(Constant.of(_as_typed(value, recipe.type_of(name))))
            for name in node.reads:
                if recipe.consumers[name][-1] is node:
                    held.pop(name, None)
        return results

    def _results(self, node: Node, recipe: Graph, held: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """A float16 result stays float32 for as long as the runtime would leave it so."""
        widens = self._evaluator.widens(node.op, [tensor.dtype for tensor in recipe.types_of(node.inputs)])

        def operand(name: str) -> Array:
            array = held[name] if name in held else recipe.constants[name].array()
            if not widens:
                return _as_typed(array, recipe.type_of(name))
            return array.astype(np.float32) if array.dtype == np.float16 else array

        inputs = [operand(name) if name else None for name in node.inputs]
        values = (
            interruptibly(self._evaluator.run, node.op, inputs, [bool(name) for name in node.outputs]) or ()
        )
        return zip(node.writes, (value for value in values if value is not None), strict=False)

    def _kept(self, constant: Constant) -> Constant:
        if constant.is_small or not isinstance(constant.source, bytes):
            return constant
        try:
            with self._scratch.open("ab") as file:
                place = FileRange(InputFile(self._scratch), file.tell(), file.write(constant.source))
        except OSError as problem:
            raise OutputError(
                f"cannot write to the temporary folder {self._scratch.parent}: {problem.strerror}"
            ) from None
        return replace(constant, source=place)


def _as_typed(array: Array, tensor: TensorType) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float16, copy=False) if tensor.dtype == TensorProto.FLOAT16 else array

"""Types the results of one node from the types of its operands, and remembers the answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

from eopt.ir.constants import KNOWN_ELEMENTS, Constant, Pool
from eopt.ir.elements import numpy_dtype
from eopt.ir.graph import UNKNOWN, Evaluator, Op, Shape, TensorType
from eopt.ir.onnx import forms
from eopt.ir.onnx.attributes import has_reference
from eopt.ir.onnx.schemas import LEGACY, ODD
from eopt.ir.ops import traits
from eopt.ir.ops.contents import ITEM_RANGES, SIZE_TYPES
from eopt.ir.ops.formulas import declared_types
from eopt.ir.ops.records import is_reviewed, record_of
from eopt.ir.ops.site import (
    LARGEST_SIZE,
    LONGEST_EXPRESSION,
    IllTypedError,
    Site,
    UnprovenError,
    complexity,
    is_exact,
    is_guess,
    require,
)
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Expr
from eopt.ir.shapes.dtypes import result_dtypes
from eopt.ir.shapes.fallback import ask_onnx
from eopt.ir.shapes.items import result_array, result_items

# A limit that protects the optimizer: the longest vector whose unknown items are given symbols.
TRACKED_ITEMS = 8


# Shape functions index and unpack freely: an operand of the wrong rank or length ends in one of these.
_MALFORMED = IllTypedError, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError

Operands = tuple[TensorType | None, ...]


@dataclass(frozen=True)
class Outcome:
    """Result types that may still hold guesses, and what the node needs in order to run."""

    types: tuple[TensorType, ...]
    has_guesses: bool = False
    equal: tuple[tuple[Dim, Dim], ...] = ()
    at_least: tuple[tuple[Dim, int], ...] = ()

    @cached_property
    def is_settled(self) -> bool:
        return not self.has_guesses and not any(map(is_open, self.types))


class NodeTyper:
    def __init__(self, evaluator: Evaluator, pool: Pool, opset: int) -> None:
        self._opset = opset
        self._evaluator = evaluator
        self._pool = pool
        self._outcomes: dict[tuple[Op, Operands, tuple[bool, ...]], Outcome | None] = {}
        self._constants: dict[Constant, TensorType] = {}
        self._types: dict[TensorType, TensorType] = {}

    def constant(self, constant: Constant) -> TensorType:
        if not constant.is_small:
            return self._shared(TensorType(constant.dtype, constant.shape))
        if constant not in self._constants:
            pooled = self._pool.intern(
                Constant.of(constant.array()) if callable(constant.source) else constant
            )
            if pooled not in self._constants:
                items = tuple(map(int, pooled.array().flat)) if pooled.dtype in ITEM_RANGES else None
                self._constants[pooled] = TensorType(pooled.dtype, pooled.shape, items, pooled)
            self._constants[constant] = self._constants[pooled]
        return self._constants[constant]

    def with_items(self, tensor: TensorType, items: tuple[Dim, ...]) -> TensorType:
        if not all(isinstance(item, int) for item in items):
            return replace(tensor, items=items)
        data = np.array(items, numpy_dtype(tensor.dtype)).tobytes()
        return self.constant(self._pool.intern(Constant(tensor.dtype, tensor.sizes, data)))

    def infer(self, op: Op, inputs: Operands, outputs: tuple[bool, ...]) -> Outcome | None:
        """None if the node is ill-typed."""
        key = op, inputs, outputs
        try:
            return self._outcomes[key]
        except KeyError:
            pass
        try:
            outcome = self._outcome(Site(op, inputs, outputs))
        except _MALFORMED:
            outcome = None
        self._outcomes[key] = outcome
        return outcome

    def _shared(self, tensor: TensorType) -> TensorType:
        """One object for equal types, which makes looking them up a matter of identity."""
        return self._types.setdefault(tensor, tensor)

    def _outcome(self, site: Site) -> Outcome:
        if (own := site.op.declaration) and own.like is not None and (model := site.inputs[own.like]):
            result = replace(model, items=None, constant=None)
            return Outcome((result, *[UNKNOWN] * (len(site.outputs) - 1)))
        if site.op.get(LEGACY) and has_reference(site.op):
            return Outcome((TensorType(guessed_bytes=guess_bytes(site.inputs)),) * len(site.outputs))
        is_known = not site.op.get(ODD) and is_reviewed(site.op.kind, self._opset)
        found = _dtypes_and_shapes(site) if is_known else [(dtype, None) for dtype in result_dtypes(site)]
        types = [
            TensorType(dtype, shape and _bounded(site, shape)) if wanted else UNKNOWN
            for (dtype, shape), wanted in zip(found, site.outputs, strict=True)
        ]
        sizes = [dim for tensor in types for dim in tensor.shape or ()]
        require(all(0 <= size <= LARGEST_SIZE for size in sizes if isinstance(size, int)))
        if any(map(_is_small, types)) or site.op.kind in traits.SELECTION:
            types = self._with_values(site, types)
        for index, tensor in enumerate(types):
            if tensor.shape is None and site.outputs[index]:
                types[index] = replace(tensor, guessed_bytes=guess_bytes(site.inputs))
        needs = [*site.at_least, *((size, 0) for size in sizes if isinstance(size, Expr))]
        return Outcome(
            tuple(map(self._shared, types)),
            site.guesses > 0 or any(map(is_guess, sizes)),
            tuple((left, right) for left, right in site.equal if left != right),
            tuple(
                (size, least) for size, least in needs if dims.lower_bound(size) < least and is_exact(size)
            ),
        )

    def _with_values(self, site: Site, types: list[TensorType]) -> list[TensorType]:
        if not forms.is_pure(site.op, site.inputs, site.outputs):
            return types
        is_constant = all(operand is None or operand.constant for operand in site.inputs)
        types = [self._with_value(site, index, tensor, is_constant) for index, tensor in enumerate(types)]
        open_types = [t for t, wanted in zip(types, site.outputs, strict=True) if wanted and not t.constant]
        # Only a ConstantFolder, which sees the readers, can round these as the runtime does.
        if self._evaluator.widens(site.op, [operand.dtype if operand else 0 for operand in site.inputs]):
            return types
        # A selection is safe to run to find its size.
        if (
            is_constant
            and open_types
            and (site.op.kind in traits.SELECTION or all(map(_is_small, open_types)))
        ):
            arrays = [site.array(slot) if site.has(slot) else None for slot in range(len(site.inputs))]
            wanted = [index for index, present in enumerate(site.outputs) if present]
            for index, array in zip(
                wanted, self._evaluator.run(site.op, arrays, site.outputs) or (), strict=False
            ):
                if array is not None:
                    types[index] = self.constant(Constant.of(array))
        return types

    def _with_value(self, site: Site, index: int, tensor: TensorType, is_constant: bool) -> TensorType:
        if not _is_small(tensor):
            return tensor
        if tensor.dtype in ITEM_RANGES:
            items = result_items(site, index, tensor.dtype, tensor.sizes)
            return tensor if items is None else self.with_items(tensor, _bounded(site, items))
        array = result_array(site, index, tensor.dtype, tensor.sizes) if is_constant else None
        return tensor if array is None else self.constant(Constant.of(array))


def guess_bytes(operands: Sequence[TensorType | None]) -> int:
    """A result of unknown shape is costed like the operands of unknown shape, or else like the first."""
    present = [operand for operand in operands if operand is not None]
    return max((operand.guessed_bytes for operand in present), default=0) or sum(
        t.nbytes for t in present[:1]
    )


def is_open(tensor: TensorType) -> bool:
    """Whether the type lacks something that the file or a fresh symbol can supply."""
    if tensor.shape is None or not tensor.dtype:
        return True
    if tensor.items is not None or len(tensor.shape) > 1 or tensor.static_shape is None:
        return False
    most = TRACKED_ITEMS if tensor.dtype in SIZE_TYPES else int(tensor.dtype == TensorProto.BOOL)
    return 0 < tensor.elements <= most


def _is_small(tensor: TensorType) -> bool:
    return bool(tensor.dtype) and tensor.static_shape is not None and tensor.elements <= KNOWN_ELEMENTS


def _bounded(site: Site, sizes: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(
        [site.guess(size, follows=True) if complexity(size) > LONGEST_EXPRESSION else size for size in sizes]
    )


def _dtypes_and_shapes(site: Site) -> list[tuple[int, Shape | None]]:
    if (own := site.op.declaration) and own.results:
        return declared_types(site, own.results)
    dtypes, count = result_dtypes(site), len(site.outputs)
    try:
        if (shapes := record_of(site.op.kind).shape(site)) is None:
            return [
                (dtype or found, shape) for dtype, (found, shape) in zip(dtypes, ask_onnx(site), strict=True)
            ]
    except UnprovenError:
        return [(dtype, None) for dtype in dtypes]
    each = [shapes] * count if isinstance(shapes, tuple) else [*shapes, *[None] * count]
    return list(zip(dtypes, each, strict=False))

"""What eopt knows of one operator, and the table of those records.

A class holds the behaviour that some operators share, and each `@record` on it enters operators with
their own data. docs/architecture.md adds one step by step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import defs

from eopt.ir.constants import Array
from eopt.ir.graph import MOST_COUNTED, Attribute, Node, Op, Shape, TensorType
from eopt.ir.host.memo import memoized
from eopt.ir.onnx.schemas import schema_at
from eopt.ir.ops import traits
from eopt.ir.ops.contents import SmallResult
from eopt.ir.ops.conversion import Crossing
from eopt.ir.ops.drafts import Draft, Request
from eopt.ir.ops.formulas import declared_amount
from eopt.ir.ops.site import Site, UnprovenError
from eopt.ir.ops.traits import Trait
from eopt.ir.shapes.dims import Dim

NEWEST_REVIEWED_OPSET = 29
# A tuple is the shape of every result; a list has one entry for each, None where it is unknown.
Shapes: TypeAlias = Shape | list[Shape | None]
Values: TypeAlias = dict[str, Attribute]
Types: TypeAlias = Sequence[TensorType]


@dataclass(frozen=True)
class Operator:
    """Slots count operands in the newest form, in which eopt holds a node whatever its opset."""

    kind: str
    opaque: str = ""  # why eopt only carries its nodes along, and asks onnx for their types

    # What was reviewed. A new onnx brings versions that may mean something else, and those are left alone.
    version: int = 0  # the newest for which this record and the built-in rules hold
    declined_from: float = math.inf  # the opset from which they do not
    attributes: str = ""  # those that `...` passes over in a built-in rule; any other must have its default
    named_only: Values = field(default_factory=dict)  # those that would break a rule if it did, with defaults
    words: Mapping[str, Mapping[str, range]] = field(default_factory=dict)  # of strings, with their opsets

    # Its older forms.
    became_operands: tuple[str, ...] = ()  # attributes, in the order of the operands from the second on
    operand_default_changed: bool = False
    gained_slot: int | None = None  # an operand that came with the present meaning
    ones_slot: int | None = None  # an operand that was always ones while the others were attributes
    former_defaults: Values = field(default_factory=dict)  # what it did before it had these attributes
    meaning_since: int = 0  # older nodes may mean something else, and are then `legacy`
    negative_axes_since: int = 0
    always_took_last_axis: bool = False  # as -1, before other negative axes were allowed
    count_attribute: str = ""  # it gives the number of results if the second operand does not

    # What its operands are for.
    weight_slot: int = 1
    axes_slot: int | None = None
    length_slot: int | None = None  # a number of elements along some other operand's axis
    index_slot: int | None = None  # a position, which must lie within some other operand
    tables_by_slot: Mapping[int, int] = field(default_factory=dict)  # of ids, the slot of the rows they pick
    positions_slot: int | None = None  # a table with a row for each position in the first operand
    sizing_slots: tuple[int, ...] = ()  # their values decide the shapes of the results

    dtypes: Callable[[Site], list[int]] | None = None  # of the first results, where the schema does not say
    on_items: Callable[..., Dim | None] | None = None  # what it does to symbolic integers
    on_floats: np.ufunc | None = None  # if that gives the runtime's bits
    valid_with: Values = field(default_factory=dict)  # attributes for a drawn node, where no default will do
    effort: float = 0  # for each element, in the FLOPs that a matrix product does in that time
    copies: int = 0  # of its result, that the runtime holds while it runs
    float16_copies: int | None = None  # of its operand, as its whole workspace, if it is spelled out

    @property
    def name(self) -> str:
        return self.kind.rpartition(".")[2]

    def passes_over(self, attribute: str) -> bool:
        return not (self.version or self.kind in traits.CONTRIBUTED) or attribute in self.attributes.split()

    def quantizes_inside(self, op: Op) -> bool:
        return self.kind in traits.QUANTIZES_INSIDE

    def extends_in_place(self, node: Node) -> bool:
        """Whether a client may bind one buffer to both the node's past and its present."""
        return False

    def needs_results(self, has_operand: Sequence[bool], wanted: Sequence[bool]) -> Collection[int]:
        """The optional results without which the runtime refuses the node, or it means something else."""
        return ()

    def read(self, values: Values) -> Values:
        """A file's attributes, spelled as in the newest form."""
        return values

    def written(self, values: Values, opset: int) -> Values:
        return values

    def is_unchanged(self, values: Values, moved: int, results: int) -> bool:
        """Whether an old node avoids what changed at `meaning_since`. `moved` attributes became operands."""
        return False

    def has_old_equal(self, values: Values) -> bool:
        """Whether a node of the present meaning can be written before `meaning_since`."""
        return False

    def modernized(self, op: Op, data: TensorType) -> Op | None:
        """What a legacy node is in the present meaning, if the type of its first operand settles that."""
        return None

    def convert(self, node: Node, crossing: Crossing) -> Node:
        """The node that gives the same results at another opset."""
        return node

    def implied(self, op: Op, rank: int, inputs: Types) -> Values:
        """The defaults that depend on the rank of the first operand."""
        return {}

    def shape(self, site: Site) -> Shapes | None:
        """None leaves it to onnx. It may index freely, as an exception marks the node as ill-typed."""
        return None

    def moved(self, result: SmallResult) -> Array | None:
        """A small result, if the operator only moves elements, be they symbolic or numbers."""
        return None

    def items(self, result: SmallResult) -> Sequence[Dim | None]:
        """The contents of a small integer or bool result, with None for each that is unknown."""
        raise UnprovenError

    def array(self, result: SmallResult) -> Array | None:
        """A small result of constant operands, if numpy surely gives the bits that the runtime would."""
        return None

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        """For a product whose result has so many elements."""
        return None

    def lanes(self, op: Op, inputs: Types) -> int:
        """Into how many parts the kernel of a product splits its work for threads."""
        return MANY_LANES

    def visits(self, op: Op, inputs: Types, elements: int) -> int:
        """How many elements any other operator works on."""
        return elements if self.kind in traits.COPY else max(elements, inputs[0].elements)

    def effort_on(self, op: Op, inputs: Types) -> float:
        """`effort`, where that depends on the operands."""
        return self.effort

    def overhead(self, op: Op, inputs: Types, result: TensorType, has_stored_weight: bool) -> float:
        """A product's effort besides its arithmetic. A stored weight is a constant of the same graph."""
        return 0

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The bytes that the kernel takes on top of its results."""
        return self.copies * result.nbytes

    def workspace_for(self, op: Op, inputs: Types, outputs: Types) -> int:
        """`workspace`, where that depends on the other results too."""
        return self.workspace(op, inputs, outputs[0])

    def draw(self, draft: Draft) -> None:
        """Proposes operands and attributes that are likely to be valid. By default operands broadcast."""
        if draft.is_variadic:
            head, *rest = draft.members()
            x = head(replace(draft.request, value=None))
            for member in rest:
                member(x.like(draft.broadcast(x.shape)))
        elif draft.arity:
            x = draft.first()
            for slot in range(1, draft.arity):
                draft.operand(
                    slot, Request(draft.allowed_dtype(slot, x.type.dtype), draft.broadcast(x.shape))
                )
            if x.rank and draft.has_attribute("axis"):
                draft.axis(x.rank)


POSITION_BYTES = 8
# More than any machine has threads.
MANY_LANES = 1 << 20
# What a record's formulas raise where a rank or an attribute is not as the operator needs it.
UNFIT_OPERANDS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError

RECORDS: dict[str, Operator] = {}
_UNKNOWN = Operator("", opaque="it has no record")
_Class = TypeVar("_Class", bound=type[Operator])


def record(names: str, *own: Trait, **data: Any) -> Callable[[_Class], _Class]:
    """Enters operators. A standard one is named with its reviewed version, as in "Abs-13"."""

    def enter(behaviour: _Class) -> _Class:
        for kind, _, version in (name.partition("-") for name in names.split()):
            assert kind not in RECORDS, kind
            RECORDS[kind] = behaviour(kind, version=int(version or 0), **data)
            pending = list(own)
            for trait in pending:
                trait.add(kind)
                pending += [] if trait.within is None else [trait.within]
        return behaviour

    return enter


def microsoft(names: str) -> str:
    return " ".join(f"com.microsoft.{name}" for name in names.split())


def ml(names: str) -> str:
    return " ".join(f"ai.onnx.ml.{name}" for name in names.split())


def since(opset: int, words: str) -> dict[str, range]:
    return dict.fromkeys(words.split(), range(opset, 1 << 31))


def record_of(kind: str) -> Operator:
    return RECORDS.get(kind, _UNKNOWN)


@memoized
def is_reviewed(kind: str, opset: int) -> bool:
    """Also true for an operator that eopt says nothing about, for which a user's rule answers."""
    if not (known := record_of(kind)).version:
        return True
    if opset > max(NEWEST_REVIEWED_OPSET, defs.onnx_opset_version()) or opset >= known.declined_from:
        return False
    schema = schema_at("", kind, opset)
    return schema is None or schema.since_version <= known.version


@memoized
def workspace_of(op: Op, inputs: Types, outputs: Types) -> int:
    formula = op.declaration.workspace if op.declaration else None
    if formula is not None and (size := declared_amount(formula, op, inputs, outputs)) is not None:
        return math.ceil(size)
    with suppress(*UNFIT_OPERANDS):
        return min(max(int(record_of(op.kind).workspace_for(op, inputs, outputs)), 0), MOST_COUNTED)
    return 0

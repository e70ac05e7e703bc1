"""The e-graph's classes as eopt knows them: loading a graph, and typing what rules add to it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import TensorProto

from eopt.ir.constants import Constant, Pool
from eopt.ir.egraph import OMITTED, Apply, ENode, Given, Pick, Stored
from eopt.ir.graph import UNKNOWN, Attribute, Evaluator, Graph, Node, Op, TensorType
from eopt.ir.onnx.forms import is_pure
from eopt.ir.onnx.schemas import canonical
from eopt.ir.ops import traits
from eopt.ir.ops.records import is_reviewed
from eopt.ir.ops.results import kept_results, without_unread_results
from eopt.ir.shapes.engine import Inference
from eopt.rules.engine import codec
from eopt.rules.engine.chains import Product
from eopt.rules.engine.database import Cell, Database
from eopt.rules.engine.facts import FactLoader
from eopt.rules.engine.hints import Hinted, hints
from eopt.rules.engine.surroundings import (
    concatenations,
    drops_nothing,
    only_reader,
    results_read,
    siblings,
    taken_branch,
    twin_tables,
)
from eopt.rules.language.functions import FUNCTIONS
from eopt.rules.language.functions import OMITTED as NONE
from eopt.rules.language.operators import NO_INT, Kind, Parameter, Signature, string_code
from eopt.rules.language.parameters import default_term
from eopt.rules.language.terms import ABSENT, CONS, NIL, OPAQUE, OUT

_ABSENT, _NIL = 0, 1
_GENERATION = 1 << 32  # an age is the generation times this, plus the class's number


@dataclass(frozen=True)
class Services:
    """What the e-graph needs to know of the model that a graph belongs to."""

    inference: Inference
    evaluator: Evaluator
    pool: Pool
    opsets: Mapping[str, int]


@dataclass(slots=True)
class Entry:
    """One number of the `V` table: the first e-node that it named, and what that gives."""

    node: ENode | None = None
    types: tuple[TensorType, ...] = ()
    row: tuple[str, tuple[Cell, ...]] | None = None
    is_constant: bool = False
    names: list[str] = field(default_factory=list)
    generation: int = 0


class Mirror:
    find_hints = staticmethod(hints)

    def __init__(self, database: Database, services: Services) -> None:
        self.database, self.services = database, services
        self.facts = FactLoader(database, services.pool)
        self.entries = [Entry(), Entry()]
        self.number_of: dict[str, int] = {"": _ABSENT}
        self.loaded = 0  # entries before this one come from the input
        self.strings = {string_code(text): text for text in database.book.strings}
        self._interned: dict[Hashable, int] = {}
        self._opaque: dict[Hashable, int] = {}
        self._holders: set[int] = set()
        self._generation = 0  # of the class being entered
        self._attributes: dict[Op, list[Cell] | None] = {}
        database.add(ABSENT, _ABSENT)
        database.add(NIL, _NIL)
        for number in (_ABSENT, _NIL):
            database.add("t.age", number, number)
        self.facts.describe_setting(services.opsets)

    def type_of(self, number: int) -> TensorType:
        types = self.entries[number].types
        return types[0] if len(types) == 1 else UNKNOWN

    def operand_types(self, operands: Sequence[int]) -> list[TensorType | None]:
        return [None if operand == OMITTED else self.type_of(operand) for operand in operands]

    def _enter(self, entry: Entry) -> int:
        self.entries.append(entry)
        number = len(self.entries) - 1
        entry.generation = self._generation
        self.database.add("t.age", number, entry.generation * _GENERATION + number)
        if entry.row:
            self.database.add(entry.row[0], number, *entry.row[1])
        if entry.is_constant and len(entry.types) == 1 and _can_be_stored(entry.types[0]):
            self.database.add("t.constant", number)
        elif entry.types and not entry.is_constant:
            self.database.add("t.varying", number)
        return number

    def leaf(self, tensor: TensorType, node: Given | Stored, *, private: bool = False) -> int:
        """A `private` constant shows no value, so it merges with no other."""
        stored = node.constant if isinstance(node, Stored) else None
        number = self._enter(Entry(node, (tensor,), is_constant=stored is not None))
        shown = TensorType(tensor.dtype, tensor.shape) if private else tensor
        self.facts.describe(number, shown, None if private else stored)
        return number

    def load(self, graph: Graph, frozen: Collection[Node], keep_bits: Collection[str]) -> None:
        """No rule can look inside a `frozen` node, or merge it or its weights with another."""
        for name in (
            *graph.inputs,
            *graph.captures,
            *(t.values.name for t in graph.shell.sparse_initializer),
        ):
            self._name(name, self.leaf(graph.type_of(name), Given(name)))
        self._load_body(graph, frozen)
        self.loaded = len(self.entries)
        if keep_bits:
            for name, number in self.number_of.items():
                self.database.add("t.keeps-bits", number, int(name in keep_bits))

    def _load_body(self, graph: Graph, frozen: Collection[Node]) -> None:
        private = {name for node in frozen for name in node.inputs}
        for name, constant in graph.constants.items():
            self._name(name, self.leaf(graph.type_of(name), Stored(constant), private=name in private))
        for node in graph.nodes:
            is_known = is_reviewed(node.op.kind, self.services.opsets.get("", 0))
            if branch := taken_branch(node, graph) if is_known else None:
                self._load_body(branch, frozen)
            if is_known and node not in frozen and drops_nothing(node, graph):
                node = replace(
                    node, op=canonical(Op("Dropout")), inputs=node.inputs[:1], outputs=node.outputs[:1]
                )
            elif len(node.outputs) > 1 and node not in frozen:
                node = without_unread_results(node, results_read(node, graph))
            operands = [
                self.number_of[name] for name in (*node.inputs, *(node.captures if node.op.graphs else ()))
            ]
            numbers = self.load_node(node, operands, graph, frozen=node in frozen)
            for name, number in zip(node.outputs, numbers, strict=False):
                if name:
                    self._name(name, number)
            for number, inner in zip(numbers, branch.outputs if branch else (), strict=False):
                self.database.add("t.taken-branch", number, self.number_of[inner])
        self._load_surroundings(graph, frozen)

    def _load_surroundings(self, graph: Graph, frozen: Collection[Node]) -> None:
        add, number_of = self.database.add, self.number_of
        for name in graph.producers:
            if only_reader(name, graph):
                add("t.read-once", number_of[name])
        for first, second in siblings(graph):
            add("t.sibling", number_of[first], number_of[second])
        for copy, table in twin_tables(graph):
            add("t.eopt/transposed", number_of[copy], number_of[table])
        for node, pieces in concatenations(graph, frozen):
            members = self._list([number_of[name] for name in pieces])
            add("t.pieces", number_of[node.outputs[0]], members, node.op.get("axis"))
        for table, row in self.find_hints(graph, frozen, self.database.book):
            add(table, *map(self._hinted, row))

    def _hinted(self, tensor: Hinted) -> int:
        if not isinstance(tensor, Product):
            return self.number_of[tensor] if isinstance(tensor, str) else int(self._cell(tensor, Kind.TENSOR))
        if (row := ("op.MatMul", tuple(map(self._hinted, tensor)))) not in self._interned:
            node, types = self.interpret(*row) or (None, ())
            self._interned[row] = (
                self._computed(node, types, row, pure=True) if isinstance(node, Apply) else 0
            )
        return self._interned[row]

    def _name(self, name: str, number: int) -> None:
        self.number_of[name] = number
        self.entries[number].names.append(name)
        for axis, dim in enumerate(self.type_of(number).shape or ()):
            if not isinstance(dim, int) and (code := self.facts.code(dim)) not in self._holders:
                self._holders.add(code)
                self.database.add("t.first-holder", code, number, axis)

    def load_node(
        self, node: Node, operands: Sequence[int], graph: Graph, *, frozen: bool = False
    ) -> list[int]:
        """Gives the classes of the node's results."""
        signature = self.database.book.signature(node.op.kind)
        is_declared = bool(signature and signature.is_declared)
        is_contributed = signature and node.op.kind in traits.CONTRIBUTED
        pure = not frozen and bool(
            is_declared or is_contributed or is_pure(node.op, node.inputs, node.outputs)
        )
        outputs = tuple(map(bool, node.outputs))
        has_one = is_declared and not (is_contributed or (signature and signature.needs_all_results))
        if pure and has_one and not any(results_read(node, graph)[1:]):
            outputs = outputs[:1]
        cells = self._arguments(node, operands, signature) if pure and signature else None
        row: tuple[str, tuple[Cell, ...]]
        if signature and cells is not None and self._is_one_term(node, operands, outputs, signature):
            row = signature.table, cells
        else:
            identity = self._opaque.setdefault((node.op, outputs) if pure else node, len(self._opaque))
            row = OPAQUE, (identity, self._list(operands))
        types = graph.types_of(node.outputs[: len(outputs)])
        if frozen:  # a known value would be folded
            types = tuple(replace(tensor, items=None, constant=None) for tensor in types)
        apply = Apply(node.op, tuple([OMITTED if o == _ABSENT else o for o in operands]), outputs, node)
        number = self._computed(apply, types, row, pure=pure)
        if len(outputs) == 1 and not (row[0] != OPAQUE and signature and signature.bundles):
            return [number]
        picks = [
            self._computed(Pick(number, index), (tensor,), (OUT, (number, index)), pure=pure)
            if name
            else _ABSENT
            for index, (name, tensor) in enumerate(zip(node.outputs, types, strict=True))
        ]
        if signature and cells is not None and signature.with_all_results:
            self._name_results(apply, picks, signature.with_all_results, cells)
            if picks[0]:
                self.database.add(signature.table, picks[0], *cells)
        return picks

    def _is_one_term(
        self, node: Node, operands: Sequence[int], outputs: tuple[bool, ...], signature: Signature
    ) -> bool:
        count = codec.results_of_term(signature, node.op, [self.type_of(operand) for operand in operands])
        return outputs == (True,) * (count or 0)

    def _name_results(
        self, node: Apply, picks: Sequence[int], signature: Signature, cells: tuple[Cell, ...]
    ) -> None:
        """Lets rules match each result of a node that has only some, as that of one that has them all."""
        inputs = self.operand_types(node.operands)
        if types := self.services.inference.node(node.op, inputs, (True,) * signature.results):
            bundle = self._enter(Entry(None, types, (signature.table, cells)))
            for index, pick in enumerate(picks):
                if pick:
                    self.database.add(OUT, pick, bundle, index)

    def _computed(
        self,
        node: Apply | Pick,
        types: tuple[TensorType, ...],
        row: tuple[str, tuple[Cell, ...]],
        *,
        pure: bool,
    ) -> int:
        constant = pure and all(self.entries[child].is_constant for child in node.children)
        known = len(types) == 1 and types[0].constant is not None
        number = self._enter(
            Entry(node, types, row, is_constant=known or (constant and self._runs(node, types)))
        )
        if len(types) == 1:
            self.facts.describe(number, types[0])
        elif types:  # a bundle shows its first result's layout, which tiling facts need
            self.facts.describe(number, TensorType(types[0].dtype, types[0].shape))
        if pure:
            self.database.add("t.deterministic", number)
        return number

    def _runs(self, node: Apply | Pick, types: Sequence[TensorType]) -> bool:
        if isinstance(node, Pick):
            return True
        if node.op.kind in traits.CONTRIBUTED and node.op.kind not in self.database.book.operators:
            return False  # the runtime folds none, and a packed weight may get another kernel
        inputs = [0 if operand == OMITTED else self.type_of(operand).dtype for operand in node.operands]
        return self.services.evaluator.supports(node.op, inputs, [tensor.dtype for tensor in types])

    def _arguments(
        self, node: Node, operands: Sequence[int], signature: Signature
    ) -> tuple[Cell, ...] | None:
        """Those of the operator's constructor, if the signature can express the node."""
        types = [self.type_of(operand) for operand in operands]
        op = self.facts.respelled(codec.explicit(node.op, types))
        if op not in self._attributes:
            values = codec.attribute_values(op, signature)
            kinds = [parameter.kind for parameter in signature.parameters if not parameter.is_operand]
            self._attributes[op] = None if values is None else list(map(self._cell, values, kinds))
        if (attributes := self._attributes[op]) is None:
            return None
        cells: list[Cell] = []
        slots = [parameter for parameter in signature.parameters if parameter.is_operand]
        for slot, parameter in enumerate(slots):
            if parameter.kind is Kind.OPERANDS:
                members = self._list(operands[slot:])
                for index, member in enumerate(operands[slot:]):
                    self.database.add("t.member", members, index, len(operands) - slot, member)
                return (*cells, members, *attributes)
            cells.append(operands[slot] if slot < len(operands) else _ABSENT)
        return (*cells, *attributes) if len(operands) <= len(slots) else None

    def _cell(self, value: int | float | str | Constant | None, kind: Kind) -> Cell:
        if isinstance(value, str):
            self.strings[string_code(value)] = value
            return string_code(value)
        if isinstance(value, Constant):
            if (constant := self.services.pool.intern(value)) not in self._interned:
                self._interned[constant] = self.leaf(
                    self.services.inference.constant(constant), Stored(constant)
                )
            return self._interned[constant]
        return {"Tensor": _ABSENT, "i64": NO_INT, "f64": float(NO_INT)}[kind.sort] if value is None else value

    def _list(self, members: Sequence[int]) -> int:
        rest = _NIL
        for member in reversed(members):
            if (member, rest) not in self._interned:
                self._interned[member, rest] = self._enter(Entry(row=(CONS, (member, rest))))
            rest = self._interned[member, rest]
        return rest

    def _members(self, kind: Kind, number: int) -> Sequence[int] | None:
        if kind is Kind.OPERAND:
            return (number,)
        members = []
        while (row := self.entries[number].row) and row[0] == CONS:
            members.append(int(row[1][0]))
            number = int(row[1][1])
        return members if number == _NIL else None

    def _attribute(self, parameter: Parameter, cell: int) -> Attribute | None:
        if parameter.kind is Kind.STRING:
            return self.strings.get(cell, parameter.default if cell == default_term(parameter) else None)
        tensor = self.type_of(cell)
        return tensor.constant if parameter.kind is Kind.TENSOR else codec.as_int_list(tensor)

    def _with_value(self, number: int) -> TensorType:
        """A function may read a stored tensor of any size."""
        node, tensor = self.entries[number].node, NONE if number == _ABSENT else self.type_of(number)
        return replace(tensor, constant=node.constant) if isinstance(node, Stored) else tensor

    def interpret(
        self, table: str, cells: Sequence[Cell]
    ) -> tuple[ENode | None, tuple[TensorType, ...]] | None:
        """The e-node that a rule made and its types, or None if it is ill-typed or no tensor."""
        inference = self.services.inference
        if table == OUT:
            bundle, index = map(int, cells)
            types = self.entries[bundle].types
            return (Pick(bundle, index), (types[index],)) if 0 <= index < len(types) else None
        if table.startswith("f."):
            function = FUNCTIONS[table[2:]]
            pairs = zip(function.sorts, cells, strict=True)
            built = function.build(
                *(self._with_value(int(c)) if sort == "Tensor" else c for sort, c in pairs)
            )
            if isinstance(built, Constant):
                return Stored(built), (inference.constant(built),)
            return None if built is None else (None, (built,))
        if not (signature := self.database.book.signature_of_table(table)):
            return None
        if not (decoded := codec.decode(signature, cells, self._members, self._attribute, _ABSENT)):
            return None
        op, operands = decoded
        if any(operand != OMITTED and len(self.entries[operand].types) != 1 for operand in operands):
            return None
        inputs = self.operand_types(operands)
        wanted = (True,) * (codec.results_of_term(signature, op, inputs) or 0)
        if signature.is_declared:
            is_enough = len(wanted) == signature.results
        else:
            is_enough = kept_results(op, inputs, wanted) == wanted
        results = inference.node(op, inputs, wanted) if wanted and is_enough else None
        return (Apply(op, operands, (True,) * len(results)), results) if results else None

    def adopt(self, constructors: Sequence[str]) -> None:
        """Numbers the classes that rules made in these tables, and tells the e-graph their types."""
        first = len(self.entries)
        for table, _, cells in self.database.process.call("new_classes", constructors, first):
            # Terms that one round of the rules builds on each other are of one generation.
            pairs = zip(self.database.book.sorts(table), cells, strict=True)
            parents = [self.entries[c].generation + (c < first) for sort, c in pairs if sort == "Tensor"]
            self._generation = 0 if table.startswith("f.") else max([1, *parents])
            node, types = self.interpret(table, cells) or (None, ())
            if isinstance(node, Apply | Pick):
                pure = isinstance(node, Pick) or node.op.domain != "" or is_pure(node.op)
                self._computed(node, types, (table, cells), pure=pure)
            else:
                number = self._enter(Entry(node, types, (table, cells), is_constant=node is not None))
                for tensor in types:
                    self.facts.describe(number, tensor)
        self._generation = 0


def _can_be_stored(tensor: TensorType) -> bool:
    sized = tensor.static_shape is not None and tensor.dtype not in (
        TensorProto.UNDEFINED,
        TensorProto.STRING,
    )
    return sized or tensor.constant is not None

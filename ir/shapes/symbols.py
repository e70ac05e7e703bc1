"""Names and estimates for the sizes of inputs, and for sizes that cannot be proven."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from eopt.ir.errors import OptionError, unknown_name
from eopt.ir.graph import Graph, Names, TensorType
from eopt.ir.ops.site import LARGEST_SIZE, Datum, is_guess, is_made_up
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim, Symbol
from eopt.ir.shapes.facts import SizeFacts
from eopt.ir.shapes.premises import Premises

# What inference first takes for an input dimension that the user left unset.
DEFAULT_BATCH = 1
DEFAULT_LENGTH = 128


@dataclass(frozen=True)
class Sizes:
    """The sizes to cost at. `observed` has the shapes seen in a sample run, and `dims` overrides it.

    With `assume_observed`, what was seen stands in for each unproven size, so types hold for that run only.
    """

    dims: Mapping[str, int] = field(default_factory=dict)
    trust_dim_names: bool = True
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    assume_observed: bool = False


def declared_shape(info: onnx.ValueInfoProto | None) -> list[int | str] | None:
    """Each axis's size or name, with an empty name where it has neither."""
    if info is None or not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _name(dim.dim_param)
        for dim in info.type.tensor_type.shape.dim
    ]


def declared_dtype(info: onnx.ValueInfoProto | None) -> int:
    return 0 if info is None else info.type.tensor_type.elem_type


def _name(written: str) -> str:
    return "" if written == "?" else written


class InputSizes:
    """The symbol of every dynamic input axis, and the size that it is costed at.

    `flags` has the name that a user gives each symbol, and `unset` the symbols that got no size.
    """

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        declared = {name: declared_shape(graph.declared.get(name)) for name in graph.inputs}
        names = Names(axis for shape in declared.values() for axis in shape or () if isinstance(axis, str))
        self.shapes: dict[str, list[int | str]] = {}
        flags: dict[str, str] = {}
        sampled: dict[str, int] = {}
        defaults: dict[str, int] = {}
        for tensor, shape in declared.items():
            if shape is None:
                continue
            self.shapes[tensor] = list(shape)
            seen = sizes.observed.get(
                tensor, graph.defaults[tensor].shape if tensor in graph.defaults else ()
            )
            for axis, written in enumerate(shape):
                if isinstance(written, str):
                    name = written if written and sizes.trust_dim_names else names.fresh(f"{tensor}:{axis}")
                    self.shapes[tensor][axis], flags[name] = name, written or name
                    defaults.setdefault(
                        flags[name], DEFAULT_BATCH if axis == 0 < len(shape) - 1 else DEFAULT_LENGTH
                    )
                    if len(seen) == len(shape):
                        sampled.setdefault(name, seen[axis])
        _check(sizes.dims, dict.fromkeys([*flags.values(), *flags]))
        self.estimates: dict[str, int] = {}
        self.flags, self.unset = flags, list[str]()
        for name, flag in flags.items():
            size = sizes.dims.get(name, sizes.dims.get(flag, sampled.get(name)))
            self.estimates[name] = defaults[flag] if size is None else size
            self.unset += [name] if size is None else []
        by_flag = {flag: self.estimates[name] for name, flag in flags.items()}
        for name in self.unset:
            if (total := spelled(flags[name], by_flag)) is not None:
                self.estimates[name] = min(dims.estimate(total), LARGEST_SIZE)

    def raise_defaults(self, least: Mapping[str, int]) -> bool:
        """Lifts defaults at which the model could not run, and says whether there were any."""
        low = {name: least[name] for name in self.unset if self.estimates[name] < least.get(name, 0)}
        self.estimates.update(low)
        return bool(low)


def spelled(axis: str, sizes: Mapping[str, Dim]) -> Dim | None:
    """The size of an axis whose name is a sum of others, such as `past + 1` or `2*frames`."""
    terms = [[factor.strip() for factor in term.split("*")] for term in axis.split("+")]
    factors = [factor for term in terms for factor in term]
    if len(factors) < 2 or not all(f in sizes or (f.isdecimal() and len(f) < 19) for f in factors):
        return None
    return dims.total(dims.product(sizes[f] if f in sizes else int(f) for f in term) for term in terms)


def _check(given: Mapping[str, int], known: Collection[str]) -> None:
    for name, size in given.items():
        if name not in known:
            raise unknown_name("input dimension", name, known)
        if not isinstance(size, int) or not 0 <= size <= LARGEST_SIZE:
            raise OptionError(f"dimension {name!r} must be a whole number from 0 to 2**63 - 1, not {size!r}")


class Symbols:
    """Hands out the symbols of one pass over a model, with what earlier passes learned of them."""

    def __init__(self, inputs: InputSizes, facts: SizeFacts, premises: Premises) -> None:
        self._facts = facts
        self._names = Names(inputs.estimates)
        self._serials: dict[str, int] = {}
        own: dict[str, Dim] = {
            name: dims.from_atom(Symbol(name, size, facts.least.get(name, 0)))
            for name, size in inputs.estimates.items()
        }
        self.inputs = {name: dims.substitute(premises.applied(size), own) for name, size in own.items()}

    def size(self, label: str, estimate: int, is_made_up: bool = True) -> Dim:
        name = self._fresh(label)
        is_made_up &= name not in self._facts.estimates
        estimate = self._facts.estimates.get(name, min(max(estimate, 0), LARGEST_SIZE))
        return dims.from_atom(Symbol(name, estimate, self._facts.least.get(name, 0), is_made_up))

    def datum(self, label: str, estimate: int, is_made_up: bool = True) -> Dim:
        size_name = self._fresh(label)
        is_made_up &= size_name not in self._facts.estimates
        estimate = self._facts.estimates.get(size_name, estimate)
        name = self._fresh(f"{label}:value")
        return dims.from_atom(Datum(name, estimate, is_made_up=is_made_up, size_name=size_name))

    def named(
        self, types: Sequence[TensorType], labels: Sequence[str], estimates: Mapping[Dim, tuple[int, bool]]
    ) -> tuple[TensorType, ...]:
        """The types with a fresh symbol for each distinct guess. Each estimate says if it is made up."""
        made: dict[Dim, Dim] = {}

        def settle(sizes: tuple[Dim, ...] | None, label: str, are_items: bool) -> tuple[Dim, ...] | None:
            for index, size in enumerate(sizes or ()):
                if size not in made and is_guess(size):
                    estimate = estimates.get(size, (dims.estimate(size), is_made_up(size)))
                    made[size] = (
                        self.datum(f"{label}#{index}", *estimate)
                        if are_items
                        else self.size(f"{label}:{index}", *estimate)
                    )
            return sizes and tuple(made.get(size, size) for size in sizes)

        return tuple(
            replace(tensor, shape=settle(tensor.shape, label, False), items=settle(tensor.items, label, True))
            for tensor, label in zip(types, labels, strict=True)
        )

    def mark(self) -> int:
        return len(self._serials)

    def is_newer(self, size: Dim, mark: int) -> bool:
        """Whether `size` has a symbol that was handed out after `mark` was taken."""
        return any(self._serials.get(symbol.name, -1) >= mark for symbol in dims.symbols(size))

    def _fresh(self, label: str) -> str:
        name = self._names.fresh(label)
        self._serials[name] = len(self._serials)
        return name

"""Holds each `(operator ...)` against ONNX Runtime's schema and kernel, where it has the operator."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from eopt.ir.constants import Array, Constant
from eopt.ir.graph import Attribute, Node, Op, TensorType
from eopt.ir.onnx.attributes import read_attribute, single
from eopt.ir.onnx.schemas import runtime_schemas
from eopt.ir.ops.drafts import Misfit
from eopt.ir.ops.random_data import Data, dtype_of, type_of
from eopt.rules.checking import agreement
from eopt.rules.checking.attributes import with_other_attributes
from eopt.rules.checking.cases import Bench, Case, Values
from eopt.rules.checking.generate import CaseGenerator
from eopt.rules.checking.patterns import pattern_of
from eopt.rules.checking.results import Counterexample, RuleResult, RuleVerdict
from eopt.rules.checking.workshop import Workshop
from eopt.rules.engine.codec import misfit
from eopt.rules.language.operators import POSITIONAL_OPSET, Signature
from eopt.rules.language.terms import Call, Variable

_DRAWS = 60


def wrong_declarations(
    shop: Workshop, files: Collection[Path], examples: Sequence[tuple[int, Case]]
) -> Iterator[RuleResult]:
    for kind, signature in shop.book.operators.items():
        place = shop.book.places[kind]
        if place.path in files and (schema := runtime_schemas().get(kind)):
            problem = "; ".join([*_of_operands(signature, schema), *_of_attributes(signature, schema)])
            found = None if problem else _refutation(shop, signature, examples)
            if problem := found.problem if found else problem:
                yield RuleResult(
                    kind, place.path, RuleVerdict.FAILED, 0, f"line {place.line}: {problem}", found
                )


def _of_operands(signature: Signature, schema: Any) -> Iterator[str]:
    """And of results. A declaration may leave out what is optional, and name operands as it likes."""
    own = [parameter.name.lower() for parameter in signature.parameters if parameter.is_operand]
    names = [formal.name.lower() for formal in schema.inputs]
    if not schema.min_input <= len(own) <= schema.max_input:
        bound = (
            f"at least {schema.min_input}" if len(own) < schema.min_input else f"at most {schema.max_input}"
        )
        yield f"the runtime's operator takes {bound} operands ({', '.join(names)}), not {len(own)}"
    elif own != names[: len(own)] and sorted(own) == sorted(names[: len(own)]):
        yield f"the runtime's operator takes its operands in the order {', '.join(names)}"
    if signature.results < schema.min_output:
        yield f"the runtime's operator has at least {schema.min_output} results, not {signature.results}"
    elif signature.results > schema.max_output:
        yield f"the runtime's operator has at most {schema.max_output} results, not {signature.results}"


def _of_attributes(signature: Signature, schema: Any) -> Iterator[str]:
    own = {parameter.name: parameter for parameter in signature.parameters if not parameter.is_operand}
    for name, parameter in own.items():
        if (attribute := schema.attributes.get(name)) is None:
            known = ", ".join(sorted(schema.attributes)) or "none"
            yield f"the runtime's operator has no attribute {name}; it has {known}"
        elif (kind := attribute.type.name.lower()) != parameter.kind.value:
            yield f"{name} is of the kind {kind} in the runtime, not {parameter.kind.value}"
        elif None not in (defaults := (_default(attribute), _as_stored(parameter.default))):
            theirs, stated = map(_shown, defaults)
            yield from [f"the default of {name} is {theirs} in the runtime, not {stated}"] * (
                theirs != stated
            )
    for name, attribute in sorted(schema.attributes.items()):
        if attribute.required and name not in own:
            yield f"the runtime's operator requires the attribute {name}"


def _default(attribute: Any) -> Attribute | None:
    serialized = attribute._default_value
    return read_attribute(AttributeProto.FromString(serialized)) if serialized else None


def _as_stored(value: Attribute | None) -> Attribute | None:
    return single(value) if isinstance(value, float) else value


def _shown(value: Attribute | None) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def _refutation(
    shop: Workshop, signature: Signature, examples: Sequence[tuple[int, Case]]
) -> Counterexample | None:
    """A node on which the kernel belies the declared results, or a default that its schema does not state."""
    random = np.random.default_rng(shop.choices(signature.kind).getrandbits(32))
    for opset, case in _cases(shop, signature, examples):
        bench = shop.bench(opset)
        values = bench.outcome(case, case.feeds(random, Data.PLAIN, case.sizes))
        for node in case.nodes:
            if values is None or node.op.kind != signature.kind or misfit(node, signature):
                continue
            operands = [values[name] if name else None for name in node.inputs]
            if not all(operand is None or operand.size for operand in operands):
                continue
            wrong = _wrong_result(bench, node, operands, values)
            if wrong := wrong or _wrong_default(bench, signature, node, operands):
                shown = replace(case.graph(), types={name: type_of(values[name]) for name in node.writes})
                return Counterexample.of(wrong[0], bench, shown, values, *wrong[1:])
    return None


def _cases(
    shop: Workshop, signature: Signature, examples: Sequence[tuple[int, Case]]
) -> list[tuple[int, Case]]:
    own = [entry for entry in examples if any(node.op.kind == signature.kind for node in entry[1].nodes)]
    own = [(opset, case) for opset, case in own if not case.has_subgraphs]
    varied = [(opset, other) for opset, case in own for other in with_other_attributes(case, shop.book)]
    pattern = pattern_of([Call(signature.table, tuple(Variable(p.name) for p in signature.parameters))])
    bench, choices, drawn = shop.bench(POSITIONAL_OPSET), shop.choices(signature.kind), []
    for _ in range(_DRAWS):
        with contextlib.suppress(Misfit):
            drawn.append(CaseGenerator(shop.book, bench, pattern, choices, exact=False).case())
    return [*own, *((bench.opset, case) for case in sorted(drawn, key=lambda case: case.weight)), *varied]


def _wrong_result(
    bench: Bench, node: Node, operands: Sequence[Array | None], values: Values
) -> tuple[str, Array, Array | None] | None:
    types = [
        None if operand is None else bench.inference.constant(Constant.of(operand)) for operand in operands
    ]
    stated = bench.inference.node(node.op, types, [bool(name) for name in node.outputs])
    for index, (name, tensor) in enumerate(zip(node.outputs, stated or (), strict=False)):
        if name and not _describes(tensor, result := values[name]):
            shape = "" if tensor.shape is None else list(tensor.shape)
            said = f"{TensorProto.DataType.Name(tensor.dtype).lower()}{shape}"
            found = f"{TensorProto.DataType.Name(dtype_of(result)).lower()}{list(result.shape)}"
            return f"result {index} is declared as {said}, but the runtime gives {found}", result, None
    return None


def _describes(tensor: TensorType, result: Array) -> bool:
    if tensor.dtype not in (0, dtype_of(result)):
        return False
    if tensor.shape is None or len(tensor.shape) != result.ndim:
        return tensor.shape is None
    pairs = zip(tensor.shape, result.shape, strict=True)
    return all(stated == size or not isinstance(stated, int) for stated, size in pairs)


def _wrong_default(
    bench: Bench, signature: Signature, node: Node, operands: Sequence[Array | None]
) -> tuple[str, Array, Array | None] | None:
    def result(op: Op) -> Array | None:
        results = bench.evaluator.run(op, operands, [bool(name) for name in node.outputs])
        return results[0] if results else None

    for parameter in signature.parameters:
        if (stored := _as_stored(parameter.default)) is None:
            continue
        others = tuple(pair for pair in node.op.attributes if pair[0] != parameter.name)
        if (wanted := result(replace(node.op, attributes=others))) is None:
            continue
        got = result(node.op.with_attributes(**{parameter.name: stored}))
        if got is None or agreement.layout_difference(wanted, got) or not agreement.same_bits(wanted, got):
            said = f"{parameter.name} = {_shown(parameter.default)}"
            return f"a node without {parameter.name} does not give what one with {said} gives", wanted, got
    return None

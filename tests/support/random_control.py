"""Steps of random graphs: If, Loop, Scan and local functions, whose bodies are random too."""

from __future__ import annotations

import numpy as np
from onnx import AttributeProto, helper
from random_graphs import ROUNDING, Refused, Scope, Value
from random_steps import grow, one, size_of, step


def body_of(g: Scope) -> Scope:
    if g.depth >= 2:
        raise Refused
    return Scope(g.draft, g)


def varying(body: Scope, x: Value, samples=None) -> Value:
    """An input of a body. Later trips bring other values, which may be rounded."""
    noise = max(x.noise, 0 if body.draft.exact else ROUNDING.get(x.dtype, 0))
    return body.parameter(samples or x.samples, noise)


def result_like(body: Scope, x: Value) -> Value:
    return body.own(body.pick(where=lambda y: (y.dtype, y.shapes) == (x.dtype, x.shapes)))


@step(2)
def branch(g):
    x = g.pick(ranks=range(1, 6))
    condition = one(
        g,
        lambda: g.constant(one(g, True, False)),
        lambda: g.op(one(g, "Equal", "Greater"), size_of(g, x, g.rng.randrange(x.rank)), one(g, 1, 3, 4)),
        lambda: g.pick("b", [0]),
    )()
    first, second = body_of(g), body_of(g)
    for body in (first, second):
        grow(body, g.rng.randint(1, 3))
    then = first.own(first.pick())
    other = second.own(second.pick(where=lambda y: (y.dtype, y.rank) == (then.dtype, then.rank)))
    bodies = {"then_branch": first.graph([], [then]), "else_branch": second.graph([], [other])}
    g.add(helper.make_node("If", [condition.name], [g.draft.name()], **bodies), max(then.noise, other.noise))


@step(1)
def loop(g):
    x, count = g.pick("fi", range(1, 4)), len(g.draft.sizes)
    trips = one(g, g.constant(np.int64(one(g, 1, 2, 3))), g.op("Gather", g.op("Shape", x), np.int64(0)))
    go, body = g.constant(True), body_of(g)
    index, more = body.parameter([np.int64(0)] * count), body.parameter([True] * count)
    state = varying(body, x)
    if g.rng.random() < 0.5:
        body.op("Add", state, body.op("Gather", x, index))
    grow(body, g.rng.randint(1, 4))
    results = [result_like(body, x), body.op("Identity", body.pick())]
    scalars = [index.declared(), more.declared()]
    graph = body.graph([*scalars, state.declared(one(g, 0, 1))], [body.op("Identity", more), *results])
    node = helper.make_node(
        "Loop", [trips.name, go.name, x.name], [g.draft.name() for _ in results], body=graph
    )
    g.add(node, max(result.noise for result in results))


@step(1)
def scan(g):
    x, body = g.pick("fi", range(1, 4)), body_of(g)
    axis = g.rng.randrange(x.rank)
    first = g.op("Gather", x, np.int64(0), axis=axis)
    state, row = varying(body, first), varying(body, first)
    body.op("Add", state, row)
    grow(body, g.rng.randint(1, 3))
    results = [result_like(body, first), body.op("Identity", body.pick())]
    graph = body.graph([state.declared(), row.declared()], results)
    settings = {"scan_input_axes": [axis], "scan_input_directions": [one(g, 0, 1)], "num_scan_inputs": 1}
    node = helper.make_node(
        "Scan", [first.name, x.name], [g.draft.name() for _ in results], body=graph, **settings
    )
    g.add(node, max(result.noise for result in results))


@step(1)
def call(g):
    """A new local function, called twice with other operands and attributes."""
    if g.depth >= 2 or g.opset < 10:
        raise Refused
    x, body = g.pick("f"), Scope(g.draft, in_function=True)
    given = varying(body, x)
    body.op("LeakyRelu", given, alpha=0.5)
    body.nodes[-1].attribute[0].CopyFrom(helper.make_attribute_ref("alpha", AttributeProto.FLOAT))
    body.nodes[-1].attribute[0].ref_attr_name = "slope"
    leaky = body.nodes.pop()
    grow(body, g.rng.randint(1, 4))
    result, name = body.own(body.pick()), f"f{len(g.draft.functions)}"
    imports = [helper.make_opsetid("", g.opset), helper.make_opsetid("local", 1)]
    nodes = [leaky, *body.nodes]
    g.draft.functions.append(
        helper.make_function("local", name, [given.name], [result.name], nodes, imports, ["slope"])
    )
    for operand in (x, g.pick(ranks=[x.rank], where=lambda y: y.dtype == x.dtype and y.noise <= given.noise)):
        node = helper.make_node(
            name, [operand.name], [g.draft.name()], domain="local", slope=one(g, 0.5, 0.25)
        )
        g.add(node, result.noise)

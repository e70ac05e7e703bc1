"""The best possible plan for a small random graph, by trying everything.

    python tests/support/oracle.py FIRST_SEED LAST_SEED

It shares only the cost model with eopt. It finds the equal forms of each tensor by itself, tries
every way to pick among them and to store constants, and for each plays the pebble game forward over
all sets of live tensors, under every cap on memory.
"""

import math
import random
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import eopt
from eopt.cost_models.operators import load_of
from eopt.ir.graph import Op, TensorType

UNARY = ("Softsign", "Tanh", "Softplus")
RULES = """
(rewrite (MatMul (MatMul a b) c) (MatMul a (MatMul b c)) :name "associate")
(rewrite (Tanh (Concat (list a b) 1)) (Concat (list (Tanh a) (Tanh b)) 1) :name "distribute")
"""
KEPT_RULE_FILES = {"cse", "fold", "recompute", "vocabulary"}

# A tensor is a term: ("input" or "weight", number, rows, columns), or (operator, *operands).


def is_leaf(term):
    return term[0] in ("input", "weight")


@cache
def shape(term):
    if is_leaf(term):
        return term[2:]
    first, last = shape(term[1]), shape(term[-1])
    return first[0], first[1] + last[1] if term[0] == "Concat" else last[1]


def size(term):
    return 4 * math.prod(shape(term))


@cache
def is_constant(term):
    return term[0] == "weight" if is_leaf(term) else all(map(is_constant, term[1:]))


@dataclass
class Puzzle:
    """`steps` are in file order. The same term may be written twice."""

    steps: list
    outputs: list
    cost: eopt.MemoryCost


def random_puzzle(seed):
    rng = random.Random(seed)
    rows, count, steps = rng.choice([64, 256, 2048]), rng.randint(6, 11), []
    tensors = [("input", 0, rows, 32)]

    def step(*term):
        steps.append(term)
        return term

    def weight(height, width):
        number, kind = len(steps), rng.random()
        if kind < 0.1:
            return step("MatMul", ("weight", number, height, 8), ("weight", -1 - number, 8, width))
        if kind < 0.2:
            half = ("weight", number, height, width // 2)
            return step("Concat", half, step("Softplus", half) if kind < 0.15 else half)
        return "weight", number, height, width

    def unread():
        return [t for t in dict.fromkeys(tensors[1:]) if not any(t in term[1:] for term in steps)]

    while len(steps) + max(len(unread()) - 2, 0) < count:
        a = rng.choice([tensors[-1], rng.choice(tensors)])
        width, kind = shape(a)[1], rng.random()
        alike = [t for t in tensors if shape(t) == shape(a) and t != a]
        if kind < 0.05 and len(tensors) > 1:
            step(*rng.choice(tensors[1:]))
        elif kind < 0.3 and alike:
            step(rng.choice(["Add", "Mul"]), a, rng.choice(alike))
        elif kind < 0.45:
            step("Concat", a, rng.choice(tensors))
        elif kind < 0.7:
            step(rng.choice(UNARY), a)
        else:
            step("MatMul", a, weight(width, rng.choice([16, 32, 32, 128, 512])))
        tensors.append(steps[-1])
    while len(ends := unread()) > 2:
        tensors.append(step("Concat", *sorted(ends, key=size)[:2]))
    # `score` knows one thread and no shortest run, so the planner must be asked for the same.
    cost = eopt.MemoryCost(work_weight=rng.choice([0.6, 0.3, 0.1]), file_bytes_per_node=0, shortest_run_ns=1)
    return Puzzle(steps, ends, cost)


def model_of(puzzle):
    rng, names, nodes, weights, inputs = np.random.default_rng(0), {}, [], [], []

    def declared(term):
        return helper.make_tensor_value_info(names[term], TensorProto.FLOAT, shape(term))

    for leaf in dict.fromkeys(t for term in puzzle.steps for t in term[1:] if is_leaf(t)):
        names[leaf] = f"{leaf[0]}{len(names)}"
        if leaf[0] == "input":
            inputs.append(declared(leaf))
        else:
            values = rng.standard_normal(shape(leaf), np.float32) / shape(leaf)[0]
            weights.append(numpy_helper.from_array(values, names[leaf]))
    for term in puzzle.steps:
        attributes = {"axis": 1} if term[0] == "Concat" else {}
        nodes.append(
            helper.make_node(term[0], [names[t] for t in term[1:]], [f"t{len(nodes)}"], **attributes)
        )
        names[term] = nodes[-1].output[0]
    graph = helper.make_graph(nodes, "puzzle", inputs, list(map(declared, puzzle.outputs)), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def equal_forms(puzzle):
    """Each tensor's ways, and the outputs. A tensor goes by the term that no rule changes."""
    ways = {}

    def apply(op, *operands):
        """Records this way and all that the rules make of it."""
        operands = tuple(sorted(operands, key=repr)) if op in ("Add", "Mul") else operands
        result = (op, *operands)
        for inner, *parts in list(ways.get(operands[0], ())):
            if (op, inner) == ("MatMul", "MatMul"):
                result = apply("MatMul", parts[0], apply("MatMul", parts[1], operands[1]))
            elif (op, inner) == ("Tanh", "Concat"):
                result = apply("Concat", *(apply("Tanh", part) for part in parts))
        ways.setdefault(result, {})[op, *operands] = None
        return result

    def normal(term):
        return term if is_leaf(term) else apply(term[0], *map(normal, term[1:]))

    known = None
    while known != (known := sum(map(len, ways.values()))):
        outputs = list(map(normal, puzzle.outputs))
    return ways, outputs


def selections(ways, pending, chosen):
    """Every map from the needed tensors to a way, or to None for one that is stored or given."""
    pending = [tensor for tensor in pending if tensor not in chosen]
    if not pending:
        yield chosen
        return
    tensor, *rest = pending
    if is_leaf(tensor) or is_constant(tensor):
        yield from selections(ways, rest, chosen | {tensor: None})
    for way in ways.get(tensor, ()):
        yield from selections(ways, [*way[1:], *rest], chosen | {tensor: way})


def work_of(cost, op, operand_shapes, result_shape):
    operands = tuple(TensorType(TensorProto.FLOAT, tuple(dims)) for dims in operand_shapes)
    return cost.work(load_of(Op(op), operands, (TensorType(TensorProto.FLOAT, tuple(result_shape)),)))


def term_work(cost, term):
    return work_of(cost, term[0], map(shape, term[1:]), shape(term))


def score(puzzle, peak, stored, work):
    written = sum(term_work(puzzle.cost, term) for term in puzzle.steps)
    return puzzle.cost.score(eopt.Usage(peak, peak, stored, stored, 0, 0, work, 0, input_work=written))


def least_work(needs, sizes, works, goal, caps):
    """For each cap, the least work that ends with the `goal` tensors live.

    The table has an axis for each tensor, dead or live, and a last one for the caps.
    """
    count = len(sizes)
    held = sum(
        np.reshape([0, n], [2 if i == axis else 1 for i in range(count)]) for axis, n in enumerate(sizes)
    )
    barrier = np.where(held[..., None] > caps, np.inf, 0)
    table = np.full(barrier.shape, np.inf)
    table[(0,) * count] = 0

    def where(live, dead=()):
        return tuple(1 if i in live else 0 if i in dead else slice(None) for i in range(count))

    while True:
        before = table.copy()
        for i in range(count):
            made, missing = where({i, *needs[i]}), where(needs[i], {i})
            np.minimum(table[made], table[missing] + works[i] + barrier[made], out=table[made])
            for dropped in (i, *needs[i]):
                np.minimum(
                    table[where((), {dropped})], table[where({dropped})], out=table[where((), {dropped})]
                )
        if np.array_equal(table, before):
            return table[where(goal)].reshape(-1, len(caps)).min(axis=0)


def best_score(puzzle):
    ways, outputs = equal_forms(puzzle)
    games = []
    for chosen in selections(ways, outputs, {}):
        made = [tensor for tensor, way in chosen.items() if way][::-1]
        needs = [{made.index(t) for t in chosen[tensor][1:] if chosen[t]} for tensor in made]
        sizes = list(map(size, made))
        works = [term_work(puzzle.cost, chosen[tensor]) for tensor in made]
        stored = sum(size(tensor) for tensor, way in chosen.items() if not way and tensor[0] != "input")
        goal = set(map(made.index, outputs))
        floor = max(sum(sizes[i] for i in live) for live in [goal, *({i, *n} for i, n in enumerate(needs))])
        games.append((score(puzzle, floor, stored, sum(works)), floor, stored, needs, sizes, works, goal))
    best = math.inf
    for bound, floor, stored, needs, sizes, works, goal in sorted(games, key=lambda game: game[0]):
        if bound >= best:
            break
        totals = {0}
        for n in sizes:
            totals |= {total + n for total in totals}
        caps = sorted(total for total in totals if total >= floor)
        while caps and score(puzzle, caps[0], stored, sum(works)) < best:
            some, caps = caps[:8], caps[8:]
            for cap, work in zip(some, least_work(needs, sizes, works, goal, np.array(some)), strict=True):
                best = min(best, score(puzzle, cap, stored, work))
    return best


def score_as_written(puzzle, model):
    """Runs the file's nodes in order, on paper."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    shapes = {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}
    shapes |= {weight.name: weight.dims for weight in graph.initializer}
    nodes, peak, work = list(graph.node), 0, 0
    for step, node in enumerate(nodes):
        wanted = {
            node.output[0],
            *(v.name for v in graph.output),
            *(n for later in nodes[step:] for n in later.input),
        }
        live = [earlier.output[0] for earlier in nodes[: step + 1] if earlier.output[0] in wanted]
        peak = max(peak, sum(4 * math.prod(shapes[name]) for name in live))
        work += work_of(
            puzzle.cost, node.op_type, [shapes[name] for name in node.input], shapes[node.output[0]]
        )
    return score(puzzle, peak, sum(4 * math.prod(weight.dims) for weight in graph.initializer), work)


def optimized(puzzle, folder):
    """eopt's result with the oracle's rules, and none that the oracle does not know."""
    (rules := Path(folder, "oracle.egg")).write_text(RULES)
    files = {path.stem for path in Path(__file__).parents[2].glob("rules/*.egg")}
    return eopt.optimize(
        model_of(puzzle),
        cost=puzzle.cost,
        runtime="plain",
        threads=1,
        rules=[rules],
        skip=sorted(files - KEPT_RULE_FILES),
    )


def excess(puzzle, result):
    """How far the result's objective, memory times a power of work, is above the best: 0.1 is 10%."""
    return math.expm1(score_as_written(puzzle, result) - best_score(puzzle))


if __name__ == "__main__":
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
            found.append(excess(puzzle := random_puzzle(seed), optimized(puzzle, scratch)))
            if abs(found[-1]) > 1e-9:
                print(f"seed {seed}: {found[-1]:+.2%}", flush=True)
    print(f"optimal on {sum(e <= 1e-9 for e in found)} of {len(found)}; at worst {max(found):.2%} above")

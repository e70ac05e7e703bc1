"""Cost and time of e-node selection: `python -m benchmarks.selection FOLDER`.

FOLDER holds e-graphs in egglog's JSON form, such as those of egraphs-good/extraction-gym.
Generated networks follow them, to show how time grows with size.
"""

import argparse
import random
import time
from pathlib import Path

from eopt.extract import solve_json
from eopt.extract.select import Choice, Problem, select
from eopt.extract.select.problem import total_cost
from eopt.extract.select.serialized import read_json


def network(layers: int, shape_classes: int) -> Problem:
    """Residual layers with twins, fusions, 2-cycles and shared shape arithmetic.

    The first choices are the input graph. Shapes can also be read off activations, even later ones.
    """
    rng = random.Random(0)
    choices: list[list[Choice]] = []

    def add(cost: float, *children: int) -> int:
        choices.append([Choice(cost, children)])
        return len(choices) - 1

    x = add(0)
    shapes = [add(1e-9, x)]
    for _ in range(shape_classes):
        shapes.append(add(1e-9, *rng.choices(shapes, k=2)))
    activations = []
    for _ in range(layers):
        weight = add(0.3)
        product = add(1, x, weight)
        bias = add(0.01)
        biased = add(0.1, product, bias)
        choices[biased] += [Choice(0.1, (bias, product)), Choice(1.05, (x, weight, bias))]
        reshaped = add(1e-6, biased, rng.choice(shapes))
        transposed = add(0.1, reshaped)
        choices[reshaped].append(Choice(0.1, (transposed,)))
        activated = add(0.2, add(0.1, add(0.1, transposed)))
        choices[activated].append(Choice(0.2, (reshaped,)))
        x = add(0.1, x, activated)
        choices[x].append(Choice(0.1, choices[x][0].children[::-1]))
        activations.append(x)
    for shape in shapes[1:]:
        for _ in range(rng.choice([0, 1, 2, 4, 24])):
            reads = rng.choices(activations, k=1) if rng.random() < 0.7 else rng.choices(shapes, k=2)
            choices[shape].append(Choice(1e-9, tuple(reads)))
    return Problem(choices, [x])


def _report(name: str, method: str, problem: Problem, picks: dict[int, int], started: float) -> None:
    seconds = time.perf_counter() - started
    cost = total_cost(problem, picks)
    print(f"{name:<16}{len(problem.choices):>8}  {method:<12}{cost:>18.12g}{seconds:>9.2f}", flush=True)


def _compare_efforts(name: str, problem: Problem, start: dict[int, int] | None) -> None:
    for effort in (0, 1):
        started = time.perf_counter()
        _report(name, f"effort {effort}", problem, select(problem, effort=effort, start=start), started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.json"))
    if not paths:
        parser.error("the folder has no .json file")
    print(f"{'e-graph':<16}{'classes':>8}  {'method':<12}{'cost':>18}{'seconds':>9}")
    for path in paths:
        problem, class_ids, node_ids = read_json(path)
        _compare_efforts(path.stem, problem, None)
        started = time.perf_counter()
        chosen = solve_json(path)
        picks = {c: node_ids[c].index(chosen[name]) for c, name in enumerate(class_ids) if name in chosen}
        _report(path.stem, "solve_json", problem, picks, started)
    for layers, shape_classes in ((48, 100), (470, 300), (1_000, 0), (10_000, 0)):
        problem = network(layers, shape_classes)
        _compare_efforts(f"{layers} layers", problem, dict.fromkeys(range(len(problem.choices)), 0))


if __name__ == "__main__":
    main()

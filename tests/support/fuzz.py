"""Optimizes random graphs under random options, and compares each result with its original.

`python tests/support/fuzz.py [FIRST [COUNT]]` tries a range of seeds. A count of 1 prints both models.
"""

from __future__ import annotations

import copy
import math
import multiprocessing
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx
import random_control  # noqa: F401  (registers its steps)
import random_layers  # noqa: F401
import random_oddities  # noqa: F401
import random_records  # noqa: F401
from case_checks import interface, session
from random_graphs import OPSETS, ROUNDING, Draft, Value
from random_steps import DTYPES, grow, narrow, widen

import eopt
from eopt.cost_models import FlopsCost, MemoryCost, SizeCost
from eopt.executor.verify.coverage import Coverage
from eopt.executor.verify.trips import Trips
from eopt.ir.closeness import Standard, gap
from eopt.ir.onnx.load import load
from eopt.ir.packaging import unwrapped
from eopt.ir.targets.ort.fusions import packed_products
from eopt.ir.tiles import tile_graphs

SEEDS = 10_000
EXCUSED = "excused: "
_SUGGESTED = re.compile(r"--budget (\S+)\)")
RULES = [rule.name for rule in eopt.list_rules() if rule.contract != "opt-in"]
# Around the sizes that results run at. A range that starts high leaves a Loop with no branch that skips it.
_TILED_AT = 7, 11, 23, 29, 61, 300, (22, 23), (28, 29), (10, 11)


class PeakCost(eopt.CostModel):
    """Counts no nodes and little work, so that even small tensors are tiled, and small weights unpacked."""

    work_weight: float
    counts_weights: bool

    def score(self, usage):
        weights = (usage.loaded_bytes + usage.copied_bytes) * self.counts_weights
        return (
            math.log1p(usage.working_bytes) + math.log1p(weights) + self.work_weight * math.log1p(usage.work)
        )


@dataclass
class Trial:
    """`runs` pairs inputs with the original's results, with the runtime's optimizations off.

    `excuses` gathers the reasons for which a difference was not held against eopt.
    """

    model: onnx.ModelProto
    outputs: list[Value]
    options: dict
    runs: list[tuple[dict, list[np.ndarray]]]
    is_odd: bool
    excuses: set[str] = field(default_factory=set)

    @staticmethod
    def of(draft: Draft, outputs: list[Value], options: dict, other_sizes: list[dict]) -> Trial:
        """Raises unless the model is valid. It need not run at `other_sizes`."""
        model = draft.model(outputs)
        onnx.checker.check_model(model, full_check=not draft.is_odd)
        run = session(model).run
        feeds = [{x.name: x.samples[i] for x in draft.inputs} for i in range(len(draft.sizes))]
        runs = [(feed, run(None, feed)) for feed in feeds]
        for declared, result in zip(model.graph.output, runs[0][1], strict=True):
            sizes = zip(declared.type.tensor_type.shape.dim, result.shape, strict=True)
            assert all(dim.dim_value == size for dim, size in sizes if dim.HasField("dim_value"))
        for feed in map(draft.feeds, other_sizes):
            with suppress(Exception):
                results = run(None, feed)
                runs += [(feed, results)] * all(np.isfinite(result).all() for result in results)
        return Trial(model, outputs, options, runs, draft.is_odd)


def random_options(rng: random.Random, symbols: set[str], exact: bool, for_tiles: bool) -> dict:
    machine = {"ns_per_node": rng.choice([0, 1, 700]), "bytes_per_ns": rng.choice([1, 35, 1000])}
    weights = {"work_weight": rng.choice([0, 0.05, 0.8, 5]), "file_weight": rng.choice([0, 0.25, 10])}
    costs = (
        "memory",
        MemoryCost(**machine, **weights, process_weight=0),
        MemoryCost(**weights, process_weight=0),
        FlopsCost(**machine),
        SizeCost(),
    )
    # A new rule must not change the graph that a seed gives.
    share_skipped, skipping = rng.choice([0, 0, 0, 0.1, 0.4]), random.Random(rng.random())
    options = {
        "cost": rng.choice(costs),
        "dims": {symbol: rng.choice([1, 23, 23, 29, 300, 20_000]) for symbol in sorted(symbols)},
        "skip": [name for name in RULES if skipping.random() < share_skipped],
        "exact": exact,
        "runtime": rng.choice(["onnxruntime", "onnxruntime", "plain"]),
        "trust_dim_names": rng.random() < 0.9,
        "budget": rng.choice([None] * 5 + [0.1, 0.6]),
        "opset": rng.choice(OPSETS) if rng.random() < 0.15 else None,
    }
    if for_tiles:
        options |= {
            "cost": PeakCost(
                work_weight=rng.choice([0, 0.02, 0.1]),
                ns_per_node=rng.choice([0, 1, 20]),
                counts_weights=rng.random() < 0.25,
            ),
            "dims": {symbol: rng.choice(_TILED_AT) for symbol in sorted(symbols)},
            "threads": rng.choice([None, 1, 8]),
            "skip": [name for name in options["skip"] if skipping.random() < 0.2],
            "budget": rng.choice([None] * 7 + [0.1]),
        }
    return options


def random_draft(rng: random.Random, for_tiles: bool) -> Draft:
    """A graph `for_tiles` is wide in the middle, along an axis that may be long."""
    sizes = [{"n": 5, "m": 7}, {"n": rng.choice([1, 2]), "m": 3}, {"n": 3, "m": rng.choice([1, 4])}]
    opsets = [*OPSETS[4 * for_tiles :], 11, 13, 17, 18, 21, *[OPSETS[-1]] * 6]
    draft = Draft(rng, rng.choice(opsets), sizes, exact=rng.random() < 0.3)
    dims = rng.choice([[1, 2, 3, 4, 6], ["n", "m", 4, 4, 2, 1], ["n", "n", "m", 4, 6, 32]])
    shape = rng.choices(dims, k=rng.choice([1, 2, 2, 3, 3, 4 - for_tiles]))
    if for_tiles:
        shape[rng.choice([0, rng.randrange(len(shape))])] = "n"
    if rng.random() < 0.3:
        draft.input([], np.bool_)
    for _ in range(rng.randrange(3)):
        other = [rng.choice([dim, dim, 1]) for dim in shape[rng.randrange(len(shape)) :]]
        draft.input(other, rng.choice(DTYPES))
    if rng.random() < 0.3:  # starts a subgraph that can be folded
        draft.main.values.append(draft.main.weight(rng.choices([1, 2, 4, 24], k=2), rng.choice(DTYPES)))
    draft.input(shape, rng.choice([np.float32] * 20 + DTYPES))
    has_bulge = for_tiles or rng.random() < 0.2
    if has_bulge:
        widen(draft.main)
    grow(draft.main, rng.randint(1, 7) if for_tiles else rng.randint(2, 14))
    if has_bulge:
        narrow(draft.main, for_tiles)
    return draft


def random_trial(seed: int) -> Trial:
    rng = random.Random(seed)
    for_tiles = rng.random() < 0.85
    while True:
        draft = random_draft(rng, for_tiles)
        ends, made = draft.main.unread(), [x for x in draft.main.values if not x.stored]
        outputs = [
            *ends[-1:],
            *(x for x in ends[:-1] if rng.random() < 0.8),
            *rng.sample(made, rng.random() < (0.1 if for_tiles else 0.5)),
        ]
        symbols = {dim for shape in draft.inputs.values() for dim in shape if isinstance(dim, str)}
        options = random_options(rng, symbols, draft.exact, for_tiles)
        empty = [rng.choice([{"n": 0, "m": 2}, {"n": 2, "m": 0}])] * draft.may_be_empty
        others = [*empty, {"n": 1, "m": 1}, {"n": 29, "m": 23}, {"n": 37, "m": 31}] if symbols else []
        with suppress(Exception):  # shape inference refuses some graphs whose nodes all ran
            if ends:
                return Trial.of(draft, list(dict.fromkeys(outputs)), options, others)


def optimized(model: onnx.ModelProto, options: dict) -> tuple[onnx.ModelProto, eopt.Stats]:
    """A budget is a share of the original's peak. If nothing fits, the one that eopt suggests must.

    eopt may refuse another opset, and then the model keeps its own. So it does if ONNX Runtime has no kernel
    there, which the plain runtime would allow.
    """
    with warnings.catch_warnings(action="ignore"):
        given = options
        if share := options.get("budget"):
            peak = eopt.inspect(model, dims=options["dims"]).peak_bytes
            options = options | {"budget": int(peak * share) + 1}
        try:
            if options.get("opset") and options["runtime"] == "plain":
                eopt.optimize(model, opset=options["opset"], cost="size", effort=0)
            return eopt.optimize_with_stats(model, **options)
        except eopt.BudgetError as refusal:
            return eopt.optimize_with_stats(model, **options | {"budget": _SUGGESTED.search(str(refusal))[1]})
        except eopt.OptionError as refusal:
            assert "cannot convert the model" in str(refusal)
            return optimized(model, given | {"opset": None})


def differences(
    trial: Trial, runs: list, model: onnx.ModelProto, *, defaults: bool, noise: float = 0
) -> Iterator[str]:
    run = session(model, defaults=defaults).run
    for feed, results in runs:
        for output, wanted, got in zip(trial.outputs, results, run(None, feed), strict=True):
            if not (found := gap(wanted, got, Standard(max(output.noise, noise), floor=1)).problem):
                continue
            if _copies_for_a_computed_zero(trial.model, feed):
                trial.excuses.add("a computed size of 0 in a Reshape copies another axis")
            else:
                yield f"{output.name!r} at {[x.shape for x in feed.values()]}, defaults={defaults}: {found}"


def _copies_for_a_computed_zero(model: onnx.ModelProto, feed: dict) -> bool:
    """See "What eopt assumes" in docs/limits.md."""
    if all(x.size for x in feed.values()):
        return False
    computed = {name for node in model.graph.node if node.op_type != "Constant" for name in node.output}
    pairs = [
        (n.input[1], n.output[0])
        for n in model.graph.node
        if n.op_type == "Reshape" and n.input[1] in computed
    ]
    probed = copy.deepcopy(model)
    names = {name for pair in pairs for name in pair} - {output.name for output in model.graph.output}
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(
        zip((output.name for output in probed.graph.output), session(probed).run(None, feed), strict=True)
    )
    return any(
        np.any((values[target] == 0) & (np.array(values[result].shape) > 0)) for target, result in pairs
    )


def check_result(trial: Trial, result: onnx.ModelProto) -> None:
    onnx.checker.check_model(result, full_check=not trial.is_odd)
    version = trial.model.ir_version
    assert interface(result, version) == interface(trial.model, version), "the interface changed"
    assert not (found := next(differences(trial, trial.runs, result, defaults=False), "")), found
    try:
        run = session(trial.model, defaults=True).run
        runs = [(feed, run(None, feed)) for feed, _ in trial.runs]
    except Exception:  # the runtime's errors share no narrower base
        trial.excuses.add("the original fails at the runtime's default settings")
        return
    # The runtime's own rewrites round too. Under --exact they must be the same ones.
    is_pinned, rounding = trial.options["runtime"] != "plain", ROUNDING[np.dtype(np.float32)]
    noise = 0 if trial.options.get("exact") and is_pinned else rounding
    try:
        assert not (found := next(differences(trial, runs, result, defaults=True, noise=noise), "")), found
    except Exception:
        if any(differences(trial, trial.runs, trial.model, defaults=True, noise=rounding)):
            trial.excuses.add("the runtime's optimizations change the original's results")
        elif not is_pinned and any(any(packed_products(graph)) for graph in load(result).walk()):
            trial.excuses.add("without pins, the runtime may form MatMulNBits")
        else:
            raise


def extents_reached(trial: Trial, result: onnx.ModelProto) -> set[str]:
    """What the outermost tiles of a result did on the trial's inputs."""
    trips = Trips(unwrapped(load(result)))
    coverage, graph, reached = Coverage(trips), trips.model.graph, set()
    branches = [body for node in graph.nodes if node.op.kind == "If" for body in tile_graphs(node)]
    loops = [(n, g) for g in (graph, *branches) for n in g.nodes if n.op.kind == "Loop" and tile_graphs(n)]
    axes = {value.name: value.type.tensor_type.shape.dim for value in trial.model.graph.input}
    for feed, _ in trial.runs if loops else ():
        pairs = (pair for name, array in feed.items() for pair in zip(axes[name], array.shape, strict=False))
        sizes, runs = {dim.dim_param: size for dim, size in pairs if dim.dim_param}, coverage.runs(feed)
        reached.update(f"tiles at an extent of {size}" for size in sizes.values() if size < 2)
        for loop, holder in loops if runs else ():
            count = runs[loop.op.graphs[0]]
            if holder is not graph and not runs[holder]:
                reached.add("a Loop skipped")
            elif count < 2:
                reached.add(("no trip", "one trip")[count])
            elif count > 2 and trips.has_rest(loop, holder, sizes):
                reached.add("many trips and a ragged last one")
    return reached


def check(seed: int, show=lambda model: None) -> set[str]:
    """Raises at any fault. Returns the rules that matched, the kinds of decision, and any excuses."""
    trial = random_trial(seed)
    show(trial.model)
    result, stats = optimized(trial.model, trial.options)
    show(result)
    assert not any("contradict" in warning for warning in stats.warnings), stats.warnings
    check_result(trial, result)
    if seed % 4 == 0:
        again, _ = optimized(result, trial.options)
        show(again)
        check_result(trial, again)
    matched = {name for name, record in stats.egraph.rules.items() if record.matches}
    notes = {EXCUSED + excuse for excuse in trial.excuses} | ({"odd form"} if trial.is_odd else set())
    notes |= extents_reached(trial, result)
    notes |= {"newest opset" for entry in trial.model.opset_import if entry.version == OPSETS[-1]}
    notes |= {"other opset"} if result.opset_import[0] != trial.model.opset_import[0] else set()
    notes |= {
        "gave way to the runtime" for warning in stats.warnings if warning.startswith("ONNX Runtime would")
    }
    return matched | notes | {change.kind for change in (*stats.decisions, *stats.steps)}


def _outcome(seed: int) -> set[str] | str:
    try:
        return check(seed)
    except Exception as problem:
        place = traceback.extract_tb(problem.__traceback__)[-1]
        return f"{place.name}:{place.lineno} {problem!r:.400}"


def _run_original(seed: int) -> None:
    trial = random_trial(seed)
    session(trial.model, defaults=True).run(None, trial.runs[0][0])


def _original_crashes(seed: int) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return isinstance(pool.submit(_run_original, seed).exception(), BrokenExecutor)


def main(first: int = 0, count: int = SEEDS) -> int:
    if count == 1:
        print(random_trial(first).options)
        check(first, lambda model: print(onnx.printer.to_text(model)))
        return 0
    failures, seen, pool = 0, Counter(), None
    for done, seed in enumerate(range(first, first + count), 1):
        # A child runs the graphs, so that a crash of the runtime is reported as well.
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            outcome = pool.submit(_outcome, seed).result()
        except BrokenExecutor:
            outcome, pool = (
                {EXCUSED + "the original crashes the runtime"}
                if _original_crashes(seed)
                else "the process crashed",
                None,
            )
        if isinstance(outcome, str):
            failures += 1
            print(f"seed {seed}: {outcome}", flush=True)
        else:
            seen.update(outcome)
        if done % 100 == 0 or done == count:
            print(f"{done} graphs, {failures} failed", flush=True)
    excused = {note: graphs for note, graphs in seen.items() if note.startswith(EXCUSED)}
    print(
        "graphs by rule and by decision:", {n: graphs for n, graphs in seen.most_common() if n not in excused}
    )
    print(
        f"{seen['tiled']} of {count} came out tiled",
        *(f"{n} ({graphs})" for n, graphs in excused.items()),
        sep="\n",
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

"""Puts one mistake at a time into the built-in rules, and counts how many the rule check refutes.

A mutant that passes counts as missed, unless harmless_mutants.txt says why it is still right.
Exits with 1 if under 95% are refuted, or if one that is listed there is.
"""

from __future__ import annotations

import argparse
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import partial
from pathlib import Path

from benchmarks.rule_mutations import Mutant, mutants
from eopt.commands.rule_examples import models_by_rule, read_examples
from eopt.executor.isolated import IsolatedEvaluator, IsolatedProcess
from eopt.rules.checking.checker import Examples, check_instances, refutes
from eopt.rules.checking.results import RuleVerdict
from eopt.rules.checking.workshop import Workshop
from eopt.rules.language.reader import read_rulebook
from eopt.rules.language.rulebook import Instance, Rulebook

HARMLESS = Path(__file__).with_name("harmless_mutants.txt")
GOAL = 0.95


class MutantOutcome(Enum):
    REFUTED = "refuted"
    UNEXERCISED = "not exercised"  # the check fails too, but shows no counterexample
    HARMLESS = "harmless"
    MISSED = "MISSED"
    SPURIOUS = "SPURIOUS"  # the unchanged rule fails on the same case, so it counts as missed
    MISJUDGED = "LISTED BUT REFUTED"


def harmless_labels() -> set[str]:
    lines = HARMLESS.read_text(encoding="utf-8").splitlines()
    return {line.split()[0] for line in lines if line.startswith(" ") and line.strip()}


def sample(book: Rulebook, seed: int, one_in: int) -> list[Mutant]:
    """Each is drawn by its own label, so a new rule leaves the sample of the others as it was."""

    def lot(mutant: Mutant) -> int:
        return int.from_bytes(hashlib.sha256(f"{seed} {mutant.label}".encode()).digest()[:8])

    return sorted((mutant for mutant in mutants(book) if lot(mutant) * one_in < 1 << 64), key=lot)


def outcomes(
    book: Rulebook, chosen: Sequence[Mutant], seed: int, recheck: bool = False
) -> Iterator[tuple[Mutant, MutantOutcome, str]]:
    """Of the mutants that are legal rules. Each is checked as a user's file would be."""
    harmless = harmless_labels()
    examples = models_by_rule(example for path in book.files for example in read_examples(path))
    with IsolatedProcess() as process:
        new_shop = partial(
            Workshop, evaluator_for=partial(IsolatedEvaluator, process), seed=seed, is_thorough=True
        )
        unchanged = new_shop(book)
        for mutant in chosen:
            if not (applied := mutant.applied(book)) or not applied[1]:
                continue
            if mutant.label in harmless and not recheck:
                yield mutant, MutantOutcome.HARMLESS, ""
                continue
            outcome, detail = _outcome(new_shop(applied[0]), applied[1], examples, unchanged)
            if mutant.label in harmless:
                is_refuted = outcome is MutantOutcome.REFUTED
                outcome = MutantOutcome.MISJUDGED if is_refuted else MutantOutcome.HARMLESS
            yield mutant, outcome, detail


def _outcome(
    shop: Workshop, changed: Sequence[Instance], examples: Examples, unchanged: Workshop
) -> tuple[MutantOutcome, str]:
    outcome = MutantOutcome.MISSED, ""
    for result in check_instances(shop, changed, examples):
        detail = f"{result.name}, {result.detail}"
        if result.verdict is RuleVerdict.FAILED:
            if not refutes(unchanged, result.name, *shop.refuting[result.name]):
                return MutantOutcome.REFUTED, detail
            outcome = MutantOutcome.SPURIOUS, str(result)
        elif not result.ok and outcome[0] is MutantOutcome.MISSED:
            outcome = MutantOutcome.UNEXERCISED, detail
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="names of rules and definitions, or labels of mutants")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="try a sample; all take hours")
    parser.add_argument("--seed", type=int, default=0, help="for the sample and for the check")
    parser.add_argument("--recheck", action="store_true", help="also run those that are listed as harmless")
    options, counts = parser.parse_args(), Counter[MutantOutcome]()
    book, only = read_rulebook(), set(options.only)
    drawn = sample(book, options.seed, options.one_in)
    chosen = [m for m in drawn if not only or only & {m.label, m.label.partition("#")[0]}]
    for mutant, outcome, detail in outcomes(book, chosen, options.seed, options.recheck):
        counts[outcome] += 1
        print(f"{outcome.value:<13} {mutant.label}  {mutant.change}")
        print(f"{'':<14}{mutant.text if outcome is MutantOutcome.MISSED else detail}".rstrip(), flush=True)
    print(f"{counts.total()} mutants: {', '.join(f'{counts[o]} {o.value.lower()}' for o in MutantOutcome)}")
    refuted = counts[MutantOutcome.REFUTED]
    if wrong := refuted + counts[MutantOutcome.MISSED] + counts[MutantOutcome.SPURIOUS]:
        print(f"{refuted} of the {wrong} that change meaning are refuted: {refuted / wrong:.1%}")
    return int(refuted < GOAL * wrong or counts[MutantOutcome.MISJUDGED] > 0)


if __name__ == "__main__":
    raise SystemExit(main())

"""Checks one named rule that makes tensors equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from eopt.ir.errors import LimitError
from eopt.rules.checking.cases import Case
from eopt.rules.checking.claims import EXPLODED, Claim, find_claims
from eopt.rules.checking.mutate import mutated
from eopt.rules.checking.neighbours import neighbours
from eopt.rules.checking.results import (
    UNMATCHED,
    Counterexample,
    RuleResult,
    RuleVerdict,
    missed_operators,
    missed_sizes,
)
from eopt.rules.checking.sweeps import swept
from eopt.rules.checking.trials import Judge
from eopt.rules.checking.workshop import OLDER_OPSETS, Workshop, batch, is_valid, newest_opset
from eopt.rules.engine.program import needed_for
from eopt.rules.language.rulebook import Contract, Instance, Rule

# The effort for one rule at one opset. A thorough check gives each form several times as much.
_CASES, _MUTANTS, _CLAIMS = 20, 12, 12
_CASES_PER_OPERATOR = 2
_THOROUGH_EFFORT = 4

_COMPARED = {
    Contract.EXACT: "bit for bit",
    Contract.ROUNDING: "equal up to rounding",
    Contract.OPT_IN: "types and shapes only, as it is opt-in",
}


class _Refuted(Exception):
    def __init__(self, rule: Rule, counterexample: Counterexample) -> None:
        self.rule, self.counterexample = rule, counterexample


class EqualityCheck:
    """`instances` are those of the rule's forms that merge. `examples` are cases with their opsets."""

    def __init__(self, shop: Workshop, instances: Sequence[Instance], examples: Sequence[tuple[int, Case]]):
        self._shop, self._instances, self._examples = shop, instances, examples
        self._forms = list(dict.fromkeys(instance.rule for instance in instances))
        self._first = self._forms[0]
        self._choices = shop.choices(self._first.name)
        self._effort = 1
        self._numbers = shop.numbers(instances)
        self._passed: Counter[tuple[Rule, tuple[str, ...]]] = Counter()
        self._fired: list[tuple[int, Case]] = []
        self._obstacles: dict[Rule, str] = {}

    def result(self) -> RuleResult:
        result = RuleResult(self._first.name, self._first.place.path, RuleVerdict.NOT_EXERCISED)
        try:
            self._search()
        except _Refuted as refuted:
            detail = f"line {refuted.rule.place.line}: {refuted.counterexample.problem}"
            return replace(
                result, verdict=RuleVerdict.FAILED, detail=detail, counterexample=refuted.counterexample
            )
        except LimitError:
            return replace(result, detail=EXPLODED)
        result = replace(result, instances=self._passed.total())
        for form in self._untried():
            return replace(result, detail=f"line {form.place.line}: {self._obstacles.get(form, UNMATCHED)}")
        compared = " or ".join(dict.fromkeys(_COMPARED[form.contract] for form in self._forms))
        tried = {kind for _, kinds in self._passed for kind in kinds}
        detail = compared + missed_operators(self._instances, tried) + missed_sizes(self._numbers)
        return replace(result, verdict=RuleVerdict.PASSED, detail=detail)

    def refutes(self, opset: int, case: Case) -> bool:
        try:
            self._try(opset, [case], samples=False)
        except _Refuted:
            return True
        return False

    def _untried(self) -> list[Rule]:
        return [form for form in self._forms if all(rule is not form for rule, _ in self._passed)]

    def _search(self) -> None:
        newest, examples = newest_opset(self._instances), self._example_batches()
        for opset, cases in examples:
            self._try(opset, cases, samples=False)
        if self._shop.is_thorough:  # most wrong rules fail in a first, small round
            self._try(newest, self._random_cases(self._instances, newest, harder=False))
            self._effort = _THOROUGH_EFFORT * len(self._forms)
        for opset in self._shop.named_opsets(self._instances):
            self._try(opset, self._random_cases(self._instances, opset, harder=False))
        last_for_all = 3 if self._shop.is_thorough else 1
        for index, opset in enumerate((newest, *OLDER_OPSETS, newest)):
            wanted = self._instances if index <= last_for_all else self._wanting()
            harder = index > 1 and bool(self._untried())
            if not wanted or (index > last_for_all + 1 and not harder):
                break
            self._try(
                opset,
                [
                    *self._random_cases(wanted, opset, harder),
                    *self._mutants([case for _, case in self._fired]),
                ],
            )
        # It may need other rules to act first, if only to make equal constants one class.
        for opset, cases in examples:
            if self._untried():
                self._try(opset, cases, among_others=True)
        if self._untried():
            self._try(newest, self._random_cases(self._wanting(), newest, harder=True), among_others=True)
        if self._shop.is_thorough:  # the built-in rules have reviewed `attributes` in the records
            self._try(newest, self._mutants([case for _, case in self._fired], 2), samples=False)
            for opset, variants in swept(self._shop, self._fired, self._numbers).items():
                self._try(opset, variants, samples=False)
            for opset, case in self._examples:
                if not case.has_subgraphs:
                    self._try(opset, neighbours(self._shop.bench(opset), case), samples=False)

    def _example_batches(self) -> list[tuple[int, list[Case]]]:
        """A case with subgraphs cannot be renamed, so it stands alone."""
        batches = [(opset, [case]) for opset, case in self._examples if case.has_subgraphs]
        for opset in sorted({opset for opset, _ in self._examples}):
            if plain := [case for at, case in self._examples if at == opset and not case.has_subgraphs]:
                batches.append((opset, [*plain, *self._mutants(plain)]))
        return batches

    def _wanting(self) -> list[Instance]:
        """The instances that have no match so far, and those of the forms that have few."""
        counts: Counter[Rule] = Counter()
        for (form, _), count in self._passed.items():
            counts[form] += count
        return [
            one
            for one in self._instances
            if counts[one.rule] * len(self._forms) < _CLAIMS or not self._passed[one.rule, one.operators]
        ]

    def _random_cases(self, instances: Sequence[Instance], opset: int, harder: bool) -> list[Case]:
        least = _CASES_PER_OPERATOR * min(self._effort, _THOROUGH_EFFORT)
        count = max(_CASES * self._effort * (1 + harder) // len(instances), least)
        bench = self._shop.bench(opset)
        return [case for i in instances for case in self._shop.cases(i, bench, count, self._choices)]

    def _mutants(self, cases: Sequence[Case], times: int = 1) -> list[Case]:
        count = _MUTANTS * self._effort * times if cases else 0
        return [mutated(case, self._choices, self._numbers) for case in self._choices.choices(cases, k=count)]

    def _helpers(self, among_others: bool) -> list[Rule]:
        """The rules that state the facts asked for, and if so wished the built-in rewrites."""
        book = self._shop.book
        others = [rule for rule in book.rules if rule not in self._forms]
        allowed = {Contract.EXACT} | {form.contract for form in self._forms} - {Contract.OPT_IN}
        merging = [
            rule
            for rule in others
            if among_others and "union" in rule.writes and rule.built_in and rule.contract in allowed
        ]
        asked = book.tables.keys() & book.heads(
            part for rule in (*self._forms, *merging) for part in rule.queries
        )
        return [*merging, *needed_for(book, asked, [rule for rule in others if "union" not in rule.writes])]

    def _try(
        self, opset: int, given: Sequence[Case], among_others: bool = False, samples: bool = True
    ) -> None:
        if not given:
            for form in self._forms if not self._passed and not self._obstacles else ():
                self._obstacles[form] = "no instance of its left side could be made that the runtime can run"
            return
        bench = self._shop.bench(opset)
        cases, graph, services = batch(bench, given)
        helpers = self._helpers(among_others)
        claims, dropped = find_claims(
            self._shop.book, self._forms, helpers, graph, services, only_loaded=not among_others
        )
        for claim in claims:
            self._obstacles[claim.instance.rule] = "it applies, but the runtime ran no model on which it does"
        for instance in dropped:
            self._obstacles[instance.rule] = "it applies, but the runtime cannot run what it makes"
        owners = {name: index for index, case in enumerate(cases) for name in case.names()}
        wanted = {(instance.rule, instance.operators) for instance in self._instances}
        found: list[tuple[Claim, tuple[int, ...]]] = []
        for claim in claims:
            indices = tuple(sorted({owners[name] for name in claim.reads if name in owners}))
            if (claim.instance.rule, claim.instance.operators) in wanted and indices:
                found += [(claim, indices)] * all(is_valid(cases[index], graph) for index in indices)
        judges: dict[tuple[int, ...], Judge] = {}

        def refute(claim: Claim, indices: tuple[int, ...]) -> Counterexample | bool:
            if indices not in judges:
                case, seed = Case.joined([cases[index] for index in indices]), self._choices.getrandbits(32)
                judges[indices] = Judge(bench, case, claim.instance.rule.contract, seed, self._numbers)
            return judges[indices].refute(claim)

        for claim, indices in self._sample(found) if samples else found:
            if isinstance(outcome := refute(claim, indices), Counterexample):
                self._shop.refuting[self._first.name] = opset, Case.joined([cases[i] for i in indices])
                for smaller, others in sorted(found, key=lambda entry: [cases[i].weight for i in entry[1]]):
                    if isinstance(clearer := refute(smaller, others), Counterexample):
                        raise _Refuted(smaller.instance.rule, clearer)
                raise _Refuted(claim.instance.rule, outcome)
            if outcome:
                self._passed[claim.instance.rule, claim.instance.operators] += 1
                self._fired += [(opset, given[index]) for index in indices if not given[index].has_subgraphs]

    def _sample(self, found: list[tuple[Claim, tuple[int, ...]]]) -> list[tuple[Claim, tuple[int, ...]]]:
        """A random share of the claims, with each form and operator in it."""
        least = min(self._effort, _THOROUGH_EFFORT)
        share = max(_CLAIMS * self._effort // len(self._instances), least)
        taken: Counter[tuple[Rule, tuple[str, ...]]] = Counter()
        sample = []
        for claim, indices in self._choices.sample(found, len(found)):
            taken[key := (claim.instance.rule, claim.instance.operators)] += 1
            sample += [(claim, indices)] * (taken[key] <= share)
        return sample

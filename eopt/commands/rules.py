"""Listing rules and checking them: what `eopt rules` does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from eopt.commands.rule_examples import Example, models_by_rule, read_examples, run_example
from eopt.executor.isolated import ChildLost, IsolatedEvaluator, IsolatedProcess
from eopt.ir.host.memo import forgetting
from eopt.options import PathLike, Settings
from eopt.rules.checking.checker import check
from eopt.rules.checking.lint import Finding, lint
from eopt.rules.checking.results import RuleResult, RuleVerdict
from eopt.rules.checking.workshop import Workshop
from eopt.rules.engine.process import warm_up
from eopt.rules.language.reader import read_rulebook
from eopt.rules.language.rulebook import BUILT_IN
from eopt.rules.language.sources import rule_files

_EXAMPLE_SECONDS = 120


@dataclass(frozen=True)
class RuleInfo:
    """`contract` is "exact", "rounding" or "opt-in"."""

    name: str
    file: Path
    contract: str
    equation: str


@dataclass(frozen=True)
class RuleReport:
    """`findings` are advice. `examples` counts the text examples that were run."""

    results: tuple[RuleResult, ...]
    findings: tuple[Finding, ...]
    examples: int
    example_failures: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results) and not self.example_failures

    @property
    def summary(self) -> str:
        counts = Counter(result.verdict for result in self.results)
        rules = ", ".join(
            f"{counts[verdict]} {verdict.value.lower()}" for verdict in RuleVerdict if counts[verdict]
        )
        passed = self.examples - len(self.example_failures)
        return f"rules: {rules or 'none'}; examples: {passed} of {self.examples} passed"

    def __str__(self) -> str:
        advice = [f"warning: {finding}" for finding in self.findings]
        return "\n".join([*map(str, self.results), *advice, *self.example_failures, self.summary])


def list_rules(rules: Iterable[PathLike] = ()) -> list[RuleInfo]:
    """The built-in rules and those in the given files and folders, one entry a name."""
    book = read_rulebook(Settings.of({"rules": rules}).rules)
    listed: dict[str, RuleInfo] = {}
    for rule in book.rules:
        if rule.name not in listed or not listed[rule.name].equation:
            listed[rule.name] = RuleInfo(rule.name, rule.place.path, rule.contract.value, rule.equation)
    return list(listed.values())


@forgetting()
def check_rules(
    files: Iterable[PathLike] = (), *, seed: int = 0, on_result: Callable[[RuleResult], object] | None = None
) -> RuleReport:
    """Checks the rules in these files and folders, or else the built-in ones, and runs their examples.

    Files that are named get several times the effort.
    `on_result` is called with each rule's result as soon as it is known.
    """
    warm_up()
    paths = Settings.of({"rules": files}).rules
    book = read_rulebook(paths)
    named = {path.resolve() for path in rule_files(paths or [BUILT_IN])}
    checked = [path for path in book.files if path.resolve() in named]
    examples = [example for path in checked for example in read_examples(path)]
    models, results = models_by_rule(examples), []
    with IsolatedProcess() as process:
        shop = Workshop(book, partial(IsolatedEvaluator, process), seed, is_thorough=bool(paths))
        for result in check(shop, checked, models):
            results.append(result)
            if on_result:
                on_result(result)
        failures = [problem for example in examples if (problem := _run_apart(process, example, paths))]
    return RuleReport(tuple(results), tuple(lint(book, checked)), len(examples), tuple(failures))


def _run_apart(process: IsolatedProcess, example: Example, files: Sequence[Path]) -> str | None:
    """Folding and verifying run the runtime on whatever the rules made."""
    try:
        return process.call(_EXAMPLE_SECONDS, run_example, example, files)
    except ChildLost as lost:
        return str(example.place.error(f"the process that ran this example {lost}"))

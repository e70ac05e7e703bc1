"""What checking a rule found."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import numpy as np
import onnx.printer

from eopt.ir.constants import Array
from eopt.ir.graph import Graph, Node
from eopt.ir.onnx.save import to_proto
from eopt.rules.checking.cases import Bench
from eopt.rules.checking.extents import out_of_reach
from eopt.rules.checking.landmarks import Number
from eopt.rules.language.rulebook import Instance, Rulebook
from eopt.rules.language.terms import Call, subterms, variables

UNMATCHED = "no instance could be run that meets its conditions; add an example on which it fires"
_LONGEST_LINE = 2000


class RuleVerdict(Enum):
    """From the worst to the best. `FACTS_ONLY` is for a rule that claims nothing that could be run."""

    FAILED = "FAILED"
    NOT_EXERCISED = "NOT EXERCISED"
    PASSED = "passed"
    FACTS_ONLY = "facts only"


@dataclass(frozen=True)
class Counterexample:
    """`model` is in ONNX's text syntax. `got` is None if the rule's result does not run."""

    problem: str
    model: str
    inputs: Mapping[str, Array]
    wanted: Array
    got: Array | None

    @staticmethod
    def of(
        problem: str,
        bench: Bench,
        graph: Graph,
        values: Mapping[str, Array],
        wanted: Array,
        got: Array | None,
    ) -> Counterexample:
        used = {"", *(node.op.domain for node in graph.nodes)}
        opsets = {domain: version for domain, version in bench.opsets.items() if domain in used}
        proto = to_proto(replace(bench.model(graph), opsets=opsets))
        proto.graph.name = "counterexample"
        inputs = {_plain(name): values[name] for name in graph.inputs}
        header, _, body = _plain(onnx.printer.to_text(proto)).partition("\n>")
        return Counterexample(_plain(problem), f"<{' '.join(header[1:].split())}>{body}", inputs, wanted, got)

    def __str__(self) -> str:
        shown = [*self.inputs.items(), ("the original gives", self.wanted), ("the rule gives", self.got)]
        lines = [
            line[:_LONGEST_LINE] + " ..." * (len(line) > _LONGEST_LINE) for line in self.model.split("\n")
        ]
        return "\n".join([*lines, *(f"{name}: {_text(v)}" for name, v in shown if v is not None)])


@dataclass(frozen=True)
class RuleResult:
    """`instances` counts the matches that were run. `detail` says what was compared, or why nothing was."""

    name: str
    file: Path
    verdict: RuleVerdict
    instances: int = 0
    detail: str = ""
    counterexample: Counterexample | None = None

    @property
    def ok(self) -> bool:
        return self.verdict in (RuleVerdict.PASSED, RuleVerdict.FACTS_ONLY)

    def __str__(self) -> str:
        counted = f"{self.instances} instance{'s' * (self.instances != 1)}, " * (
            self.verdict is RuleVerdict.PASSED
        )
        line = f"{self.verdict.value:<13} {self.name} ({self.file.name}): {counted}{self.detail}"
        return f"{line}\n{textwrap.indent(str(self.counterexample), '    ')}" if self.counterexample else line


def missed_operators(instances: Iterable[Instance], tried: Container[str]) -> str:
    """A note on the members of a rule's families that no case had."""
    missed = dict.fromkeys(kind for instance in instances for kind in instance.operators if kind not in tried)
    return f"; no instance of {', '.join(missed)}" if missed else ""


def missed_operands(book: Rulebook, instances: Iterable[Instance], nodes: Sequence[Node]) -> str:
    """A note on the optional operands that a rule states facts of, and that none of these nodes had."""
    kinds = {node.op.kind for node in nodes}
    given = {(node.op.kind, slot) for node in nodes for slot, name in enumerate(node.inputs) if name}
    missed: list[str] = []
    for last in (instance.stages[-1] for instance in instances):
        stated = variables(last.actions)
        for call in (term for term in subterms(last.facts) if isinstance(term, Call)):
            if (signature := book.signature_of_table(call.head)) and signature.kind in kinds:
                pairs = enumerate(zip(signature.parameters, call.arguments, strict=True))
                absent = ((one, term) for slot, (one, term) in pairs if (signature.kind, slot) not in given)
                missed += [one.name for one, term in absent if one.is_operand and term in stated]
    return f"; no instance with {', '.join(dict.fromkeys(missed))}" if missed else ""


def missed_sizes(numbers: Iterable[Number]) -> str:
    return "".join(f"; no size above {size:,}" for size in sorted(out_of_reach(numbers))[:1])


def case_prefix(index: int) -> str:
    """Keeps the names of one case in a batch apart from the others'."""
    return f"case{index}__"


def _plain(text: str) -> str:
    return re.sub(r"\bcase[0-9]+__", "", text)


def _text(array: Array) -> str:
    text = np.array2string(
        array, separator=", ", threshold=64, edgeitems=3 if array.ndim < 4 else 1, formatter={"all": str}
    )
    return " ".join(text.split())

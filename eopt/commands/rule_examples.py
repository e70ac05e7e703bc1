"""Text examples of rules: small models, each under a header that says what a rule must do to it.

    === fires merge-casts +Cast -Reshape     the rule applies; the result has a Cast and no Reshape
    === spares merge-casts                   the rule does not apply

A model is written in ONNX's text syntax, where `#` starts a comment. Its `<...>` prefix may be left
out, and `opset=N` in the header then names the opset.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import onnx
import onnx.parser

from eopt.executor.verify.compare import verify
from eopt.ir.errors import EoptError, ModelError, RuleError
from eopt.ir.graph import Model
from eopt.ir.host.files import read_text, scratch_folder
from eopt.ir.onnx.formats import parse_failure
from eopt.ir.onnx.load import load
from eopt.ir.onnx.save import to_proto
from eopt.job import Job, open_job
from eopt.options import Settings
from eopt.rules.engine.program import REWRITING, TILING, needed_for
from eopt.rules.engine.tile_facts import ask
from eopt.rules.language.reader import read_rulebook
from eopt.rules.language.rulebook import Contract, Rule, Rulebook, Table
from eopt.rules.language.sources import rule_files
from eopt.rules.language.syntax import Atom, Form, Place, suggestion
from eopt.simplify import Simplifier
from eopt.stats import Progress

DEFAULT_OPSET = 21
_FIRED = "_fired"  # no rule file can declare this name
_HEADER = re.compile(r"===\s+(fires|spares)\s+(\S+)((?:\s+(?:[-+]\S+|opset=[0-9]{1,3}))*)\s*(?:#.*)?")


@dataclass(frozen=True)
class Example:
    """`has` and `lacks` are operators of the result, which is selected for size."""

    rule: str
    must_fire: bool
    model: onnx.ModelProto
    place: Place
    has: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()


def read_examples(rule_file: Path) -> list[Example]:
    """The examples of `foo.egg`, from `examples/foo.txt` and `foo.txt` beside it."""
    name = rule_file.with_suffix(".txt").name
    paths = rule_file.parent / "examples" / name, rule_file.with_name(name)
    return [example for path in paths if path.is_file() for example in _read(path)]


def models_by_rule(examples: Iterable[Example]) -> dict[str, list[Model]]:
    models: dict[str, list[Model]] = {}
    for example in examples:
        try:
            models.setdefault(example.rule, []).append(load(example.model))
        except ModelError as problem:
            raise example.place.error(str(problem)) from None
    return models


def _read(path: Path) -> list[Example]:
    sections: list[tuple[Place, list[str]]] = []
    for number, line in enumerate(read_text(path, RuleError).split("\n"), 1):
        if line.startswith("==="):
            sections.append((Place(path, number, 1, line), []))
        elif line.strip() and not line.lstrip().startswith("#"):
            if not sections:
                raise Place(path, number, 1, line).error("an example starts with a `===` header")
            sections[-1][1].append(line)
    return [_example(place, "\n".join(body)) for place, body in sections]


def _example(place: Place, text: str) -> Example:
    if not (header := _HEADER.fullmatch(place.text)):
        raise place.error("write === fires|spares RULE [+OPERATOR] [-OPERATOR] [opset=N]")
    words = header[3].split()
    has, lacks = (tuple(word[1:] for word in words if word[0] == sign) for sign in "+-")
    opset = next((int(word[6:]) for word in words if word.startswith("opset=")), DEFAULT_OPSET)
    prefix = "" if text.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["" : {opset}]>'
    try:
        model = onnx.parser.parse_model(prefix + text)
    except (onnx.parser.ParseError, ValueError, IndexError) as problem:
        raise place.error(f"this model cannot be read: {parse_failure(problem)}") from None
    return Example(header[2], header[1] == "fires", model, place, has, lacks)


def run_example(example: Example, files: Sequence[Path] = ()) -> str | None:
    """What is wrong, if anything, when the built-in rules and those in `files` meet the example."""
    book, rules = _rules(tuple(files), example.rule)
    problem = _problem(example, book, rules)
    return problem and str(example.place.error(problem))


def _problem(example: Example, book: Rulebook, rules: Sequence[Rule]) -> str | None:
    forms = [rule for rule in book.rules if rule.name == example.rule]
    if not forms:
        close = suggestion(example.rule, {rule.name for rule in book.rules})
        return f"no rule is called {example.rule!r}{close}"
    try:
        result, fired = _simplified(example, book, rules)
        if fired != example.must_fire:
            return f'"{example.rule}" {"fired" if fired else "did not fire"}'
        operators = [node.op_type for node in result.graph.node]
        if not set(example.has) <= set(operators) or not set(example.lacks).isdisjoint(operators):
            return f"the result has {', '.join(operators) or 'no operator'}"
        if forms[0].contract is Contract.OPT_IN or any(node.domain for node in example.model.graph.node):
            return None
        differences = verify(example.model, result).differences
    except EoptError as problem:
        return str(problem)
    return f"the result differs from the original: {differences[0]}" if differences else None


def _simplified(example: Example, book: Rulebook, rules: Sequence[Rule]) -> tuple[onnx.ModelProto, bool]:
    """The model before any planning, and whether the example's rule fired."""
    progress = Progress(lambda warning: None)
    job = open_job(example.model, Settings.of({"cost": "size", "strict": True}), book, progress)
    with scratch_folder() as scratch:
        result = to_proto(Simplifier(job, rules, Path(scratch)).model())
    watcher = progress.stats.egraph.rules.get(_FIRED)
    return result, bool(watcher and watcher.matches) or _states_tiling_facts(job, example.rule)


def _states_tiling_facts(job: Job, name: str) -> bool:
    """Tiling rules meet each node in an e-graph of its own, which knows more about it."""
    rules = needed_for(job.book, TILING)
    for graph in job.model.walk() if any(rule.name == name for rule in rules) else ():
        nodes = [node for node in graph.nodes if node.writes and not node.op.graphs]
        answers = ask(job.book, rules, job.services, job.watchdog, graph, nodes)
        if any(rule.name == name for _, applied in answers for rule in applied):
            return True
    return False


@lru_cache(1)
def _rulebook(files: tuple[Path, ...], _contents: tuple[bytes, ...]) -> Rulebook:
    """Reading takes longer than an example does, so it is done again only if a file has changed."""
    return read_rulebook(files)


def _rules(files: tuple[Path, ...], name: str) -> tuple[Rulebook, list[Rule]]:
    """The rules to run, with `name` switched on and leaving a mark when it fires.

    Its count of matches would not do, as that includes its helpers and the building of `:let` terms.
    """
    book = _rulebook(files, tuple(path.read_bytes() for path in rule_files(files) if path.is_file()))
    own = [rule for rule in book.rules if rule.name == name]
    if not own:
        return book, []
    watched = [rule for rule in own if not REWRITING.isdisjoint(rule.writes)] or own
    place = own[0].place
    mark = Form((Atom(_FIRED, place),), place)
    rules = [
        replace(rule, actions=(*rule.actions, mark)) if rule in watched else rule
        for rule in needed_for(
            book.chosen((), [name], exact=False), REWRITING.union(*(rule.writes for rule in own))
        )
    ]
    watcher = Rule(_FIRED, Contract.EXACT, place, (), conditions=(mark,), actions=(mark,))
    return replace(book, tables=book.tables | {_FIRED: Table(_FIRED, ())}), [*rules, watcher]

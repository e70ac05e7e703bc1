"""Where tiling facts disagree, one wins. A wrong fact must not hide behind a built-in one that is right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from eopt.ir.tiles import TileFacts
from eopt.rules.engine.program import needed_for
from eopt.rules.engine.stated_facts import NodeRows, facts_from
from eopt.rules.language.operators import kinds_in
from eopt.rules.language.rulebook import Instance, Rule, Rulebook

_SLICING = "carries", "slides"
_ABOUT_OPERANDS = *_SLICING, "shares"
_COMBINES = "eopt/combines"


def rivals(book: Rulebook, instances: Sequence[Instance], checked: Sequence[Rule]) -> set[Rule]:
    """The built-in rules that state facts of particular operators, and that the user's do not rest on."""
    if not (own := [rule for rule in checked if not rule.built_in]):
        return set()
    asked = book.tables.keys() & book.heads(part for rule in own for part in rule.queries)
    naming = {one.rule for one in instances if one.rule.built_in and kinds_in(one.reads)}
    return naming.difference(needed_for(book, asked))


def overruled(joint: NodeRows, own: NodeRows) -> TileFacts:
    """The `joint` facts of all rules, in which the `own` facts of some have the last word.

    That holds along the axes that those slice. The rest say what they leave unsaid.
    """
    classes = dict(zip(own.operands, joint.operands, strict=True))
    axes = {row[0] for relation in _SLICING for row in own.stated.get(relation, ())}

    def own_rows(relation: str) -> Iterator[tuple[Any, ...]]:
        for axis, subject, *rest in own.stated.get(relation, ()):
            if axis in axes:
                yield axis, subject if relation == _COMBINES else classes.get(subject), *rest

    stated = dict(joint.stated)
    for competing, key in (_ABOUT_OPERANDS, slice(2)), ((_COMBINES,), slice(1)):
        spoken = {row[key] for relation in competing for row in own_rows(relation)}
        for relation in competing:
            unopposed = [row for row in stated.get(relation, ()) if row[key] not in spoken]
            stated[relation] = [*own_rows(relation), *unopposed]
    return facts_from(stated, joint.operands, joint.results)

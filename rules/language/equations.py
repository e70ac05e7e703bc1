"""Einsum's equations, by their letters instead of their spelling."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache

RESULT = -1  # where an operand's number is expected
_DOTS = "."  # an ellipsis, as one character
_TERM = re.compile(r"[A-Za-z]*\.?[A-Za-z]*")


@cache
def _terms(equation: str) -> tuple[str, ...] | None:
    """Those of the operands and then the result's, with letters named in the order of first appearance."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = "".join(sorted(k for k, count in Counter(given).items() if k.isalpha() and count == 1))
        if once not in (once.lower(), once.upper()):  # runtimes disagree on which case comes first
            return None
        result = "..." * ("..." in given) + once
    terms = [*given.split(","), result]
    if any(_DOTS in term.replace("...", "") for term in terms):
        return None
    terms = [term.replace("...", _DOTS) for term in terms]
    if not all(map(_TERM.fullmatch, terms)):
        return None
    letters = dict.fromkeys(filter(str.isalpha, "".join(terms)))
    renaming = {ord(old): new for old, new in zip(letters, string.ascii_letters, strict=False)}
    return tuple(term.translate(renaming) for term in terms)


def equations_among(strings: Collection[str]) -> list[str]:
    """A lone word, such as "reflect", would be an equation too, but is seldom meant as one."""
    return sorted(text for text in strings if ("," in text or "->" in text) and _terms(text))


def common_spelling(equation: str, strings: Collection[str]) -> str:
    """The one by which the e-graph knows this contraction: that of a rule, if its `strings` have one."""
    if (terms := _terms(equation)) is None:
        return equation
    plain = f"{','.join(terms[:-1])}->{terms[-1]}".replace(_DOTS, "...")
    return next((text for text in equations_among(strings) if _terms(text) == terms), plain)


def letter_facts(equation: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The rows that describe an equation, each with its table and without the equation itself."""
    if (terms := _terms(equation)) is None:
        return
    letters = string.ascii_letters[: len(set(filter(str.isalpha, "".join(terms))))]
    for operand, term in zip([*range(len(terms) - 1), RESULT], terms, strict=True):
        before, _, after = term.partition(_DOTS)
        yield "t.eopt/letter-count", (operand, len(before + after))
        for axis, letter in (*enumerate(before), *enumerate(after, -len(after))):
            yield "t.eopt/letter", (operand, axis, letters.index(letter))
        for number, letter in enumerate(letters):
            yield "t.eopt/occurrences", (operand, number, term.count(letter))

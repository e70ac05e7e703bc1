"""What to tell an author who brings habits from plain egglog, Python or ONNX's text syntax."""

from __future__ import annotations

import re

from onnx import TensorProto

from eopt.rules.language.operators import standard_names
from eopt.rules.language.syntax import suggestion

DTYPES = dict(TensorProto.DataType.items())

_NO_OUTSIDE = "a rule file cannot run Python or touch files"
_RUNS_ITSELF = "eopt runs the rules itself; remove this, and try the rules with `eopt rules check`"
_HAS_OPERATORS = (
    "ONNX's operators are declared already; declare your own with (operator DOMAIN.NAME (OPERAND...))"
)

ADVICE = {
    "let": "write (define (NAME) TERM) to name a term for the file, or :let ((NAME TERM)) in a rule",
    "include": f"{_NO_OUTSIDE}; pass each file, or their folder, with --rules",
    "panic": "a rule cannot stop the run; add a condition, so that it does not apply",
    "delete": "a rule cannot delete; :subsume withdraws the left side of a rewrite",
    "vec-of": "write (list A B) for operands, or (ints 1 2) for integers",
    "Constant": "ask for one with (constant x), and build one with (like x 1.0) or (ints 1)",
    **dict.fromkeys(["If", "Loop", "Scan"], "rules apply inside subgraphs, but cannot match or build one"),
    "and": "list the facts one after another: all must hold",
    "or": "write one rule for each case; they may share a :name",
    "not": "a rule cannot ask that a fact be absent; compare with != instead",
    **dict.fromkeys(["input", "output", "py-eval", "py-exec", "py-object", "py-call"], _NO_OUTSIDE),
    **dict.fromkeys(
        ["run", "run-schedule", "check", "extract", "fail", "push", "pop", "simplify"], _RUNS_ITSELF
    ),
    **dict.fromkeys(
        ["print-function", "print-size", "print-stats", "query-extract", "set-option"], _RUNS_ITSELF
    ),
    **dict.fromkeys(["datatype", "datatype*", "sort", "constructor"], _HAS_OPERATORS),
}


def misspelled_value(word: str) -> str | None:
    """Why this word is no variable. As one it would match anything, and switch a guard off unseen."""
    if word.lower() in ("true", "false"):
        return "write 1 for true and 0 for false"
    if word.lower() == "nan":
        return "a rule cannot spell NaN"
    if re.fullmatch(r"[A-Z][A-Z0-9]{2,}|b?float[0-9]*|double|bool|u?int[0-9]+", word):
        spelled = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}.get(word.upper(), word)
        return f"unknown element type {word}{suggestion(spelled, DTYPES)}"
    if word in standard_names():
        return f"{word} is an operator; write ({word} OPERAND...)"
    if re.search(r"[][{}]", word):
        return "write a list of integers as (ints 1 2), and one of operands as (list a b)"
    if "," in word:
        return "separate items with spaces, not commas"
    if "=" in word:
        return "write an attribute as :NAME VALUE"
    if not re.match(r"[?.]*[^\W\d]", word):
        return f"{word} is neither a number nor a name"
    return None

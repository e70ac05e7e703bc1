"""What to tell an author who writes plain egglog that a rule file cannot hold."""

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

"""Which files make up a rulebook: the built-in ones, a user's copies in their place, and a user's own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from eopt.ir.errors import RuleError
from eopt.rules.language.rulebook import BUILT_IN, VOCABULARY
from eopt.rules.language.syntax import Atom, Form, read_forms, suggestion

REPLACES = "replaces"

built_in_forms = cache(read_forms)


def rule_files(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = sorted(path.glob("[!.]*.egg")) if path.is_dir() else [path]
        if not found:
            raise RuleError(f"the folder {path} holds no .egg file")
        files += found
    return files


def forms_by_file(paths: Sequence[Path]) -> dict[Path, list[Form]]:
    """In the order in which they are read. A copy takes its original's turn, so that ties fall alike."""
    built_in = {path.resolve(): path for path in (VOCABULARY, *rule_files([BUILT_IN]))}
    turns = {key: (path, built_in_forms(path)) for key, path in built_in.items()}
    seen = set(built_in)
    for path in rule_files(paths):
        if (key := path.resolve()) in seen:
            continue
        seen.add(key)
        forms = read_forms(path)
        claims = [form for form in forms if form.head == REPLACES]
        for second in claims[1:]:
            raise second.place.error("a file takes the place of one built-in file only")
        if claims:
            original = _original(claims[0])
            if (other := turns[key := original.resolve()][0]) != original:
                raise claims[0].place.error(f"{other} replaces {original.name} already")
            forms = [form for form in read_forms(path, original) if form.head != REPLACES]
        turns[key] = path, forms
    return dict(turns.values())


def _original(claim: Form) -> Path:
    files = {path.stem: path for path in rule_files([BUILT_IN]) if path != VOCABULARY}
    match claim.items:
        case (_, Atom() as name):
            stem = (name.string or name.text).removesuffix(".egg")
            if stem not in files:
                close = suggestion(stem, files) or f"; they are {', '.join(files)}"
                raise name.place.error(f"{name} is no built-in file of rules{close}")
            return files[stem]
    raise claim.place.error(f'malformed {REPLACES}; write ({REPLACES} "layout.egg")')

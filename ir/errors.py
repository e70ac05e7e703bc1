"""The exceptions that eopt raises on purpose. Each message names the cause."""

import difflib
from collections.abc import Iterable

_LISTED_NAMES = 8


class EoptError(Exception):
    """Base of every error below. `exit_code` is what the command line returns for it."""

    exit_code = 2


class ModelError(EoptError):
    """The model cannot be read, is malformed, or is past a stated limit."""


class OptionError(EoptError, ValueError):
    """An argument, a cost file or an inputs file is wrong."""


class RuleError(EoptError):
    """A rule file is wrong."""


class OutputError(EoptError):
    """A result cannot be written."""


class CheckError(EoptError):
    """A check that the caller asked for failed."""

    exit_code = 1


class BudgetError(CheckError):
    """No plan fits the memory budget."""


class LimitError(CheckError):
    """The optimizer reached one of its own limits under `strict`."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> OptionError:
    names = list(known)
    if close := difflib.get_close_matches(name, names):
        advice = f"did you mean {' or '.join(map(repr, close))}?"
    else:
        listed = ", ".join(map(repr, names[:_LISTED_NAMES])) or "none"
        advice = f"it has {listed}" + " and more" * (len(names) > _LISTED_NAMES)
    return OptionError(f"the model has no {what} {name!r}; {advice}")

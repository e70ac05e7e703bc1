"""The exceptions that eopt raises on purpose. Each message names the cause."""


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

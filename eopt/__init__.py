"""eopt makes ONNX models run in far less memory. `__all__` is its public surface, with
`eopt.extract.solve_json` and `eopt.executor.place`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eopt.commands.explain import explain
    from eopt.commands.extract import optimize, optimize_file, optimize_with_stats
    from eopt.commands.frontier import frontier
    from eopt.commands.inspect import inspect
    from eopt.commands.rules import check_rules, list_rules
    from eopt.commands.run import run
    from eopt.cost_models import CostModel, FlopsCost, MemoryCost, SizeCost, Usage
    from eopt.cost_models.back_end import NodeInfo
    from eopt.executor.verify.compare import verify
    from eopt.ir.errors import (
        BudgetError,
        CheckError,
        EoptError,
        LimitError,
        ModelError,
        OptionError,
        OutputError,
        RuleError,
    )
    from eopt.stats import Stats

__all__ = [
    "BudgetError",
    "CheckError",
    "CostModel",
    "EoptError",
    "FlopsCost",
    "LimitError",
    "MemoryCost",
    "ModelError",
    "NodeInfo",
    "OptionError",
    "OutputError",
    "RuleError",
    "SizeCost",
    "Stats",
    "Usage",
    "check_rules",
    "explain",
    "frontier",
    "inspect",
    "list_rules",
    "optimize",
    "optimize_file",
    "optimize_with_stats",
    "run",
    "verify",
]

# Names load on first use, so that `eopt --help` does not wait for onnx.
_MODULES = {
    "commands.extract": "optimize optimize_file optimize_with_stats",
    "cost_models": "CostModel FlopsCost MemoryCost SizeCost Usage",
    "cost_models.back_end": "NodeInfo",
    "executor.verify.compare": "verify",
    "commands.explain": "explain",
    "commands.inspect": "inspect",
    "ir.errors": "BudgetError CheckError EoptError LimitError ModelError OptionError OutputError RuleError",
    "commands.rules": "check_rules list_rules",
    "commands.run": "run",
    "stats": "Stats",
    "commands.frontier": "frontier",
}


def __getattr__(name: str) -> Any:
    if name in ("cost_models", "executor", "extract"):
        return import_module(f"eopt.{name}")
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f"eopt.{module}"), name)
    raise AttributeError(f"module 'eopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Choose one e-node a class at the least total cost, paying once for shared classes, with no cycle."""

from eopt.extract.selection.problem import Choice, Problem
from eopt.extract.selection.selector import select

__all__ = ["Choice", "Problem", "select"]

"""Choose one e-node a class at the least total cost, paying once for shared classes, with no cycle."""

from eopt.extract.select.problem import Choice, Problem
from eopt.extract.select.selector import select

__all__ = ["Choice", "Problem", "select"]

"""Extraction: choose e-nodes, then order, recompute and tile them."""

from eopt.extract.select.serialized import solve_json

__all__ = ["solve_json"]

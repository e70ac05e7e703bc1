"""Evaluate constants, run a plan in one arena, and compare and measure models."""

from eopt.executor.arena.placement import place

__all__ = ["place"]

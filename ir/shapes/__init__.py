"""Symbolic sizes, and the engine that proves a type and small values for every tensor of a model."""

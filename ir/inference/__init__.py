"""Proves element types, symbolic shapes and small values for every tensor of a model."""

from eopt.ir.inference.engine import Inference
from eopt.ir.inference.symbols import Sizes

__all__ = ["Inference", "Sizes"]

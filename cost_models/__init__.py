"""Work per operator, memory along a plan, and the objectives that weigh them."""

from eopt.cost_models.objectives import CostModel, FlopsCost, MemoryCost, SizeCost, Usage

__all__ = ["CostModel", "FlopsCost", "MemoryCost", "SizeCost", "Usage"]

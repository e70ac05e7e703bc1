"""A model's inputs: their axes, their roles, and values for them."""

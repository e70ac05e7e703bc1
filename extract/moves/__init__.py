"""The planner's moves, a file each. `branch.Move` is their interface, and `planner.MOVES` lists them."""
